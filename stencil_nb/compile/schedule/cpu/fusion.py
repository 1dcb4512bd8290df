"""Loop fusion for CPU threads: put consecutive array statements into one kernel, one pass over memory.

Fusion is greedy. A statement joins the open kernel if skewing can place it there, and otherwise starts the
next kernel. A temporary that only one kernel touches is marked for storage folding.

    flux = u[1:] - u[:-1]                   kernel 1, with `flux` folded
    u[1:-1] += flux[1:] - flux[:-1]         kernel 1, with a skew
    v[:] = u[::-1]                          kernel 2: the distance to the store of `u` is not short

Needs: no statement reads what it overwrites, which `separate_self_overlap` sees to.

Right because the skews keep every dependence within a kernel, and the kernels run in the program's order.
"""

import contextlib
import operator
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule import obstacles
from stencil_nb.compile.schedule.cpu.points.placement import Placement
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Dimension
from stencil_nb.compile.schedule.cpu.stages import STREAMING, TILED, AffineMap, CpuStage, grid_axes, stage_of
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way

_MAX_STAGES = 64
"""Besides those of the final iteration, of which an array of components has one for each."""
_MANY_TEMPORARIES = 4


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
        give_way()
        streaming = self.streaming.extended(stage, conflicts)
        if not streaming.fits_period(1):
            raise Obstacle(f"a periodic axis of {streaming.period} planes is too short")
        self.stages.append(stage)
        is_whole = isinstance(stage.statement, ir.Reduce) and stage.maps[TILED].axis is None
        tiled, self.streaming, self.tiled = self.tiled, streaming, None
        if tiled and not is_whole:
            with contextlib.suppress(Obstacle):
                self.tiled = tiled.extended(stage, conflicts)


class Hazards:
    """The accesses of a kernel's stages, by the memory that they touch."""

    def __init__(self, memories: Mapping[ir.Symbol, ir.Symbol], stages: Sequence[CpuStage] = ()) -> None:
        """`memories` gives one name to buffers that may be the same memory."""
        self._memories, self._count = memories, 0
        self._stores: dict[ir.Symbol, list[tuple[int, ir.Access]]] = {}
        self._accesses: dict[ir.Symbol, list[tuple[int, ir.Access]]] = {}
        for stage in stages:
            self.add(stage)

    def _memory(self, access: ir.Access) -> ir.Symbol:
        return self._memories.get(access.buffer, access.buffer)

    def add(self, stage: CpuStage) -> None:
        if stage.target and not stage.only_records:
            self._stores.setdefault(self._memory(stage.target), []).append((self._count, stage.target))
        for access in stage.accesses[stage.only_records :]:
            self._accesses.setdefault(self._memory(access), []).append((self._count, access))
        self._count += 1

    def of(self, stage: CpuStage) -> list[tuple[int, ir.Access, ir.Access]]:
        """A stage's number, an access of it, and one of `stage` to the same memory. One of the two writes."""
        found = [(k, store, a) for a in stage.accesses for k, store in self._stores.get(self._memory(a), ())]
        if target := stage.target:
            found += [(k, access, target) for k, access in self._accesses.get(self._memory(target), ())]
        return sorted(found, key=operator.itemgetter(0))


class CpuFuser:
    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._settings, self._placement = settings, Placement(program)
        self._mentions = walk.mentions(program.body)
        self._temporaries = walk.allocated(program.body) if settings.fold else set()
        self._temporaries -= set(() if program.has_final_iteration else program.outputs)
        # A folded output is stored on the final iteration, which need not run the prologue.
        prologues = (s for s in walk.statements(program.body) if isinstance(s, ir.If) and s.is_prologue)
        self._temporaries -= walk.allocated(tuple(prologues)).intersection(program.outputs)

    def fuse(self, block: ir.Block, ndim: int, points_too: bool) -> Iterator[CpuKernel | ir.Statement]:
        """The block with its array statements gathered into kernels. Inner blocks are left as they are.

        Without `points_too`, statements on single elements make no kernel by themselves.
        """
        kernel, hazards, swaps = CpuKernel(), Hazards({}), []
        made = {statement.buffer for statement in block if isinstance(statement, ir.Allocate)}
        plain = (stage_of(s, ndim) if isinstance(s, ir.Assign | ir.Reduce) else None for s in block)
        stages = self._placement.stages(block, ndim) if points_too else plain
        for statement, stage in zip(block, stages, strict=True):
            give_way()
            if isinstance(statement, ir.Swap) and kernel.stages:  # A branch, a loop or the end comes next.
                swaps.append(statement)
                continue
            try:
                if stage and swaps:  # It was a loop, and has become one scatter.
                    obstacles.require_can_run_ahead(swaps[0], kernel.statements)
                if stage:
                    self._join(stage, kernel, hazards)
                elif kernel.stages and not isinstance(statement, ir.Allocate):
                    obstacles.require_can_run_ahead(statement, kernel.statements)
            except Obstacle as obstacle:
                yield from self._close(kernel, made, points_too)
                yield from swaps
                kernel, hazards, swaps = CpuKernel(reason=str(obstacle)), Hazards({}), []
                if stage:
                    kernel.admit(stage, [])
            if stage:
                hazards.add(stage)
            else:
                yield statement
        yield from self._close(kernel, made, points_too)
        yield from swaps

    def _join(self, stage: CpuStage, kernel: CpuKernel, hazards: Hazards) -> None:
        stages = kernel.stages
        if stages and not self._settings.fuse:
            raise Obstacle("the schedule has fuse=off")
        obstacles.require_no_pending_reduction(stage.statement, kernel.statements)
        if stages and stages[-1].is_1d_reduction and not stage.is_1d_reduction:
            raise Obstacle("a reduction along one axis ends its kernel")
        obstacles.require_room([each.statement for each in stages if not each.is_final_only], _MAX_STAGES)
        conflicts = [
            Conflict(number, first, second)
            for number, first, second in hazards.of(stage)
            if may_overlap(first, stages[number].statement.shape, second, stage.statement.shape)
        ]
        if stages and stage.is_1d_reduction:
            self._require_in_step([*stages, stage], kernel.streaming.extended(stage, conflicts))
        kernel.admit(stage, conflicts)

    def _require_in_step(self, stages: Sequence[CpuStage], streaming: Dimension) -> None:
        """Such a reduction has to be given whole blocks. A skew, or the end of a ring, would cut them."""
        plain = AffineMap(0, count=stages[-1].statement.shape[0])
        inside = Counter(b for s in stages for b in s.by_buffer)
        is_skewed = streaming.period or streaming.reach or any(affine != plain for affine in streaming.maps)
        may_fold = any(
            b in self._temporaries and self._mentions[b] == count + 1 for b, count in inside.items()
        )
        if (
            is_skewed
            or may_fold
            or any(len(s.statement.shape) != 1 for s in stages)
            or not stages[-1].scalar_result
        ):
            raise Obstacle("a reduction along one axis joins only statements that go in step with it")

    def _close(
        self, kernel: CpuKernel, made: Container[ir.Buffer], points_too: bool
    ) -> Iterator[CpuKernel | ir.Statement]:
        """Finish a kernel: choose its folded temporaries, and whether it may be tiled."""
        if not any(stage.statement.shape or points_too for stage in kernel.stages):
            yield from kernel.statements
            return
        if all(stage.maps[TILED].axis is None for stage in kernel.stages):
            kernel.tiled = None
        inside = Counter(b for s in kernel.stages for b in s.by_buffer)
        kernel.folded = [
            buffer
            for buffer, count in inside.items()
            if buffer in self._temporaries
            and self._mentions[buffer] == count + 1 > 2
            and buffer in made
            and all(_is_box(s) for s in kernel.stages if s.target and s.target.buffer is buffer)
            and kernel.streaming.uses(kernel.stages, buffer)
        ]
        too_wide = [b for b in kernel.folded if kernel.tiled and not kernel.tiled.uses(kernel.stages, b)]
        ndim = max(len(stage.statement.shape) for stage in kernel.stages)
        if len(too_wide) >= _MANY_TEMPORARIES or any(len(grid_axes(b)) == ndim == 2 for b in too_wide):
            # A few whole rows fit in cache, so a plane gains more by folding than by tiles. So does a
            # lattice in three dimensions, where each direction would make a trip to memory and back.
            kernel.tiled = None
        else:
            kernel.folded = [buffer for buffer in kernel.folded if buffer not in too_wide]
        yield kernel


def _is_box(stage: CpuStage) -> bool:
    """Whether it writes every element of a plain slice."""
    assert stage.target
    terms = [term for index in stage.target.indices for term in index.terms]
    is_plain = all(isinstance(atom, ir.Axis) and step == 1 for atom, step in terms)
    return is_plain and len(set(terms)) == len(terms) == sum(bool(i.terms) for i in stage.target.indices)
