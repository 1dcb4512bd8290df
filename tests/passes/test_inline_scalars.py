"""Forward substitution of scalars."""

import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.inline_scalars import inline_scalars


def test_nameless_scalars_go_into_the_statement_that_uses_them():
    program = ahead_of("inline_scalars", "u[0] = 2 * u[1] + v[1]")
    assert_listing(
        program,
        """
        tmp = u[1]
        tmp_2 = (2.0 * tmp)
        tmp_3 = v[1]
        tmp_4 = (tmp_2 + tmp_3)
        over []: u[0] = tmp_4
        output
        """,
    )
    assert_listing(
        after(inline_scalars, program),
        """
        over []: u[0] = ((2.0 * u[1]) + v[1])
        output
        """,
    )


def test_a_load_does_not_pass_a_store_to_its_element():
    program = ahead_of("inline_scalars", "u[0], u[1] = u[1], u[0]")
    assert_listing(
        program,
        """
        tmp = u[1]
        tmp_2 = u[0]
        over []: u[0] = tmp
        over []: u[1] = tmp_2
        output
        """,
    )
    assert_listing(
        after(inline_scalars, program),
        """
        tmp = u[0]
        over []: u[0] = u[1]
        over []: u[1] = tmp
        output
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("x = u[1]; u[0] = x", id="a scalar with a name"),
        pytest.param("u[:] = v[1]", id="into an array statement"),
        pytest.param("u[0] = v[0] = w[1]", id="two uses"),
    ],
)
def test_what_is_not_inlined(cell):
    assert_unchanged(inline_scalars, ahead_of("inline_scalars", cell))
