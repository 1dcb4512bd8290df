"""An array that is updated from its own neighbours takes turns with a back buffer."""

import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.lowering.double_buffering import double_buffer
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates


def rejoined(cell):
    return after(rejoin_updates, optimised(cell))


def test_the_update_its_edges_and_later_statements_go_to_the_back_buffer():
    program = rejoined("for n in range(5): u[1:-1] += u[2:]; v[:] = u")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            over [6]: u[i0 + 1] = (u[i0 + 1] + u[i0 + 2])
            over [8]: v[i0] = u[i0]
        output n
        """,
    )
    assert_listing(
        after(double_buffer, program, makes=(ir.Swap,)),
        """
        loop n from start to stop by 1:
            over [6]: u_spare[i0 + 1] = (u[i0 + 1] + u[i0 + 2])
            over [1]: u_spare[i0] = u[i0]
            over [1]: u_spare[i0 + 7] = u[i0 + 7]
            over [8]: v[i0] = u_spare[i0]
            swap u, u_spare
        output n
        """,
    )


def test_two_updates_end_where_they_began_and_need_no_swap():
    program = rejoined("for n in range(5): u[1:] += u[:-1]; u[:-1] -= u[1:]")
    assert_listing(
        after(double_buffer, program),
        """
        loop n from start to stop by 1:
            over [7]: u_spare[i0 + 1] = (u[i0 + 1] + u[i0])
            over [1]: u_spare[i0] = u[i0]
            over [7]: u[i0] = (u_spare[i0] - u_spare[i0 + 1])
            over [1]: u[i0 + 7] = u_spare[i0 + 7]
        output n
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("u[1:] += u[:-1]", id="no loop"),
        pytest.param("for n in range(5): u += v", id="no neighbours"),
        pytest.param("for n in range(5): u[1:4] += u[:3]", id="most of the array is edge"),
        pytest.param("for n in range(5): u[1:] += u[:-1]; u, v = v, u", id="the array has two names"),
    ],
)
def test_an_array_that_gets_no_back_buffer(cell):
    assert_unchanged(double_buffer, rejoined(cell))
