"""The tiling that each wave of a program runs under, and its tables."""

import math
from collections.abc import Sequence

from stencil_nb.compile.backends.numba.codegen.module import Module
from stencil_nb.compile.backends.numba.run.autotune import Tuner
from stencil_nb.compile.backends.numba.run.scratch import rounded_up
from stencil_nb.compile.backends.numba.run.tables import Crew, Function, Tables, record_cells
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.cost_model import rank_tilings
from stencil_nb.compile.schedule.cpu.explain import describe
from stencil_nb.compile.schedule.cpu.fusion import Kernel
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave
from stencil_nb.compile.schedule_settings import ScheduleSettings

WORK_PER_MEETING = 60_000
"""The least work, in additions, that pays for a thread between two barriers."""
WORK_PER_WAKING = 1_000_000
"""The same where the threads have to be woken for a single pass."""
_WORK_PER_TRIAL = 100_000_000
"""A shorter time says too little about a tiling."""
_WORK_PER_ITERATION = 200


def _may_branch_on_an_element(program: ir.Program) -> bool:
    statements = list(walk.statements(program.body))
    scalar = [s for s in statements if not isinstance(s, ir.Assign | ir.Reduce)]
    return any(walk.loads(*walk.operands(s)) for s in scalar) and any(
        isinstance(s, ir.If | ir.Check)
        or (isinstance(s, ir.AnyLoop) and (s.proceed or s is not program.loop))
        for s in scalar
    )


class Plans:
    """Only the wave that does the most work is tuned. A step's time would say little about the others."""

    def __init__(
        self,
        module: Module,
        functions: Sequence[Function],
        threads: int,
        settings: ScheduleSettings,
        key: object,
    ) -> None:
        """`key` stands for the machine code."""
        self._module, self._functions, is_loop = module, functions, bool(module.program.loop)
        self._is_set_by_user = (settings.depth, settings.tile, settings.chunk, settings.split) != (None,) * 4
        works = {wave: sum(work(stage.statement) for stage in wave.usual) for wave in module.waves}
        self.step = _WORK_PER_ITERATION + int(sum(amount * wave.repeats for wave, amount in works.items()))
        """The work in one iteration of the outermost loop."""
        least = max(math.ceil(WORK_PER_MEETING * (module.meetings or 1)), 0 if is_loop else WORK_PER_WAKING)
        threads = min(threads, self.step // least)
        if settings.has_other_writers and _may_branch_on_an_element(module.program):
            threads = 1  # Each would read it for itself, and they could part ways and wait for ever.
        candidates = {}
        for wave, amount in works.items():
            # Threads that are there already pay sooner, and more so if they meet only once in a sweep.
            worthwhile = amount * (4 if wave.obstacle else 12) // WORK_PER_MEETING
            candidates[wave] = rank_tilings(wave, max(1, min(threads, worthwhile)), settings)
        self.crew = Crew(
            max((tiling.threads for each in candidates.values() for tiling in each), default=1),
            max(map(record_cells, module.kernels), default=0),
            module.program.outputs,
        )
        self._tilings = {wave: each[0] for wave, each in candidates.items()}
        self._heaviest = max(works, key=lambda wave: works[wave] * wave.repeats, default=None)
        self.tuner = None
        if self._heaviest and is_loop and settings.tune:
            rivals = candidates[self._heaviest]
            self.tuner = Tuner(rivals, (key, [source.sizes for source in module.kernels], rivals))
        self._tables: dict[tuple[Wave, Tiling], Tables] = {}
        trials = [None, *(self.tuner.untried if self.tuner else ())]
        self.scratch_bytes = max((each.scratch_bytes for t in trials for each in self.tables(t)), default=0)

    def _tiling(self, wave: Wave, trial: Tiling | None) -> Tiling:
        return (trial or self.tuner.best) if self.tuner and wave is self._heaviest else self._tilings[wave]

    def tables(self, trial: Tiling | None) -> list[Tables]:
        keys = [(wave, self._tiling(wave, trial)) for wave in self._tilings]
        for wave, tiling in keys:
            if (wave, tiling) not in self._tables:
                functions = [f for f in self._functions if f.source.kernel in wave.kernels]
                self._tables[wave, tiling] = Tables(wave, tiling, functions, self.crew)
        return [self._tables[key] for key in keys]

    def trial_among(self, iterations: int, is_first: bool) -> tuple[int, Tiling] | None:
        """A tiling to time, and on how many of these iterations.

        The last is left out, because it may do more.
        """
        if self.tuner and (trial := self.tuner.on_trial):
            wanted = self.iterations_for(_WORK_PER_TRIAL, trial)
            # A loop that is too short for a whole trial would otherwise never be tuned.
            if iterations > wanted or (is_first and iterations > wanted // 4 + 1):
                return min(wanted, iterations - 1), trial
        return None

    def iterations_for(self, amount: int, trial: Tiling | None = None) -> int:
        """The iterations that hold about this much work, in whole sweeps."""
        wave, iterations = self._heaviest, max(1, amount // self.step)
        if (loop := self._module.program.loop) and loop.refresh:
            # Each tiling has to meet its neighbours' exchanges at the same points, or times do not compare.
            return rounded_up(max(iterations, loop.refresh.iterations + 1), loop.refresh.iterations)
        if not wave or wave.iterations is not None:
            return iterations
        # Pairs of iterations are followed by a single one.
        return iterations + -iterations % (self._tiling(wave, trial).depth * wave.span) + wave.span - 1

    def descriptions(self) -> dict[Kernel, tuple[str, int]]:
        """For the kernels of the loops as they were written: words, and the iterations in a pass over memory.

        Where most iterations go in pairs, both are of those.
        """
        leaps = {wave.loop.counter: wave for wave in self._tilings if isinstance(wave.loop, ir.UnrolledLoop)}
        found: dict[Kernel, tuple[str, int]] = {}
        for wave in (wave for wave in self._tilings if not isinstance(wave.loop, ir.UnrolledLoop)):
            usual = leaps.get(wave.loop.counter, wave) if wave.loop else wave
            basis = self.tuner.basis if self.tuner and usual is self._heaviest else "the model"
            basis = f"your settings and {basis}" if self._is_set_by_user else basis
            tiling = self._tiling(usual, None)
            text = describe(usual, tiling, basis, list(self._module.spares))
            found |= dict.fromkeys(wave.kernels, (text, tiling.depth * usual.span))
        return found
