"""Clear each row of an oversized `np.zeros` when it is first touched, and the others never.

    h = 0; for n: h[n] += u    ->    cleared = False; for n: if not cleared[n]: h[n] = 0; cleared[n] = True
                                                             h[n] += u

Needs: an array that is no output and has no other name. `oversized.py` sees to that.
Right because every row is cleared before it is read or written.
"""

import math
from dataclasses import replace

from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir


class _Unsuited(Exception):
    """The array is not used a row at a time."""


def cleared_on_demand(block: ir.Block, fill: ir.Assign) -> ir.Block | None:
    """The block in which `fill` has given way to clearing rows, or None if that would pass the bound."""
    buffer = fill.target.buffer
    flags = ir.Buffer("cleared", ir.BOOL, buffer.shape[:1], (1,), stands_for=ir.UNNAMED)

    def visit(inner: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in inner:
            if statement is fill:
                if flags.size > growth.SLACK * growth.least_work(tuple(s for s in inner if s is not fill)):
                    raise _Unsuited
                none = ir.Assign(
                    ir.Access(flags, ir.identity(1)), ir.Const(False, ir.BOOL), flags.shape, fill.spans
                )
                result += ir.Allocate(flags), none
                continue
            if isinstance(statement, ir.Call) and buffer in statement.arguments:
                raise _Unsuited
            for access in walk.accesses(statement):
                result += _before(statement, access, fill, flags) if access.buffer is buffer else ()
            result.append(statement)
        return tuple(result)

    try:
        return walk.map_blocks(block, visit)
    except _Unsuited:
        return None


def _before(statement: ir.Statement, access: ir.Access, fill: ir.Assign, flags: ir.Buffer) -> ir.Block:
    """Clear the rows that an access touches."""
    index, span, shape = access.indices[0], fill.spans[-1], walk.shape_of(statement)
    across = {atom.number for atom in index.atoms() if isinstance(atom, ir.Axis)}
    along = {atom.number for atom in access.atoms() if isinstance(atom, ir.Axis)} - across
    if access.is_indirect or math.prod(fill.shape[1:]) > growth.SLACK * math.prod(shape[k] for k in along):
        raise _Unsuited
    if not across:
        return _cleared(index, fill, flags)
    hints = statement.only if isinstance(statement, ir.Assign | ir.Reduce) else ()
    for axis, count in filter(None, map(growth.slice_hint, hints)):
        if across == {axis}:
            row, zero = ir.Var("row", ir.INT), ir.Const(0, ir.INT)
            body = _cleared(index.substitute((ir.Index.of(row),) * len(shape)), fill, flags)
            loop = ir.Loop(row, zero, count, 1, (), body, None, span)
            return (ir.If(ir.Op("less", (zero, count), ir.BOOL), (loop,), (), span),)
    raise _Unsuited


def _cleared(row: ir.Index, fill: ir.Assign, flags: ir.Buffer) -> ir.Block:
    flag, is_new = ir.Access(flags, (row,)), ir.Var("is_new", ir.BOOL)
    target = fill.target.substitute((row, *ir.identity(len(fill.shape) - 1)))
    clear = (
        replace(fill, target=target, shape=fill.shape[1:]),
        ir.Assign(flag, ir.Const(True, ir.BOOL), (), fill.spans),
    )
    test = ir.Let(is_new, ir.Op("logical_not", (flag,), ir.BOOL), fill.spans)
    return test, ir.If(is_new, clear, (), fill.spans[-1])
