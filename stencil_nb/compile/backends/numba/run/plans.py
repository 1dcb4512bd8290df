"""The tilings that each fusion group of a program may run under, and their tables."""

import functools
import math
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stencil_nb.compile.backends.numba.codegen.kernel import KernelSource
from stencil_nb.compile.backends.numba.codegen.module import Module
from stencil_nb.compile.backends.numba.codegen.running_ahead import FEWEST_TRIPS
from stencil_nb.compile.backends.numba.run.scratch import rounded_up
from stencil_nb.compile.backends.numba.run.tables import Function, PlanParameters, Tables, record_cells
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.cost_model import rank_tilings, tilings_near
from stencil_nb.compile.schedule.cpu.explain import describe
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup
from stencil_nb.compile.schedule.cpu.transforms import most_threads
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system import rates
from stencil_nb.system.pacing import give_way

WORK_PER_BARRIER = 60_000
"""The least work, in additions, that pays for a thread between two barriers, at the usual rates."""
WORK_PER_WAKING = 1_000_000
"""The same where the threads have to be woken for a single pass."""
_WORK_PER_ITERATION = 200
_LEAST_SHARE = 0.2
_BEYOND_DOUBT = 10
"""With so many times the least work, threads that have their cores are sure to pay."""


class Plan(NamedTuple):
    threads: int
    tilings: tuple[Tiling, ...]
    """One for each fusion group."""
    is_timed: bool
    """Whether the first thread keeps each group's `Tally`."""


def _may_branch_on_an_element(program: ir.Program) -> bool:
    statements = list(walk.statements(program.body))
    scalar = [s for s in statements if not isinstance(s, ir.Assign | ir.Reduce)]
    return any(walk.loads(*walk.operands(s)) for s in scalar) and any(
        isinstance(s, ir.If | ir.Check)
        or (isinstance(s, ir.AnyLoop) and (s.proceed or s is not program.loop))
        for s in scalar
    )


class Plans:
    """Groups go by their numbers in the module."""

    def __init__(
        self,
        module: Module,
        functions: Mapping[KernelSource, Sequence[Function]],
        threads: int,
        settings: ScheduleSettings,
    ) -> None:
        self.module, self.settings, is_loop = module, settings, bool(module.program.loop)
        group_of = {kernel: group for group in module.groups for kernel in group.kernels}
        self._functions: dict[FusionGroup, dict[KernelSource, Sequence[Function]]] = {}
        for source, stages in functions.items():
            self._functions.setdefault(group_of[source.kernel], {})[source] = stages
        self._works = [sum(work(stage.statement) for stage in group.usual) for group in module.groups]
        self.shares = [amount * g.repeats for g, amount in zip(module.groups, self._works, strict=True)]
        """Each group's work in one iteration of the outermost loop."""
        self.step = _WORK_PER_ITERATION + int(sum(self.shares))
        """All the work in that iteration."""
        calls = {call: int(call.routine.work * repeats) for call, repeats in module.calls.items()}
        shared = self.step + sum(amount for call, amount in calls.items() if most_threads(call) > 1)
        self.step += sum(calls.values())
        self._per_barrier = WORK_PER_BARRIER * rates.known().handover_in_work
        least = max(math.ceil(self._per_barrier * (module.barriers or 1)), 0 if is_loop else WORK_PER_WAKING)
        # Beside a library's own threads, ours would cost more than a small share of the work gains.
        threads = max(min(threads, shared // least), 1) if shared >= _LEAST_SHARE * self.step else 1
        if settings.has_other_writers and _may_branch_on_an_element(module.program):
            threads = 1  # Each would read it for itself, and they could part ways and wait for ever.
        self._for_calls = max(map(most_threads, calls), default=1)
        self._candidates: dict[int, list[list[Tiling]]] = {}
        ranked = self.candidates(threads)
        self.threads = self.plan(threads, tuple(tiling for each in ranked for tiling in each)).threads
        """The most that any plan has."""
        self._candidates[self.threads] = ranked
        self.is_barely_threaded = shared < _BEYOND_DOUBT * least * self.threads
        self.record_cells = max(map(record_cells, module.kernels), default=0)
        self._tables: weakref.WeakValueDictionary[tuple[int, Tiling, int], Tables]
        self._tables = weakref.WeakValueDictionary()
        self._building = [0.0] * len(module.groups)
        """The seconds that each group's last tables took, for each iteration of their depth."""
        self.seconds_on_first = self.seconds_on_rivals = 0.0
        self._first: list[Tables] = []

    def _threads_for(self, number: int, threads: int) -> int:
        """Threads that are there already pay sooner, and more so with only one barrier in a sweep."""
        eagerness = 4 if self.module.groups[number].obstacle else 12
        return max(1, min(threads, int(self._works[number] * eagerness / self._per_barrier)))

    def candidates(self, threads: int) -> list[list[Tiling]]:
        """For each group, the model's best on a team of this size."""
        if threads not in self._candidates:
            ranked = []
            for number, group in enumerate(self.module.groups):
                give_way()
                ranked.append(rank_tilings(group, self._threads_for(number, threads), self.settings))
            self._candidates[threads] = ranked
        return self._candidates[threads]

    def near(self, number: int, threads: int, tiling: Tiling) -> list[Tiling]:
        group = self.module.groups[number]
        return tilings_near(tiling, group, self._threads_for(number, threads), self.settings)

    def plan(self, threads: int, tilings: tuple[Tiling, ...], is_timed: bool = False) -> Plan:
        """On as many of the `threads` as have work."""
        return Plan(max([min(threads, self._for_calls), *(t.threads for t in tilings)]), tilings, is_timed)

    def begin_with(self, plan: Plan) -> None:
        """Build the first tables. Those of any other plan wait until it is wanted."""
        self._first = self.tables(plan)
        self.seconds_on_first, self.seconds_on_rivals = self.seconds_on_rivals, 0.0

    def tables(self, plan: Plan) -> list[Tables]:
        """They last for as long as the caller keeps them."""
        found, parameters = [], PlanParameters(plan.threads, self.record_cells, self.module.program.outputs)
        for number, (group, tiling) in enumerate(zip(self.module.groups, plan.tilings, strict=True)):
            if not (tables := self._tables.get(key := (number, tiling, plan.threads))):
                start = time.thread_time()
                tables = self._tables[key] = Tables(group, tiling, self._functions[group], parameters)
                seconds = time.thread_time() - start
                self.seconds_on_rivals += seconds
                self._building[number] = seconds / tiling.depth
            found.append(tables)
        return found

    def seconds_to_build(self, plan: Plan) -> float:
        missing = ((k, t) for k, t in enumerate(plan.tilings) if (k, t, plan.threads) not in self._tables)
        return sum(self._building[number] * tiling.depth for number, tiling in missing)

    def least_seconds(self, iterations: int) -> float:
        """By their arithmetic alone. 0 if the loop may end sooner."""
        if (loop := self.module.program.loop) and loop.proceed:
            return 0.0
        return 8 * iterations * self.step / (self.threads * rates.known().arithmetic)

    @property
    def held_bytes(self) -> int:
        return sum(symbol.nbytes for symbol in self.module.program.inputs if isinstance(symbol, ir.Buffer))

    @functools.cached_property
    def _heaviest(self) -> int | None:
        return self.shares.index(max(self.shares)) if self.shares else None

    def iterations_for(self, amount: int, plan: Plan) -> int:
        """The iterations that hold about this much work, in whole sweeps."""
        number, iterations = self._heaviest, max(1, amount // self.step)
        if (loop := self.module.program.loop) and loop.refresh:
            # Each tiling has to have the halo exchanges at the same iterations, or times do not compare.
            return rounded_up(max(iterations, loop.refresh.iterations + 1), loop.refresh.iterations)
        if number is None or self.module.groups[number].iterations is not None:
            return iterations
        # An unrolled loop leaves a last iteration to the loop that it came from.
        group = self.module.groups[number]
        iterations = max(iterations, FEWEST_TRIPS) if group.ahead else iterations
        return rounded_up(iterations, plan.tilings[number].depth * group.unroll_factor) + group.is_unrolled

    def descriptions(self, plan: Plan, bases: Mapping[int, str]) -> dict[CpuKernel, tuple[str, int]]:
        """For the kernels of the loops as they were written: words, and the iterations in a pass over memory.

        Where a loop is unrolled by two, both describe the unrolled form, which runs most of the iterations.
        """
        groups = self.module.groups
        unrolled = {g.loop.counter: g for g in groups if g.loop and g.is_unrolled and not g.obstacle}
        numbers = {group: number for number, group in enumerate(groups)}
        found: dict[CpuKernel, tuple[str, int]] = {}
        for group in (group for group in groups if not group.is_unrolled):
            usual = unrolled.get(group.loop.counter, group) if group.loop else group
            basis, tiling = bases.get(numbers[usual], "the model"), plan.tilings[numbers[usual]]
            basis = f"your settings and {basis}" if self.settings.tiling != (None,) * 4 else basis
            text = describe(usual, tiling, basis, list(self.module.back_buffers))
            found |= dict.fromkeys(group.kernels, (text, tiling.depth * usual.unroll_factor))
        return found
