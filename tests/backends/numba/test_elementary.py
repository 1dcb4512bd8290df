"""The Numba back end's own exp, log, sin and their kin, against NumPy's in a wider type."""

import itertools
import math
import os
import platform
import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

import stencil_nb
from stencil_nb.compile.backends.numba.llvm.processor import host
from stencil_nb.compile.backends.numba.llvm.vector_math import FORMULAS, polynomials

# Otherwise NumPy would replay the special values, and the kernels would go untested.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = sorted(FORMULAS)
ULPS = dict.fromkeys(NAMES, 2) | {"tanh": 3}
WIDER = {"float32": np.float64, "float64": np.longdouble}
IS_FUSED = host().is_fused

each_function = pytest.mark.parametrize("name", NAMES)
each_type = pytest.mark.parametrize("dtype", list(WIDER))


def run(name, x, **options):
    namespace = {"np": np, "x": x, "y": np.empty_like(x)}
    report = stencil_nb.run(f"y[:] = np.{name}(x)", namespace, "numba", strict=True, **options)
    return namespace["y"], report


def compiled(name, x, **options):
    return run(name, x, **options)[0]


def nearest_to_quarter_turns(dtype):
    """For each exponent, the floats that continued fractions find closest to a multiple of pi / 2."""
    info, two_by_pi = np.finfo(dtype), 2 / polynomials.pi(1400)
    for power in range(-info.nmant, info.maxexp - info.nmant):
        rest, before, whole = int(two_by_pi * Fraction(2) ** (power + 256)) % 2**256, 0, 1
        divisor = 2**256
        while whole < 2 ** (info.nmant + 1):
            quotient, divisor, rest = divisor // rest, rest, divisor % rest
            before, whole = whole, quotient * whole + before
        yield math.ldexp(before, power)


def samples(dtype, count=50_000):
    """Every exponent, the range in common use, and the neighbours of each place where something changes."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    unsigned = f"uint{info.bits}"
    anywhere = rng.integers(0, np.array(np.inf, dtype).view(unsigned), 2 * count, unsigned).view(dtype)
    spans = [rng.uniform(0, top, count) for top in (0.5, 2, 20, 1.1 * np.log(info.max), 1.2 * info.maxexp)]
    spans.append(2 ** rng.uniform(0, 41, count))
    limits = np.array([info.max, info.tiny, info.smallest_subnormal], float)
    edges = [*limits[1:], *abs(np.log(limits)), *abs(np.log2(limits)), *abs(np.log(limits) + math.log(2))]
    edges += [abs(np.log(limits[2]) - math.log(2)), math.sqrt(0.5), math.sqrt(2)]
    edges += [*np.arange(1, 50) * math.log(2) / 4, *np.arange(1, 50) * math.pi / 4]
    edges += [*np.ldexp(1.0, np.arange(info.minexp, info.maxexp))]
    steps = np.arange(-1, 20).astype(unsigned)
    centres = np.array(edges, dtype).view(unsigned)[:, None]
    near = np.concatenate([centres + steps, np.maximum(centres, 20) - steps]).view(dtype).ravel()
    given = [2.0**17, 2.0**40, 0, np.inf, np.nan, info.max, 1e6, 1e22, *nearest_to_quarter_turns(dtype)]
    sizes = np.concatenate([anywhere, *spans, near, given], dtype=dtype)
    return np.concatenate([sizes, -sizes])


@pytest.fixture(scope="module")
def arguments():
    return {dtype: samples(dtype) for dtype in WIDER}


def worst_error(name, x, got):
    """In units of the last place. NaN, infinity and the sign must be right as well."""
    with np.errstate(all="ignore"):
        true = getattr(np, name)(x.astype(WIDER[x.dtype.name]))
        want = true.astype(x.dtype)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
    info = np.finfo(x.dtype)
    unit = np.ldexp(true.dtype.type(info.eps), np.frexp(np.maximum(abs(true[finite]), info.tiny))[1] - 1)
    return (abs(got[finite] - true[finite]) / unit).max(initial=0)


@each_type
@each_function
@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.sampled(2)
def test_accuracy_over_the_whole_range(name, dtype, fast_math, arguments):
    x = arguments[dtype]
    got = compiled(name, x, fast_math=fast_math)
    if name in ("sin", "cos") and dtype == "float64":
        # These go to the C library, which loses digits at the worst of them. So does NumPy.
        huge = np.isfinite(x) & (abs(x) > (2.0**40 if IS_FUSED else 0))
        np.testing.assert_array_equal(got[huge], list(map(getattr(math, name), x[huge])))
        x, got = x[~huge], got[~huge]
    is_reference_wider = np.finfo(WIDER[dtype]).eps < np.finfo(dtype).eps
    assert worst_error(name, x, got) <= ULPS[name] + (not is_reference_wider)


@pytest.mark.slow
@each_function
def test_every_float32_of_ordinary_size(name):
    fractions = np.linspace(1, 2, 2**23, endpoint=False, dtype=np.float32)
    for power, sign in itertools.product(range(-3, 3), (1, -1)):
        for x in np.split(sign * 2.0**power * fractions, 16):
            assert worst_error(name, x, compiled(name, x)) <= ULPS[name]


@each_type
@each_function
@pytest.mark.sampled(2)
def test_a_value_does_not_depend_on_its_place_or_on_fast_math(name, dtype, arguments):
    x = arguments[dtype][::50].copy()
    want = compiled(name, x)
    np.testing.assert_array_equal(compiled(name, x, fast_math=True), want)
    np.testing.assert_array_equal(compiled(name, x[3:].copy(), threads=3), want[3:])
    rows = np.resize(x, (len(x) // 24, 24))  # Of 19 elements, some are left to the scalar loop.
    np.testing.assert_array_equal(compiled(name, rows[:, :19]), np.resize(want, rows.shape)[:, :19])


@each_type
def test_values_that_are_exact(dtype):
    info = np.finfo(dtype)

    def check(name, x, want):
        x = np.resize(np.array(x, dtype), 4096)
        np.testing.assert_array_equal(compiled(name, x), np.resize(np.array(want, dtype), 4096), name)

    for name in ["exp", "exp2", "cos", "cosh"]:
        check(name, [0, -0.0, 1e-20, info.smallest_subnormal], 1)
    for name in ["sin", "sinh", "tanh", "expm1", "log1p"]:
        small = [0, 1e-20, -1e-30, info.tiny, -info.smallest_subnormal]
        check(name, small, small)
    check("log", 1, 0)
    check("tanh", [20, -50, info.max, -np.inf], [1, -1])
    check("expm1", [-40, -info.max], -1)
    check("exp", [-800, -info.max, -np.inf], 0)
    check("sin", [np.pi / 2, -np.pi / 2], [1, -1])
    check("cos", [np.pi, 2 * np.pi], [-1, 1])
    powers = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", powers, np.ldexp(1.0, powers))
    check("log2", np.ldexp(1.0, powers), powers)
    decades = range(-30, 31)
    check("log10", [float(f"1e{n}") for n in decades], decades)


@each_type
@pytest.mark.parametrize("name", ["sin", "cos", "tanh"])
def test_no_value_passes_one(name, dtype, arguments):
    assert np.nanmax(abs(compiled(name, arguments[dtype]))) == 1


def assembly(name, dtype):
    lines = run(name, np.ones(1000, dtype))[1].source("asm").splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith("#"))


def has_vector_products(code):
    return re.search(r"mulp[sd]\b|fmul\s+[vz]\d|fmul\.[24][sd]|xvmul[sd]p", code)


@each_type
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("sin", "cos")])
def test_the_loop_is_vectorised_and_calls_nothing(name, dtype):
    code = assembly(name, dtype)
    assert has_vector_products(code)
    assert not re.search(rf"\b_?({name}|fma)f?\b", code)


@each_type
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_the_loop_is_vectorised_for_ordinary_angles(name, dtype):
    if not IS_FUSED:
        pytest.skip("needs fused multiply-add")
    assert has_vector_products(assembly(name, dtype))


def test_a_single_value_equals_that_of_math(matches_numpy):
    cell = "for i in range(1, len(x)): x[i] = math.sin(x[i - 1] + i) + math.exp(-x[i - 1])"
    matches_numpy(cell, "import math", target="numba", x=np.ones(500))


@each_type
def test_fast_math_divides_by_a_scalar_through_its_reciprocal(dtype):
    x, divisor = np.random.default_rng(0).random((40, 101)).astype(dtype), np.dtype(dtype).type(0.37)
    assert (x / divisor != x * (1 / divisor)).any()
    for fast_math, want in [(False, x / divisor), (True, x * (1 / divisor))]:
        namespace = {"x": x, "divisor": divisor}
        stencil_nb.run("y = x / divisor", namespace, "numba", fast_math=fast_math, strict=True)
        np.testing.assert_array_equal(namespace["y"], want)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a processor that can do without FMA")
def test_without_fused_multiply_add():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not slow"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@each_type
def test_the_complex_exponential(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    special = [0.0, -0.0, 1, np.inf, -np.inf, np.nan, np.log(info.max) + 0.2, -np.log(info.max) - 9, 1e30]
    parts = np.concatenate([rng.uniform(-60, 60, (9999, 2)), list(itertools.product(special, special))])
    parts = rng.permutation(parts).astype(dtype)
    z, is_special = parts.view(np.result_type(dtype, 1j))[:, 0], ~(abs(parts) <= 60).all(axis=1)
    is_special &= ~((abs(parts[:, 0]) <= 60) & (abs(parts[:, 1]) < 1000))
    got, exact = compiled("exp", z), np.exp(z.astype(np.result_type(WIDER[dtype], 1j)))
    assert got[is_special].tobytes() == np.exp(z)[is_special].tobytes()
    for ours, true in ((got.real, exact.real), (got.imag, exact.imag)):
        ours, true = ours[~is_special], true[~is_special]
        assert (abs(ours - true) <= 4 * np.spacing(abs(true).astype(dtype))).all()
        assert (np.signbit(ours) == np.signbit(true)).all()
