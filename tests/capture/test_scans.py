"""Running totals, and counts by index."""

import pytest
from support.oracle import usable

SETUP = """
rng = np.random.default_rng(0)
x, u, cube = rng.random(37), rng.random((9, 13)), rng.random((4, 5, 6))
k, z = rng.integers(0, 12, 37), x + 1j * x[::-1]
"""
ONE_TARGET = pytest.mark.parametrize("target", ["numba"])
LINES = [
    "w = np.cumsum(x)",
    "w = u.cumsum(axis=1)",
    "w = np.bincount(k, x, 12)",
    "w = u.cumsum(0)",
    "w = u.T.cumsum()",
    "w = np.cumsum(u.T, 0), np.cumprod(u[::-1].T, -1), cube.transpose(1, 2, 0).cumsum(1)",
    "w = np.cumsum(x[::-1])[::-1], x[:1].cumsum(), u[:1].cumsum(0), u[:, :1].cumsum(0)",
    "w = np.cumsum(x > 0.5), k.astype('i1').cumprod(dtype='i1'), k.astype('u1').cumsum()",
    "w = x.astype('f').cumsum(), np.cumsum(x.astype('f'), dtype=float), np.cumsum(k, dtype='f'), z.cumsum()",
    "np.cumsum(x, out=x); np.cumsum(u[1:], axis=0, out=u[:-1])",
    "w = np.maximum.accumulate(x), np.minimum.accumulate(u, axis=1), np.subtract.accumulate(u)",
    "w = np.logical_or.accumulate(x > 0.9), np.bitwise_xor.accumulate(k), np.logical_and.accumulate(k)",
    "x[7] = np.nan; w = np.maximum.accumulate(x), np.fmin.accumulate(x)",
    "for i in range(9): u[i] = np.cumsum(u[i])",
    "w = np.bincount(k, minlength=15), np.bincount(k.astype('u1')[::2], weights=k[::2], minlength=12)",
    "w = np.bincount((12 * (u % 1)).astype(int).ravel(), u.astype('f').ravel(), minlength=12)",
]


def in_a_loop(line):
    return f"for n in range(3):\n    {line}\n    x += 0.25\n    u += 0.125\n"


@pytest.mark.parametrize("line", LINES)
def test_scans(matches_numpy, line):
    matches_numpy(in_a_loop(line), SETUP)


@ONE_TARGET
def test_scans_on_a_device(matches_numpy, device_target):
    matches_numpy(
        in_a_loop("s = x.cumsum(), u.cumsum(1), np.bincount(k, x, 12)"), SETUP, target=device_target
    )


@pytest.mark.parametrize("target", ["numba", "jax:cpu"])
def test_long_scans_are_calls_only_on_jax(matches_numpy, target):
    setup = SETUP + "x, u, k = rng.random(5000), rng.random((70, 80)).T, rng.integers(0, 12, 5000)"
    cell = in_a_loop("s = x.cumsum(), u.cumsum(1), np.bincount(k, x, 12)")
    report = matches_numpy(cell, setup, target=usable(target))
    assert ("np.bincount" in report.source("ir").replace("np.bincount(k, x, 12)", "")) == (target != "numba")


@pytest.mark.parametrize("line", ["w = np.cumprod(x * 1e30)", "w = np.cumprod(u * 1e60, axis=0)"])
def test_a_running_product_warns_of_overflow(matches_numpy, line):
    matches_numpy(in_a_loop(line), SETUP)


@ONE_TARGET
@pytest.mark.parametrize(
    ("line", "raises"),
    [
        ("k[3] = 11 + n; w = np.bincount(k, minlength=12)", None),
        ("k[3] = 1 - n; w = np.bincount(k, minlength=12)", "ValueError"),
        ("w = np.bincount(k)", None),
        ("w = np.bincount(x, minlength=3)", "TypeError"),
        ("w = np.bincount(k, u[0], minlength=12)", "ValueError"),
        ("w = np.cumsum(x[:0])", None),
        ("w = np.cumsum(u, 2)", "AxisError"),
        ("w = np.add.accumulate(u, None)", "ValueError"),
        ("w = np.bitwise_or.accumulate(x)", "TypeError"),
    ],
)
def test_corners_and_errors_are_numpys(on_reference, matches_numpy, line, raises):
    matches_numpy(in_a_loop(line), SETUP, strict=False, raises=raises)
