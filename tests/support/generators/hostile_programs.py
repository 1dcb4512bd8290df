"""Random programs that also have our own names, overflows, shared buffers and bounds that data decide."""

import functools
import re
import unicodedata

from support.generators.filter_calls import MODES
from support.generators.hostile_names import NORMALISED, distinct_names
from support.generators.programs import Generator

_NEEDED = {"np", "math", "mmap", "tempfile", "make", "mapped", "rng", "dtype", "n", "file", "view", "values"}
_NEEDED |= {"range", "print", "min", "max", "abs", "int", "float", "len", "ndimage", "sparse", "bands"}
_OWN = re.compile(r"(?<![\w.'])(?:[abcskt]|log|table|where|base|cuts|(?:[wnrmpix]|helper)\d+)(?![\w'])")
_SPELLINGS = {normal: written for written, normal in NORMALISED}
MAPPED = """
import mmap, tempfile
def mapped(values, count):
    with tempfile.TemporaryFile() as file:
        file.write(values.tobytes()); file.flush()
        view = lambda: np.frombuffer(mmap.mmap(file.fileno(), 0), values.dtype).reshape(values.shape)
        return [view() for n in range(count)]
from scipy import ndimage, sparse
bands = sparse.diags([1.0, -2.0, 0.5], [-1, 0, 2], shape=(shape[0],) * 2, format="csr")
cuts = np.array([0, 1, 1, 3, 4, 2, 5, 0])
"""


@functools.cache
def _names():
    """Capitals stand for the parts of our templates, so they are drawn more often."""
    names = [name for name in distinct_names() if name not in _NEEDED and name != "shape"]
    return names + [name for name in names if name.isupper() or name in _SPELLINGS] * 4


class HostileGenerator(Generator):
    def __init__(self, seed):
        self._renamed = {}
        super().__init__(seed)
        self.layouts.insert(0, MAPPED)
        self.cell = self._rename(self.cell)
        self._rename(super().setup([5] * 3))

    def setup(self, shape):
        return self._rename(super().setup(shape))

    def _rename(self, text):
        def hostile(match):
            while match[0] not in self._renamed:
                name = self.rng.choice(_names())
                taken = {unicodedata.normalize("NFKC", each) for each in self._renamed.values()}
                if name not in taken:
                    self._renamed[match[0]] = self.rng.choice([name, _SPELLINGS.get(name, name)])
            return self._renamed[match[0]]

        return _OWN.sub(hostile, text)

    def layout(self, name):
        kind = self.rng.choice(["usual"] * 12 + ["one mapping", "one buffer", "two mappings"])
        if kind == "usual" or (name == "a" and kind != "one mapping"):
            return super().layout(name)
        self.may_fall_back |= kind != "one buffer"
        if kind == "one mapping":
            return f"({name},) = mapped(make(shape, {self.dtypes[name]!r}), 1)"
        self.dtypes[name] = self.dtypes["a"]
        dtype = repr(self.dtypes[name])
        if kind == "two mappings":
            return f"a, {name} = mapped(make(shape, {dtype}), 2)"
        view = f"np.frombuffer(base, {dtype}).reshape(shape)"
        return f"base = make(shape, {dtype}).data; a, {name} = {view}, {view}[::-1]"

    def overflow(self):
        """In floats only, since what a NaN becomes as an integer depends on the processor."""
        rng, region = self.rng, self.region()
        floats = [name for name in self.fields if self.dtypes[name].startswith("float")]
        if floats != self.fields:
            x = rng.choice(self.fields)
            first = ", ".join(["1"] * self.rank)
            return [f"{self.fresh('r')} = {rng.choice([f'{x}[{first}] * 100', f'(7 // {x}).max()'])}"]
        x, y = self.operand(region), self.operand(region)
        forms = [f"{x} * 1e30 * {y}", f"{x} * {x} * 1e19", f"1 / np.floor({x})", f"np.sqrt({x} + 2)"]
        forms += [f"np.where({y} > 0, {x} / np.maximum({y}, 0), 1)", f"({x} - {x}) / np.floor({y})"]
        return [f"{rng.choice(floats)}[{self.key(region)}] = {rng.choice(forms)}"]

    def bounded_by_data(self):
        rng, (field, other), i = self.rng, self.rng.choices(self.fields, k=2), self.fresh("i")
        which = rng.choice(["2", "k % 7", *(f"{n} % 7" for n in self.counters)])
        count = f"({other}[..., :4] > 2).sum() % 5"
        bounds = rng.choice([f"cuts[{which}]:cuts[{which} + 1]", f":{count}", f"cuts[{which}]:"])
        window = f"max(0, {i} - {rng.randint(1, 2)}):" + rng.choice([f"{i} + 2", f"min(shape[0], {i} + 1)"])
        return rng.choice(
            [
                [f"{field}[{bounds}] += 1"],
                [f"{field}[{bounds}] = ({other}[{bounds}] > 1)"],
                [f"{self.fresh('r')} = ({other}[{bounds}] > 1).sum()"],
                [f"for {i} in range({count}):", f"    {field}[{i}] += 1"],
                [f"for {i} in range(shape[0]):", f"    {field}[{i}] = ({other}[{window}] > 1).sum() % 9"],
                [
                    f"for {i} in range(5):",
                    f"    {field}[{i}] = ({other}[cuts[{i}]:cuts[{i} + 1]] > 1).sum() % 9",
                ],
            ]
        )

    def library_call(self):
        rng, (field, other) = self.rng, self.rng.choices(self.fields, k=2)
        mode, axis = rng.choice(MODES), rng.randrange(self.rank)
        values = f"({other} > 1) * 1.0"
        columns = f"({values}).reshape(shape[0], -1)"
        forms = [
            f"ndimage.laplace({values}, mode={mode!r})",
            f"ndimage.correlate1d({values}, table[:3], {axis}, mode={mode!r}, cval=s)",
            f"ndimage.convolve({values}, np.ones({(2,) * self.rank}), mode={mode!r})",
            f"ndimage.maximum_filter({values}, 4, mode={mode!r})",
            f"np.cumsum({values}, {axis})",
            f"(bands @ {columns}).reshape(shape)",
            f"np.bincount(({other} > 2).ravel() * 1, minlength=2)[1]",
            f"np.rint(np.fft.ifftn(np.fft.fftn({values}) * 2).real)",
            f"np.rint(np.fft.irfft(np.fft.rfft({values}, axis={axis}), shape[{axis}], {axis}))",
            f"np.fft.fftshift({values})",
            f"np.linalg.solve(np.eye(shape[0]) * ({other}.max() > 2), {columns}).reshape(shape)",
        ]
        return [f"{field}[...] = abs({rng.choice(forms)}) % 7"]

    def block(self, count, depth):
        usual = functools.partial(super().block, 1, depth)
        kinds = [usual] * 4 + [self.overflow, self.bounded_by_data, self.library_call]
        return [line for _ in range(count) for line in self.rng.choice(kinds)()]

    def top_level(self):
        """Short programs, so that very many can be run."""
        return self.block(int(self.rng.random() < 0.2), 3) + self.loop(1, self.rng.randint(1, 3))
