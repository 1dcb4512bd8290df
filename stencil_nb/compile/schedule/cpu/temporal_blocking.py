"""Temporal blocking (time tiling): find the loops in which several iterations can share one sweep.

The kernels of an innermost loop form a *fusion group* if all their stages can be skewed together, this time
for the loop-carried dependences too. The loop itself is not rewritten. The driver *defers* each launch, and
the queue of launches runs as one sweep when it is full. Anything else that touches the arrays *flushes* the
queue first. With three iterations in a sweep, the planes with equal digits are updated together:

                    one at a time       blocked
    iteration 3     3 3 3 3 3 3         3 4 5 6 7 8
    iteration 2     2 2 2 2 2 2    ->   2 3 4 5 6 7
    iteration 1     1 1 1 1 1 1         1 2 3 4 5 6
                    planes ->           planes ->

Needs: nothing that most iterations do has to flush, as a read of a changing element would, or a reduction to
a scalar that `run_ahead/` has left. A kernel that cannot be blocked gets a group of its own, whose `obstacle`
says why.

Right because the skews keep every dependence, where buffers that may come to name the same memory count as
one. The skews hold whichever launches are left out, so a kernel under a branch may be a member.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import BranchShares
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.cpu.fusion import CpuFuser, CpuKernel, Hazards
from stencil_nb.compile.schedule.cpu.interior import Interior, interior_of
from stencil_nb.compile.schedule.cpu.row_fusion import RowLoop, row_loops
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Dimension
from stencil_nb.compile.schedule.cpu.stages import CpuStage
from stencil_nb.compile.schedule.obstacles import Obstacle, between_iterations
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way

_MAX_STAGES = 96
_CONDITIONAL = "it runs on some iterations only"


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """Kernels whose launches run together, in sweeps."""

    kernels: tuple[CpuKernel, ...]
    stages: tuple[CpuStage, ...]
    dimensions: tuple[Dimension, ...]
    """The streaming dimension and, where the group can be cut into tiles, the tiled one."""
    loop: ir.AnyLoop | None
    """The innermost loop around the kernels."""
    repeats: float
    """About how often the kernels are launched in one iteration of the outermost loop."""
    iterations: int | None = None
    """About how many iterations follow each other with nothing between, where that is limited."""
    obstacle: str = ""
    """Why a sweep holds only one iteration. Empty if the group is temporally blocked."""
    seldom: frozenset[CpuStage] = frozenset()
    """The stages that most iterations are expected to skip."""
    interior: dict[int, Interior] | None = None
    """On a rank: what can run while the halos are on their way."""

    @property
    def unroll_factor(self) -> int:
        """How many of the user's iterations one iteration of `loop` is worth."""
        return unroll_factor_of(self.loop)

    @property
    def is_unrolled(self) -> bool:
        """Whether a plain iteration follows its loop, and so stands for it in the report."""
        return isinstance(self.loop, ir.UnrolledLoop)

    @property
    def ahead(self) -> ir.RunAhead | None:
        return self.loop.ahead if isinstance(self.loop, ir.UnrolledLoop) else None

    @property
    def folded(self) -> list[ir.Buffer]:
        return [buffer for kernel in self.kernels for buffer in kernel.folded]

    @cached_property
    def row_loops(self) -> dict[CpuKernel, list[RowLoop]]:
        return dict(zip(self.kernels, row_loops(self.kernels, self.dimensions), strict=True))

    @property
    def usual(self) -> list[CpuStage]:
        """The stages that a typical iteration runs."""
        return [stage for stage in self.stages if not (stage.is_final_only or stage in self.seldom)]


@dataclass(eq=False)
class Compound:
    """A branch or a loop, with its blocks as steps."""

    statement: ir.If | ir.AnyLoop
    body: list["Step"] = field(default_factory=list)
    """A loop's body, or the block that a true condition selects."""
    otherwise: list["Step"] = field(default_factory=list)
    around: dict[str, list["Step"]] = field(default_factory=dict)
    """Of a loop that runs ahead: the blocks of its `ir.RunAhead`, by their names."""


Step = CpuKernel | Compound | ir.Statement


class Schedule:
    """A program's `steps`, in the order of its text, and its kernels in `groups`."""

    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._fuser, self._settings = CpuFuser(program, settings), settings
        self._counter = program.loop.counter if program.loop else None
        self._unlikely: set[CpuKernel] = set()
        """The longer versions of a shortened statement. Threads for them would hold up the shortest."""
        self._apart: set[CpuKernel] = set()
        """Those that join no sweep: a prologue's, and those for points that have turned out far apart."""
        self._alias_classes = walk.alias_classes(program.body)
        targets = filter(None, map(walk.target_of, walk.statements(program.body)))
        self._written = {self.memory_of(target.buffer) for target in targets}
        self._written |= {self.memory_of(call.result) for call in walk.calls(program.body)}
        self.groups: list[FusionGroup] = []
        self.steps = self._visit(program.body, None, 1)
        if program.owned and settings.overlap is not False:
            owned = {part.buffer: part for part in program.owned}
            for number, group in enumerate(self.groups):
                interior = interior_of(group.stages, group.dimensions, owned, settings)
                self.groups[number] = replace(group, interior=interior)

    def memory_of(self, buffer: ir.Buffer) -> ir.Symbol:
        return self._alias_classes.get(buffer, buffer)

    def changing_loads(self, statement: ir.Statement) -> list[ir.Access]:
        """The elements that a statement reads from memory which the program also writes."""
        loads = walk.loads(*walk.operands(statement))
        return [load for load in loads if self.memory_of(load.buffer) in self._written]

    def _visit(self, block: ir.Block, loop: ir.AnyLoop | None, repeats: float) -> list[Step]:
        """The steps of a loop's body, or of the whole program. Each kernel among them is put in a group."""
        ndim = max((len(s.shape) for s in _in_branches(block) if isinstance(s, ir.Assign)), default=0)
        iterations = max(loop.expected_iterations, 1) if loop and loop.counter is not self._counter else None
        if loop and loop.refresh:
            lasting = max(loop.refresh.iterations // unroll_factor_of(loop), 1)
            iterations = min(iterations or lasting, lasting)
        head: list[Step] = []
        if block and isinstance(unrolled := block[0], ir.UnrolledLoop):
            body = self._visit(unrolled.body, unrolled, repeats / unrolled.factor)
            head.append(Compound(unrolled, body, around=self._around(unrolled)))
            block, repeats, iterations = block[1:], 0, 2  # The rest runs only the iterations left over.
        steps, reason = self._fuse(block, ndim, bool(loop and ndim)), _CONDITIONAL
        members: tuple[CpuKernel, ...] = ()
        try:
            self.groups.append(self._group(steps, loop, repeats, iterations))
            members = self.groups[-1].kernels
        except Obstacle as obstacle:
            steps, reason = self._fuse(block, ndim, False) if _has_points(steps) else steps, str(obstacle)
            if isinstance(loop, ir.Loop) and loop.stays_behind:
                reason += f". It cannot run ahead: {loop.stays_behind}"
        for step in _flattened(steps):
            if isinstance(step, Compound) and isinstance(inner := step.statement, ir.Loop):
                count = 1 if inner.counter is self._counter else inner.expected_iterations
                step.body = self._visit(inner.body, inner, repeats * count)
            elif isinstance(step, CpuKernel) and step not in members:
                give_way()
                often = 0 if step in self._unlikely else repeats
                self.groups.append(
                    FusionGroup((step,), tuple(step.stages), _dimensions(step), loop, often, 1, reason)
                )
        return [*head, *steps]

    def _around(self, loop: ir.UnrolledLoop) -> dict[str, list[Step]]:
        if not (ahead := loop.ahead):
            return {}
        copies = {"save": self._fuse(ahead.save, 0, False), "restore": self._fuse(ahead.restore, 0, False)}
        for step in copies["save"] + copies["restore"]:
            if isinstance(step, CpuKernel):
                stages, dimensions = tuple(step.stages), _dimensions(step)
                self.groups.append(FusionGroup((step,), stages, dimensions, loop, 0, 1, _CONDITIONAL))
        return copies | {"review": _unfused(ahead.review)}

    def _fuse(self, block: ir.Block, ndim: int, points_too: bool) -> list[Step]:
        """The steps of a block and of its branches. The bodies of its loops are left for `_visit`."""
        steps: list[Step] = []
        for step in self._fuser.fuse(block, ndim, points_too):
            if isinstance(step, ir.If):
                then, otherwise = (self._fuse(branch, ndim, points_too) for branch in walk.blocks(step))
                if step.is_prologue:
                    self._apart.update(s for s in then if isinstance(s, CpuKernel))
                    self._unlikely |= self._apart
                if step.is_short_cut:
                    self._unlikely.update(s for s in _flattened(otherwise) if isinstance(s, CpuKernel))
                    self._apart.update(s for s in otherwise if isinstance(s, CpuKernel) and _has_points([s]))
                steps.append(Compound(step, then, otherwise))
            else:
                steps.append(Compound(step) if isinstance(step, ir.AnyLoop) else step)
        return steps

    def _group(
        self, steps: list[Step], loop: ir.AnyLoop | None, repeats: float, iterations: int | None
    ) -> FusionGroup:
        """The kernels of a loop's body as one group. Raises Obstacle."""
        if not loop:
            raise Obstacle("no compiled loop holds it")
        certain = [step for step in steps if isinstance(step, CpuKernel)]
        _require_room(sum(len(kernel.stages) for kernel in certain))
        joined = CpuKernel()
        members: list[CpuKernel] = []
        for step, share in _with_shares(steps, 1, BranchShares(loop.body)):
            if isinstance(step, CpuKernel) and step in self._apart:
                continue
            try:
                if isinstance(step, CpuKernel):
                    joined = self._join(joined, members, step)
                    members.append(step)
                else:
                    self._require_no_flush(step.statement if isinstance(step, Compound) else step)
            except Obstacle:
                # An obstacle under a branch costs only the iterations that take it.
                if share > 0.5:
                    raise
                if share:
                    iterations = min(iterations or round(1 / share), round(1 / share))
        if not members:
            raise Obstacle(_CONDITIONAL)
        tiled = joined.tiled
        if tiled and not all(k.tiled and tiled.uses(joined.stages, b) for k in members for b in k.folded):
            joined.tiled = None
        seldom = frozenset(s for kernel in members if kernel not in certain for s in kernel.stages)
        if not any(stage.statement.shape for kernel in certain for stage in kernel.stages):
            seldom = frozenset(s for kernel in members if kernel in self._unlikely for s in kernel.stages)
        stages = tuple(joined.stages)
        return FusionGroup(
            tuple(members), stages, _dimensions(joined), loop, repeats, iterations, seldom=seldom
        )

    def _require_no_flush(self, statement: ir.Statement) -> None:
        """Raise Obstacle if the deferred launches would have to run before this statement."""
        if isinstance(statement, ir.Communicate):
            raise Obstacle(f"each iteration waits for the other ranks on line {statement.spans[-1].line}")
        if isinstance(statement, ir.Call):
            raise between_iterations(statement)
        if isinstance(statement, ir.AnyLoop) and (
            walk.does_array_work(statement.body) or walk.communicates((statement,))
        ):
            raise between_iterations(statement)
        loads = [load for inner in walk.statements((statement,)) for load in self.changing_loads(inner)]
        if loads and not isinstance(statement, ir.If):
            raise Obstacle(f"each iteration waits for an element of {loads[0].buffer.label}")

    def _join(self, joined: CpuKernel, members: list[CpuKernel], kernel: CpuKernel) -> CpuKernel:
        """`joined` has the stages of the `members`, skewed also for loop-carried dependences.

        Returns a copy that has those of one more kernel too, or raises Obstacle.
        """
        if members and not self._settings.fuse:
            raise Obstacle("the schedule has fuse=off")
        _require_room(len(joined.stages) + len(kernel.stages))
        start, folded = len(joined.stages), set(kernel.folded)
        joined, stages = replace(joined, stages=list(joined.stages)), joined.stages + kernel.stages
        hazards = Hazards(self._alias_classes, joined.stages)
        for own, stage in enumerate(kernel.stages, start):
            if stage.scalar_result:
                raise between_iterations(stage.statement)
            hazards.add(stage)
            conflicts = []
            for number, first, second in hazards.of(stage):
                later = _in_another_iteration(second, first.buffer)
                if may_overlap(first, stages[number].statement.shape, later, stage.statement.shape):
                    is_apart = number >= start and first.buffer is not second.buffer
                    in_an_iteration = number != own and not is_apart
                    is_carried = first.buffer not in folded
                    conflicts.append(Conflict(number, first, second, in_an_iteration, is_carried))
            try:
                joined.admit(stage, conflicts)
            except Obstacle as obstacle:
                raise Obstacle(f"between iterations, {obstacle}") from None
        if not all(joined.streaming.uses(stages, b) for each in (*members, kernel) for b in each.folded):
            raise Obstacle("its temporaries are longer than its period")
        return joined


def _require_room(stages: int) -> None:
    if stages > _MAX_STAGES:
        raise Obstacle(f"an iteration has more than {_MAX_STAGES} statements")


def _in_another_iteration(access: ir.Access, buffer: ir.Buffer) -> ir.Access:
    """There the memory may go by the name of another buffer, and a variable may have another value."""
    if walk.index_operands(access):
        access = access.map(lambda a: ir.Index.of(a if isinstance(a, ir.Axis) else ir.Var(a.name, a.dtype)))
    return access if access.buffer is buffer else ir.Access(buffer, access.indices)


def _has_points(steps: list[Step]) -> bool:
    """Whether a kernel among them exists, or is placed, only for the sake of temporal blocking."""
    return any(
        any(stage.is_at_points for stage in step.stages) or not any(s.shape for s in step.statements)
        for step in _flattened(steps)
        if isinstance(step, CpuKernel)
    )


def unroll_factor_of(loop: ir.AnyLoop | None) -> int:
    return loop.factor if isinstance(loop, ir.UnrolledLoop) else 1


def _unfused(block: ir.Block) -> list[Step]:
    return [
        Compound(s, _unfused(s.then), _unfused(s.otherwise)) if isinstance(s, ir.If) else s for s in block
    ]


def _flattened(steps: list[Step]) -> Iterator[Step]:
    """The steps and, after each branch, the steps in it."""
    for step in steps:
        yield step
        if isinstance(step, Compound) and isinstance(step.statement, ir.If):
            yield from _flattened(step.body + step.otherwise)


def _with_shares(steps: list[Step], share: float, shares: BranchShares) -> Iterator[tuple[Step, float]]:
    """As `_flattened`, each with the share of the iterations that run it. That is 0 where it is not known."""
    for step in steps:
        yield step, share
        if isinstance(step, Compound) and isinstance(step.statement, ir.If):
            then, otherwise = shares.of(step.statement)
            yield from _with_shares(step.body, share * then, shares)
            yield from _with_shares(step.otherwise, share * otherwise, shares)


def _dimensions(kernel: CpuKernel) -> tuple[Dimension, ...]:
    is_wide = kernel.tiled and any(affine.axis is not None for affine in kernel.tiled.maps)
    return (kernel.streaming, kernel.tiled) if kernel.tiled and is_wide else (kernel.streaming,)


def _in_branches(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, ir.If):
            yield from _in_branches(statement.then + statement.otherwise)
