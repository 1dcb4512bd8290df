"""The bytes that a step has to move, from which the report's T_eff comes."""

import pytest
from support.passes import assert_listing, optimised

from stencil_nb.compile.passes.instrument.traffic import count_traffic


@pytest.mark.parametrize(
    ("step", "arrays"),
    [
        pytest.param("u += v", 3, id="read and written"),
        pytest.param("u[:] = np.exp(v.copy())", 2, id="temporaries count nothing"),
        pytest.param("u[1:-1] = v[2:] - v[:-2]", 2, id="all but a halo counts whole"),
        pytest.param("u[:2] = 0", 0.25, id="a small part counts as it is"),
    ],
)
def test_a_straight_step_needs_no_tally(step, arrays):
    program = optimised(f"for n in range(5): {step}")
    counted, traffic = count_traffic(program)
    assert counted.body == program.body
    assert (traffic.per_step, traffic.per_tally) == (arrays * 8 * 8, {})


def test_a_branch_is_tallied_for_the_arrays_that_it_adds():
    program = optimised("for n in range(5):\n    u += 1\n    if n: v[:] = u")
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            over [8]: u[i0] = (u[i0] + 1.0)
            if bool(n):
                over [8]: v[i0] = u[i0]
        output n
        """,
    )
    counted, traffic = count_traffic(program)
    assert_listing(
        counted,
        """
        loop n from start to stop by 1:
            over [8]: u[i0] = (u[i0] + 1.0)
            if bool(n):
                tally = (tally + 1)
                over [8]: v[i0] = u[i0]
        output n, tally
        """,
    )
    assert (traffic.per_step, *traffic.per_tally.values()) == (2 * 64, 64)


def test_each_iteration_of_an_inner_loop_is_a_step():
    counted, traffic = count_traffic(optimised("for n in range(5):\n    for k in range(3): u += v"))
    assert_listing(
        counted,
        """
        loop n from start to stop_2 by 1:
            loop k from 0 to stop by 1:
                tally = (tally + 1)
                over [8]: u[i0] = (u[i0] + v[i0])
        output n, k, tally
        """,
    )
    assert (traffic.per_step, *traffic.per_tally.values()) == (0, 3 * 64)
