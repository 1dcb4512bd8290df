"""Compare a formula's bits on JAX with NumPy's."""

import textwrap

import numpy as np

import stencil_nb

CONTRACTIONS = [
    "a * b + c",
    "c - a * b",
    "-(a * b) + c",
    "a * b - b * c",
    "np.sqrt(a**2 - b**2)",
    "np.square(a) + s",
    "a + (s * a[5, 5] - b[5, 5])",
    "np.where(a > b, a * b, b * c) + c",
    "a / 4 + b",
]


def operands(dtype, rows=12):
    """The first rows meet zeros, infinities, NaN and overflow with each other."""
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(dtype).max / 40, -1]
    a, b, c = rng.uniform(0.1, 9, (3, rows, 49)).astype(dtype)
    a[0], b[0] = np.repeat(special, 7), np.tile(special, 7)
    a[1, :7], b[2] = special, a[2]
    return {"a": a, "b": b, "c": c, "s": 49.0, "t": 0.3}


def assert_same_bits(got, want, formula):
    got = np.asarray(got)
    assert got.dtype == want.dtype, formula
    np.testing.assert_array_equal(got, want, err_msg=formula)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all(), f"the sign of zero from {formula}"


def in_numpy(formula, variables):
    with np.errstate(all="ignore"):
        return eval(formula, {"np": np, **variables})


def on_jax(cell, variables, **options):
    namespace = {"np": np, **variables}
    with np.errstate(all="ignore"):
        report = stencil_nb.run(textwrap.dedent(cell), namespace, "jax:cpu", strict=True, **options)
    assert report.kernels
    return namespace | {"report": report}


def check_formulas(formulas, variables):
    got = on_jax("\n".join(f"r{k} = {formula}" for k, formula in enumerate(formulas)), variables)
    for k, formula in enumerate(formulas):
        assert_same_bits(got[f"r{k}"], in_numpy(formula, variables), formula)
    return got["report"]
