"""On CPU threads, update an array from its own neighbours by way of a spare.

A window in place needs a second loop to store the result, which takes a third of the time once the data is in
cache. A spare saves that but costs an array of memory, so it is given only where the arrays fit in cache, or
the cell itself makes a copy on every trip. The spare starts as a copy, so the edges need no copying if nothing
changes them, or if the statements after the update set them anew before anything reads them.
"""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap, reach
from stencil_nb.compile.machine import caches
from stencil_nb.compile.passes.rejoin import rejoin_updates
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.compile.schedule.two_buffers import Exchange, pays_to_swap, plain_slices, use_two_buffers
from stencil_nb.compile.schedule.wishes import Wishes


def give_spares(program: ir.Program, wishes: Wishes) -> tuple[ir.Program, dict[ir.Buffer, ir.Buffer]]:
    """The program, and the spare of each array that has one."""
    if not program.loop or wishes.swap is False:
        return program, {}
    inputs = [symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer)]
    dense = {b for b in inputs if b.strides == ir.dense_strides(b.shape, ir.memory_order(b))} - program.shared
    if not wishes.swap and sum(b.size * b.dtype.itemsize for b in inputs) > caches()[-1].size // 2:
        copies = (s for s in walk.statements(program.body) if isinstance(s, ir.Assign) and s.final_only)
        dense &= {
            s.value.buffer
            for s in copies
            if isinstance(s.value, ir.Access) and s.shape == s.value.buffer.shape
        }
    joined = rejoin_updates(program)
    swapped = use_two_buffers(joined, dense, {b for b in dense if _has_changing_edges(joined, b)})
    spares = {s.buffer: s.source for s in walk.statements(swapped.body) if isinstance(s, Exchange)}
    return (separate_self_overlap(swapped), spares) if spares else (program, {})


def _has_changing_edges(program: ir.Program, buffer: ir.Buffer) -> bool:
    everything = list(walk.statements(program.body))
    writers = [s for s in everything if isinstance(s, ir.Assign | ir.Reduce) and buffer in walk.writes(s)]
    updates = [s for s in writers if isinstance(s, ir.Assign) and pays_to_swap(s)]
    if len(updates) != 1:
        return True
    (update,) = updates
    block = next(b for s in everything for b in walk.blocks(s) if any(each is update for each in b))
    after = block[next(k for k, each in enumerate(block) if each is update) + 1 :]
    return not all(_is_inside(writer, update) or _is_set_anew(writer, after) for writer in writers)


def _is_inside(writer: ir.Assign | ir.Reduce, update: ir.Assign) -> bool:
    target = walk.target_of(writer)
    assert target
    spans = [reach(index, writer.shape) for index in target.indices]
    return all(
        s and s[0] in side and s[-1] in side
        for s, side in zip(spans, plain_slices(update) or [], strict=True)
    )


def _is_set_anew(writer: ir.Assign | ir.Reduce, after: ir.Block) -> bool:
    if not isinstance(writer, ir.Assign) or walk.index_operands(writer.target):
        return False
    for statement in after:
        loads, shape = walk.loads(*walk.operands(statement)), getattr(statement, "shape", ())
        if walk.blocks(statement) or any(
            may_overlap(load, shape, writer.target, writer.shape) for load in loads
        ):
            return False
        if statement is writer:
            return True
    return False
