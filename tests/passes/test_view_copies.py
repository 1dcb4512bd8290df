"""A copy that stands in for a view is declined if it costs far more than its iteration."""

import numpy as np
import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.errors import Decline
from stencil_nb.compile.passes.view_copies import require_cheap_view_copies


def reaching_the_pass(step, side=400):
    cell = f"for n in range(5): {step}"
    return ahead_of("require_cheap_view_copies", cell, grid=np.ones((side, side)))


def test_a_large_copy_for_one_element_is_declined():
    program = reaching_the_pass("u[0] = grid.ravel()[3]")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            allocate tmp: float64[160000]
            over [400, 400]: tmp[400*i0 + i1] = grid[i0, i1]
            tmp_2 = tmp[3]
            over []: u[0] = tmp_2
        output n
        """,
    )
    with pytest.raises(Decline, match="would be copied for a few elements"):
        after(require_cheap_view_copies, program)


def test_a_small_copy_is_let_through():
    assert_unchanged(require_cheap_view_copies, reaching_the_pass("u[0] = grid.ravel()[3]", side=40))


def test_so_is_a_copy_whose_iteration_does_as_much_anyway():
    assert_unchanged(require_cheap_view_copies, reaching_the_pass("grid += 1; u[0] = grid.ravel()[3]"))
