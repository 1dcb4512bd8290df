"""Live-variable analysis: which symbols may still be read, at each point of a program.

    loop n: t = 2 * u; u[1:] += t[:-1]      ->      u = for_loop(one_iteration, ..., (u,))

Only live symbols are passed through `lax` loops and branches, so XLA carries no dead array, such as `t` here.

Needs: no `Check`, which would be a further exit.
Right because only a statement that rebinds a symbol ends its life. A store keeps the rest of its buffer, and
so counts as a read of the buffer too.
"""

from collections.abc import Iterable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

Live = frozenset[ir.Symbol]


def live_before(statement: ir.Statement, after: Live) -> Live:
    if isinstance(statement, ir.If):
        sides = (live_into(side, after) for side in walk.blocks(statement))
        return Live(walk.reads(statement)).union(*sides)
    if isinstance(statement, ir.Loop):
        bounds = walk.symbols(statement.start, *filter(None, [statement.stop]))
        initial = (carry.initial for carry in statement.carries)
        return live_across_iterations(statement, after).union(bounds, initial)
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
