"""A time loop is unrolled by two, so that the field between the two steps is a temporary."""

from dataclasses import replace

import pytest
from support.passes import after, assert_listing, optimised

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.lowering.unroll_by_two import unroll_by_two


def unrolled(program):
    """The unrolled loop goes at the top of the body, as in the CPU's pipeline."""
    loop = program.loop
    return replace(program, body=(replace(loop, body=(unroll_by_two(loop, program), *loop.body)),))


def test_an_update_in_place_goes_to_the_temporary_and_back():
    program = optimised("for n in range(5): u[1:] += u[:-1]")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            allocate new_u: float64[7]
            over [7]: new_u[i0] = (u[i0 + 1] + u[i0])
            over [7]: u[i0 + 1] = new_u[i0]
        output n
        """,
    )
    assert_listing(
        after(unrolled, program, makes=(ir.UnrolledLoop,)),
        """
        loop n from start to stop by 1:
            unrolled loop n from n to stop by 2:
                allocate u_between: float64[8]
                over []: u_between[0] = u[0]
                over [7]: u_between[i0 + 1] = (u[i0 + 1] + u[i0])
                n_2 = (n + 1)
                over [7]: u[i0 + 1] = (u_between[i0 + 1] + u_between[i0])
            allocate new_u: float64[7]
            over [7]: new_u[i0] = (u[i0 + 1] + u[i0])
            over [7]: u[i0 + 1] = new_u[i0]
        output n
        """,
    )


def test_of_two_arrays_that_swap_only_one_is_written():
    program = optimised("for n in range(5): v[1:] = u[:-1]; u, v = v, u")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            u_2 is u at first, then v_2
            v_2 is v at first, then u_2
            over [7]: v_2[i0 + 1] = u_2[i0]
        output n, v_2, u_2
        """,
    )
    assert_listing(
        after(unrolled, program, makes=(ir.UnrolledLoop,)),
        """
        loop n from start to stop by 1:
            u_2 is u at first, then v_2
            v_2 is v at first, then u_2
            unrolled loop n from n to stop by 2:
                allocate v_between: float64[8]
                over []: v_between[0] = v_2[0]
                over [7]: v_between[i0 + 1] = u_2[i0]
                n_2 = (n + 1)
                over [7]: u_2[i0 + 1] = v_between[i0]
            over [7]: v_2[i0 + 1] = u_2[i0]
        output n, v_2, u_2
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("for n in range(5): u += v", id="no field between the steps"),
        pytest.param("while u[7] < 9: u[1:] += u[:-1]", id="the end is not known"),
        pytest.param("for n in range(5):\n    if n: u[1:] += u[:-1]", id="a branch"),
        pytest.param(
            "for n in range(5): w[1:] = u[:-1] - v[1:]; u, v, w = w, u, v", id="three arrays rotate"
        ),
        pytest.param("for n in range(5): u[1:] += u[:-1]; u[1:] += u[:-1]", id="two updates of one array"),
    ],
)
def test_a_loop_that_is_not_unrolled(cell):
    program = optimised(cell)
    assert unroll_by_two(program.loop, program) is None
