"""Stores that only the user reads are left to the final iteration."""

from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.defer_stores import defer_stores


def test_a_variable_that_no_statement_reads_is_stored_once():
    program = ahead_of("defer_stores", "for n in range(5): flux = 2 * u; v += flux")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            allocate flux: float64[8]
            over [8]: flux[i0] = (2.0 * u[i0])
            over [8]: v[i0] = (v[i0] + (2.0 * u[i0]))
        output n, flux
        """,
    )
    assert_listing(
        after(defer_stores, program),
        """
        loop n from start to stop by 1:
            allocate flux: float64[8]
            over [8] on the final iteration: flux[i0] = (2.0 * u[i0])
            over [8]: v[i0] = (v[i0] + (2.0 * u[i0]))
        output n, flux
        """,
    )


def test_a_variable_that_a_statement_reads_is_always_stored():
    program = ahead_of("defer_stores", "for n in range(5): flux = np.exp(u); v[1:] = flux[1:] - flux[:-1]")
    assert program.has_final_iteration
    assert_unchanged(defer_stores, program)


def test_nothing_is_deferred_where_the_data_decides_which_iteration_is_final():
    assert_unchanged(defer_stores, ahead_of("defer_stores", "while v[0] < 9: flux = 2 * u; v += u"))
