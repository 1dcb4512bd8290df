"""Checks that need no data move to an inspector loop."""

from dataclasses import replace

from support.passes import after, assert_listing, assert_unchanged, captured

from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.instrument.hoist_checks import hoist_checks


def test_a_check_on_the_counter_moves_to_the_inspector():
    program = captured("for n in range(5): u[n] = 0").program
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            check (n <= c)
            over []: u[n] = 0.0
        output n
        """,
    )
    result = after(hoist_checks, program)
    assert_listing(
        result,
        """
        loop n from start to stop by 1:
            over []: u[n] = 0.0
        output n
        """,
    )
    assert_listing(
        result.inspector,
        """
        loop n from start to stop by 1:
            check (n <= c)
        output
        """,
    )


def test_a_check_on_data_stays():
    program = captured("for n in range(5): u[at[0]] = 0").program
    assert walk.has_checks(program.body)
    assert_unchanged(hoist_checks, program)
    assert after(hoist_checks, program).inspector is None


def test_of_two_equal_checks_the_one_under_a_branch_on_data_stays():
    program = captured("for n in range(5):\n    u[n] = 0\n    if v[0]: v[0] = 0").program
    check, *_, branch = program.loop.body
    body = (*program.loop.body[:-1], replace(branch, then=(check, *branch.then)))
    program = replace(program, body=(replace(program.loop, body=body),))
    assert_listing(
        program,
        """
        loop n from start to stop by 1:
            check (n <= c)
            over []: u[n] = 0.0
            tmp = v[0]
            tmp_2 = bool(tmp)
            if tmp_2:
                check (n <= c)
                over []: v[0] = 0.0
        output n
        """,
    )
    assert_listing(
        after(hoist_checks, program),
        """
        loop n from start to stop by 1:
            over []: u[n] = 0.0
            tmp = v[0]
            tmp_2 = bool(tmp)
            if tmp_2:
                check (n <= c)
                over []: v[0] = 0.0
        output n
        """,
    )


def test_the_inspector_finds_the_final_iteration_of_a_while_on_scalars():
    result = after(hoist_checks, captured("while t < 2: flux = -u; t += 1", t=0.0).program)
    assert result.has_final_iteration
    assert_listing(
        result.inspector,
        """
        loop iteration from start to stop by 1:
            t is first_t at first, then t_2
            t_2 = (t + 1.0)
            go_on = (t_2 < 2.0)
            go on if go_on
        output
        """,
    )


def test_the_inspector_runs_an_unchanging_inner_loop_only_once():
    cell = """
        for n in range(5):
            for i in range(1, 8):
                u[i] = 1 / (i - 9)
        """
    assert_listing(
        after(hoist_checks, captured(cell).program).inspector,
        """
        loop n from start to stop_2 by 1:
            if (n == start):
                loop i from 1 to stop by 1:
                    check bool((i - 9))
        output
        """,
    )


def test_statements_outside_a_loop_keep_their_checks():
    program = captured("x = 1 / float(u[0])").program
    assert walk.has_checks(program.body)
    assert_unchanged(hoist_checks, program)
