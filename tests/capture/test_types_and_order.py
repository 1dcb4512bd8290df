"""The types of scalars, and the memory order of results."""

import itertools
import warnings

import numpy as np
import pytest
from support.oracle import assert_matches, prepare

OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!="]
PYTHON = ["bool", "int", "float", "complex"]
NUMPY = [f"np.{np.dtype(code).name}" for code in "?bhilBHILfdFD"]


def pairs():
    for left, right in itertools.product(PYTHON + NUMPY, repeat=2):
        is_quick = left in PYTHON and right == "np.float64"
        yield pytest.param(left, right, marks=[pytest.mark.slow] * (not is_quick))


def at_run_time(kind, name):
    """Source for a number of this type that compiled code computes."""
    return {"bool": "n > 0", "int": "n + 1", "float": "n + 0.5", "complex": "n + 1.5j"}.get(
        kind, f"{name}[n]"
    )


@pytest.mark.parametrize(("left", "right"), list(pairs()))
def test_every_operator_on_two_scalars(on_reference, left, right):
    setup = f"a, b, w = np.array([1, 3], {left}), np.array([1, 2], {right}), np.zeros(2)"
    setup += f"; p, q = {left}(3), {right}(2)"
    one, other = f"({at_run_time(left, 'a')})", f"({at_run_time(right, 'b')})"
    lines = []
    for op, (x, y) in itertools.product(OPERATORS, [(one, other), ("p", other), (one, "q")]):
        try:
            with warnings.catch_warnings(action="ignore"):
                eval(f"{x} {op} {y}", prepare(setup, __file__, n=1))
        except TypeError:
            continue
        lines.append(f"for n in range(1, 2): w += 1; r{len(lines)} = {x} {op} {y}")
    assert_matches("\n".join(lines), lambda: prepare(setup), rtol=1e-6)


@pytest.mark.parametrize(
    "factor", ["1 - 1j * s[n]", "1j / s[n]", "1j + max(0, s[n])", "s[n] * 1j", "1j == s[n]"]
)
def test_a_python_complex_takes_a_numpy_float_in_one_kernel(on_reference, factor):
    cell = f"for n in range(3):\n    z = z * ({factor})"
    report = assert_matches(cell, lambda: prepare("z, s = np.ones(9, 'F'), np.arange(1.0, 4)"), rtol=1e-6)
    assert "loop " in report.source("ir")


LARGE = """
import types
a, b = np.random.default_rng(0).random((2, N, N))
f, k, mask, idx = a.astype("f"), (a * 9).astype(int) + 1, b[0] > 0.1, np.arange(N)[::-1].copy()
o = types.SimpleNamespace()
def doubled(x):
    result = x * 2
    return result
def remembered(x):
    o.last = x * 2
    return o.last
def added(x, y):
    return x + y
"""
ELISIONS = """
    a.T * 2 + b; b + a.T * 2; a.T * 2 - b; b - a.T * 2; a.T * 2 * b; a.T * 2 / b; b / (a.T * 2)
    a.T * 2 // b; a.T * 2 % b; (a.T * 2) ** b; a.T * 2 > b; b * 2 + a.T * 2; a.T * 2 + b * 2; -a.T + b
    abs(a.T) + b; k.T * 2 & k; k | k.T * 2; k.T * 2 ^ k; k.T * 2 << k; k >> k.T * 2; k.T * 2 / k
    k.T * 2 + b; a.T * 2 + k; f.T * 2 + b; a.T * 2 + f; (a.T > 0.5) & (b > 0.5); a.T * 2 + b[0]
    np.add(a.T * 2, b); (a * 2).T + b; np.sqrt(a.T) + b; doubled(a.T) + b; remembered(a.T) + b
    added(a.T * 2, b); t + b; (t, b)[0] + b; (a.T * 2, b)[0] + b; (a.T * 2 if n else a.T * 3) + b
    a.T * 2 + b + b; sum([a.T, b]); np.copy(a.T) + b; a[:, idx] + b; a.T[idx] + b.T; np.roll(a.T, 1, 0) + b
    np.where(a.T > 0.5, a.T, 0) + b; a.T.clip(0, 1) + b; np.zeros_like(a.T) + b; a.T.astype(float) + b
    np.diff(a.T) + b[:, 1:]; np.pad(a.T[2:, 2:], 1) + b; np.concatenate([a.T[:9], a.T[9:]]) + b
    np.gradient(a.T, axis=0) + b; np.einsum("ij,ij->ji", a, b) + b; np.round(a.T) + b
    np.stack([a.T, a.T]) + np.stack([b, b]); np.array(a.T) + b
"""


def listed(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


@pytest.mark.parametrize("value", listed(ELISIONS))
def test_a_large_temporary_lends_its_order(on_reference, value):
    cell = f"for n in range(1):\n    t = a.T * 2\n    w = {value}"
    assert_matches(cell, lambda: prepare(LARGE, N=182), rtol=1e-12)


@pytest.mark.parametrize("value", ["np.sort(a).T * 2 + b", "b * np.asfortranarray(a)"])
def test_in_a_statement_that_python_takes_apart(on_reference, value):
    assert_matches(f"w = {value}", lambda: prepare(LARGE, N=182), strict=False)


def test_a_small_temporary_does_not(on_reference):
    assert_matches("for n in range(1): w = a.T * 2 + b", lambda: prepare(LARGE, N=181))


SELECTIONS = """
    x[m]; x[:, m]; x[:, :, m]; x[m2]; x[:, m2]; x[:, m] * 2; x[:, m].copy(); x[:, m].astype("f"); x[1, :, m]
    x[:, m] + y[:, m]; x[:, 1, m]; x[m][:, i]; x[m2][:, i]; x[m][:, i2]; x[None, m]; x[: n + 2] * 2
    x[:, : n + 2].copy(); x[: n + 2] + y[: n + 2]; x[i]; x[:, i]; x[:, :, i]; x[i, :, i]; x[:, i, i]
    x[i, i]; x[i2]; x[:, i2]; x[i2.T]; x[:, i2.T]; x[i2.T, i2.T, i2.T]; x[1, :, i]; x[:, 1, i]; x[None, i]
    x[::-1, i]; x[i2.T, 1, 2]
"""


@pytest.mark.parametrize("value", listed(SELECTIONS))
def test_the_order_of_what_is_selected(on_reference, value):
    for axes in itertools.permutations(range(3)):
        setup = f"""
y = np.arange(125.0).reshape(5, 5, 5)
x, m, m2 = y.copy().transpose{axes}, y[0, 0] != 1, y[0] % 3 > 0
i, i2 = np.array([3, 0, 1]), np.array([[0, 1, 2], [4, 3, 1]])"""
        assert_matches(f"for n in range(2): w = {value}", lambda: prepare(setup), strict=False)  # noqa: B023
