"""Array work that runs in Python is reported, and is an error under `strict`, whatever the array's type."""

import numpy as np
import pytest
from support.oracle import assert_matches, prepare, run

import stencil_nb

DUCKS = """
class Duck:
    def __init__(self, data): self.data, self.name = np.array(data), "duck"
    def __array__(self, dtype=None, copy=None): return self.data
    def __getitem__(self, key): return Duck(self.data[key])
    def __setitem__(self, key, value): self.data[key] = value
    def __add__(self, other): return Duck(self.data + np.asarray(other))
    def __rmul__(self, other): return Duck(other * self.data)
    def __neg__(self): return Duck(-self.data)
    def __getattr__(self, name):
        if name != "doubled": raise AttributeError(name)
        return 2 * self.data
    class Filler:
        def __get__(self, duck, kind): pass
        def __set__(self, duck, value): duck.data[...] = value
    filled = Filler()
    size = property(lambda self: self.data.size)

class Field:
    def __init__(self, data): self.cells = data
    def __add__(self, other): return Field(self.cells + other.cells)
    def __setitem__(self, key, value): self.cells[key] = value
    @property
    def median(self): return np.median(self.cells)
    @median.setter
    def median(self, value): self.cells += value - np.median(self.cells)
    @property
    def same(self): return self.cells
    @property
    def twice(self): return 2 * self.cells

u = np.arange(6.0)
duck, field, sub, masked = Duck(u), Field(u.copy()), u.copy().view(np.recarray), np.ma.masked_less(u, 1)
table = {"duck": duck}
"""
LIBRARIES = {
    "xarray": "import xarray\nx = xarray.DataArray(np.ones((4, 4)), dims=('a', 'b'))\nw = x.rolling(a=2)",
    "pandas": "import pandas\nx = pandas.DataFrame(np.ones((4, 2)), columns=['a', 'b'])\nw = x.rolling(2)",
    "scipy": "import scipy.sparse\nx, d = scipy.sparse.csr_array(np.eye(4)), scipy.sparse.eye_array(4)",
}


def assert_reported(cell, setup):
    report = run(cell, prepare(setup))
    assert report.fallbacks and not any("a fault" in fallback.reason for fallback in report.fallbacks)
    with pytest.raises(stencil_nb.CompileError):
        run(cell, prepare(setup), strict=True)


@pytest.mark.parametrize(
    "line",
    [
        "w = duck + 1",
        "w = 2 * table['duck']",
        "w = -duck",
        "w = duck[1:]",
        "duck[0] = 1",
        "duck[1:] += 1",
        "w = np.sin(duck)",
        "w = sum([duck], start=duck)",
        "w = duck.doubled",
        "duck.filled = 1",
        "a, duck.filled = 1, 2",
        "w = field + field",
        "field[1:] = 0",
        "w = field.median",
        "field.median = 1",
        "field.median += 1",
        "sub[1:] += 1",
        "w = sub.sum()",
        "w = masked.T",
        "w = masked * 2",
        "u.flat[::2] = 0",
        "u.flat = 3",
        "u.__imul__(2)",
    ],
)
def test_work_on_any_array_is_reported(line, on_reference):
    cell = f"for _ in range(2):\n    {line}"
    assert_reported(cell, DUCKS)
    assert_matches(cell, lambda: prepare(DUCKS), strict=False)


@pytest.mark.parametrize(
    "line",
    [
        "n = len(table) + duck.size + len(duck.name)",
        "duck.name = 'drake'",
        "table['other'] = table['duck']",
        "w = duck.data * 2",
        "w = masked.data * 2",
        "w = id(field.same) * 0",
        "w = isinstance(field.twice, Duck) + len(repr(2))",
        "w = len(repr(2)) * u.T.shape[0]; field.cells = u",
        "print(duck.doubled)",
    ],
)
def test_bookkeeping_is_not(line, on_reference):
    assert not assert_matches(f"for _ in range(2):\n    {line}", lambda: prepare(DUCKS)).fallbacks


@pytest.mark.parametrize(
    ("library", "line"),
    [
        *((library, line) for library in LIBRARIES for line in ("y = x * 2", "y = x.sum()")),
        *((library, "y = w.mean()") for library in ("xarray", "pandas")),
        *((library, "y = x.T") for library in LIBRARIES if library != "scipy"),
        ("xarray", "x[1:-1] += 0.2 * (x[2:] + x[:-2])"),
        ("xarray", "x.loc[0] = 2"),
        ("xarray", "x.values = u"),
        ("pandas", "x.iloc[1:] = 2"),
        ("pandas", "x.a = 2"),
        ("pandas", "x.a += 2"),
        ("pandas", "y = pandas.Series([1, 2])"),
        ("scipy", "y = d @ d"),
        ("scipy", "y = x[1:]"),
    ],
)
def test_work_on_a_librarys_array_is_reported(library, line, on_reference):
    pytest.importorskip(library)
    assert_reported(line, f"{LIBRARIES[library]}\nu = np.ones((4, 4))")


def test_the_values_of_a_data_array_compile(on_reference):
    pytest.importorskip("xarray")
    namespace = prepare(LIBRARIES["xarray"])
    assert run("u = x.values\nu[1:] += x.shape[0]", namespace, strict=True).kernels
    np.testing.assert_array_equal(namespace["x"][:, 0], [1, 5, 5, 5])
