"""Each ufunc, cast and reduction on awkward values of each type."""

import itertools
import math
import platform

import numpy as np
import pytest
from support.passes import captured

import stencil_nb
from stencil_nb.compile.capture.objects.ufuncs import UFUNCS

# Otherwise NumPy would replay the special values, and the kernels would go untested.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = ["float64", "float32", "int64", "int8", "uint8", "uint64", "bool"]
MORE_TYPES = ["int16", "int32", "uint16", "uint32"]
ROUNDED = ("exp", "log", "sin", "cos", "tan", "arc", "power", "hypot", "cbrt")


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            0.1,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            7.3,
            49,
            1e10,
            info.max,
            info.tiny,
            info.smallest_subnormal,
            np.inf,
        ]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    candidates = {0, 1, 2, 3, 7, 8, 63, 64, 100, -1, -2, -7, info.min, info.min + 1, info.max - 1, info.max}
    return np.array(sorted(value for value in candidates if info.min <= value <= info.max), dtype)


def is_subnormal(values):
    return (values != 0) & (
        abs(values) < (np.finfo(values.dtype).tiny if values.dtype.kind == "f" else -np.inf)
    )


def numpy_result(ufunc, operands):
    try:
        with np.errstate(all="ignore"):
            result = ufunc(*operands)
    except (TypeError, ValueError):
        return None
    return None if result.dtype == np.float16 else result


@pytest.mark.parametrize(
    "dtype", [*TYPES, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_TYPES)]
)
@pytest.mark.sampled(2)
def test_every_ufunc(dtype, target):
    values = awkward(dtype)
    if target.startswith("jax"):  # XLA's runtime flushes subnormals, in results too.
        values = values[~is_subnormal(values)]
    x, y = map(np.ravel, np.meshgrid(values, values))
    expected = {ufunc.__name__: numpy_result(ufunc, (x, y)[: ufunc.nin]) for ufunc in UFUNCS}
    if x.dtype.kind == "i":
        del expected["power"]  # An array of exponents may hold a negative one, which raises.
    if x.dtype.kind != "f":
        del expected["reciprocal"]
    expected = {name: want for name, want in sorted(expected.items()) if want is not None}
    namespace = {"np": np, "x": x, "y": y}
    cell = "\n".join(f"{name} = np.{name}({'x, y'[: 3 * getattr(np, name).nin - 2]})" for name in expected)
    stencil_nb.run(cell, namespace, target, strict=True)
    for name, want in expected.items():
        got = namespace[name]
        assert got.dtype == want.dtype, name
        if target.startswith("jax"):
            got, want = got[~is_subnormal(want)], want[~is_subnormal(want)]
        if name.startswith(ROUNDED) and want.dtype.kind == "f":
            info = np.finfo(want.dtype)
            least = info.tiny if target.startswith("jax") else 4 * info.smallest_subnormal
            np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=least, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)
            if (
                want.dtype.kind == "f" and "max" not in name and "min" not in name
            ):  # Those differ between processors.
                assert (np.signbit(got) == np.signbit(want))[want == 0].all(), f"the sign of zero from {name}"


def test_every_cast(matches_numpy):
    arrays = {f"x_{name}": np.array([0, 1, 2.7, 100.2]).astype(name) for name in TYPES}
    arrays |= {"wide": awkward("int64"), "signed": np.array([-0.9, -1.5, -100.7, 0.0])}
    pairs = itertools.product(arrays, TYPES)
    lines = [
        f"{x}_{to} = {x}.astype('{to}')"
        for x, to in pairs
        if not (arrays[x].dtype.kind == "f" and "uint" in to)
    ]
    matches_numpy("\n".join(lines), **arrays)


def test_promotion_of_arrays_and_of_weak_and_strong_scalars(matches_numpy):
    arrays = {
        f"x_{name}": np.arange(1, 4).astype(name) for name in ["float32", "int64", "int8", "uint8", "bool"]
    }
    others = [*arrays, "3", "0.1", "True", "np.float64(0.1)", "np.int16(3)", "np.float32(0.1)"]
    lines = [f"r_{x}_{k} = {x} * {y}" for x in arrays for k, y in enumerate(others)]
    matches_numpy("\n".join(lines), **arrays)


@pytest.mark.parametrize(
    "exponent", ["np.float64(2)", "np.int64(2)", "np.array(2.0)", "np.float32(2)", "2.0"]
)
def test_the_type_of_a_power_is_that_of_this_numpy(matches_numpy, exponent):
    arrays = {name: np.arange(4).astype(name) for name in ("float32", "int8")}
    is_recent = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
    matches_numpy(f"a, b = float32 ** {exponent}, int8 ** {exponent}", strict=is_recent, **arrays)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sampled(2)
def test_reductions(matches_numpy, dtype):
    names = ["sum", "mean", "max", "min", "any", "all", "std", "var", "count_nonzero", "linalg.norm"]
    names += ["prod"] * ("float" not in dtype) + ["ptp"] * (dtype != "bool")
    cell = (
        "\n".join(f"r{k} = np.{name}(x)" for k, name in enumerate(names))
        + "\nflat = x[2].sum(), x[:, 1].max()"
    )
    x = (np.random.default_rng(0).random((9, 700)) * 100).astype(dtype)
    matches_numpy(cell, x=x, rtol=1e-6 if dtype == "float32" else 1e-14)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_reductions_keep_nan_and_infinity(matches_numpy, special):
    x = np.ones((5, 300))
    x[2, 77] = special
    matches_numpy("r = x.sum(), x.max(), x.min(), x[2].sum(), x[2].max()", x=x)


@pytest.mark.parametrize("shape", [(3_000_001,), (3, 1_000_003), (100_003, 7), (101, 103, 107)])
def test_a_sum_is_accurate_and_the_same_on_any_number_of_threads(shape):
    x = 0.1 + 1e-9 * np.random.default_rng(0).random(shape)
    totals = set()
    for threads in (1, 2, 7):
        namespace = {"x": x}
        stencil_nb.run("for _ in range(2): total = x.sum()", namespace, threads=threads, strict=True)
        totals.add(namespace["total"])
    (total,) = totals
    exact = math.fsum(x.ravel())
    assert abs(total - exact) <= max(abs(x.sum() - exact), np.spacing(exact))


@pytest.mark.parametrize("exponent", ["2", "2.0", "0.5", "-1", "1", "0", "np.float64(2)", "two"])
def test_powers_that_numpy_rounds_exactly(matches_numpy, exponent):
    matches_numpy(f"y = x ** {exponent}\nx **= {exponent}", x=np.random.default_rng(0).random(5000), two=2)


def test_a_scalars_square_is_pow(matches_numpy):
    cell = """
        t = 0.1
        for n in range(len(x)):
            t += 0.37
            y[n] = x[n] ** 2 + t**2
        """
    matches_numpy(cell, x=np.random.default_rng(0).random(20_000) * 1e4, y=np.zeros(20_000))


def test_integer_powers_and_comparisons_past_the_type(matches_numpy):
    matches_numpy("a, b, c, d = x**5, x < 300, x == -200, flags**2", x=awkward("int8"), flags=awkward("bool"))


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("u[0] += 1 / (3 - n)", "ZeroDivisionError"),
        ("u[0] += 7 % (3 - n)", "ZeroDivisionError"),
        ("u[0] += math.sqrt(2.5 - n)", "ValueError"),
        ("u[0] += 10.0 ** (100 * n)", "OverflowError"),
        ("small[0] = 50 * n", "OverflowError"),
        ("small += 50 * n", "OverflowError"),
        ("u[n * n] = 1", "IndexError"),
        ("u[-n * n - 1] = 1", "IndexError"),
        ("small[:] = small ** (2 - n)", "ValueError"),
        ("u[0] += 1 / float(u[1] - 3)", "ZeroDivisionError"),
        ("small[0] = u[1] * 50", "OverflowError"),
        ("assert n < 4, f'stopped at {n}'", "AssertionError"),
    ],
)
def test_a_scalar_raises_on_its_own_iteration(matches_numpy, line, error):
    cell = f"for n in range(9):\n    u += 1\n    seen = u * 2\n    {line}\n    u[2] += 0.5"
    matches_numpy(cell, "import math", raises=error, u=np.zeros(9), small=np.ones(3, np.int8))


def test_python_integers_grow(matches_numpy):
    matches_numpy("big = 3\nfor n in range(50):\n    big = big * 7 + 1\n    u += big % 5", u=np.zeros(4))


def test_fast_math_stays_close_and_keeps_nan():
    x = np.random.default_rng(0).random(1000)
    x[5] = np.nan
    namespace = {"np": np, "x": x}
    stencil_nb.run(
        "y = x * x / 3 + x\ntop = np.maximum(x, 0.5)\ns = x[6:].sum()", namespace, fast_math=True, strict=True
    )
    np.testing.assert_allclose(namespace["y"], x * x / 3 + x, rtol=1e-15)
    np.testing.assert_allclose(namespace["s"], x[6:].sum(), rtol=1e-15)
    assert np.isnan(namespace["top"][5])


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="NumPy's answer depends on the processor"
)
def test_a_float_that_fits_no_integer_on_a_device(device_target):
    namespace = {"x": np.array([np.nan, np.inf, -1e30, 3e9, -3e9, -7.9])}
    stencil_nb.run("a, b = x.astype('int32'), x.astype(int)", namespace, device_target, strict=True)
    with np.errstate(all="ignore"):
        assert [namespace[name].tolist() for name in "ab"] == [
            namespace["x"].astype(t).tolist() for t in "il"
        ]


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
@pytest.mark.parametrize(
    "line",
    [
        "out = z * w, z**2, z[::2] * w[0], np.power(z, 2), z**3",
        "out = z * (w + 1)",
        "for i in range(50): z[i] = z[i] * w[i] + z[i] ** 2 * 0.1j",
    ],
)
def test_complex_products_round_as_numpys_do(matches_numpy, line, dtype):
    setup = f"z, w = np.random.default_rng(0).random((2, 80_000)).view(complex).astype('{dtype}')"
    matches_numpy(line, setup, target="numba")


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("state = (state >> 1) ^ 0xB400 if state & 1 else state >> 1", None),
        ("state = (~state << 3 | n) & 0xFFFFF ^ -n", None),
        ("state = -state >> n % 70 | -n << n % 5", None),
        ("state = state << 1 | 1", None),
        ("state = 1 << n", None),
        ("state >>= 9 - n", "ValueError"),
    ],
)
def test_the_bits_of_python_integers(matches_numpy, step, error):
    cell = f"for n in range(90):\n    {step}\n    out[n] = state % 1000"
    assert captured(cell, state=44257, out=np.zeros(90)).program.loop
    matches_numpy(cell, raises=error, state=44257, out=np.zeros(90))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("odd", [-np.nan, np.nan, -np.inf, -7.0, -0.0])
def test_the_largest_magnitude(matches_numpy, dtype, odd):
    u = np.zeros((3, 75), dtype)
    u[1, 40] = u[2, 74] = odd
    matches_numpy("whole, rows = np.abs(u).max(), np.abs(u).max(axis=1)", u=u)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [3, 4.0])
def test_small_powers_are_products(dtype, exponent):
    u = np.append(np.random.default_rng(0).normal(0, 5, 999), [-0.0, -np.inf, np.nan, 1e-30]).astype(dtype)
    report = stencil_nb.run(f"v = u**{exponent}", namespace := {"u": u}, "numba", strict=True)
    assert "power" not in report.source("numba")
    np.testing.assert_array_max_ulp(np.nan_to_num(namespace["v"]), np.nan_to_num(u**exponent), 3)
    assert np.array_equal(np.signbit(namespace["v"][:-2]), np.signbit(u[:-2] ** exponent))
