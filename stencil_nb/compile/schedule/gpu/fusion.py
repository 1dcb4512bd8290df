"""Gather array statements into kernels for a grid of threads that cannot wait for each other.

The statements of one *part* share a box, and each thread runs them all at its own places. That is right
only where no thread touches what another writes. The parts of one kernel are independent of each other and
have blocks of their own, so that the faces of a boundary cost one launch.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap

NEAR = 6
"""Offsets up to this are part of a stencil's shape. Larger ones come from the size of the grid."""
_MOST_STAGES = 24

Staged = ir.Assign | ir.AtomicMax | ir.AssignIf | ir.Reduce
"""The statements that a kernel can hold."""


@dataclass(frozen=True)
class Stage:
    statement: Staged
    shift: ir.Shape
    """Where its box begins in the part's."""

    @property
    def ends(self) -> ir.Shape:
        return tuple(first + length for first, length in zip(self.shift, self.statement.shape, strict=True))

    def placed(self, access: ir.Access) -> ir.Access:
        """In the axes of the part."""
        axes = ir.identity(len(self.shift))
        return access.substitute(tuple(axis + -first for axis, first in zip(axes, self.shift, strict=True)))


@dataclass
class Part:
    stages: list[Stage]
    local: set[ir.Buffer] = field(default_factory=set)
    """Temporaries that only this part touches, and that each thread keeps in a register."""

    @property
    def shape(self) -> ir.Shape:
        return tuple(map(max, zip(*(stage.ends for stage in self.stages), strict=True)))


@dataclass(eq=False)
class Kernel:
    parts: list[Part] = field(default_factory=list)
    reason: str = ""
    """Why it is not part of the kernel before it."""
    loop: ir.Loop | None = None
    """Each thread makes all its iterations, as in a sum over rows or a solve for each column."""

    @property
    def stages(self) -> list[Stage]:
        return [stage for part in self.parts for stage in part.stages]

    @property
    def reductions(self) -> list[ir.Reduce]:
        return [stage.statement for stage in self.stages if isinstance(stage.statement, ir.Reduce)]


class Gatherer:
    def __init__(self, program: ir.Program) -> None:
        everything = list(walk.statements(program.body))
        self._mentions = walk.mentions(program.body)
        self._outermost = program.loop
        self._moved = walk.moved_symbols(program.body)
        self._uses = Counter(
            s for each in everything for s in {*walk.reads(each), *walk.symbols(*walk.accesses(each))}
        )
        self._uses.update(program.outputs)
        self._temporaries = walk.allocated(program.body) - walk.in_indices(program.body)

    def gather(self, block: ir.Block) -> Iterator[Kernel | ir.Statement]:
        """The block with its array statements in kernels. A scalar statement goes ahead of one if it can."""
        kernel = Kernel()
        for statement in block:
            if (
                isinstance(statement, ir.Loop)
                and statement is not self._outermost
                and (looping := self._inside_threads(statement))
            ):
                yield from (*self._closed(kernel), *looping)
                kernel = Kernel(reason=f"a loop on line {statement.span.line} lies between")
                continue
            is_array_work = isinstance(statement, ir.Reduce) or (
                isinstance(statement, ir.Store) and bool(statement.shape or kernel.parts)
            )
            if isinstance(statement, Staged) and is_array_work:
                if not (reason := _add(statement, kernel)):
                    continue
                yield from self._closed(kernel)
                kernel = Kernel(reason=reason)
                if statement.shape or isinstance(statement, ir.Reduce):
                    _add(statement, kernel)
                    continue
            elif kernel.parts and (reason := _obstacle(statement, kernel)):
                yield from self._closed(kernel)
                kernel = Kernel(reason=reason)
            yield statement
        yield from self._closed(kernel)

    def _inside_threads(self, loop: ir.Loop) -> list[Kernel | ir.Statement]:
        """A fixed loop as one kernel, if its body is one part, and each thread keeps to its own elements."""
        is_plain = all(
            isinstance(s, ir.Store) or (isinstance(s, ir.Allocate) and s.buffer not in self._moved)
            for s in loop.body
        )
        uses = sum(loop.counter in (*walk.reads(s), *walk.symbols(*walk.accesses(s))) for s in loop.body)
        if not (
            is_plain
            and loop.extent
            and not loop.carries
            and not loop.proceed
            and uses == self._uses[loop.counter]
        ):
            return []
        *allocations, kernel = steps = list(self.gather(loop.body))
        if not (isinstance(kernel, Kernel) and all(isinstance(step, ir.Allocate) for step in allocations)):
            return []
        part, *others = kernel.parts
        for buffer in {symbol for stage in part.stages for symbol in walk.writes(stage.statement)}:
            placed = [
                s.placed(a) for s in part.stages for a in walk.accesses(s.statement) if a.buffer is buffer
            ]
            if others or not _is_one_threads(placed, len(part.shape)):
                return []
        kernel.loop = loop
        return steps

    def _closed(self, kernel: Kernel) -> Iterator[Kernel]:
        for part in kernel.parts:
            lowest = [min(0, *firsts) for firsts in zip(*(stage.shift for stage in part.stages), strict=True)]
            part.stages = [
                replace(
                    stage, shift=tuple(first - low for first, low in zip(stage.shift, lowest, strict=True))
                )
                for stage in part.stages
            ]
            inside = Counter(b for s in part.stages for b in {a.buffer for a in walk.accesses(s.statement)})
            part.local = {
                buffer
                for buffer in self._temporaries.intersection(inside)
                if 1 < inside[buffer] == self._mentions[buffer] - 1 and _is_one_element(buffer, part)
            }
        if kernel.parts:
            yield kernel


def _is_one_threads(accesses: list[ir.Access], ndim: int) -> bool:
    """Whether each axis of the box is an index of the buffer, and the same one in all the accesses."""
    columns = [set(indices) for indices in zip(*(access.indices for access in accesses), strict=True)]
    fixed = [index.terms for (index, *others) in columns if not others]
    return ndim > 0 and all(((ir.Axis(axis), 1),) in fixed for axis in range(ndim))


def _is_one_element(buffer: ir.Buffer, part: Part) -> bool:
    accesses = {s.placed(a) for s in part.stages for a in walk.accesses(s.statement) if a.buffer is buffer}
    return len(accesses) == 1 and _is_own(accesses.pop(), len(part.shape))


def _is_own(access: ir.Access, ndim: int) -> bool:
    """Whether each place of a box, however far it is extended, has an element of its own."""
    moving = [[atom for atom in index.atoms() if not isinstance(atom, ir.Var)] for index in access.indices]
    return all([ir.Axis(axis)] in moving for axis in range(ndim))


def _conflicts(statement: ir.Statement, stage: Stage) -> list[tuple[ir.Access, ir.Access]]:
    """The pairs of a statement's access and an earlier stage's that have to keep their order."""
    target, written = walk.target_of(statement), walk.target_of(stage.statement)
    return [
        (ours, theirs)
        for ours in walk.accesses(statement)
        for theirs in walk.accesses(stage.statement)
        if (ours == target or theirs == written)
        and may_overlap(ours, walk.shape_of(statement), theirs, stage.statement.shape)
    ]


def _unfinished_reduction(statement: ir.Statement, kernel: Kernel) -> str:
    needed = [*walk.reads(statement), *walk.symbols(*walk.accesses(statement))]
    waiting = (reduction for reduction in kernel.reductions if reduction.result in needed)
    return next((f"the reduction on line {r.spans[-1].line} has to finish first" for r in waiting), "")


def _obstacle(statement: ir.Statement, kernel: Kernel) -> str:
    """Why a scalar statement cannot go ahead of the kernel."""
    if isinstance(statement, ir.If | ir.Loop):
        kind = "branch" if isinstance(statement, ir.If) else "loop"
        return f"a {kind} on line {statement.span.line} lies between"
    if isinstance(statement, ir.Swap):
        return f"{statement.buffer.label} changes memory between"
    for stage in kernel.stages:
        for ours, _ in _conflicts(statement, stage):
            return f"an element of {ours.buffer.label} is read between"
    return _unfinished_reduction(statement, kernel)


def _add(statement: Staged, kernel: Kernel) -> str:
    """Put the statement into the kernel, or say why it cannot go there."""
    if reason := _unfinished_reduction(statement, kernel):
        return reason
    reductions = [*kernel.reductions, *([statement] if isinstance(statement, ir.Reduce) else [])]
    if kernel.parts and any(reduction.kept for reduction in reductions):
        return "a reduction along an axis runs alone"
    if len(kernel.stages) == _MOST_STAGES:
        return f"a kernel holds at most {_MOST_STAGES} statements"
    conflicts = [(stage, *pair) for stage in kernel.stages for pair in _conflicts(statement, stage)]
    for part in kernel.parts if len(kernel.parts) == 1 or not reductions else ():
        if joined := _joined(statement, part, conflicts):
            part.stages.append(joined)
            return ""
    if conflicts:
        return f"one thread would touch an element of {conflicts[0][1].buffer.label} that another writes"
    if kernel.parts and reductions:
        return "a reduction shares a kernel only with statements of its own shape"
    kernel.parts.append(Part([Stage(statement, _natural_shift(statement))]))
    return ""


def _offsets(access: ir.Access, ndim: int) -> list[int]:
    """For each axis of the box, the offset of the index that steps with it by one."""
    plain = {index.terms: index.offset for index in access.indices}
    return [plain.get(((ir.Axis(axis), 1),), 0) for axis in range(ndim)]


def _natural_shift(statement: Staged) -> ir.Shape:
    """Threads are numbered as the elements that they write, so that a warp's stores are aligned."""
    ndim = len(statement.shape)
    offsets = _offsets(statement.target, ndim) if isinstance(statement, ir.Store) else [0] * ndim
    return tuple(offset if offset <= NEAR else 0 for offset in offsets)


def _joined(
    statement: Staged, part: Part, conflicts: list[tuple[Stage, ir.Access, ir.Access]]
) -> Stage | None:
    ndim, first = len(statement.shape), part.stages[0]
    if ndim != len(part.shape) or not all(any(s is other for other in part.stages) for s, _, _ in conflicts):
        return None
    shift = _natural_shift(statement)
    for earlier, ours, theirs in conflicts[:1]:
        shift = tuple(
            a - b for a, b in zip(_offsets(ours, ndim), _offsets(earlier.placed(theirs), ndim), strict=True)
        )
    stage = Stage(statement, shift)
    corners = zip((*stage.shift, *stage.ends), (*first.shift, *first.ends), strict=True)
    is_alike = all(abs(ours - theirs) <= NEAR // 2 for ours, theirs in corners)
    same_thread = all(
        stage.placed(ours) == s.placed(theirs) and _is_own(ours, ndim) for s, ours, theirs in conflicts
    )
    return stage if is_alike and same_thread else None
