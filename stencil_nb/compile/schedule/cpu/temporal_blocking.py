"""Find the kernels whose launches can be put off, so that several iterations of their loop share one pass.

The kernels of an innermost loop form a *wave* if they can all be placed on one line, this time also for what
one iteration leaves to the next. Buffers that may come to name the same memory count as one. Every dependence
is then kept by the lags, whichever of the launches are left out, so a kernel under a branch may be a member.
Whatever else touches memory waits until the launches that were put off have run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.cpu.fusion import Fuser, Kernel, Step, hazards
from stencil_nb.compile.schedule.cpu.interior import Calm, calm_of
from stencil_nb.compile.schedule.cpu.skewing import Conflict, Line
from stencil_nb.compile.schedule.cpu.stages import Stage
from stencil_nb.compile.schedule_settings import ScheduleSettings

_MAX_STAGES = 96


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
        return 2 if isinstance(self.loop, ir.UnrolledLoop) else 1

    @property
    def folded(self) -> list[ir.Buffer]:
        return [buffer for kernel in self.kernels for buffer in kernel.folded]

    @property
    def usual(self) -> list[Stage]:
        return [stage for stage in self.stages if not (stage.is_final_only or stage in self.seldom)]


class Schedule:
    """A program's blocks as steps, and its kernels in waves."""

    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        self._fuser, self._settings = Fuser(program, settings), settings
        self._counter = program.loop.counter if program.loop else None
        self._steps: dict[int, list[Step]] = {}
        self._unlikely: set[Kernel] = set()
        """The longer versions of a shortened statement. Threads for them would hold up the shortest."""
        self.waves: list[Wave] = []
        self._alias_classes, self._owned = (
            walk.alias_classes(program.body),
            {part.buffer: part for part in program.owned},
        )
        targets = filter(None, map(walk.target_of, walk.statements(program.body)))
        self._written = {self.memory_of(target.buffer) for target in targets}
        self._visit(program.body, None, 1)
        if program.owned and settings.overlap is not False:
            self.waves = [
                replace(wave, calm=calm_of(wave.stages, wave.lines[0], self._owned, settings))
                for wave in self.waves
            ]

    def steps(self, block: ir.Block) -> list[Step]:
        return self._steps[id(block)]

    def memory_of(self, buffer: ir.Buffer) -> ir.Symbol:
        return self._alias_classes.get(buffer, buffer)

    def changing_loads(self, statement: ir.Statement) -> list[ir.Access]:
        """What it reads of memory that the program also writes."""
        loads = walk.loads(*walk.operands(statement))
        return [load for load in loads if self.memory_of(load.buffer) in self._written]

    def _visit(self, block: ir.Block, loop: ir.AnyLoop | None, repeats: float) -> None:
        ndim = max((len(s.shape) for s in _in_branches(block) if isinstance(s, ir.Assign)), default=0)
        found = list(self._flatten(block, ndim, bool(loop and ndim)))
        iterations = max(loop.expected_iterations, 1) if loop and loop.counter is not self._counter else None
        if loop and loop.refresh:
            lasting = max(loop.refresh.iterations // (2 if isinstance(loop, ir.UnrolledLoop) else 1), 1)
            iterations = min(iterations or lasting, lasting)
        if block and isinstance(unrolled := block[0], ir.UnrolledLoop):
            self._visit(unrolled.body, unrolled, repeats / 2)
            found, repeats, iterations = found[1:], 0, 2
        wave = self._wave(found, loop, repeats, iterations) if loop else "no compiled loop holds it"
        members: tuple[Kernel, ...] = ()
        if isinstance(wave, Wave):
            self.waves.append(wave)
            members = wave.kernels
        elif loop and ndim:
            found = list(self._flatten(block, ndim, False))
        for step, _ in found:
            if isinstance(step, ir.Loop):
                self._visit(
                    step.body,
                    step,
                    repeats * (1 if step.counter is self._counter else step.expected_iterations),
                )
            elif isinstance(step, Kernel) and step not in members:
                obstacle = wave if isinstance(wave, str) else "it runs on some iterations only"
                often = 0 if step in self._unlikely else repeats
                self.waves.append(Wave((step,), tuple(step.stages), _lines(step), loop, often, 1, obstacle))

    def _flatten(self, block: ir.Block, ndim: int, points_too: bool) -> Iterator[tuple[Step, bool]]:
        """The steps of a block and of its branches, each with whether every iteration takes it."""
        self._steps[id(block)] = steps = list(self._fuser.fuse(block, ndim, points_too))
        for step in steps:
            yield step, True
            if isinstance(step, ir.If):
                for branch in (step.then, step.otherwise):
                    inside = [inner for inner, _ in self._flatten(branch, ndim, points_too)]
                    if step.is_short_cut and branch is step.otherwise:
                        self._unlikely.update(inner for inner in inside if isinstance(inner, Kernel))
                    yield from ((inner, False) for inner in inside)

    def _wave(
        self, found: list[tuple[Step, bool]], loop: ir.AnyLoop, repeats: float, iterations: int | None
    ) -> Wave | str:
        members: list[Kernel] = []
        for step, always in found:
            reason = self._obstacle(step) if not isinstance(step, Kernel) else None
            if isinstance(step, Kernel):
                joined = self._join([*members, step])
                reason = joined if isinstance(joined, str) else None
                members += [] if reason else [step]
            if reason and always:
                return reason
        joined = self._join(members) if members else "it runs on some iterations only"
        if isinstance(joined, str):
            return joined
        certain = [step for step, always in found if always and isinstance(step, Kernel)]
        seldom = frozenset(s for kernel in members if kernel not in certain for s in kernel.stages)
        if not any(stage.statement.shape for kernel in certain for stage in kernel.stages):
            seldom = frozenset(s for kernel in members if kernel in self._unlikely for s in kernel.stages)
        return Wave(
            tuple(members), tuple(joined.stages), _lines(joined), loop, repeats, iterations, "", seldom
        )

    def _obstacle(self, statement: ir.Statement) -> str | None:
        if isinstance(statement, ir.Communicate):
            return f"each iteration waits for the other ranks on line {statement.spans[-1].line}"
        if isinstance(statement, ir.AnyLoop) and (
            walk.does_array_work(statement.body) or walk.communicates((statement,))
        ):
            return f"the loop on line {statement.span.line} lies between its iterations"
        loads = [load for inner in walk.statements((statement,)) for load in self.changing_loads(inner)]
        if loads and not isinstance(statement, ir.If):
            return f"each iteration waits for an element of {loads[0].buffer.label}"
        return None

    def _join(self, kernels: list[Kernel]) -> Kernel | str:
        """All their stages on new lines, which also hold what passes between iterations."""
        joined, folded = Kernel(), {buffer for kernel in kernels for buffer in kernel.folded}
        homes = [kernel for kernel in kernels for _ in kernel.stages]
        if len(kernels) > 1 and not self._settings.fuse:
            return "the schedule has fuse=off"
        if len(homes) > _MAX_STAGES:
            return f"an iteration has more than {_MAX_STAGES} statements"
        for home, stage in ((kernel, stage) for kernel in kernels for stage in kernel.stages):
            if stage.gives_scalar:
                return f"each iteration waits for the reduction on line {stage.statement.spans[-1].line}"
            conflicts = []
            for number, earlier in enumerate([*joined.stages, stage]):
                shapes = earlier.statement.shape, stage.statement.shape
                for first, second in hazards(earlier, stage):
                    if self._may_meet(first, second, shapes):
                        is_apart = homes[number] is home and first.buffer is not second.buffer
                        in_an_iteration = earlier is not stage and not is_apart
                        conflicts.append(
                            Conflict(number, first, second, in_an_iteration, first.buffer not in folded)
                        )
            if reason := joined.admit(stage, conflicts):
                return f"between iterations, {reason}"
        for kernel in kernels:
            if not all(joined.march.uses(joined.stages, buffer) for buffer in kernel.folded):
                return "its temporaries are longer than its period"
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


def _lines(kernel: Kernel) -> tuple[Line, ...]:
    is_wide = kernel.across and any(track.axis is not None for track in kernel.across.tracks)
    return (kernel.march, kernel.across) if kernel.across and is_wide else (kernel.march,)


def _in_branches(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, ir.If):
            yield from _in_branches(statement.then + statement.otherwise)
