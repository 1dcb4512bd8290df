"""Double buffering on the CPU, where the back buffer starts as a copy."""

import numpy as np
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.lowering.double_buffering_cpu import give_back_buffers


def test_steady_edges_are_not_copied():
    program = optimised("for n in range(5): u[1:-1] += u[2:]")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            allocate new_u: float64[6]
            over [6]: new_u[i0] = (u[i0 + 1] + u[i0 + 2])
            over [6]: u[i0 + 1] = new_u[i0]
        output n
        """,
    )
    assert_listing(
        after(give_back_buffers, program, makes=(ir.Swap,)),
        """
        loop n from start to stop by 1:
            over [6]: u_spare[i0 + 1] = (u[i0 + 1] + u[i0 + 2])
            swap u, u_spare
        output n
        """,
    )


def test_changing_edges_are():
    program = optimised("for n in range(5): u[1:-1] += u[2:]; u[0] += 1")
    assert_listing(
        after(give_back_buffers, program, makes=(ir.Swap,)),
        """
        loop n from start to stop by 1:
            over [6]: u_spare[i0 + 1] = (u[i0 + 1] + u[i0 + 2])
            over []: u_spare[0] = u[0]
            over []: u_spare[7] = u[7]
            over []: u_spare[0] = (u_spare[0] + 1.0)
            swap u, u_spare
        output n
        """,
    )


def test_an_array_with_gaps_in_memory_gets_no_back_buffer():
    assert_unchanged(give_back_buffers, optimised("for n in range(5): u[1:-1] += u[2:]", u=np.ones(16)[::2]))
