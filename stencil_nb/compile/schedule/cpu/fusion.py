"""Loop fusion for CPU threads: put consecutive array statements into one kernel, one pass over memory.

Fusion is greedy. A statement joins the open kernel if skewing can place it there, and otherwise starts the
next kernel. A temporary that only one kernel touches is marked for storage folding.

    flux = u[1:] - u[:-1]                   kernel 1, with `flux` folded
    u[1:-1] += flux[1:] - flux[:-1]         kernel 1, with a skew
    v[:] = u[::-1]                          kernel 2: the distance to the store of `u` is not constant

Needs: no statement reads what it overwrites, which `separate_self_overlap` sees to.

Right because the skews keep every dependence within a kernel, and the kernels run in the program's order.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule import obstacles
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Dimension
from stencil_nb.compile.schedule.cpu.sparse_points import at_points, steady_buffers
from stencil_nb.compile.schedule.cpu.stages import STREAMING, TILED, CpuStage, grid_axes, stage_of
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings

_MAX_STAGES = 64


@dataclass(eq=False)
class CpuKernel:
    """Fused stages, in the program's order."""

    stages: list[CpuStage] = field(default_factory=list)
    streaming: Dimension = field(default_factory=lambda: Dimension(STREAMING))
    tiled: Dimension | None = field(default_factory=lambda: Dimension(TILED))
    """None where the kernel cannot be cut into tiles."""
    folded: list[ir.Buffer] = field(default_factory=list)
    """The temporaries that live and die inside the kernel, and so need only a few planes."""
    reason: str = ""
    """Why it is not part of the kernel before it."""

    @property
    def statements(self) -> list[ir.Assign | ir.Reduce]:
        return [stage.statement for stage in self.stages]

    def admit(self, stage: CpuStage, conflicts: Sequence[Conflict]) -> None:
        """Add a stage, or raise Obstacle and stay unchanged."""
        streaming = self.streaming.extended(stage, conflicts)
        if not streaming.fits_period(1):
            raise Obstacle(f"a periodic axis of {streaming.period} planes is too short")
        self.stages.append(stage)
        is_whole = isinstance(stage.statement, ir.Reduce)  # Cutting its planes would change its rounding.
        tiled, self.streaming, self.tiled = self.tiled, streaming, None
        if tiled and not is_whole:
            with contextlib.suppress(Obstacle):
                self.tiled = tiled.extended(stage, conflicts)


class CpuFuser:
    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._settings, self._steady = settings, steady_buffers(program)
        self._mentions = walk.mentions(program.body)
        self._temporaries = walk.allocated(program.body) if settings.fold else set()
        self._temporaries -= set(() if program.has_final_iteration else program.outputs)

    def fuse(self, block: ir.Block, ndim: int, points_too: bool) -> Iterator[CpuKernel | ir.Statement]:
        """The block with its array statements gathered into kernels. Inner blocks are left as they are.

        Without `points_too`, statements on single elements make no kernel by themselves.
        """
        kernel, swaps = CpuKernel(), []
        for statement in block:
            if isinstance(statement, ir.Swap) and kernel.stages:  # A branch, a loop or the end comes next.
                swaps.append(statement)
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
                yield from swaps
                kernel, swaps = CpuKernel(reason=str(obstacle)), []
                if stage:
                    kernel.admit(stage, [])
            if not stage:
                yield statement
        yield from self._close(kernel, block, points_too)
        yield from swaps

    def _join(self, stage: CpuStage, kernel: CpuKernel) -> None:
        stages = kernel.stages
        if stages and not self._settings.fuse:
            raise Obstacle("the schedule has fuse=off")
        obstacles.require_no_pending_reduction(stage.statement, kernel.statements)
        if stages and (stage.is_1d_reduction or stages[0].is_1d_reduction):
            raise Obstacle("a reduction along one axis runs alone")
        obstacles.require_room(kernel.statements, _MAX_STAGES)
        conflicts = [
            Conflict(number, first, second)
            for number, earlier in enumerate(stages)
            for first, second in hazards(earlier, stage)
            if may_overlap(first, earlier.statement.shape, second, stage.statement.shape)
        ]
        kernel.admit(stage, conflicts)

    def _close(
        self, kernel: CpuKernel, block: ir.Block, points_too: bool
    ) -> Iterator[CpuKernel | ir.Statement]:
        """Finish a kernel: choose its folded temporaries, and whether it may be tiled."""
        if not any(stage.statement.shape or points_too for stage in kernel.stages):
            yield from kernel.statements
            return
        if all(stage.maps[TILED].axis is None for stage in kernel.stages):
            kernel.tiled = None
        inside = Counter(b for s in kernel.stages for b in dict.fromkeys(a.buffer for a in s.accesses))
        kernel.folded = [
            buffer
            for buffer, count in inside.items()
            if buffer in self._temporaries
            and self._mentions[buffer] == count + 1 > 2
            and ir.Allocate(buffer) in block
            and all(_is_box(s) for s in kernel.stages if s.target and s.target.buffer is buffer)
            and kernel.streaming.uses(kernel.stages, buffer)
        ]
        too_wide = [b for b in kernel.folded if kernel.tiled and not kernel.tiled.uses(kernel.stages, b)]
        ndim = max(len(stage.statement.shape) for stage in kernel.stages)
        if any(len(grid_axes(buffer)) == ndim == 2 for buffer in too_wide):
            # A few whole rows fit in cache, so a plane gains more by folding than by tiles.
            kernel.tiled = None
        else:
            kernel.folded = [buffer for buffer in kernel.folded if buffer not in too_wide]
        yield kernel


def hazards(earlier: CpuStage, later: CpuStage) -> list[tuple[ir.Access, ir.Access]]:
    """The pairs of accesses of which at least one writes."""
    pairs = [(earlier.target, access) for access in later.accesses if earlier.target]
    return pairs + [(access, later.target) for access in earlier.accesses if later.target]


def _is_box(stage: CpuStage) -> bool:
    """Whether it writes every element of a plain slice."""
    assert stage.target
    terms = [term for index in stage.target.indices for term in index.terms]
    is_plain = all(isinstance(atom, ir.Axis) and step == 1 for atom, step in terms)
    return is_plain and len(set(terms)) == len(terms) == sum(bool(i.terms) for i in stage.target.indices)
