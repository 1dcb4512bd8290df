"""Which symbols are still needed at each point. Only those are passed through `lax` control flow."""

from collections.abc import Iterable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

Live = frozenset[ir.Symbol]


def live_before(statement: ir.Statement, after: Live) -> Live:
    match statement:
        case ir.If(condition, then, otherwise):
            return live_into(then, after).union(live_into(otherwise, after), walk.symbols(condition))
        case ir.Loop(start=start, stop=stop, carries=carries):
            bounds = walk.symbols(start, *filter(None, [stop]))
            return live_across_iterations(statement, after).union(
                bounds, (carry.initial for carry in carries)
            )
    target = walk.target_of(statement)
    if target or isinstance(statement, ir.Refresh):
        index_parts = walk.symbols(target) if target else ()
        return after.union(walk.reads(statement), walk.writes(statement), index_parts)
    return after.difference(walk.writes(statement)).union(walk.reads(statement))


def live_into(block: ir.Block, after: Live) -> Live:
    for statement in reversed(block):
        after = live_before(statement, after)
    return after


def live_after_each(block: ir.Block, after: Live) -> list[Live]:
    found = []
    for statement in reversed(block):
        found.append(after)
        after = live_before(statement, after)
    return found[::-1]


def live_across_iterations(loop: ir.Loop, after: Live) -> Live:
    """What an iteration needs from before it, apart from the counter and the carries.

    One pass is enough: whatever that adds to the end of an iteration is already live at its head.
    """
    return live_into(loop.body, after.union(handed_on(loop))).difference(walk.writes(loop))


def handed_on(loop: ir.Loop) -> Iterable[ir.Symbol]:
    return *(carry.following for carry in loop.carries), *filter(None, [loop.proceed])
