"""Kernel fusion for a GPU, whose threads cannot wait for each other within a launch.

*Vertical* fusion puts statements of about one shape into a *part*. Each thread runs them all at its own
elements, and keeps temporaries in registers. *Horizontal* fusion puts independent parts into one kernel, each
on blocks of its own. A *patch* is a smaller statement, such as a face or a point source, that joins a part on
just those threads which have computed what it needs:

    t = u[2:] + u[:-2]          kernel 1, part 1, with `t` in a register
    v[1:-1] = t * t             kernel 1, part 1
    v[0] = 0                    kernel 1, part 2
    v[-1] = v[-2]               kernel 1, a patch in part 1: the thread that has v[-2] runs it
    u[1:-1] = v[2:]             kernel 2: it reads what another thread has written

Needs: the passes in `pipeline.py`, after which no statement races with itself.

Right because no thread touches an element that another thread of the same kernel writes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule import obstacles
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

_MOST_STAGES = 24
MOST_PIECES = 96
"""The most stages, with the faces and corners that one statement has been split into."""

Staged = ir.Assign | ir.AtomicMax | ir.AssignIf | ir.Reduce
"""The statements that a kernel can hold."""


@dataclass(frozen=True)
class GpuStage:
    """A statement in a part."""

    statement: Staged
    shift: ir.Shape
    """Where the statement's box begins in the part's."""
    is_patch: bool = False

    @property
    def pins(self) -> dict[int, int]:
        """The axes of the part along which it has one place only, and those places."""
        return {axis: self.shift[axis] for axis, length in enumerate(self.statement.shape) if length == 1}

    @property
    def ends(self) -> ir.Shape:
        return tuple(first + length for first, length in zip(self.shift, self.statement.shape, strict=True))

    def placed(self, access: ir.Access) -> ir.Access:
        """In the axes of the part."""
        axes = ir.identity(len(self.shift))
        return access.substitute(tuple(axis + -first for axis, first in zip(axes, self.shift, strict=True)))


@dataclass
class Part:
    """Stages that share a box of threads."""

    stages: list[GpuStage]
    local: set[ir.Buffer] = field(default_factory=set)
    """Temporaries that only this part touches, and that each thread keeps in a register."""

    @property
    def shape(self) -> ir.Shape:
        return tuple(map(max, zip(*(stage.ends for stage in self.stages), strict=True)))

    def accesses_of(self, buffer: ir.Symbol) -> set[ir.Access]:
        """In the axes of the part."""
        return {s.placed(a) for s in self.stages for a in walk.accesses(s.statement) if a.buffer is buffer}

    def producer(self, position: int, load: ir.Access) -> int | None:
        """The position of the stage that last stored what a stage loads, if the same thread always did."""
        stage = self.stages[position]
        for before in reversed(range(position)):
            earlier, statement = self.stages[before], self.stages[before].statement
            target = walk.target_of(statement)
            if target and may_overlap(load, stage.statement.shape, target, statement.shape):
                is_same = _pinned(stage.placed(load), stage.pins) == _pinned(
                    earlier.placed(target), stage.pins
                )
                is_plain = isinstance(statement, ir.Assign) and not (statement.final_only or load.is_indirect)
                return before if is_plain and is_same and _lies_within(stage, earlier, 0) else None
        return None


@dataclass(eq=False)
class GpuKernel:
    parts: list[Part] = field(default_factory=list)
    reason: str = ""
    """Why it is not part of the kernel before it."""
    loop: ir.Loop | None = None
    """A loop that each thread runs for itself, as in a sum over rows or a solve for each column."""

    @property
    def stages(self) -> list[GpuStage]:
        return [stage for part in self.parts for stage in part.stages]

    @property
    def statements(self) -> list[Staged]:
        return [stage.statement for stage in self.stages]

    @property
    def reductions(self) -> list[ir.Reduce]:
        return [statement for statement in self.statements if isinstance(statement, ir.Reduce)]


class GpuFuser:
    def __init__(self, program: ir.Program) -> None:
        everything = list(walk.statements(program.body))
        self._mentions = walk.mentions(program.body)
        self._outermost = program.loop
        self._moved = walk.moved_symbols(program.body)
        self._uses = Counter(symbol for statement in everything for symbol in _used_by(statement))
        self._uses.update(program.outputs)
        self._temporaries = walk.allocated(program.body) - walk.in_indices(program.body)

    def fuse(self, block: ir.Block) -> Iterator[GpuKernel | ir.Statement]:
        """The block with its array statements in kernels. A scalar statement goes ahead of one if it can."""
        kernel = GpuKernel()
        for statement in block:
            if isinstance(statement, ir.Loop) and (looping := self._inside_threads(statement)):
                yield from (*self._closed(kernel), *looping)
                kernel = GpuKernel(reason=obstacles.lies_between(statement))
                continue
            try:
                if isinstance(statement, Staged) and kernel.parts:
                    add_to_kernel(statement, kernel)
                    continue
                if kernel.parts:
                    obstacles.require_can_run_ahead(statement, kernel.statements)
            except Obstacle as obstacle:
                yield from self._closed(kernel)
                kernel = GpuKernel(reason=str(obstacle))
            # A store to one element may join a kernel, but is not worth a launch of its own.
            if isinstance(statement, Staged) and (statement.shape or isinstance(statement, ir.Reduce)):
                add_to_kernel(statement, kernel)
            else:
                yield statement
        yield from self._closed(kernel)

    def _inside_threads(self, loop: ir.Loop) -> list[GpuKernel | ir.Statement]:
        """A fixed loop as one kernel, if its body is one part, and each thread keeps to its own elements."""
        if loop is self._outermost or not loop.extent or loop.carries or loop.proceed:
            return []
        is_plain = all(
            isinstance(s, ir.Store) or (isinstance(s, ir.Allocate) and s.buffer not in self._moved)
            for s in loop.body
        )
        if not is_plain or sum(loop.counter in _used_by(s) for s in loop.body) != self._uses[loop.counter]:
            return []
        *allocations, kernel = steps = list(self.fuse(loop.body))
        if not (isinstance(kernel, GpuKernel) and all(isinstance(step, ir.Allocate) for step in allocations)):
            return []
        part, *others = kernel.parts
        for buffer in {symbol for stage in part.stages for symbol in walk.writes(stage.statement)}:
            if others or not _is_one_threads(part.accesses_of(buffer), len(part.shape)):
                return []
        kernel.loop = loop
        return steps

    def _closed(self, kernel: GpuKernel) -> Iterator[GpuKernel]:
        for part in kernel.parts:
            lowest = [min(0, *firsts) for firsts in zip(*(stage.shift for stage in part.stages), strict=True)]
            part.stages = [replace(s, shift=_minus(s.shift, lowest)) for s in part.stages]
            inside = Counter(b for s in part.stages for b in {a.buffer for a in walk.accesses(s.statement)})
            part.local = {
                buffer
                for buffer in self._temporaries.intersection(inside)
                if 1 < inside[buffer] == self._mentions[buffer] - 1 and _is_one_element(buffer, part)
            }
        if kernel.parts:
            yield kernel


def _minus(left: Sequence[int], right: Sequence[int]) -> ir.Shape:
    return tuple(a - b for a, b in zip(left, right, strict=True))


def _used_by(statement: ir.Statement) -> set[ir.Symbol]:
    return {*walk.reads(statement), *walk.symbols(*walk.accesses(statement))}


def _is_one_threads(accesses: set[ir.Access], ndim: int) -> bool:
    """Whether each axis of the box is an index of the buffer, and the same one in all the accesses."""
    columns = [set(indices) for indices in zip(*(access.indices for access in accesses), strict=True)]
    fixed = [index.terms for (index, *others) in columns if not others]
    return ndim > 0 and all(((ir.Axis(axis), 1),) in fixed for axis in range(ndim))


def _is_one_element(buffer: ir.Buffer, part: Part) -> bool:
    accesses = part.accesses_of(buffer)
    return len(accesses) == 1 and _is_own(accesses.pop(), len(part.shape))


def _is_own(access: ir.Access, ndim: int) -> bool:
    """Whether each place of a box, however far it is extended, has an element of its own."""
    return all(any(_moving(index) == [ir.Axis(axis)] for index in access.indices) for axis in range(ndim))


def _moving(index: ir.Index) -> list[ir.Atom]:
    return [atom for atom in index.atoms() if not isinstance(atom, ir.Var)]


def _conflicts(statement: Staged, stage: GpuStage) -> list[tuple[ir.Access, ir.Access]]:
    """The pairs of a statement's access and an earlier stage's that have to keep their order."""
    target, written = walk.target_of(statement), walk.target_of(stage.statement)
    return [
        (ours, theirs)
        for ours in walk.accesses(statement)
        for theirs in walk.accesses(stage.statement)
        if (ours == target or theirs == written)
        and may_overlap(ours, statement.shape, theirs, stage.statement.shape)
    ]


def add_to_kernel(statement: Staged, kernel: GpuKernel) -> None:
    """Put the statement into the kernel, or raise Obstacle and leave the kernel unchanged."""
    obstacles.require_no_pending_reduction(statement, kernel.statements)
    reductions = [s for s in (*kernel.statements, statement) if isinstance(s, ir.Reduce)]
    if kernel.parts and any(reduction.kept for reduction in reductions):
        raise Obstacle("a reduction along an axis runs alone")
    obstacles.require_room(kernel.statements, MOST_PIECES)
    wholes = {_origin(each): each for each in kernel.statements}
    if _origin(statement) not in wholes:
        obstacles.require_room(list(wholes.values()), _MOST_STAGES)
    conflicts = [(stage, *pair) for stage in kernel.stages for pair in _conflicts(statement, stage)]
    for part in kernel.parts if len(kernel.parts) == 1 or not reductions else ():
        if joined := _joined(statement, part, conflicts):
            return part.stages.append(joined)
        if patch := _as_patch(statement, part, conflicts):
            return part.stages.append(patch)
    if conflicts:
        label = conflicts[0][1].buffer.label
        raise Obstacle(f"one thread would touch an element of {label} that another writes")
    if kernel.parts and reductions:
        raise Obstacle("a reduction shares a kernel only with statements of its own shape")
    kernel.parts.append(Part([GpuStage(statement, _natural_shift(statement))]))


def _origin(statement: Staged) -> object:
    """The same for the pieces of one statement, which need few parameters of their own."""
    atoms = (atom for access in walk.accesses(statement) for atom in access.atoms())
    is_plain = not any(isinstance(atom, ir.Wrap | ir.Lookup) for atom in atoms)
    return (statement.spans, *walk.writes(statement)) if is_plain else statement


def _offsets(access: ir.Access, ndim: int) -> list[int]:
    """For each axis of the box, the offset of the index that steps with it by one."""
    plain = {index.terms: index.offset for index in access.indices}
    return [plain.get(((ir.Axis(axis), 1),), 0) for axis in range(ndim)]


def _natural_shift(statement: Staged) -> ir.Shape:
    """Threads are numbered as the elements that they write, so that a warp's stores are aligned."""
    ndim = len(statement.shape)
    offsets = _offsets(statement.target, ndim) if isinstance(statement, ir.Store) else [0] * ndim
    return tuple(offset if offset <= MAX_DISTANCE else 0 for offset in offsets)


def _joined(
    statement: Staged, part: Part, conflicts: list[tuple[GpuStage, ir.Access, ir.Access]]
) -> GpuStage | None:
    """The statement as a stage of this part, if each of its conflicts then lies within one thread."""
    ndim, first = len(statement.shape), part.stages[0]
    if ndim != len(part.shape) or not all(any(s is other for other in part.stages) for s, _, _ in conflicts):
        return None
    shift = _natural_shift(statement)
    for earlier, ours, theirs in [conflict for conflict in conflicts if not conflict[0].is_patch][:1]:
        shift = _minus(_offsets(ours, ndim), _offsets(earlier.placed(theirs), ndim))
    stage = GpuStage(statement, shift)
    corners = zip((*stage.shift, *stage.ends), (*first.shift, *first.ends), strict=True)
    is_alike = all(abs(ours - theirs) <= MAX_DISTANCE // 2 for ours, theirs in corners)
    return (
        stage
        if is_alike and all(_is_same_thread(stage, ours, s, theirs) for s, ours, theirs in conflicts)
        else None
    )


def _as_patch(
    statement: Staged, part: Part, conflicts: list[tuple[GpuStage, ir.Access, ir.Access]]
) -> GpuStage | None:
    """The statement on those threads of this part that touch the elements which it does, if they suffice."""
    is_here = all(any(s is other for other in part.stages) for s, _, _ in conflicts)
    if not (conflicts and is_here and isinstance(statement, ir.Assign)) or statement.target.is_indirect:
        return None
    earlier, ours, theirs = conflicts[0]
    ndim, axes = len(part.shape), dict[int, ir.Index]()
    places = {axis: range(place, place + 1) for axis, place in earlier.pins.items()}
    for our_index, their_index in zip(ours.indices, earlier.placed(theirs).indices, strict=True):
        axis = next((k for k in range(ndim) if (ir.Axis(k), 1) in their_index.terms), None)
        if axis is None:
            continue
        thread = our_index - (their_index - ir.Index.of(ir.Axis(axis)))
        match thread.terms:
            case ():
                places[axis] = range(thread.offset, thread.offset + 1)
            case ((ir.Axis(number), 1 | -1 as step),):
                length = statement.shape[number]
                back = (length - 1) * (step < 0)
                axes[number] = ir.Index.of(ir.Axis(axis)) * step + back
                places[axis] = range(thread.offset - back, thread.offset - back + length)
    shape = tuple(len(places.get(axis, ())) for axis in range(ndim))
    if len(axes) < len(statement.shape) or math.prod(shape) != math.prod(statement.shape):
        return None
    moved = tuple(axes[number] for number in range(len(axes)))
    target, value = statement.target.substitute(moved), walk.reindex(statement.value, moved)
    shift = tuple(places[axis].start for axis in range(ndim))
    stage = GpuStage(
        replace(statement, target=target, value=value, shape=shape, only=()), shift, is_patch=True
    )
    same_thread = all(_is_same_thread(stage, a.substitute(moved), s, b) for s, a, b in conflicts)
    return stage if same_thread and _lies_within(stage, part.stages[0], MAX_DISTANCE // 2) else None


def _lies_within(stage: GpuStage, other: GpuStage, margin: int) -> bool:
    overhangs = *_minus(other.shift, stage.shift), *_minus(stage.ends, other.ends)
    return max(overhangs, default=0) <= margin


def _pinned(access: ir.Access, pins: Mapping[int, int]) -> ir.Access:
    def place(atom: ir.Axis | ir.Var) -> ir.Index:
        if isinstance(atom, ir.Axis) and atom.number in pins:
            return ir.Index(pins[atom.number])
        return ir.Index.of(atom)

    return access.map(place) if pins else access


def _is_same_thread(stage: GpuStage, ours: ir.Access, other: GpuStage, theirs: ir.Access) -> bool:
    """Whether two threads that name one element, in these two stages, agree along every axis of the part."""
    ours, theirs = stage.placed(ours), other.placed(theirs)
    for axis in range(len(stage.shift)):
        places = [each.pins[axis] for each in (stage, other) if axis in each.pins]
        if len(places) == 2:
            agree = places[0] == places[1]
        else:
            # An index of the stage that is free along the axis has to tell the place.
            free, pins = theirs if axis in stage.pins else ours, dict(zip([axis], places, strict=False))
            indices = zip(
                free.indices, _pinned(ours, pins).indices, _pinned(theirs, pins).indices, strict=True
            )
            agree = any(_moving(index) == [ir.Axis(axis)] and one == two for index, one, two in indices)
        if not agree:
            return False
    return True
