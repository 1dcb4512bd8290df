"""An update that goes by way of a temporary becomes one statement again."""

import pytest
from support.passes import after, assert_listing, assert_unchanged, optimised

from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates


def test_the_temporary_of_an_update_in_place_goes():
    program = optimised("u[1:] += u[:-1]")
    assert_listing(
        program,
        """
        allocate new_u: float64[7]
        over [7]: new_u[i0] = (u[i0 + 1] + u[i0])
        over [7]: u[i0 + 1] = new_u[i0]
        output
        """,
    )
    assert_listing(
        after(rejoin_updates, program),
        """
        over [7]: u[i0 + 1] = (u[i0 + 1] + u[i0])
        output
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("t = 2 * u[:-1]; u[1:] = t", id="the user keeps it"),
        pytest.param("v[1:] = np.diff(np.exp(u))", id="read at two shifts"),
        pytest.param("grid[:] = np.exp(u)", id="read once for each row"),
    ],
)
def test_a_temporary_that_stays(cell):
    program = optimised(cell)
    assert walk.allocated(program.body)
    assert_unchanged(rejoin_updates, program)
