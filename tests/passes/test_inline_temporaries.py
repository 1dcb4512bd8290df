"""Forward substitution of arrays."""

import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries


def inlined(program):
    """The pass leaves the unused producers to the next one."""
    return after(eliminate_dead_code, after(inline_temporaries, program))


def test_a_chain_of_temporaries_becomes_one_expression():
    program = ahead_of("inline_temporaries", "w[:] = 2 * u + v")
    assert_listing(
        program,
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = (2.0 * u[i0])
        allocate tmp_2: float64[8]
        over [8]: tmp_2[i0] = (tmp[i0] + v[i0])
        over [8]: w[i0] = tmp_2[i0]
        output
        """,
    )
    assert_listing(
        inlined(program),
        """
        over [8]: w[i0] = ((2.0 * u[i0]) + v[i0])
        output
        """,
    )


def test_a_cheap_temporary_is_recomputed_at_each_shift():
    program = ahead_of("inline_temporaries", "d = np.diff(u * v)")
    assert_listing(
        program,
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = (u[i0] * v[i0])
        allocate d: float64[7]
        over [7]: d[i0] = (tmp[i0 + 1] - tmp[i0])
        output d
        """,
    )
    assert_listing(
        inlined(program),
        """
        allocate d: float64[7]
        over [7]: d[i0] = ((u[i0 + 1] * v[i0 + 1]) - (u[i0] * v[i0]))
        output d
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("d = np.diff(np.exp(u))", id="dear to compute twice"),
        pytest.param("grid[:] = u * v", id="recomputed for each row"),
        pytest.param("u[1:] = u[:-1] * 2", id="the update needs it anyway"),
        pytest.param("flux = u * v; w[:] = flux", id="the user keeps it"),
    ],
)
def test_a_temporary_that_stays(cell):
    assert_unchanged(inline_temporaries, ahead_of("inline_temporaries", cell))


def test_a_copy_stays_if_its_source_changes_before_its_use():
    program = ahead_of("inline_temporaries", "u[:], v[:] = v.copy(), u.copy()")
    assert_listing(
        program,
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = v[i0]
        allocate tmp_2: float64[8]
        over [8]: tmp_2[i0] = u[i0]
        over [8]: u[i0] = tmp[i0]
        over [8]: v[i0] = tmp_2[i0]
        output
        """,
    )
    assert_listing(
        inlined(program),
        """
        allocate tmp: float64[8]
        over [8]: tmp[i0] = u[i0]
        over [8]: u[i0] = v[i0]
        over [8]: v[i0] = tmp[i0]
        output
        """,
    )
