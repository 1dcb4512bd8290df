"""A statement that reads what it overwrites goes by way of a temporary."""

import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.self_overlap import separate_self_overlap


def test_a_shifted_update_is_computed_and_then_stored():
    program = ahead_of("separate_self_overlap", "u[1:] += u[:-1]")
    assert_listing(
        program,
        """
        over [7]: u[i0 + 1] = (u[i0 + 1] + u[i0])
        output
        """,
    )
    assert_listing(
        after(separate_self_overlap, program),
        """
        allocate new_u: float64[7]
        over [7]: new_u[i0] = (u[i0 + 1] + u[i0])
        over [7]: u[i0 + 1] = new_u[i0]
        output
        """,
    )


@pytest.mark.parametrize("cell", ["u += u", "u[:4] = u[4:]", "u[::2] = u[1::2]", "u[1:] = v[:-1]"])
def test_a_statement_whose_elements_are_independent_stays(cell):
    assert_unchanged(separate_self_overlap, ahead_of("separate_self_overlap", cell))
