"""Loop interchange for a reduction over components: go through the grid's planes in the outermost loop.

    top = reduce over [3, 90, 80]: q[i0, i1, i2]      ->      top = reduce over [90, 3, 80]: q[i1, i0, i2]

The reduction can then trail the statements that make its planes. It is done under every schedule, so that a
sum's rounding does not depend on which.

Needs: no later pass that orders the axes of a reduction to a scalar.
Right because the elements of a reduction may be combined in any order.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import affine_map, grid_axes


def reduce_planes_first(program: ir.Program) -> ir.Program:
    return walk.expand(program, lambda statement: (_interchanged(statement),))


def _interchanged(statement: ir.Statement) -> ir.Statement:
    if not (isinstance(statement, ir.Reduce) and isinstance(statement.result, ir.Var)):
        return statement
    shape, guide = (
        statement.shape,
        max(walk.loads(statement.value), key=lambda a: a.buffer.size, default=None),
    )
    grid = grid_axes(guide.buffer) if guide else []
    streaming = affine_map(guide.indices[grid[0]], shape) if guide and grid else None
    if not (streaming and (first := streaming.axis)) or first == len(shape) - 1:
        return statement
    order = [first, *(axis for axis in range(len(shape)) if axis != first)]
    axes = tuple(ir.Index.of(ir.Axis(order.index(axis))) for axis in range(len(shape)))
    return replace(statement, value=walk.reindex(statement.value, axes), shape=tuple(shape[k] for k in order))
