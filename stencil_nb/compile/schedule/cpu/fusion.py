"""Fuse array statements into kernels, each of which is one pass over memory.

A statement joins the kernel before it if it finds a place on that kernel's line. If not, it starts one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Line
from stencil_nb.compile.schedule.cpu.sparse_points import at_points, steady_buffers
from stencil_nb.compile.schedule.cpu.stages import ACROSS, MARCH, Stage, grid_axes, stage_of
from stencil_nb.compile.schedule_settings import ScheduleSettings

_TOO_FAR = "is read and written at planes that are not a short, fixed distance apart"
_MAX_STAGES = 64


@dataclass(eq=False)
class Kernel:
    stages: list[Stage] = field(default_factory=list)
    march: Line = field(default_factory=lambda: Line(MARCH))
    across: Line | None = field(default_factory=lambda: Line(ACROSS))
    """None where it cannot be cut into tiles."""
    folded: list[ir.Buffer] = field(default_factory=list)
    """Temporaries that live and die inside the kernel, and need only a window of planes."""
    reason: str = ""
    """Why it is not part of the kernel before it."""

    def admit(self, stage: Stage, conflicts: Sequence[Conflict]) -> str | None:
        """Add a stage, or say why not."""
        march = self.march.extended(stage, conflicts)
        if isinstance(march, ir.Buffer):
            return f"{march.label} {_TOO_FAR}"
        if not march.can_go_round(1):
            return f"a periodic axis of {march.period} planes is too short"
        across = self.across and self.across.extended(stage, conflicts)
        is_whole = isinstance(stage.statement, ir.Reduce)  # Cutting its planes would change its rounding.
        self.stages.append(stage)
        self.march, self.across = march, across if isinstance(across, Line) and not is_whole else None
        return None


Step = Kernel | ir.Statement


class Fuser:
    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._settings, self._steady = settings, steady_buffers(program)
        self._mentions = walk.mentions(program.body)
        self._temporaries = walk.allocated(program.body) if settings.fold else set()
        self._temporaries -= set(() if program.has_final_iteration else program.outputs)

    def fuse(self, block: ir.Block, ndim: int, points_too: bool) -> Iterator[Step]:
        """The block with its array statements gathered into kernels. Inner blocks are left as they are.

        Without `points_too`, statements on single elements make no kernel by themselves.
        """
        kernel, exchanges = Kernel(), []
        for statement in block:
            if isinstance(statement, ir.Swap) and kernel.stages:  # A branch, a loop or the end comes next.
                exchanges.append(statement)
                continue
            stage = stage_of(statement, ndim) if isinstance(statement, ir.Assign | ir.Reduce) else None
            if stage and points_too:
                stage = at_points(stage, ndim, self._steady, kernel.stages[-1] if kernel.stages else None)
            if reason := self._join(stage, kernel) if stage else _obstacle(statement, kernel.stages):
                yield from self._close(kernel, block, points_too)
                yield from exchanges
                kernel, exchanges = Kernel(reason=reason), []
                if stage:
                    kernel.admit(stage, [])
            if not stage:
                yield statement
        yield from self._close(kernel, block, points_too)
        yield from exchanges

    def _join(self, stage: Stage, kernel: Kernel) -> str | None:
        stages = kernel.stages
        if stages and not self._settings.fuse:
            return "the schedule has fuse=off"
        if reason := _needs_reduction(stage.statement, stages):
            return reason
        if stages and (stage.is_blocked or stages[0].is_blocked):
            return "a reduction along one axis runs alone"
        if len(stages) == _MAX_STAGES:
            return f"a kernel holds at most {_MAX_STAGES} statements"
        conflicts = [
            Conflict(number, first, second)
            for number, earlier in enumerate(stages)
            for first, second in hazards(earlier, stage)
            if may_overlap(first, earlier.statement.shape, second, stage.statement.shape)
        ]
        return kernel.admit(stage, conflicts)

    def _close(self, kernel: Kernel, block: ir.Block, points_too: bool) -> Iterator[Step]:
        if not any(stage.statement.shape or points_too for stage in kernel.stages):
            yield from (stage.statement for stage in kernel.stages)
            return
        if all(stage.tracks[ACROSS].axis is None for stage in kernel.stages):
            kernel.across = None
        inside = Counter(b for s in kernel.stages for b in dict.fromkeys(a.buffer for a in s.accesses))
        kernel.folded = [
            buffer
            for buffer, count in inside.items()
            if buffer in self._temporaries
            and self._mentions[buffer] == count + 1 > 2
            and ir.Allocate(buffer) in block
            and all(_is_box(s) for s in kernel.stages if s.target and s.target.buffer is buffer)
            and kernel.march.uses(kernel.stages, buffer)
        ]
        too_wide = [b for b in kernel.folded if kernel.across and not kernel.across.uses(kernel.stages, b)]
        ndim = max(len(stage.statement.shape) for stage in kernel.stages)
        if any(len(grid_axes(buffer)) == ndim == 2 for buffer in too_wide):
            # A few whole rows fit in cache, so a plane gains more by folding than by tiles.
            kernel.across = None
        else:
            kernel.folded = [buffer for buffer in kernel.folded if buffer not in too_wide]
        yield kernel


def hazards(earlier: Stage, later: Stage) -> list[tuple[ir.Access, ir.Access]]:
    """The pairs of accesses of which at least one writes."""
    pairs = [(earlier.target, access) for access in later.accesses if earlier.target]
    return pairs + [(access, later.target) for access in earlier.accesses if later.target]


def _is_box(stage: Stage) -> bool:
    """Whether it writes every element of a plain slice."""
    assert stage.target
    terms = [term for index in stage.target.indices for term in index.terms]
    is_plain = all(isinstance(atom, ir.Axis) and step == 1 for atom, step in terms)
    return is_plain and len(set(terms)) == len(terms) == sum(bool(i.terms) for i in stage.target.indices)


def _obstacle(statement: ir.Statement, stages: list[Stage]) -> str | None:
    """Why a scalar statement cannot run ahead of the kernel that is being gathered."""
    if not stages:
        return None
    if isinstance(statement, ir.If | ir.AnyLoop):
        kind = "branch" if isinstance(statement, ir.If) else "loop"
        return f"a {kind} on line {statement.span.line} lies between"
    if isinstance(statement, ir.Communicate):
        return "the ranks exchange data between"
    if isinstance(statement, ir.Let | ir.Check):
        for load in walk.loads(*walk.operands(statement)):
            if any(s.target and may_overlap(load, (), s.target, s.statement.shape) for s in stages):
                return f"an element of {load.buffer.label} is read between"
        return _needs_reduction(statement, stages)
    return None


def _needs_reduction(statement: ir.Statement, stages: list[Stage]) -> str | None:
    needed = walk.reads(statement)
    for stage in stages:
        if isinstance(stage.statement, ir.Reduce) and stage.statement.result in needed:
            return f"the reduction on line {stage.statement.spans[-1].line} has to finish first"
    return None
