"""Random calls of SciPy's filters and NumPy's convolutions, over all their options."""

import random

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant", "grid-mirror"]
_SETUP = """
from scipy import ndimage, signal
rng = np.random.default_rng({seed})
def make(shape, dtype):
    values = 9 * rng.random(shape) - 3 * (dtype[0] != 'u')
    return (values + 1j * rng.random(shape) if dtype[0] == 'c' else values).astype(dtype)
u, out = make({shape}, {dtype!r}){view}, make({shape}, {output!r}){view}
w = {weights}
"""


class FilterCall:
    """`cell` sets `v`, or stores in `out`. `is_exact` unless the order of adding is our own."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        kind = rng.choice(
            [self._kernel] * 3 + [self._line, self._named, self._window] * 2 + [self._signal] * 2
        )
        self._rank = rng.choice([1, 2] if kind == self._signal else [1, 2, 2, 2, 3])
        self._dtype = rng.choice(
            ["float64"] * 3 + ["float32"] * 2 + ["int64", "int32", "int8", "uint8", "complex128"]
        )
        self._output, self._weights, self.is_exact = self._dtype, "None", True
        call = kind()
        self.cell = f"for n in range(2):\n    v = {call}\n    u += 1\n"
        self.setup = _SETUP.format(
            seed=seed,
            shape=[rng.randint(9, 20) for _ in range(self._rank)],
            dtype=self._dtype,
            output=self._output,
            view=rng.choice(["", "", "", ".T", "[::-1]"]),
            weights=self._weights,
        )

    def _options(self, modes=0, in_place=True, **more):
        """`modes` is how many there may be, if each axis can have its own."""
        rng = self._rng
        mode = rng.choices(MODES, k=modes) if modes and rng.random() < 0.2 else rng.choice(MODES)
        options = {"mode": repr(mode), "cval": rng.choice([0, 2, 3.0, "np.float32(1)"]), **more}
        if self._dtype != "complex128" and rng.random() < 0.5:
            self._output = rng.choice([self._dtype, "float64", "float32"])
        options["output"] = rng.choice(["None", "out", f"np.{self._output}", *["u"] * in_place])
        return "".join(f", {name}={value}" for name, value in options.items() if rng.random() < 0.75)

    def _kernel_of(self, shape, symmetry=""):
        rng = self._rng
        values = rng.choice(["make({0}, 'float64')", "make({0}, 'int64')", "make({0}, 'float32').clip(0)"])
        self._weights = values.format(shape) + symmetry + rng.choice(["", "", "; w = w.tolist()"])
        return "w" if "tolist" in self._weights else rng.choice(["w", "w", "(w * 2)", "(w * (n + 1))"])

    def _origin(self, length):
        return self._rng.randint(-(length // 2), (length - 1) // 2) * (self._rng.random() < 0.4)

    def _some_axes(self):
        count = self._rng.choice([self._rank, self._rng.randint(1, self._rank)])
        return sorted(self._rng.sample(range(self._rank), count))

    def _kernel(self):
        rng, axes = self._rng, self._some_axes()
        shape = [rng.choice([1, 2, 3, 3, 3, *[4, 5] * (len(axes) < 3)]) for _ in axes]
        options = self._options(origin=list(map(self._origin, shape)))
        name = rng.choice(["convolve", "correlate"])
        return f"ndimage.{name}(u, {self._kernel_of(shape)}{options}, axes={axes})"

    def _line(self):
        rng = self._rng
        length = rng.choice([1, 2, 3, 3, 3, 4, 5, 7])
        weights = self._kernel_of(length, rng.choice(["", "; w = w + w[::-1]", "; w = w - w[::-1]"]))
        options = self._options(axis=rng.randrange(-1, self._rank), origin=self._origin(length))
        return f"ndimage.{rng.choice(['convolve1d', 'correlate1d'])}(u, {weights}{options})"

    def _named(self):
        rng, rank, axis, axes = self._rng, self._rank, self._rng.randrange(-1, self._rank), self._some_axes()
        sigma, order = rng.choice([0.3, 0.5, 1, 1.7]), rng.choice([0, 0, 1, 2])
        sigmas = rng.choice([sigma, [rng.choice([0, 0.4, 1]) for _ in axes]])
        forms = [
            lambda: f"laplace(u{self._options(len(axes), False)}, axes={axes})",
            lambda: f"{rng.choice(['sobel', 'prewitt'])}(u{self._options(rank, axis=axis)})",
            lambda: f"gaussian_filter1d(u, {sigma}{self._options(axis=axis, order=order, radius=2)})",
            lambda: (
                f"gaussian_filter(u, {sigmas}{self._options(len(axes), order=order, truncate=3, axes=axes)})"
            ),
            lambda: f"gaussian_laplace(u, {sigma}{self._options(rank, False)})",
            lambda: f"gaussian_gradient_magnitude(u, {sigma}{self._options(rank, False)})",
        ]
        return "ndimage." + rng.choice(forms if self._dtype[0] == "f" else forms[:-1])()

    def _window(self):
        rng, axes = self._rng, self._some_axes()
        name = "uniform" if self._dtype[0] == "c" else rng.choice(["uniform", "minimum", "maximum"])
        self.is_exact = name != "uniform"
        sizes = [rng.choice([1, 2, 3, 3, 3, 4, 5]) for _ in axes]
        origins = list(map(self._origin, sizes))
        if rng.random() < 0.3:
            return f"ndimage.{name}_filter1d(u, {sizes[0]}{self._options(axis=axes[0], origin=origins[0])})"
        return f"ndimage.{name}_filter(u, {sizes}{self._options(len(axes), origin=origins)}, axes={axes})"

    def _signal(self):
        rng = self._rng
        weights = self._kernel_of([rng.randint(1, 6) for _ in range(self._rank)])
        mode = rng.choice(["full", "same", "same", "valid"])
        self.is_exact = self._dtype[0] != "c" and (self._rank == 2 or mode == "valid")
        if self._rank == 1:
            return rng.choice(
                ["np.convolve(u, {}, {!r})", "np.convolve({}, u, {!r})", "np.correlate(u, {}, {!r})"]
            ).format(weights, mode)
        options = f"{mode!r}, {rng.choice(['fill', 'wrap', 'symm'])!r}, {rng.choice([0, 0, 2])}"
        return f"signal.{rng.choice(['convolve2d', 'correlate2d'])}(u, {weights}, {options})"
