"""A copy or a constant goes only where the next store leaves it."""

import numpy as np
import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.passes.lowering.trim_fills import trim_fills

FIELDS = dict(zip("uv", map(np.copy, np.random.default_rng(0).random((2, 120, 100))), strict=True))


@pytest.fixture
def target():
    return "numba"


@pytest.fixture(autouse=True)
def every_array_is_large(monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.compile.passes.lowering.trim_fills.is_large", bool)


def test_only_the_edges_are_copied():
    assert_listing(
        after(trim_fills, optimised("w = u.copy(); w[1:-1, 2:] += v[2:, 2:]", **FIELDS)),
        """
        allocate w: float64[120, 100]
        over [100]: w[0, i0] = u[0, i0]
        over [100]: w[119, i0] = u[119, i0]
        over [118, 2]: w[i0 + 1, i1] = u[i0 + 1, i1]
        over [118, 98]: w[i0 + 1, i1 + 2] = (u[i0 + 1, i1 + 2] + v[i0 + 2, i1 + 2])
        output w
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("w = u.copy(); v += w[::-1]; w[1:] = v[1:]", id="it is read between"),
        pytest.param("w = u.copy(); u += 1; w[1:] += u[1:]", id="its source changes"),
        pytest.param("w = u.copy(); w[:9] = 0", id="little is overwritten"),
        pytest.param("w = u.copy(); w[::2] = 0", id="the store has gaps"),
        pytest.param("w = 1 / u; w[1:] = 0", id="the first store may warn"),
    ],
)
def test_it_stays_whole(cell):
    assert_unchanged(trim_fills, optimised(cell, **FIELDS))


@pytest.mark.parametrize("schedule", ["", "spare=off,pair=off,depth=3,tile=24,chunk=2"])
@pytest.mark.parametrize(
    "step",
    [
        "w = u.copy(); w[1:-1, 1:-1] = 0.5 * (u[2:, 2:] + u[:-2, :-2]); u = w",
        "d = np.zeros_like(u); d[1:-1, 1:] = u[2:, 1:] - u[:-2, :-1]; u += 0.1 * d; v[1:] -= d[:-1]",
        "a, b = u.copy(), v.copy(); a[1:] -= 0.1 * v[:-1]; b[:, :-1] += 0.1 * u[:, 1:]; u, v = a, b",
        "v[:] = u[3]; v[1:, 1:] *= u[:-1, :-1]; u[:] = v",
    ],
)
def test_the_result_is_numpys(step, schedule, matches_numpy, eager_threads):
    matches_numpy(f"for n in range(7): {step}", threads=3, schedule=schedule, **FIELDS)
