"""Loop interchange, so that the innermost axis runs along memory."""

from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.axis_order import order_axes


def test_axes_follow_the_memory_of_the_target():
    program = ahead_of("order_axes", "grid.T[:] = u[:, None]")
    assert_listing(
        program,
        """
        over [8, 6]: grid[i1, i0] = u[i0]
        output
        """,
    )
    assert_listing(
        after(order_axes, program),
        """
        over [6, 8]: grid[i0, i1] = u[i1]
        output
        """,
    )


def test_an_axis_of_length_one_is_dropped():
    program = ahead_of("order_axes", "grid[2:3] = u")
    assert_listing(
        program,
        """
        over [1, 8]: grid[i0 + 2, i1] = u[i1]
        output
        """,
    )
    assert_listing(
        after(order_axes, program),
        """
        over [8]: grid[2, i0] = u[i0]
        output
        """,
    )


def test_a_reduction_follows_the_memory_of_its_operand():
    program = ahead_of("order_axes", "top = grid.T.max()")
    assert_listing(
        program,
        """
        top = reduce maximum over [8, 6]: grid[i1, i0]
        output top
        """,
    )
    assert_listing(
        after(order_axes, program),
        """
        top = reduce maximum over [6, 8]: grid[i0, i1]
        output top
        """,
    )


def test_a_scatter_keeps_its_order_because_the_last_store_wins():
    assert_unchanged(order_axes, ahead_of("order_axes", "grid.T[at] = 1"))


def test_axes_in_memory_order_stay():
    assert_unchanged(order_axes, ahead_of("order_axes", "grid[:] = u"))
