"""Order each statement's axes as they lie in memory, the outermost first, and drop those of length one.

Right because the elements of an array statement may be computed in any order. A scatter keeps its own.
"""

from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Access, Assign, Axis, Index, Program, Reduce, Statement


def order_axes(program: Program) -> Program:
    return replace(program, body=walk.map_blocks(program.body, lambda block: tuple(map(_ordered, block))))


def _ordered(statement: Statement) -> Statement:
    if not isinstance(statement, Assign | Reduce):
        return statement
    order = [axis for axis, length in enumerate(statement.shape) if length > 1]
    guides = [statement.target] if isinstance(statement, Assign) else walk.loads(statement.value)
    if guides and not (isinstance(statement, Assign) and statement.target.is_indirect):
        guide = max(guides, key=lambda access: sum(access.stride(axis) != 0 for axis in order))
        order.sort(key=lambda axis: -abs(guide.stride(axis)))
    if isinstance(statement, Reduce):
        kept = [axis for axis in order if axis < statement.kept] or [0] * bool(statement.kept)
        order = kept + ([axis for axis in order if axis >= statement.kept] or [statement.kept])
        statement = replace(statement, kept=len(kept))
    if order == list(range(len(statement.shape))):
        return statement
    axes = tuple(
        Index.of(Axis(order.index(k))) if k in order else Index() for k in range(len(statement.shape))
    )
    if isinstance(statement, Assign):
        statement = replace(statement, target=statement.target.substitute(axes))
    elif isinstance(statement.result, Access):
        statement = replace(statement, result=statement.result.substitute(axes))
    return replace(
        statement, value=walk.reindex(statement.value, axes), shape=tuple(statement.shape[k] for k in order)
    )
