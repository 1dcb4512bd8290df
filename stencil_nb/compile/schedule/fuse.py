"""Fuse array statements into kernels that march along the outermost axis.

Each statement is a stage whose planes have positions on a common line. Two stages that touch the same
plane of a buffer, one of them writing, do so at a fixed distance. The later stage then lags far enough
behind for every such plane to be touched in the program's order, and so finds it still in cache. A
statement for which some distance is not small and fixed starts a new kernel.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap

MAX_DISTANCE = 6
_TOO_FAR = "is read and written at planes that are not a short, fixed distance apart"
MAX_STAGES = 16
"""Numba's compile time grows faster than the length of a function."""
SUM_BLOCK = 256
"""Reductions combine this many neighbours at a time, whatever the number of threads."""


@dataclass(frozen=True)
class Stage:
    statement: ir.Assign | ir.Reduce
    axis: int | None
    """The statement's axis that marches. Without one, the stage is a single plane."""
    pace: int = 1
    origin: int = 0
    """Plane `p` of the stage has the position `origin + pace * p`."""
    lag: int = 0
    """How far behind the front it runs. Also how far short of a seam its thread stops."""
    lead: int = 0
    """How far past a seam its thread starts."""

    @property
    def planes(self) -> int:
        return 1 if self.axis is None else self.statement.shape[self.axis]

    @property
    def target(self) -> ir.Access | None:
        return walk.target_of(self.statement)

    @property
    def accesses(self) -> list[ir.Access]:
        return walk.accesses(self.statement)

    @property
    def is_blocked(self) -> bool:
        """A reduction along the march itself, which can be cut only between its blocks."""
        return isinstance(self.statement, ir.Reduce) and len(self.statement.shape) == 1

    def shift(self, access: ir.Access) -> int | None:
        """The buffer's plane minus the stage's position, if that is fixed."""
        axis = march_axis(access.buffer)
        index = ir.Index() if axis is None else access.indices[axis]
        expected = () if self.axis is None else ((ir.Axis(self.axis), self.pace),)
        return index.offset - self.origin if index.terms == expected else None


@dataclass(frozen=True, eq=False)
class Kernel:
    stages: tuple[Stage, ...]
    folded: frozenset[ir.Buffer] = field(default_factory=frozenset)
    """Temporaries that live and die inside the kernel, and need only a window of planes."""
    reason: str = ""
    """Why it is not part of the kernel before it."""


def march_axis(buffer: ir.Buffer) -> int | None:
    """The axis of largest stride, passing over a short one that only counts components."""
    axes = sorted(
        (k for k, length in enumerate(buffer.shape) if length > 1), key=lambda k: -abs(buffer.strides[k])
    )
    for position, axis in enumerate(axes):
        length, inner = buffer.shape[axis], [buffer.shape[k] for k in axes[position + 1 :]]
        if length >= max(inner, default=0) or not (length <= 4 or (length < 16 and math.prod(inner) >= 4096)):
            return axis
    return None


class Fuser:
    def __init__(self, program: ir.Program) -> None:
        everything = list(walk.statements(program.body))
        self._mentions = Counter(s for each in everything for s in {*walk.reads(each), *walk.writes(each)})
        self._temporaries = {s.buffer for s in everything if isinstance(s, ir.Allocate)}
        self._temporaries -= set(() if program.has_final_trip else program.outputs)

    def fuse(self, block: ir.Block) -> Iterator[Kernel | ir.Statement]:
        """The block with its array statements gathered into kernels. Inner blocks are left as they are."""
        stages: list[Stage] = []
        reason = ""
        for statement in block:
            placed = (
                _place(statement, stages)
                if isinstance(statement, ir.Assign | ir.Reduce)
                else _obstacle(statement, stages)
            )
            if isinstance(placed, str):
                yield from self._close(stages, block, reason)
                stages, reason = [], placed
            if isinstance(statement, ir.Assign | ir.Reduce):
                stages.append(placed if isinstance(placed, Stage) else _unplaced(statement))
            else:
                yield statement
        yield from self._close(stages, block, reason)

    def _close(self, stages: list[Stage], block: ir.Block, reason: str) -> Iterator[Kernel | ir.Statement]:
        if not any(stage.statement.shape for stage in stages):
            yield from (stage.statement for stage in stages)
            return
        inside = Counter(
            buffer for stage in stages for buffer in {access.buffer for access in stage.accesses}
        )
        folded = set()
        for buffer in self._temporaries.intersection(inside):
            if (
                self._mentions[buffer] == inside[buffer] + 1
                and ir.Allocate(buffer) in block
                and inside[buffer] > 1
            ):
                shifts = [stage.shift(a) for stage in stages for a in stage.accesses if a.buffer is buffer]
                fixed = [shift for shift in shifts if shift is not None]
                if (
                    march_axis(buffer) is not None
                    and fixed == shifts
                    and max(fixed) - min(fixed) <= 4 * MAX_DISTANCE
                ):
                    folded.add(buffer)
        yield Kernel(tuple(stages), frozenset(folded), reason)


def _obstacle(statement: ir.Statement, stages: list[Stage]) -> str | None:
    """Why a scalar statement cannot run ahead of the kernel that is being gathered."""
    if not stages:
        return None
    if isinstance(statement, ir.If | ir.Loop):
        kind = "branch" if isinstance(statement, ir.If) else "loop"
        return f"a {kind} on line {statement.span.line} lies between"
    if isinstance(statement, ir.Let | ir.Check):
        for load in walk.loads(*walk.operands(statement)):
            if any(s.target and may_overlap(load, (), s.target, s.statement.shape) for s in stages):
                return f"an element of {load.buffer.name} is read between"
        return _needs_reduction(statement, stages)
    return None


def _needs_reduction(statement: ir.Statement, stages: list[Stage]) -> str | None:
    needed = walk.reads(statement)
    for stage in stages:
        if isinstance(stage.statement, ir.Reduce) and stage.statement.result in needed:
            return f"the reduction on line {stage.statement.spans[-1].line} has to finish first"
    return None


def _unplaced(statement: ir.Assign | ir.Reduce) -> Stage:
    target = walk.target_of(statement)
    if target and target.is_indirect:  # One thread keeps a scatter in order.
        return Stage(statement, None)
    axis = march_axis(target.buffer) if target else None
    if target and axis is not None:
        index = target.indices[axis]
        match index.terms:
            case ():
                return Stage(statement, None, origin=index.offset)
            case ((ir.Axis(number), pace),) if pace > 0:
                return Stage(statement, number, pace, index.offset)
    return Stage(statement, 0 if statement.shape else None)


def _place(statement: ir.Assign | ir.Reduce, stages: list[Stage]) -> Stage | str:
    """The statement as the kernel's next stage, or why it cannot be."""
    stage = _unplaced(statement)
    if not stages:
        return stage
    if reason := _needs_reduction(statement, stages):
        return reason
    if stage.is_blocked or stages[0].is_blocked:
        return "a reduction along one axis runs alone"
    if len(stages) == MAX_STAGES:
        return f"a kernel holds at most {MAX_STAGES} statements"
    distances: list[tuple[Stage, int]] = []
    accesses = stage.accesses
    for earlier in stages:
        pairs = [(earlier.target, access) for access in accesses if earlier.target]
        pairs += [(access, stage.target) for access in earlier.accesses if stage.target]
        for first, second in pairs:
            if may_overlap(first, earlier.statement.shape, second, statement.shape):
                before, after = earlier.shift(first), stage.shift(second)
                if before is not None and after is not None:
                    distances.append((earlier, after - before))
                    low, high = min(d for _, d in distances), max(d for _, d in distances)
                    if high - low <= 2 * MAX_DISTANCE:
                        continue
                return f"{first.buffer.name} {_TOO_FAR}"
    centre = (low + high) // 2 if distances else 0
    lag = max([0, *(earlier.lag + distance - centre for earlier, distance in distances)])
    lead = max([0, *(earlier.lead - distance + centre for earlier, distance in distances)])
    return replace(stage, origin=stage.origin + centre, lag=lag, lead=lead)
