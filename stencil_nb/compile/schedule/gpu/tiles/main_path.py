"""The *main path* of a loop: the statements that most of its iterations run.

A branch that a tile cannot take becomes a check. An iteration that fails one is left out of the pass, and
runs as it would without tiles:

    u[1:-1] = u[2:] + u[:-2]                    u[1:-1] = u[2:] + u[:-2]
    if n % 100 == 0: top = u.max()      ->      check not (n % 100 == 0)
    if n < 50: u[9] += 1                        if n < 50: u[9] += 1

Needs: nothing. Right because an iteration that passes the checks runs just these statements.
"""

import math

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.obstacles import Obstacle

_LIGHT_SHARE = 4
"""A statement over less than one in so many of the cells is light."""


def main_path(loop: ir.Loop, keeps_light_branches: bool) -> ir.Block:
    """Raises Obstacle. The branches that stay hold only scalars or, if asked for, light statements too."""
    stores = [s for s in walk.statements(loop.body) if isinstance(s, ir.Assign)]
    cells = max((math.prod(store.shape) for store in stores), default=0)

    def is_heavy(statement: ir.Statement) -> bool:
        return isinstance(statement, ir.Assign) and _LIGHT_SHARE * math.prod(statement.shape) > cells

    def can_stay(statement: ir.Statement) -> bool:
        if keeps_light_branches and isinstance(statement, ir.Assign | ir.Allocate):
            return not is_heavy(statement)
        is_scalar = isinstance(statement, ir.Let | ir.If | ir.Check)
        return is_scalar and (keeps_light_branches or not walk.accesses(statement))

    def flattened(block: ir.Block, has_work: bool) -> list[ir.Statement]:
        has_work, path = has_work or any(map(is_heavy, block)), list[ir.Statement]()
        for statement in block:
            if not isinstance(statement, ir.If):
                _require_no_waiting(statement)
                path.append(statement)
            elif statement.is_short_cut:
                path += flattened(statement.otherwise, has_work)
            elif all(map(can_stay, walk.statements(statement.then + statement.otherwise))):
                path.append(statement)
            else:
                path += one_branch(statement, has_work)
        return path

    def one_branch(branch: ir.If, has_work: bool) -> list[ir.Statement]:
        """The lighter one, unless the step's work lies in a branch, as it does after a `break`."""
        negated = ir.Op("logical_not", (branch.condition,), ir.BOOL)
        choices = [(branch.condition, branch.then), (negated, branch.otherwise)]
        choices.sort(key=lambda choice: _weight(choice[1]), reverse=not has_work)
        condition, block = choices[0]
        try:
            path = flattened(block, has_work)
        except Obstacle:
            condition, block = choices[1]
            path = flattened(block, has_work)
        return [ir.Check(condition, "", branch.span), *path]

    return tuple(flattened(loop.body, False))


def _weight(block: ir.Block) -> int:
    return block_work(block) + sum(len(walk.accesses(statement)) for statement in walk.statements(block))


def _require_no_waiting(statement: ir.Statement) -> None:
    if isinstance(statement, ir.Reduce):
        raise Obstacle(f"each iteration waits for the reduction on line {statement.spans[-1].line}")
    if isinstance(statement, ir.Call):
        name, line = statement.routine.name, statement.spans[-1].line
        raise Obstacle(f"each iteration waits for {name} on line {line}")
    if isinstance(statement, ir.Loop):
        raise Obstacle(f"the loop on line {statement.span.line} lies between its iterations")
