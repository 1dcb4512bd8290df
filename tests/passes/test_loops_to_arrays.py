"""Loop distribution and scalar expansion. `test_index_loops.py` runs such loops against NumPy."""

import textwrap

import numpy as np
import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.loops_to_arrays import loops_to_arrays


def in_a_time_loop(cell, **variables):
    """The outermost loop is never distributed: the host has to be able to stop it."""
    return ahead_of("loops_to_arrays", "for _ in range(5):\n" + textwrap.indent(cell, "    "), **variables)


def test_the_counter_becomes_an_axis_and_each_scalar_an_array():
    program = in_a_time_loop("for i in range(1, 8): v[i] = u[i - 1]")
    assert_listing(
        program,
        """
        loop iteration from start to stop_2 by 1:
            loop i from 1 to stop by 1:
                tmp = u[i - 1]
                over []: v[i] = tmp
        output iteration, i
        """,
    )
    assert_listing(
        after(loops_to_arrays, program),
        """
        loop iteration from start to stop_2 by 1:
            i = (7)
            allocate tmp: float64[7]
            over [7]: tmp[i0] = u[i0]
            over [7]: v[i0 + 1] = tmp[i0]
        output iteration, i
        """,
    )


def test_a_branch_becomes_where():
    program = in_a_time_loop("for i in range(8):\n    if u[i]: v[i] = 0")
    assert_listing(
        program,
        """
        loop iteration from start to stop_2 by 1:
            loop i from 0 to stop by 1:
                tmp = u[i]
                tmp_2 = bool(tmp)
                if tmp_2:
                    over []: v[i] = 0.0
        output iteration, i
        """,
    )
    assert_listing(
        after(loops_to_arrays, program),
        """
        loop iteration from start to stop_2 by 1:
            i = (7)
            allocate tmp: float64[8]
            over [8]: tmp[i0] = u[i0]
            allocate tmp_2: bool[8]
            over [8]: tmp_2[i0] = bool(tmp[i0])
            allocate taken: bool[8]
            over [8]: taken[i0] = tmp_2[i0]
            over [8]: v[i0] = where(taken[i0], 0.0, v[i0])
        output iteration, i
        """,
    )


def test_a_sweep_inside_stays_a_loop_over_whole_rows():
    program = in_a_time_loop("for j in range(8):\n    for i in range(1, 6): grid[i, j] = grid[i - 1, j]")
    assert_listing(
        program,
        """
        loop iteration from start to stop_3 by 1:
            loop j from 0 to stop by 1:
                loop i from 1 to stop_2 by 1:
                    tmp = grid[i - 1, j]
                    over []: grid[i, j] = tmp
        output iteration, j, i
        """,
    )
    assert_listing(
        after(loops_to_arrays, program),
        """
        loop iteration from start to stop_3 by 1:
            j = (7)
            loop i from 1 to stop_2 by 1:
                allocate tmp: float64[8]
                over [8]: tmp[i0] = grid[i - 1, i0]
                over [8]: grid[i, i0] = tmp[i0]
        output iteration, j, i
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("for i in range(1, 8): u[i] = u[i - 1]", id="reads an earlier iteration's store"),
        pytest.param("for i in range(8): total += u[i]", id="carries a scalar"),
        pytest.param("for i in range(8): u[at[i]] += 1", id="two iterations may update one element"),
        pytest.param("for i in range(8):\n    if u[i]: break\n    v[i] = 0", id="may end early"),
    ],
)
def test_a_loop_that_keeps_its_order(cell):
    assert_unchanged(loops_to_arrays, in_a_time_loop(cell, total=np.float64(0)))
