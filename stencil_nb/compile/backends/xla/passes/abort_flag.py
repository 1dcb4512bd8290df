"""Replace early exits by a flag that every loop tests, since XLA cannot jump out of a loop.

    loop n:                       loop n:
        check k < 9       ->          intact = intact & (k < 9)
        u[k] += 1                     u[k] += 1
                                      go on if intact

A failed check lowers the flag. So does a second interrupt: an inner loop that may run long counts its work,
and polls the host now and then.

Needs: nothing. Afterwards the program has no `Check`.
Right because the statements after a failed check do no harm, as XLA clamps indices, and the host throws away
the results of a call that ends with the flag down.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work

INTACT = ir.Var("intact", ir.BOOL)
"""Every check so far has held, and the host has not asked to stop."""
TICKET = ir.Var("ticket", ir.INT)
"""Tells the host which launch is asking whether to go on."""
EFFORT = ir.Var("effort", ir.INT)
"""The work, in additions, that inner loops have done in this call."""

_WORK_BETWEEN_POLLS = 200_000_000
_WORK_PER_CALL = 10 * _WORK_BETWEEN_POLLS
ITERATION_OVERHEAD = 2000
"""What an iteration costs XLA's runtime, in additions."""


def _both(first: ir.Expr, second: ir.Expr) -> ir.Expr:
    return ir.Op("bitwise_and", (first, second), ir.BOOL)


def flag_checks(program: ir.Program) -> ir.Program:
    def flag(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Check):
            return (ir.Let(INTACT, _both(INTACT, statement.condition), (statement.span,)),)
        return (statement,)

    if not walk.has_checks(program.body):
        return program
    return replace(walk.expand(program, flag), outputs=(*program.outputs, INTACT))


def make_stoppable(program: ir.Program) -> ir.Program:
    """Poll the host in inner loops that may run long, and end every loop once the flag is down."""
    outermost = program.loop and program.loop.counter

    def polled(loop: ir.Loop) -> ir.Loop:
        iteration = block_work(loop.body) + ITERATION_OVERHEAD
        is_short = loop.stop is not None and loop.expected_iterations * iteration < _WORK_PER_CALL
        if is_short or loop.counter is outermost or not outermost:
            return loop
        work, every = ir.Const(iteration, ir.INT), ir.Const(_WORK_BETWEEN_POLLS, ir.INT)
        asked = ir.Op("host_allows", (TICKET, EFFORT, work, every), ir.BOOL)
        count = ir.Let(EFFORT, ir.Op("add", (EFFORT, work), ir.INT))
        return replace(loop, body=(*loop.body, count, ir.Let(INTACT, _both(INTACT, asked))))

    def ended(loop: ir.Loop) -> ir.Loop:
        go_on = ir.Var("go_on", ir.BOOL)
        test = _both(INTACT, loop.proceed) if loop.proceed else INTACT
        if loop.counter is outermost and EFFORT in walk.written(loop.body):
            # The host sizes a call by the steps before it, but these may have grown dearer.
            test = _both(test, ir.Op("less", (EFFORT, ir.Const(_WORK_PER_CALL, ir.INT)), ir.BOOL))
        return replace(loop, body=(*loop.body, ir.Let(go_on, test)), proceed=go_on)

    program = flag_checks(program)
    body = walk.map_loops(program.body, polled)
    if INTACT not in walk.written(body):
        return program
    own_test = [program.loop.proceed] if program.loop and program.loop.proceed else []
    outputs = tuple(dict.fromkeys((*program.outputs, INTACT, *own_test)))
    return replace(program, body=walk.map_loops(body, ended), outputs=outputs)
