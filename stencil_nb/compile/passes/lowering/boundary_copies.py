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


class Edges:
    """Of the updates in one block, at any depth."""

    def __init__(self, block: ir.Block) -> None:
        self._writers: dict[ir.Buffer, list[ir.ArrayStatement]] = {}
        self._places: dict[int, tuple[ir.Block, int]] = {}
        for each in (block, *(inner for s in walk.statements(block) for inner in walk.blocks(s))):
            for position, statement in enumerate(each):
                if isinstance(statement, ir.ArrayStatement) and (target := walk.target_of(statement)):
                    self._writers.setdefault(target.buffer, []).append(statement)
                    self._places.setdefault(id(statement), (each, position))

    def writers_of(self, buffer: ir.Buffer) -> list[ir.ArrayStatement]:
        return self._writers.get(buffer, [])

    def are_steady(self, update: ir.Assign) -> bool:
        """Whether nothing in the block changes the edges, or they are set anew before they are read."""
        block, position = self._places[id(update)]
        return all(
            _is_inside(writer, update) or _is_set_anew(writer, block[position + 1 :])
            for writer in self.writers_of(update.target.buffer)
        )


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
        loads = walk.loads(*walk.operands(statement)) if writer.target.buffer in walk.reads(statement) else ()
        shape = walk.shape_of(statement)
        if isinstance(statement, ir.Call) and writer.target.buffer in statement.arguments:
            return False
        if walk.blocks(statement) or any(
            may_overlap(load, shape, writer.target, writer.shape) for load in loads
        ):
            return False
        if statement is writer:
            return True
    return False
