"""Fuse array statements into kernels, each of which is one pass over memory.

A statement joins the kernel before it if it finds a place on that kernel's line. If not, it starts one.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule import obstacles
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Line
from stencil_nb.compile.schedule.cpu.sparse_points import at_points, steady_buffers
from stencil_nb.compile.schedule.cpu.stages import ACROSS, MARCH, Stage, grid_axes, stage_of
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings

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

    @property
    def statements(self) -> list[ir.Assign | ir.Reduce]:
        return [stage.statement for stage in self.stages]

    def admit(self, stage: Stage, conflicts: Sequence[Conflict]) -> None:
        """Add a stage, or raise Obstacle and stay unchanged."""
        march = self.march.extended(stage, conflicts)
        if not march.can_go_round(1):
            raise Obstacle(f"a periodic axis of {march.period} planes is too short")
        self.stages.append(stage)
        is_whole = isinstance(stage.statement, ir.Reduce)  # Cutting its planes would change its rounding.
        across, self.march, self.across = self.across, march, None
        if across and not is_whole:
            with contextlib.suppress(Obstacle):
                self.across = across.extended(stage, conflicts)


class Fuser:
    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._settings, self._steady = settings, steady_buffers(program)
        self._mentions = walk.mentions(program.body)
        self._temporaries = walk.allocated(program.body) if settings.fold else set()
        self._temporaries -= set(() if program.has_final_iteration else program.outputs)

    def fuse(self, block: ir.Block, ndim: int, points_too: bool) -> Iterator[Kernel | ir.Statement]:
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
            try:
                if stage:
                    self._join(stage, kernel)
                elif kernel.stages:
                    obstacles.require_can_run_ahead(statement, kernel.statements)
            except Obstacle as obstacle:
                yield from self._close(kernel, block, points_too)
                yield from exchanges
                kernel, exchanges = Kernel(reason=str(obstacle)), []
                if stage:
                    kernel.admit(stage, [])
            if not stage:
                yield statement
        yield from self._close(kernel, block, points_too)
        yield from exchanges

    def _join(self, stage: Stage, kernel: Kernel) -> None:
        stages = kernel.stages
        if stages and not self._settings.fuse:
            raise Obstacle("the schedule has fuse=off")
        obstacles.require_no_pending_reduction(stage.statement, kernel.statements)
        if stages and (stage.is_blocked or stages[0].is_blocked):
            raise Obstacle("a reduction along one axis runs alone")
        obstacles.require_room(kernel.statements, _MAX_STAGES)
        conflicts = [
            Conflict(number, first, second)
            for number, earlier in enumerate(stages)
            for first, second in hazards(earlier, stage)
            if may_overlap(first, earlier.statement.shape, second, stage.statement.shape)
        ]
        kernel.admit(stage, conflicts)

    def _close(self, kernel: Kernel, block: ir.Block, points_too: bool) -> Iterator[Kernel | ir.Statement]:
        if not any(stage.statement.shape or points_too for stage in kernel.stages):
            yield from kernel.statements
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
