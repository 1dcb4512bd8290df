"""A scalar that only the user reads is stored in memory."""

import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.passes.lowering.spill_live_outs import spill_live_outs


def test_the_load_becomes_a_store_to_a_cell():
    program = optimised("for n in range(5): u += v; corner = u[7]")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            over [8]: u[i0] = (u[i0] + v[i0])
            corner = u[7]
        output n, corner
        """,
    )
    result = after(spill_live_outs, program)
    assert_listing(
        result,
        """
        loop n from start to stop by 1:
            over [8]: u[i0] = (u[i0] + v[i0])
            allocate last_corner: float64[]
            over []: last_corner[] = u[7]
        output n, corner
        """,
    )
    assert {scalar.name: cell.buffer.name for scalar, cell in result.spilled.items()} == {
        "corner": "last_corner"
    }


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("u += v; corner = u[7]", id="no loop"),
        pytest.param("for n in range(5): corner = u[7]; v += corner", id="a statement reads it"),
        pytest.param("for n in range(5): u += v; time = 2 * n", id="it reads no array"),
        pytest.param("for n in range(5):\n    if n: u += v; corner = u[7]", id="not on every iteration"),
    ],
)
def test_a_scalar_that_is_not_spilled(cell):
    assert_unchanged(spill_live_outs, optimised(cell))
