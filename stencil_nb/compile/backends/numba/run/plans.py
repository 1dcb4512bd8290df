"""The tiling that each fusion group of a program runs under, and its tables."""

import math
from collections.abc import Mapping, Sequence

from stencil_nb.compile.backends.autotune import Tuner
from stencil_nb.compile.backends.numba.codegen.kernel import KernelSource
from stencil_nb.compile.backends.numba.codegen.module import Module
from stencil_nb.compile.backends.numba.run.scratch import rounded_up
from stencil_nb.compile.backends.numba.run.tables import Function, PlanParameters, Tables, record_cells
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.cost_model import rank_tilings
from stencil_nb.compile.schedule.cpu.explain import describe
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup
from stencil_nb.compile.schedule.cpu.transforms import most_threads
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way

WORK_PER_BARRIER = 60_000
"""The least work, in additions, that pays for a thread between two barriers."""
WORK_PER_WAKING = 1_000_000
"""The same where the threads have to be woken for a single pass."""
_WORK_PER_TRIAL = 100_000_000
"""A shorter time says too little about a tiling."""
_WORK_PER_ITERATION = 200
_LEAST_SHARE = 0.2


def _may_branch_on_an_element(program: ir.Program) -> bool:
    statements = list(walk.statements(program.body))
    scalar = [s for s in statements if not isinstance(s, ir.Assign | ir.Reduce)]
    return any(walk.loads(*walk.operands(s)) for s in scalar) and any(
        isinstance(s, ir.If | ir.Check)
        or (isinstance(s, ir.AnyLoop) and (s.proceed or s is not program.loop))
        for s in scalar
    )


class Plans:
    """Only the group that does the most work is tuned. An iteration's time says little about the others."""

    def __init__(
        self,
        module: Module,
        functions: Mapping[KernelSource, Sequence[Function]],
        threads: int,
        settings: ScheduleSettings,
        key: object,
    ) -> None:
        """`key` stands for the machine code."""
        self._module, is_loop = module, bool(module.program.loop)
        group_of = {kernel: group for group in module.groups for kernel in group.kernels}
        self._functions: dict[FusionGroup, dict[KernelSource, Sequence[Function]]] = {}
        for source, stages in functions.items():
            self._functions.setdefault(group_of[source.kernel], {})[source] = stages
        self._is_set_by_user = (settings.depth, settings.tile, settings.chunk, settings.split) != (None,) * 4
        works = {group: sum(work(stage.statement) for stage in group.usual) for group in module.groups}
        self.step = _WORK_PER_ITERATION + int(sum(amount * group.repeats for group, amount in works.items()))
        """The work in one iteration of the outermost loop."""
        calls = {call: int(call.routine.work * repeats) for call, repeats in module.calls.items()}
        shared = self.step + sum(amount for call, amount in calls.items() if most_threads(call) > 1)
        self.step += sum(calls.values())
        least = max(math.ceil(WORK_PER_BARRIER * (module.barriers or 1)), 0 if is_loop else WORK_PER_WAKING)
        # Beside a library's own threads, ours would cost more than a small share of the work gains.
        threads = min(threads, shared // least) if shared >= _LEAST_SHARE * self.step else 1
        if settings.has_other_writers and _may_branch_on_an_element(module.program):
            threads = 1  # Each would read it for itself, and they could part ways and wait for ever.
        candidates = {}
        for group, amount in works.items():
            give_way()
            # Threads that are there already pay sooner, and more so with only one barrier in a sweep.
            worthwhile = amount * (4 if group.obstacle else 12) // WORK_PER_BARRIER
            candidates[group] = rank_tilings(group, max(1, min(threads, worthwhile)), settings)
        wanted = [tiling.threads for each in candidates.values() for tiling in each]
        self.parameters = PlanParameters(
            max([1, *wanted, *(min(threads, most_threads(call)) for call in calls)]),
            max(map(record_cells, module.kernels), default=0),
            module.program.outputs,
        )
        self._tilings = {group: each[0] for group, each in candidates.items()}
        self._heaviest = max(works, key=lambda group: works[group] * group.repeats, default=None)
        self.tuner = None
        if self._heaviest and is_loop and settings.tune:
            rivals = candidates[self._heaviest]
            sizes = [stage.sizes for source in module.kernels for stage in source.stages]
            self.tuner = Tuner(rivals, (key, sizes, rivals))
        self._tables: dict[tuple[FusionGroup, Tiling], Tables] = {}
        trials = [None, *(self.tuner.untried if self.tuner else ())]
        self.scratch_bytes = max((each.scratch_bytes for t in trials for each in self.tables(t)), default=0)

    def _tiling(self, group: FusionGroup, trial: Tiling | None) -> Tiling:
        return (trial or self.tuner.best) if self.tuner and group is self._heaviest else self._tilings[group]

    def tables(self, trial: Tiling | None) -> list[Tables]:
        keys = [(group, self._tiling(group, trial)) for group in self._tilings]
        for group, tiling in keys:
            if (group, tiling) not in self._tables:
                self._tables[group, tiling] = Tables(group, tiling, self._functions[group], self.parameters)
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
        group, iterations = self._heaviest, max(1, amount // self.step)
        if (loop := self._module.program.loop) and loop.refresh:
            # Each tiling has to have the halo exchanges at the same iterations, or times do not compare.
            return rounded_up(max(iterations, loop.refresh.iterations + 1), loop.refresh.iterations)
        if not group or group.iterations is not None:
            return iterations
        # An unrolled loop leaves a last iteration to the loop that it came from.
        factor = group.unroll_factor
        return rounded_up(iterations, self._tiling(group, trial).depth * factor) + factor - 1

    def descriptions(self) -> dict[CpuKernel, tuple[str, int]]:
        """For the kernels of the loops as they were written: words, and the iterations in a pass over memory.

        Where a loop is unrolled by two, both describe the unrolled form, which runs most of the iterations.
        """
        unrolled = {g.loop.counter: g for g in self._tilings if isinstance(g.loop, ir.UnrolledLoop)}
        found: dict[CpuKernel, tuple[str, int]] = {}
        for group in (group for group in self._tilings if not isinstance(group.loop, ir.UnrolledLoop)):
            usual = unrolled.get(group.loop.counter, group) if group.loop else group
            basis = self.tuner.basis if self.tuner and usual is self._heaviest else "the model"
            basis = f"your settings and {basis}" if self._is_set_by_user else basis
            tiling = self._tiling(usual, None)
            text = describe(usual, tiling, basis, list(self._module.back_buffers))
            found |= dict.fromkeys(group.kernels, (text, tiling.depth * usual.unroll_factor))
        return found
