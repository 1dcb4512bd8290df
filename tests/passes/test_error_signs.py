"""Integer errors, and work that nothing uses, are made to leave a sign that the host can warn of."""

import numpy as np
import pytest
from support.passes import after, assert_listing, assert_unchanged, captured

from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.instrument.error_signs import (
    check_integers,
    keep_unused_work,
    tally_integer_errors,
)


def test_an_integer_division_is_checked_and_the_check_becomes_a_count():
    program = captured("q = 8 // at").program
    assert_listing(
        program,
        """
        allocate q: int64[8]
        over [8]: q[i0] = floor_divide(8, at[i0])
        output q
        """,
    )
    checked = after(check_integers, program, ())
    assert_listing(
        checked,
        """
        allocate q: int64[8]
        nonzero = reduce bitwise_and over [8]: bool(at[i0])
        check nonzero
        over [8]: q[i0] = floor_divide(8, at[i0])
        output q
        """,
    )
    tallied = after(tally_integer_errors, checked)
    assert_listing(
        tallied,
        """
        allocate q: int64[8]
        nonzero = reduce bitwise_and over [8]: bool(at[i0])
        integer_errors = (integer_errors + int64(logical_not(nonzero)))
        over [8]: q[i0] = floor_divide(8, at[i0])
        output q, integer_errors
        """,
    )
    assert list(tallied.tallies) == [FloatError.DIVIDE]


def test_arithmetic_on_numpys_integer_scalars_is_checked_for_overflow():
    capture = captured("c = k[0] + k[1]", k=np.ones(2, np.int8))
    checked = after(check_integers, capture.program, capture.numpy_scalars)
    assert_listing(
        checked,
        """
        tmp = k[0]
        tmp_2 = k[1]
        check (((float64(tmp) + float64(tmp_2)) >= -128.0) & ((float64(tmp) + float64(tmp_2)) < 128.0))
        c = (tmp + tmp_2)
        output c
        """,
    )
    assert list(after(tally_integer_errors, checked).tallies) == [FloatError.OVERFLOW]


@pytest.mark.parametrize("cell", ["q = at // 2", "q = at + at", "q = u // v", "q = int(u[0]) * int(u[1])"])
def test_what_numpy_never_warns_of_for_integers_is_not_checked(cell):
    capture = captured(cell)
    assert_unchanged(check_integers, capture.program, capture.numpy_scalars)


def test_a_check_that_hands_over_to_python_is_not_counted():
    program = captured("q = u[at]").program
    assert walk.has_checks(program.body)
    assert_unchanged(tally_integer_errors, program)


def test_unused_work_becomes_an_output():
    program = captured("u[0] = (v / w)[0]").program
    assert_listing(
        program,
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = (v[i0] / w[i0])
        tmp_2 = tmp[0]
        over []: u[0] = tmp_2
        output
        """,
    )
    assert_listing(
        after(keep_unused_work, program),
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = (v[i0] / w[i0])
        tmp_2 = tmp[0]
        over []: u[0] = tmp_2
        output tmp
        """,
    )


def test_work_that_is_all_used_does_not():
    assert not after(keep_unused_work, captured("u[:] = v / w").program).outputs
