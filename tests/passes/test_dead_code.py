"""Dead code elimination."""

import pytest
from support.passes import after, assert_listing, assert_unchanged, captured

from stencil_nb.compile.passes.dead_code import eliminate_dead_code


def test_an_unused_temporary_goes_with_all_that_only_it_needs():
    program = captured("np.sqrt(v + w); u[:] = 0").program
    assert_listing(
        program,
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = (v[i0] + w[i0])
        allocate tmp_2: float64[8]
        over [8]: tmp_2[i0] = sqrt(tmp[i0])
        over [8]: u[i0] = 0.0
        output
        """,
    )
    result = after(eliminate_dead_code, program)
    assert_listing(
        result,
        """
        over [8]: u[i0] = 0.0
        output
        """,
    )
    assert [symbol.name for symbol in result.inputs] == ["u"]


def test_a_branch_goes_once_it_is_empty():
    program = captured("if u[0] > 0: np.sqrt(v)\nu[:] = 0").program
    assert_listing(
        program,
        """
        tmp = u[0]
        tmp_2 = (tmp > 0.0)
        tmp_3 = tmp_2
        if tmp_3:
            allocate tmp_4: float64[8]
            over [8]: tmp_4[i0] = sqrt(v[i0])
        over [8]: u[i0] = 0.0
        output
        """,
    )
    assert_listing(
        after(eliminate_dead_code, program),
        """
        over [8]: u[i0] = 0.0
        output
        """,
    )


def test_a_check_stays_though_the_value_that_it_guards_goes():
    program = captured("1 / float(u[0])").program
    assert_listing(
        program,
        """
        tmp = u[0]
        tmp_2 = tmp
        check bool(tmp_2)
        tmp_3 = (1.0 / tmp_2)
        output
        """,
    )
    assert_listing(
        after(eliminate_dead_code, program),
        """
        tmp = u[0]
        tmp_2 = tmp
        check bool(tmp_2)
        output
        """,
    )


@pytest.mark.parametrize("cell", ["u[:] = v", "seen = u + v", "for n in range(5): pass"])
def test_what_the_user_can_see_stays(cell):
    assert_unchanged(eliminate_dead_code, captured(cell).program)
