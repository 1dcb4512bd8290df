"""Loop interchange: order a statement's axes as they lie in memory, and drop those of length one.

    over [8, 6]: grid[i1, i0] = u[i0]      ->      over [6, 8]: grid[i0, i1] = u[i1]

Back ends can then take the last axis for the contiguous one. A store follows its target, and a reduction the
operand that moves along the most axes. The axes that a reduction keeps stay ahead of the others.

Needs: nothing. The `only` hints name axes too, and move with them.
Right because the elements of an array statement may be computed in any order. A scatter, in which the last
store to an element wins, keeps its order.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def order_axes(program: ir.Program) -> ir.Program:
    return walk.expand(program, lambda statement: [_ordered(statement)])


def _ordered(statement: ir.Statement) -> ir.Statement:
    if not isinstance(statement, ir.Assign | ir.Reduce):
        return statement
    order = [axis for axis, length in enumerate(statement.shape) if length > 1]
    guides = [statement.target] if isinstance(statement, ir.Assign) else walk.loads(statement.value)
    if guides and not (isinstance(statement, ir.Assign) and statement.target.is_indirect):
        guide = max(guides, key=lambda access: sum(access.stride(axis) != 0 for axis in order))
        order.sort(key=lambda axis: -abs(guide.stride(axis)))
    if isinstance(statement, ir.Reduce):
        kept = [axis for axis in order if axis < statement.kept] or [0] * bool(statement.kept)
        order = kept + ([axis for axis in order if axis >= statement.kept] or [statement.kept])
        statement = replace(statement, kept=len(kept))
    if order == list(range(len(statement.shape))):
        return statement
    axes = tuple(
        ir.Index.of(ir.Axis(order.index(k))) if k in order else ir.Index()
        for k in range(len(statement.shape))
    )
    if isinstance(statement, ir.Assign):
        statement = replace(statement, target=statement.target.substitute(axes))
    elif isinstance(statement.result, ir.Access):
        statement = replace(statement, result=statement.result.substitute(axes))
    value, *only = (walk.reindex(expr, axes) for expr in (statement.value, *statement.only))
    return replace(statement, value=value, shape=tuple(statement.shape[k] for k in order), only=tuple(only))
