"""Find the loops with a static trip count. Reverse-mode differentiation can go back only through those.

    t = 0.0
    while t < 1.0: u = f(u); t += 0.25      ->      u = fixed_loop(one_iteration, 0, 4, 1, (u,))

Most counts follow from the bounds. For the other loops, a slice of the program without its arrays is run
once, and records each loop's count and whether that count changes from one entry to the next.

Needs: the values of the scalar inputs that are not traced.
Right because the slice keeps a loop only if known scalars decide its course, so the real run counts alike.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.instrument.hoist_checks import without_data


def static_trip_counts(
    program: ir.Program, known: dict[ir.Var, Any], run: Callable[[ir.Program], dict[ir.Symbol, Any]]
) -> dict[ir.Var, int]:
    """By the counter of each loop that has one. `run` evaluates a program of scalars."""

    def value(bound: ir.Expr | None) -> int | None:
        if isinstance(bound, ir.Const):
            return int(bound.value)
        return known.get(bound) if isinstance(bound, ir.Var) else None

    trip_counts = {}
    for loop in (s for s in walk.statements(program.body) if isinstance(s, ir.Loop) and not s.proceed):
        start, stop = value(loop.start), value(loop.stop)
        if start is not None and stop is not None:
            trip_counts[loop.counter] = max(len(range(start, stop, loop.step)), 1)
    watches: dict[ir.Var, tuple[int, ir.Var, ir.Var]] = {}

    def watched(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Loop) or statement.counter in trip_counts:
            return (statement,)
        last, varies = ir.Var("last", ir.INT), ir.Var("varies", ir.BOOL)
        watches[statement.counter] = statement.step, last, varies
        return statement, *_watch(statement, last, varies)

    scalars_only = without_data(program.body, set(program.inputs).difference(known))
    sliced = walk.expand(ir.Program(tuple(known), scalars_only, ()), watched)
    if watches:
        outputs = tuple(variable for _, *pair in watches.values() for variable in pair)
        found = run(eliminate_dead_code(replace(sliced, outputs=outputs)))
        for counter, (step, last, varies) in watches.items():
            if not found[varies]:
                trip_counts[counter] = max(int(found[last]) // step, 1)
    return trip_counts


def _watch(loop: ir.Loop, last: ir.Var, varies: ir.Var) -> ir.Block:
    """`last` is how far the counter went, and zero until the loop has run."""
    zero, step = ir.Const(0, ir.INT), ir.Const(loop.step, ir.INT)
    distance = ir.Op("add", (ir.Op("subtract", (loop.counter, loop.start), ir.INT), step), ir.INT)
    changed = (ir.Op("not_equal", (last, other), ir.BOOL) for other in (zero, distance))
    differs = ir.Op("bitwise_and", tuple(changed), ir.BOOL)
    return ir.Let(varies, ir.Op("bitwise_or", (varies, differs), ir.BOOL)), ir.Let(last, distance)
