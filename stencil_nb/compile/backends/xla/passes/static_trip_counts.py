"""Which loops always make the same number of iterations. Only those can be differentiated backwards."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.hoist_checks import without_data


def fixed_lengths(
    program: ir.Program, known: dict[ir.Var, Any], run: Callable[[ir.Program], dict[ir.Symbol, Any]]
) -> dict[ir.Var, int]:
    """By each loop's counter. Where the bounds do not say, as in `while t < end`, the scalars are `run`."""

    def value(bound: ir.Expr | None) -> int | None:
        if isinstance(bound, ir.Const):
            return int(bound.value)
        return known.get(bound) if isinstance(bound, ir.Var) else None

    lengths = {}
    for loop in (s for s in walk.statements(program.body) if isinstance(s, ir.Loop) and not s.proceed):
        start, stop = value(loop.start), value(loop.stop)
        if start is not None and stop is not None:
            lengths[loop.counter] = max(len(range(start, stop, loop.step)), 1)
    watches: dict[ir.Loop, tuple[ir.Var, ir.Var]] = {}

    def watched(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            result.append(statement)
            if isinstance(statement, ir.Loop) and statement.counter not in lengths:
                last, varies = watches[replace(statement, body=())] = (
                    ir.Var("last", ir.INT),
                    ir.Var("varies", ir.BOOL),
                )
                result += _watch(statement, last, varies)
        return tuple(result)

    body = walk.map_blocks(without_data(program.body, set(program.inputs).difference(known)), watched)
    if watches:
        outputs = tuple(variable for pair in watches.values() for variable in pair)
        found = run(eliminate_dead_code(ir.Program(tuple(known), body, outputs)))
        for loop, (last, varies) in watches.items():
            if not found[varies]:
                lengths[loop.counter] = max(int(found[last]) // loop.step, 1)
    return lengths


def _watch(loop: ir.Loop, last: ir.Var, varies: ir.Var) -> ir.Block:
    """`last` is how far the counter went, and zero until the loop has run."""
    zero, step = ir.Const(0, ir.INT), ir.Const(loop.step, ir.INT)
    distance = ir.Op("add", (ir.Op("subtract", (loop.counter, loop.start), ir.INT), step), ir.INT)
    changed = (ir.Op("not_equal", (last, other), ir.BOOL) for other in (zero, distance))
    differs = ir.Op("bitwise_and", tuple(changed), ir.BOOL)
    return ir.Let(varies, ir.Op("bitwise_or", (varies, differs), ir.BOOL)), ir.Let(last, distance)
