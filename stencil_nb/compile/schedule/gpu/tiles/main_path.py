"""The *main path* of a loop: the statements that most of its iterations run.

A branch that a tile does not take becomes a check. An iteration that fails one is left out of the pass, and
runs as it would without tiles:

    u[1:-1] = u[2:] + u[:-2]                    u[1:-1] = u[2:] + u[:-2]
    if n % 100 == 0: top = u.max()      ->      check not (n % 100 == 0)
    if n < 50: u[9] += 1                        if n < 50: u[9] += 1

The path keeps away from a `break`, from a reduction, and from heavy work under a test for equality.

Needs: nothing. Right because an iteration that passes the checks runs just these statements.
"""

import enum
import math

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.obstacles import Obstacle, between_iterations

_LIGHT_SHARE = 4
"""A statement over less than one in so many of the cells is light."""

_Known = dict[ir.Var, bool]


class Keeping(enum.Enum):
    """What a branch may hold and still stay on the path, from the most to the least."""

    ANY_STORES = enum.auto()
    LIGHT_STORES = enum.auto()
    SCALARS = enum.auto()


def main_path(loop: ir.Loop, keeping: Keeping) -> ir.Block:
    """Raises Obstacle."""
    stores = [s for s in walk.statements(loop.body) if isinstance(s, ir.Assign)]
    cells = max((math.prod(store.shape) for store in stores), default=0)
    going_on: dict[int, bool] = {}
    if loop.proceed:
        _can_hold(loop.body, {loop.proceed: True}, going_on)

    def is_heavy(statement: ir.Statement) -> bool:
        return isinstance(statement, ir.Assign) and _LIGHT_SHARE * math.prod(statement.shape) > cells

    def can_stay(statement: ir.Statement, branch: ir.If) -> bool:
        if is_heavy(statement):
            return keeping is Keeping.ANY_STORES and not _is_seldom(branch.condition)
        if isinstance(statement, ir.Let | ir.If | ir.Check) and not walk.accesses(statement):
            return True
        is_simple = isinstance(statement, ir.Let | ir.If | ir.Check | ir.Assign | ir.Allocate)
        return is_simple and keeping is not Keeping.SCALARS

    def flattened(block: ir.Block, has_work: bool) -> list[ir.Statement]:
        has_work, path = has_work or any(map(is_heavy, block)), list[ir.Statement]()
        for statement in block:
            if isinstance(statement, ir.Reduce | ir.Call | ir.Communicate | ir.Loop):
                raise between_iterations(statement)
            if not isinstance(statement, ir.If):
                path.append(statement)
            elif statement.is_short_cut:
                path += flattened(statement.otherwise, has_work)
            elif id(statement) in going_on:
                path += taking(statement, going_on[id(statement)], has_work)
            elif all(can_stay(s, statement) for s in walk.statements(statement.then + statement.otherwise)):
                path.append(statement)
            else:
                # The lighter branch, unless the step's work lies in a branch.
                guess = (_weight(statement.then) < _weight(statement.otherwise)) == has_work
                try:
                    path += taking(statement, guess, has_work)
                except Obstacle:
                    path += taking(statement, not guess, has_work)
        return path

    def taking(branch: ir.If, is_true: bool, has_work: bool) -> list[ir.Statement]:
        condition = branch.condition if is_true else ir.Op("logical_not", (branch.condition,), ir.BOOL)
        block = branch.then if is_true else branch.otherwise
        return [ir.Check(condition, "", branch.span), *flattened(block, has_work)]

    return tuple(flattened(loop.body, False))


def _is_seldom(condition: ir.Expr) -> bool:
    """Whether it has a test such as `n % 100 == 0`."""
    parts = walk.subexpressions(condition)
    return any(isinstance(part, ir.Op) and part.name in ("equal", "remainder") for part in parts)


def _can_hold(block: ir.Block, known: _Known, forced: dict[int, bool]) -> bool:
    """Whether the flags can have these values after a block. Going backwards, this adds what that implies.

    `forced` gets the `id` of each branch that then has to go one way, with that way.
    """
    for statement in reversed(block):
        if isinstance(statement, ir.Let) and statement.variable in known:
            if not _can_be(statement.value, known[statement.variable], known):
                return False
        elif isinstance(statement, ir.If):
            ways = {
                way: implied
                for way, branch in ((True, statement.then), (False, statement.otherwise))
                if _can_hold(branch, implied := dict(known), forced)
                and _can_be(statement.condition, way, implied)
            }
            if not ways:
                return False
            if len(ways) == 1:
                forced[id(statement)], implied = ways.popitem()
                known |= implied
    return True


def _can_be(flag: ir.Expr, wanted: bool, known: _Known) -> bool:
    if isinstance(flag, ir.Const):
        return bool(flag.value) == wanted
    if isinstance(flag, ir.Var):
        return known.setdefault(flag, wanted) == wanted
    if isinstance(flag, ir.Op) and flag.name == "logical_not":
        return _can_be(flag.args[0], not wanted, known)
    if isinstance(flag, ir.Op) and wanted and flag.name in ("logical_and", "bitwise_and"):
        return all(_can_be(part, True, known) for part in flag.args)
    return True


def _weight(block: ir.Block) -> int:
    return block_work(block) + sum(len(walk.accesses(statement)) for statement in walk.statements(block))
