"""Find the kernels whose launches can be put off, so that several iterations of their loop share one pass.

The kernels of an innermost loop form a *wave* if they can all be placed on one line, this time also for what
one iteration leaves to the next. Buffers that may come to name the same memory count as one. Every dependence
is then kept by the lags, whichever of the launches are left out, so a kernel under a branch may be a member.
Whatever else touches memory waits until the launches that were put off have run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.cpu.fusion import Fuser, Kernel, hazards
from stencil_nb.compile.schedule.cpu.interior import Calm, calm_of
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Line
from stencil_nb.compile.schedule.cpu.stages import Stage
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings

_MAX_STAGES = 96
_CONDITIONAL = "it runs on some iterations only"


@dataclass(frozen=True, eq=False)
class Wave:
    kernels: tuple[Kernel, ...]
    stages: tuple[Stage, ...]
    lines: tuple[Line, ...]
    """The march and, where it can be cut into tiles, the line across."""
    loop: ir.AnyLoop | None
    """The innermost that it stands in."""
    repeats: float
    """About how often it runs in a step of the outermost loop."""
    iterations: int | None = None
    """About how many iterations follow each other with nothing between, where that is limited."""
    obstacle: str = ""
    """Why it takes one iteration at a time, if it does."""
    seldom: frozenset[Stage] = frozenset()
    """The stages that most iterations are expected to skip."""
    calm: Calm | None = None
    """On a rank: the part of the march that can run while the halos are on their way."""

    @property
    def span(self) -> int:
        """The user's iterations in one of its own."""
        return unroll_factor_of(self.loop)

    @property
    def folded(self) -> list[ir.Buffer]:
        return [buffer for kernel in self.kernels for buffer in kernel.folded]

    @property
    def usual(self) -> list[Stage]:
        return [stage for stage in self.stages if not (stage.is_final_only or stage in self.seldom)]


@dataclass(eq=False)
class Compound:
    """A branch or a loop, with its blocks as steps."""

    statement: ir.If | ir.AnyLoop
    body: list["Step"] = field(default_factory=list)
    """A loop's body, or the block that a true condition selects."""
    otherwise: list["Step"] = field(default_factory=list)


Step = Kernel | Compound | ir.Statement


class Schedule:
    """A program's `steps`, in the order of its text, and its kernels in `waves`."""

    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._fuser, self._settings = Fuser(program, settings), settings
        self._counter = program.loop.counter if program.loop else None
        self._unlikely: set[Kernel] = set()
        """The longer versions of a shortened statement. Threads for them would hold up the shortest."""
        self._alias_classes = walk.alias_classes(program.body)
        targets = filter(None, map(walk.target_of, walk.statements(program.body)))
        self._written = {self.memory_of(target.buffer) for target in targets}
        self.waves: list[Wave] = []
        self.steps = self._visit(program.body, None, 1)
        if program.owned and settings.overlap is not False:
            owned = {part.buffer: part for part in program.owned}
            for number, wave in enumerate(self.waves):
                calm = calm_of(wave.stages, wave.lines[0], owned, settings)
                self.waves[number] = replace(wave, calm=calm)

    def memory_of(self, buffer: ir.Buffer) -> ir.Symbol:
        return self._alias_classes.get(buffer, buffer)

    def changing_loads(self, statement: ir.Statement) -> list[ir.Access]:
        """What it reads of memory that the program also writes."""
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
            head.append(Compound(unrolled, self._visit(unrolled.body, unrolled, repeats / 2)))
            block, repeats, iterations = block[1:], 0, 2  # The rest runs only the iterations left over.
        steps, reason = self._fuse(block, ndim, bool(loop and ndim)), _CONDITIONAL
        members: tuple[Kernel, ...] = ()
        try:
            self.waves.append(self._wave(steps, loop, repeats, iterations))
            members = self.waves[-1].kernels
        except Obstacle as obstacle:
            steps, reason = self._fuse(block, ndim, False) if loop and ndim else steps, str(obstacle)
        for step in _flattened(steps):
            if isinstance(step, Compound) and isinstance(inner := step.statement, ir.Loop):
                count = 1 if inner.counter is self._counter else inner.expected_iterations
                step.body = self._visit(inner.body, inner, repeats * count)
            elif isinstance(step, Kernel) and step not in members:
                often = 0 if step in self._unlikely else repeats
                self.waves.append(Wave((step,), tuple(step.stages), _lines(step), loop, often, 1, reason))
        return [*head, *steps]

    def _fuse(self, block: ir.Block, ndim: int, points_too: bool) -> list[Step]:
        """The steps of a block and of its branches. The bodies of its loops are left for `_visit`."""
        steps: list[Step] = []
        for step in self._fuser.fuse(block, ndim, points_too):
            if isinstance(step, ir.If):
                then, otherwise = (self._fuse(branch, ndim, points_too) for branch in walk.blocks(step))
                if step.is_short_cut:
                    self._unlikely.update(s for s in _flattened(otherwise) if isinstance(s, Kernel))
                steps.append(Compound(step, then, otherwise))
            else:
                steps.append(Compound(step) if isinstance(step, ir.AnyLoop) else step)
        return steps

    def _wave(
        self, steps: list[Step], loop: ir.AnyLoop | None, repeats: float, iterations: int | None
    ) -> Wave:
        """The kernels of a loop's body as one group. Raises Obstacle."""
        if not loop:
            raise Obstacle("no compiled loop holds it")
        members: list[Kernel] = []
        for step in _flattened(steps):
            try:
                if isinstance(step, Kernel):
                    joined = self._join([*members, step])
                    members.append(step)
                else:
                    self._require_no_flush(step.statement if isinstance(step, Compound) else step)
            except Obstacle:
                # An obstacle under a branch costs only the iterations that take it.
                if any(step is unconditional for unconditional in steps):
                    raise
        if not members:
            raise Obstacle(_CONDITIONAL)
        certain = [step for step in steps if isinstance(step, Kernel)]
        seldom = frozenset(s for kernel in members if kernel not in certain for s in kernel.stages)
        if not any(stage.statement.shape for kernel in certain for stage in kernel.stages):
            seldom = frozenset(s for kernel in members if kernel in self._unlikely for s in kernel.stages)
        stages = tuple(joined.stages)
        return Wave(tuple(members), stages, _lines(joined), loop, repeats, iterations, seldom=seldom)

    def _require_no_flush(self, statement: ir.Statement) -> None:
        """Raise Obstacle if the deferred launches would have to run before this statement."""
        if isinstance(statement, ir.Communicate):
            raise Obstacle(f"each iteration waits for the other ranks on line {statement.spans[-1].line}")
        if isinstance(statement, ir.AnyLoop) and (
            walk.does_array_work(statement.body) or walk.communicates((statement,))
        ):
            raise Obstacle(f"the loop on line {statement.span.line} lies between its iterations")
        loads = [load for inner in walk.statements((statement,)) for load in self.changing_loads(inner)]
        if loads and not isinstance(statement, ir.If):
            raise Obstacle(f"each iteration waits for an element of {loads[0].buffer.label}")

    def _join(self, kernels: list[Kernel]) -> Kernel:
        """The stages of all these kernels, skewed also for loop-carried dependences. Raises Obstacle."""
        joined, folded = Kernel(), {buffer for kernel in kernels for buffer in kernel.folded}
        homes = [kernel for kernel in kernels for _ in kernel.stages]
        if len(kernels) > 1 and not self._settings.fuse:
            raise Obstacle("the schedule has fuse=off")
        if len(homes) > _MAX_STAGES:
            raise Obstacle(f"an iteration has more than {_MAX_STAGES} statements")
        for home, stage in ((kernel, stage) for kernel in kernels for stage in kernel.stages):
            if stage.scalar_result:
                number = stage.statement.spans[-1].line
                raise Obstacle(f"each iteration waits for the reduction on line {number}")
            conflicts = []
            for number, earlier in enumerate([*joined.stages, stage]):
                shapes = earlier.statement.shape, stage.statement.shape
                for first, second in hazards(earlier, stage):
                    if self._may_meet(first, second, shapes):
                        is_apart = homes[number] is home and first.buffer is not second.buffer
                        in_an_iteration = earlier is not stage and not is_apart
                        is_carried = first.buffer not in folded
                        conflicts.append(Conflict(number, first, second, in_an_iteration, is_carried))
            try:
                joined.admit(stage, conflicts)
            except Obstacle as obstacle:
                raise Obstacle(f"between iterations, {obstacle}") from None
        for kernel in kernels:
            if not all(joined.march.uses(joined.stages, buffer) for buffer in kernel.folded):
                raise Obstacle("its temporaries are longer than its period")
            across = joined.across
            if across and not all(kernel.across and across.uses(joined.stages, b) for b in kernel.folded):
                joined.across = None
        return joined

    def _may_meet(self, first: ir.Access, second: ir.Access, shapes: tuple[ir.Shape, ir.Shape]) -> bool:
        if self.memory_of(first.buffer) is not self.memory_of(second.buffer):
            return False
        # A variable may have another value in another iteration.
        later = second.map(lambda a: ir.Index.of(a if isinstance(a, ir.Axis) else ir.Var(a.name, a.dtype)))
        return may_overlap(first, shapes[0], replace(later, buffer=first.buffer), shapes[1])


def unroll_factor_of(loop: ir.AnyLoop | None) -> int:
    return 2 if isinstance(loop, ir.UnrolledLoop) else 1


def _flattened(steps: list[Step]) -> Iterator[Step]:
    """The steps and, after each branch, the steps in it."""
    for step in steps:
        yield step
        if isinstance(step, Compound) and isinstance(step.statement, ir.If):
            yield from _flattened(step.body + step.otherwise)


def _lines(kernel: Kernel) -> tuple[Line, ...]:
    is_wide = kernel.across and any(track.axis is not None for track in kernel.across.tracks)
    return (kernel.march, kernel.across) if kernel.across and is_wide else (kernel.march,)


def _in_branches(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, ir.If):
            yield from _in_branches(statement.then + statement.otherwise)
