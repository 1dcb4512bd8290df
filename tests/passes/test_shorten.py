"""Statements on a selection get shorter versions, of which one is chosen at run time."""

import numpy as np
import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged, optimised, text_of

from stencil_nb.compile.passes.shorten import shorten_selections, without_short_cuts

SUM_OF_A_SLICE = "for n in range(5): u[0] = long[:n].sum()"


def test_a_slice_of_changing_length_gets_a_version_for_each_power_of_four():
    program = ahead_of("shorten_selections", SUM_OF_A_SLICE, long=np.ones(4000))
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            slice_start = 0
            count = maximum((minimum(n, size) - slice_start), 0)
            tmp = reduce add over [4000]: where(((i0) < count), long[i0], 0.0)
            over []: u[0] = tmp
        output n
        """,
    )
    assert_listing(
        after(shorten_selections, program),
        """
        loop n from start to stop by 1:
            slice_start = 0
            count = maximum((minimum(n, size) - slice_start), 0)
            if (count <= 256):
                tmp = reduce add over [256]: where(((i0) < count), long[i0], 0.0)
            else:
                if (count <= 1024):
                    tmp = reduce add over [1024]: where(((i0) < count), long[i0], 0.0)
                else:
                    tmp = reduce add over [4000]: where(((i0) < count), long[i0], 0.0)
            over []: u[0] = tmp
        output n
        """,
    )


def test_the_rows_of_a_mask_are_listed_if_they_are_few():
    variables = {"rows": np.ones((8, 1000)), "mask": np.ones(8, bool)}
    program = ahead_of("shorten_selections", "rows[mask] = 0", **variables)
    assert_listing(
        program,
        """
        allocate tmp: bool[8]
        over [8]: tmp[i0] = mask[i0]
        over [8, 1000]: rows[i0, i1] = where(mask[i0], 0.0, rows[i0, i1])
        output
        """,
    )
    assert_listing(
        after(shorten_selections, program),
        """
        allocate tmp: bool[8]
        over [8]: tmp[i0] = mask[i0]
        chosen = reduce add over [8]: int64(tmp[i0])
        if (chosen <= 4):
            allocate rows_2: int64[8]
            none = 0
            loop row from 0 to (8) by 1:
                found_before is none at first, then found
                at_2 = row
                slot = where(tmp[at_2], found_before, (-row + found_before + 7))
                over []: rows_2[slot] = at_2
                found = (found_before + int64(tmp[at_2]))
            over [4, 1000]: rows[rows_2[i0], i1] = where(mask[rows_2[i0]], 0.0, rows[rows_2[i0], i1])
        else:
            over [8, 1000]: rows[i0, i1] = where(mask[i0], 0.0, rows[i0, i1])
        output
        """,
    )


def test_ranks_get_the_whole_statement_back():
    program = ahead_of("shorten_selections", SUM_OF_A_SLICE, long=np.ones(4000))
    assert text_of(after(without_short_cuts, after(shorten_selections, program))) == text_of(program)


def test_a_branch_of_the_users_is_no_short_cut():
    assert_unchanged(without_short_cuts, optimised("if u[0]: v[:] = 0"))


@pytest.mark.parametrize(
    ("cell", "length"),
    [
        pytest.param(SUM_OF_A_SLICE, 100, id="a short array"),
        pytest.param(SUM_OF_A_SLICE + "; long += 1", 4000, id="the iteration does as much anyway"),
    ],
)
def test_a_statement_that_stays_whole(cell, length):
    program = ahead_of("shorten_selections", cell, long=np.ones(length))
    assert text_of(after(shorten_selections, program)) == text_of(program)
