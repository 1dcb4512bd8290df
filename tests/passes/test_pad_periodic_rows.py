"""A periodic row that is read at many shifts is copied once, with ghost cells."""

import numpy as np
import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.passes.lowering.pad_periodic_rows import pad_periodic_rows

WIDE = "v[:] = np.roll(u, 2, -1) + np.roll(u, 1, -1) + np.roll(u, -1, -1) + np.roll(u, -2, -1)"


def test_only_the_copy_wraps():
    assert_listing(
        after(pad_periodic_rows, optimised(WIDE, u=np.ones((6, 8)), v=np.ones((6, 8)))),
        """
        allocate padded_u: float64[6, 12]
        over [6, 12]: padded_u[i0, i1] = u[i0, wrap(i1 - 2, 8)]
        over [6, 8]: v[i0, i1] = (((padded_u[i0, i1] + padded_u[i0, i1 + 1]) + padded_u[i0, i1 + 3]) + padded_u[i0, i1 + 4])
        output
        """,  # noqa: E501
    )


@pytest.mark.parametrize(
    ("cell", "shape"),
    [
        pytest.param("v[:] = np.roll(u, 1, 1) + np.roll(u, -1, 1)", (6, 8), id="few shifts"),
        pytest.param(WIDE, (8,), id="one row"),
        pytest.param(WIDE, (2, 5000), id="long rows"),
    ],
)
def test_what_is_not_padded(cell, shape):
    assert_unchanged(pad_periodic_rows, optimised(cell, u=np.ones(shape), v=np.ones(shape)))


@pytest.mark.parametrize("shape", [(40, 3), (40, 37), (30, 31, 20)])
@pytest.mark.parametrize("schedule", ["", "depth=2,tile=8,chunk=2", "depth=2,pair=on,split=1x2"])
def test_a_wide_stencil(shape, schedule, matches_numpy, eager_threads):
    cell = """
        for n in range(5):
            u += 0.01 * sum(np.roll(u, (k, j), (-1, -2)) for k in (-4, -1, 1, 2) for j in (0, 1))
    """
    matches_numpy(cell, u=np.random.default_rng(0).random(shape), schedule=schedule, threads=2)
