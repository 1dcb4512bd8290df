"""On JAX, plain arithmetic gives NumPy's very bits. Each formula here is one that XLA would rewrite."""

import random

import numpy as np
import pytest
from support.formulas import CONTRACTIONS, assert_same_bits, check_formulas, in_numpy, on_jax, operands
from support.oracle import forget_sites, prepare

import stencil_nb

jax = pytest.importorskip("jax")
enable_x64 = pytest.importorskip("stencil_nb.compile.backends.xla.run.devices").enable_x64

SIMPLIFICATIONS = [
    "a / 49",
    "a / s",
    "a / b[5]",
    "a / b[:, 5:6]",
    "a / b / c",
    "a / (b / c)",
    "a * (1 / b)",
    "a * b**-1",
    "s / np.full_like(a, t)",
    "np.full_like(a, s) / b[5]",
    "np.full_like(a, s) // b[5]",
    "1 / np.sqrt(a)",
    "a / np.sqrt(b)",
    "np.sqrt(a * a)",
    "np.sqrt(a) * np.sqrt(a)",
    "a + 1 + 2",
    "3 - a + 7",
    "a + s + t",
    "a + b + c",
    "a * 3 * 7",
    "a * s * t",
    "a * s * 3",
    "(a * 3) * (b * 7)",
    "a * 2 + b * 2",
    "a + np.ones_like(a) + np.full(a.shape, 3).astype(a.dtype)",
    "a + 0",
    "0 - a",
    "a + -0.0",
    "a + np.zeros_like(a)",
    "a * 0",
    "a - a",
    "a / a",
    "a * (b > c)",
    "a.astype(np.float32).astype(np.float64)",
    "a.astype(np.float64) * b + c",
]
FORMULAS = [*CONTRACTIONS, *SIMPLIFICATIONS]


@pytest.fixture
def target():
    return "jax:cpu"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_formulas(dtype):
    check_formulas(FORMULAS, operands(dtype))


@pytest.mark.parametrize(
    "transform", ["jit", *(pytest.param(name, marks=pytest.mark.slow) for name in ("none", "vmap"))]
)
def test_formulas_in_to_jax(transform):
    function = stencil_nb.to_jax(prepare(f"def f(a, b, c, s, t): return {', '.join(FORMULAS)}")["f"])
    variables = operands(np.float64)
    a, *others = variables.values()
    with enable_x64(True):
        if transform == "vmap":
            batched = jax.vmap(function, (0, None, None, None, None))
            results = [result[1] for result in jax.jit(batched)(np.stack([a + 1, a]), *others)]
        else:  # What `jit` closes over is a constant to XLA.
            results = (
                jax.jit(lambda a: function(a, *others))(a) if transform == "jit" else function(a, *others)
            )
    for formula, result in zip(FORMULAS, results, strict=True):
        assert_same_bits(result, in_numpy(formula, variables), formula)


def drawn_formula(draw, depth):
    if not depth:
        arrays = ["a", "b", "c", "b[5]", "c[:, 5:6]", "np.full_like(a, s)", "np.ones_like(a)", "(a > b)"]
        return draw.choice([*arrays, "a", "b", "s", "t", "c[5, 5]", "3", "2", "1", "0"])
    x, y = (drawn_formula(draw, draw.randrange(depth)) for _ in range(2))
    sums = [f"({x} * a {sign} {y})" for sign in "+-"] + [f"(b {sign} {x} - {y})" for sign in "+-"]
    others = [f"(a * {x} / {y})", f"({x} / (c * {y}))", f"(b / {x} * {y})", f"np.sqrt(abs(c * {x}))"]
    others += [f"(a + {x}) ** 2", f"np.maximum(a * {x}, {y})", f"np.where(a > c, b * {x}, {y})"]
    return draw.choice([*sums, *others, f"(c * {x}).astype(np.float32).astype(a.dtype)"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_drawn_formulas(seed):
    draw, variables = random.Random(seed), operands(np.float64)
    variables |= {name: variables[name][3:] for name in "abc"}  # Overflow would lead to subnormals.
    formulas = [drawn_formula(draw, 4) for _ in range(40)]
    check_formulas(formulas, variables)
    function = stencil_nb.to_jax(prepare(f"def f(a, b, c, s, t): return {', '.join(formulas)}")["f"])
    a, *others = variables.values()
    with enable_x64(True):
        results = jax.jit(lambda a: function(a, *others))(a)
    for formula, result in zip(formulas, results, strict=True):
        assert_same_bits(result, in_numpy(formula, variables), formula)


@pytest.mark.parametrize("barriers", ["on", "off"])
def test_across_statements_and_iterations(matches_numpy, barriers, monkeypatch, fresh_sites):
    monkeypatch.setenv("STENCIL_NB_XLA", f"barriers={barriers}")
    cell = """
        time, offset = 0.0, 1
        for n in range(5):
            flux[:] = a * b
            a[1:] += flux[:-1] - flux[1:]
            time = time * s + n * t
            scale[:] = 3
            b[:] = (b + offset + scale) / scale - time * t
            a, b = b / 7, a / s
        """
    arrays = dict(zip(["a", "b", "flux", "scale"], np.random.default_rng(0).random((4, 99)), strict=True))
    matches_numpy(cell, s=1.1, t=0.3, **arrays)


def test_functions_and_complex_products_are_rounded_before_they_are_used():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(1, 9, 99), [1e-20, 800])
    cell = """
        lost, overflows = np.log(np.exp(x)), np.exp(x) * np.exp(-x)
        residues = np.exp(x / 99) - np.exp(y / 99), np.abs(z) - np.abs(w), z * x - w * y, z * z - w * w
        """
    z = x + 1j * rng.random(101)
    got = on_jax(cell, {"x": x, "y": x.copy(), "z": z, "w": z.copy()})
    assert got["lost"][-2:].tolist() == [0, np.inf]
    assert np.isnan(got["overflows"][-1])
    assert not np.any(got["residues"])


def test_the_derivatives_of_a_quotient():
    function = stencil_nb.to_jax(prepare("def f(x): return (x[:2] / x[2]).sum()")["f"])
    x = np.array([3, 5, 2], np.float32)
    assert jax.grad(function)(x).tolist() == [0.5, 0.5, -2]
    assert jax.hessian(function)(x).tolist() == [[0, 0, -0.25], [0, 0, -0.25], [-0.25, -0.25, 2]]


def test_fast_math_leaves_xla_free():
    got = on_jax(
        "y = a / b / c", {"a": np.ones(9), "b": np.full(9, 3.0), "c": np.full(9, 11.0)}, fast_math=True
    )
    assert got["y"][0] == 1 / (3 * 11) != 1 / 3 / 11


def test_check_sees_a_difference_in_the_last_place(monkeypatch, fresh_sites):
    def checked():
        namespace = {"a": np.random.default_rng(0).random(999)}
        return stencil_nb.run("for _ in range(3): a -= a * a", namespace, "jax:cpu", check=True)

    assert (checked().checked, checked().difference) == (3, None)
    monkeypatch.setattr(
        "stencil_nb.compile.backends.xla.codegen.expressions.must_be_hidden", lambda op: False
    )
    forget_sites()
    assert checked().difference


def test_only_subnormal_numbers_are_lost():
    """This is the limit that docs/jax.md states. If it fails, XLA has changed, and the limit can go."""
    tiny = np.finfo(float).tiny
    got = on_jax("y = x / 2\ncopy = x[::-1].copy()", {"x": np.array([2 * tiny, tiny, tiny / 2])})
    assert got["y"].tolist() == [tiny, 0, 0]
    assert got["copy"].tolist() == [tiny / 2, tiny, 2 * tiny]
