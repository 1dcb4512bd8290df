"""Halo exchanges in the program of a rank that has a GPU: when they are due, and what runs meanwhile.

`spell_out_refreshes` turns a loop's `refresh` into statements. A deep halo is then a branch that is seldom
taken, so the iterations between two exchanges can run in tiles:

    loop n, with halos for 4 iterations:   ->   loop n, carrying age:  if age == 4: exchange u

`overlap_exchanges` splits the kernel that follows an exchange into its *interior*, which touches no halo and
runs while the messages travel, and the *rim* around that:

    exchange u                                      start the exchange of u
    v[1:-1] = u[2:] + u[:-2]               ->       v[2:-2] = u[3:-1] + u[1:-3]
                                                    wait for u
                                                    v[1] = u[2] + u[0]; v[-2] = u[-1] + u[-3]

Needs: the first runs before the passes in `pipeline.py`, and the second after them.
Right because the threads of one kernel may run in any order, and what is sent is packed at the start. That
stays where it was, so all ranks send and receive in one order, whatever each does in between.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from stencil_nb.compile import boxes
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.gpu.fusion import GpuFuser, GpuKernel, GpuStage, Part


def spell_out_refreshes(program: ir.Program) -> ir.Program:
    fresh: list[ir.Symbol] = []

    def spelled_out(loop: ir.Statement) -> Iterator[ir.Statement]:
        if not (isinstance(loop, ir.Loop) and loop.refresh):
            yield loop
            return
        if loop.refresh.iterations == 1:
            yield replace(loop, refresh=None, body=(loop.refresh, *loop.body))
            return
        first, age, following = (ir.Var(name, ir.INT) for name in ("first_age", "halo_age", "next_age"))
        depth, one = ir.Const(loop.refresh.iterations, ir.INT), ir.Const(1, ir.INT)
        is_due = ir.Var("is_exchange_due", ir.BOOL)
        if program.loop and loop.counter is program.loop.counter:
            fresh.append(first)  # An input that the host does not give is zero.
        else:
            yield ir.Let(first, depth)
        top = (
            ir.Let(is_due, ir.Op("equal", (age, depth), ir.BOOL)),
            ir.Let(following, ir.Op("where", (is_due, one, ir.Op("add", (age, one), ir.INT)), ir.INT)),
            ir.If(is_due, (loop.refresh,), (), loop.span),
        )
        carries = *loop.carries, ir.Carry(age, first, following)
        yield replace(loop, refresh=None, carries=carries, body=(*top, *loop.body))

    spelled = walk.expand(program, spelled_out)
    return replace(spelled, inputs=(*program.inputs, *fresh))


def overlap_exchanges(program: ir.Program, is_forced: bool) -> ir.Program:
    """Unless `is_forced`, a kernel is split only if most of it is interior."""
    fuser, classes = GpuFuser(program), walk.alias_classes(program.body)
    owned = {classes.get(each.buffer, each.buffer): each.box for each in program.owned}

    def overlapped(block: ir.Block) -> ir.Block:
        for position, statement in enumerate(block):
            match statement:
                case (ir.Communicate() as message) | ir.If(ir.Var(), (ir.Communicate() as message,), ()):
                    pass
                case _:
                    continue
            memories = {classes.get(buffer, buffer) for buffer in message.buffers}
            names = {name: classes.get(name, name) for name in (*message.buffers, *classes)}
            blocks = {name: owned[memory] for name, memory in names.items() if memory in memories & {*owned}}
            rest = block[position + 1 :]
            scalars, kernel = _first_kernel(rest, fuser, blocks) if blocks else ((), None)
            if kernel is None:
                continue
            wholes = [(part, boxes.whole(part.shape)) for part in kernel.parts]
            interior = [(part, _interior(part, blocks)) for part in kernel.parts]
            inside, everything = (sum(boxes.size(box) for _, box in each) for each in (interior, wholes))
            if not inside or (2 * inside < everything and not is_forced):
                continue
            rim = [(p, box) for p, hole in interior for box in boxes.outside(boxes.whole(p.shape), hole)]
            wait = replace(message, completes=message)
            split = *_pieces(interior, program), wait, *_pieces(rim, program)
            if isinstance(statement, ir.If):
                split = (replace(statement, then=split, otherwise=tuple(_pieces(wholes, program))),)
            later = overlapped(rest[len(scalars) + len(kernel.stages) :])
            return *block[: position + 1], *scalars, *split, *later
        return block

    return replace(program, body=walk.map_blocks(program.body, overlapped))


def _first_kernel(
    block: ir.Block, fuser: GpuFuser, exchanged: Mapping[ir.Symbol, Box]
) -> tuple[ir.Block, GpuKernel | None]:
    """With the scalar statements that run ahead of it. A sum stays whole, to keep its order."""
    scalars: list[ir.Statement] = []
    for step in fuser.fuse(block):
        if isinstance(step, GpuKernel):
            is_plain = not step.loop and all(isinstance(each, ir.Assign) for each in step.statements)
            return tuple(scalars), step if is_plain else None
        is_scalar = isinstance(step, ir.Allocate | ir.Alias | ir.Let | ir.Check | ir.Assign)
        if not is_scalar or any(access.buffer in exchanged for access in walk.accesses(step)):
            break
        scalars.append(step)
    return (), None


def _interior(part: Part, blocks: Mapping[ir.Symbol, Box]) -> Box | None:
    """A box of threads of which none leaves the rank's block of any of these buffers."""
    window = boxes.whole(part.shape)
    for stage in part.stages:
        for access in (access for access in walk.accesses(stage.statement) if access.buffer in blocks):
            for outer in _at_halos(stage, access, blocks[access.buffer]):
                if not (left := boxes.outside(window, outer)):
                    return None
                window = max(left, key=boxes.size)
    return window


def _box_of(stage: GpuStage) -> Box:
    return tuple(map(range, stage.shift, stage.ends))


def _at_halos(stage: GpuStage, access: ir.Access, block: Box) -> Iterator[Box]:
    """Boxes of the part that hold every thread at which an access may lie outside a block."""
    box = _box_of(stage)
    for index, side, length in zip(access.indices, block, access.buffer.shape, strict=True):
        planes = reach(index, stage.statement.shape) or range(length)
        if planes[0] in side and planes[-1] in side:
            continue
        match index.terms:
            case ((ir.Axis(k), step),):
                low, high = (side.start, side.stop - 1)[:: 1 if step > 0 else -1]
                safe = range(
                    box[k].start - (index.offset - low) // step,
                    box[k].start + (high - index.offset) // step + 1,
                )
                yield from boxes.outside(box, (*box[:k], safe, *box[k + 1 :]))
            case _:
                yield box


def _pieces(windows: Sequence[tuple[Part, Box | None]], program: ir.Program) -> Iterator[ir.Statement]:
    """The statements of each part, within a box of its threads.

    Each box has its own names for the part's temporaries, so that they stay in registers.
    """
    for part, window in ((part, window) for part, window in windows if window is not None):
        targets = (walk.target_of(stage.statement) for stage in part.stages)
        local = dict.fromkeys(target.buffer for target in targets if target and target.buffer in part.local)
        own: dict[ir.Symbol, ir.Symbol] = {buffer: replace(buffer) for buffer in local}
        yield from (ir.Allocate(buffer) for buffer in own.values() if isinstance(buffer, ir.Buffer))
        for stage in part.stages:
            statement, box = stage.statement, boxes.common(window, _box_of(stage))
            assert isinstance(statement, ir.Assign)
            if not boxes.size(box):
                continue
            starts = zip(ir.identity(len(box)), box, stage.shift, strict=True)
            axes = tuple(axis + (side.start - first) for axis, side, first in starts)
            target, value = statement.target.substitute(axes), walk.reindex(statement.value, axes)
            piece = replace(statement, target=walk.rename(target, own), shape=tuple(map(len, box)), only=())
            yield replace(piece, value=walk.rename(value, own))
            if target.buffer in own and target.buffer in program.outputs:
                yield replace(
                    piece, target=target, value=piece.target, final_only=program.has_final_iteration
                )
