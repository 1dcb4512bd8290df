"""Each component of an array becomes an array of its own."""

import numpy as np
import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.passes.lowering.split_components import split_components

ARRAYS = {"f": np.ones((200, 2)), "g": np.ones((2, 200)), "thin": np.ones((3, 200))}


def test_interleaved_components_are_read_once_and_stored_once():
    program = optimised("for n in range(3): f *= 2; s = f[:, 0] + f[:, 1]; f /= s[:, None]", **ARRAYS)
    assert_listing(
        after(split_components, program),
        """
        loop n from start to stop by 1:
            allocate f_0: float64[200]
            over [200]: f_0[i0] = (f[i0, 0] * 2.0)
            allocate f_1: float64[200]
            over [200]: f_1[i0] = (f[i0, 1] * 2.0)
            allocate s: float64[200]
            over [200] on the final iteration: s[i0] = (f_0[i0] + f_1[i0])
            over [200]: f[i0, 0] = (f_0[i0] / (f_0[i0] + f_1[i0]))
            over [200]: f[i0, 1] = (f_1[i0] / (f_0[i0] + f_1[i0]))
        output n, s
        """,
    )


def test_a_temporary_is_put_together_only_for_the_user():
    program = optimised("for n in range(3): t = np.stack([g[1] + 1, g[0] * 2]); g -= t", **ARRAYS)
    assert_listing(
        after(split_components, program),
        """
        loop n from start to stop by 1:
            allocate t: float64[2, 200]
            over [200] on the final iteration: t[0, i0] = (g[1, i0] + 1.0)
            allocate t_1: float64[200]
            over [200]: t_1[i0] = (g[0, i0] * 2.0)
            over [200] on the final iteration: t[1, i0] = t_1[i0]
            over [200]: g[0, i0] = (g[0, i0] - (g[1, i0] + 1.0))
            over [200]: g[1, i0] = (g[1, i0] - t_1[i0])
        output n, t
        """,
    )


def test_no_loop_runs_along_a_very_short_axis():
    program = after(split_components, optimised("f[1:] += 1", **ARRAYS))
    assert [statement.shape for statement in program.body] == [(199,), (199,)]


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("g *= 2; g[0] += 1", id="not every plane is taken"),
        pytest.param("thin[0] = thin[1] + thin[2]; s = thin[1:] - thin[:-1]", id="the axis is shifted"),
        pytest.param("grid[0] = grid.sum(axis=0); grid *= 2", id="the planes are small"),
    ],
)
def test_what_is_not_split(cell):
    assert_unchanged(split_components, optimised(cell, **ARRAYS))


def test_nothing_is_copied_back_over_another_threads_writes():
    assert_unchanged(split_components, optimised("f[0] = 1; f *= f.sum(axis=1)[:, None]", **ARRAYS), True)
