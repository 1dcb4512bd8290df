"""A scatter gives NumPy's result on many threads."""

import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.lowering.ordered_scatters import order_scatters


def test_only_the_latest_store_to_an_element_is_made():
    program = optimised("u[at] = v")
    assert_listing(
        program,
        """
        in_range = reduce bitwise_and over [8]: ((at[i0] >= size) & (at[i0] < size_2))
        check in_range
        over [8]: u[at[i0]] = v[i0]
        output
        """,
    )
    assert_listing(
        after(order_scatters, program, makes=(ir.AtomicMax, ir.AssignIf)),
        """
        in_range = reduce bitwise_and over [8]: ((at[i0] >= size) & (at[i0] < size_2))
        check in_range
        allocate turns: int64[8]
        over [8]: turns[at[i0]] = 0
        over [8]: raise turns[at[i0]] to (i0)
        over [8] where (turns[at[i0]] == (i0)): u[at[i0]] = v[i0]
        output
        """,
    )


@pytest.mark.parametrize("cell", ["u[:] = v[at]", "u[at[0]] = 1", "u[::2] = 1"])
def test_a_store_that_names_no_element_twice_stays(cell):
    assert_unchanged(order_scatters, optimised(cell))
