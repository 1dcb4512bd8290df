"""An analysis for double buffering: whether an update's edges have to be copied to the other buffer.

If both buffers start with the same contents, the edges need no copy while they are *steady*:

    u[1:-1] += u[2:]                    steady: nothing writes the edges
    u[1:-1] += u[2:]; u[0] = u[1]       steady: the edge is set anew before anything reads it
    u[1:-1] += u[2:]; u[0] += 1         not steady: the new edge needs the old one

Needs: an update whose target is a plain slice, and the block that holds that very statement.
Right because a stale edge either equals the current one, or is overwritten before it is read.
"""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap, reach
from stencil_nb.compile.passes.lowering.double_buffering import plain_slices


def writers_of(buffer: ir.Buffer, block: ir.Block) -> list[ir.ArrayStatement]:
    return [
        s for s in walk.statements(block) if isinstance(s, ir.ArrayStatement) and buffer in walk.writes(s)
    ]


def leaves_steady_edges(update: ir.Assign, block: ir.Block) -> bool:
    """Whether nothing in `block` changes the edges, or they are set anew before they are read."""
    blocks = [block, *(inner for statement in walk.statements(block) for inner in walk.blocks(statement))]
    after = next(each[k + 1 :] for each in blocks for k, statement in enumerate(each) if statement is update)
    writers = writers_of(update.target.buffer, block)
    return all(_is_inside(writer, update) or _is_set_anew(writer, after) for writer in writers)


def _is_inside(writer: ir.ArrayStatement, update: ir.Assign) -> bool:
    target = walk.target_of(writer)
    assert target
    spans = [reach(index, writer.shape) for index in target.indices]
    return all(
        s and s[0] in side and s[-1] in side
        for s, side in zip(spans, plain_slices(update) or [], strict=True)
    )


def _is_set_anew(writer: ir.ArrayStatement, after: ir.Block) -> bool:
    if not isinstance(writer, ir.Assign) or walk.index_operands(writer.target):
        return False
    for statement in after:
        loads, shape = walk.loads(*walk.operands(statement)), walk.shape_of(statement)
        if walk.blocks(statement) or any(
            may_overlap(load, shape, writer.target, writer.shape) for load in loads
        ):
            return False
        if statement is writer:
            return True
    return False
