"""Whether `auto` runs a loop on the GPU.

A loop is first compiled for the CPU and timed there. If a GPU would save, transfers included, enough to repay
importing CuPy, starting the card and compiling, all that is done in the background. The loop then *visits*
the GPU whenever the iterations to come repay the transfers. Times by the clock replace the estimates as soon
as there are any, and are kept for later runs.

A visit is one launch of a whole loop, so Python never runs while an array is away.
`launch/offloading.py` makes it safe.
"""

import collections
import functools
import math
import sys
import weakref
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.float_errors import census_of, recording_errors
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.dispatch import gpu_estimates, obstacles
from stencil_nb.runtime.dispatch.gpu_estimates import Rates
from stencil_nb.runtime.dispatch.lowering import Build, Lowered
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import load_backend, target_named
from stencil_nb.system import machine
from stencil_nb.system.background import Job, worker
from stencil_nb.system.pacing import give_way

_TARGET = "cupy"
_IMPORT_SECONDS, _START_SECONDS, _COMPILE_SECONDS = 1.0, 0.7, 0.5
_MARGIN = 1.15
"""The GPU has to win by this factor, so that noise moves no loop back and forth."""
_LAP_SECONDS, _LAPS, _SETTLED_SECONDS = 0.02, 3, 1.0
_SHARE_OF_THE_PEAK = 0.7


class Pace:
    """The seconds of an iteration: the least of the last few laps, since the first are cold."""

    def __init__(self) -> None:
        self._laps: collections.deque[float] = collections.deque(maxlen=_LAPS)
        self._iterations, self._seconds, self._total = 0, 0.0, 0.0

    def record(self, iterations: int, seconds: float) -> int:
        """The iterations of the lap that this has completed, if any."""
        self._iterations += iterations
        self._seconds += seconds
        if self._seconds < _LAP_SECONDS or not (lap := self._iterations):
            return 0
        self._laps.append(self._seconds / lap)
        self._iterations, self._seconds, self._total = 0, 0.0, self._total + self._seconds
        return lap

    @property
    def seconds(self) -> float:
        return min(self._laps, default=math.inf)

    @property
    def is_settled(self) -> bool:
        return len(self._laps) >= (2 if self._total > _SETTLED_SECONDS else _LAPS)


@dataclass
class _Card:
    """What this process knows of its GPU."""

    rates: Rates | None = None
    trouble: str = ""
    """Why it did not start."""

    @property
    def seconds_to_start(self) -> float:
        return 0.0 if self.rates else _START_SECONDS + _IMPORT_SECONDS * ("cupy" not in sys.modules)


card = _Card()


class GpuChoice:
    """For one loop, in all its runs. It does not keep its `Lowered` alive."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = weakref.proxy(lowered)
        self.on_the_cpu, self.on_the_gpu = Pace(), Pace()
        self.visits: collections.deque[float] = collections.deque(maxlen=_LAPS)
        """The seconds that the last few have spent on starting and ending."""
        self.longest_launch = math.inf
        """In iterations, if something keeps handing the loop back to Python."""
        self.trouble, self.next_try = "", -math.inf
        self.is_possible = all(call.routine.meaning for call in walk.calls(lowered.program.body))
        self.build: Build | None = None
        self._job: Job[Build] | None = None
        self._missed_seconds = 0.0

    @property
    def visit_seconds(self) -> float:
        return min(self.visits) if self.visits else self._estimated_visit

    @functools.cached_property
    def _estimated_visit(self) -> float:
        return gpu_estimates.visit_seconds(self._lowered)

    def _gain(self, iterations: int) -> float:
        """The seconds that the GPU would save on so many in a row."""
        cpu, gpu = self.on_the_cpu.seconds, self.on_the_gpu.seconds
        if cpu == math.inf:
            return 0.0
        if not self.on_the_gpu.is_settled:
            rates = card.rates or gpu_estimates.A_GOOD_GPU
            gpu = min(gpu, gpu_estimates.step_seconds(self._lowered, rates, cpu))
        visits = max(math.ceil(iterations / self.longest_launch), 1)
        return iterations * cpu - _MARGIN * (iterations * gpu + visits * self.visit_seconds)

    def pays(self, iterations: int) -> bool:
        """Whether to visit the GPU now."""
        if self.has_news:
            self._take_the_build()
        is_usable = self.build and not (self.trouble or obstacles.is_forked(target_named(_TARGET)))
        return bool(is_usable) and self._gain(iterations) > 0

    @property
    def has_lost(self) -> bool:
        return self.on_the_gpu.is_settled and self.on_the_gpu.seconds > self.on_the_cpu.seconds

    @property
    def has_news(self) -> bool:
        return self._job is not None and self._job.done.is_set()

    def _take_the_build(self) -> None:
        job, self._job = self._job, None
        try:
            self.build = job.result() if job else self.build
        except Exception as error:
            self.trouble = trouble_from(error)
            card.trouble = "" if card.rates else self.trouble

    def look_ahead(self, session: Session, lap: int, in_this_run: int, to_come: int) -> None:
        """After a lap on the CPU. The iterations to come include those of the loop's later runs."""
        assert session.tier_up
        if self.build or self.trouble or (each := self._gain(in_this_run) / max(in_this_run, 1)) <= 0:
            return
        # A cell that is run again and again starts the card once it has missed as much as that costs.
        self._missed_seconds += lap * each
        if self._missed_seconds + to_come * each > 2 * (card.seconds_to_start + _COMPILE_SECONDS):
            build = functools.partial(_build, self._lowered.program, session.options.fast_math)
            self._job = self._job or Job(functools.partial(recording_errors().run, build), is_lent_time=False)
            session.tier_up.start_beside(self._job)


_choices: weakref.WeakKeyDictionary[Lowered, dict[bool, GpuChoice]] = weakref.WeakKeyDictionary()


def gpu_choice(session: Session, ready: Ready) -> GpuChoice | None:
    """None where a loop stays on the CPU, however long it is."""
    options, lowered = session.options, ready.lowered
    if not (session.tier_up and machine.may_have_a_gpu()) or session.is_interactive:
        return None
    if card.trouble or options.threads or options.schedule or ready.build.main.device:
        return None
    # Others would miss what the arrays hold meanwhile, and a GPU does not see every floating-point error.
    if ready.is_contended or ready.concurrent.signals or ready.error_state.can_raise:
        return None
    known = _choices.setdefault(lowered, {})
    choice = known.get(options.fast_math) or known.setdefault(options.fast_math, GpuChoice(lowered))
    return choice if choice.is_possible else None


def trouble_from(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "it had too little free memory"
    words = " ".join(str(error).split())[:200].rstrip(".")
    return words if isinstance(error, TargetError) else f"{type(error).__name__}: {words}"


def _build(program: Program, fast_math: bool) -> Build:
    obstacles.raise_if_forked(target_named(_TARGET))
    card.rates = card.rates or _start_the_card()
    give_way()
    main = load_backend(target_named(_TARGET)).build(program, "", 1, fast_math, ScheduleSettings())
    return Build(main, None, _TARGET)


def _start_the_card() -> Rates:
    from stencil_nb.compile.backends.cuda import availability

    give_way()
    with worker.without_the_gil():
        if reason := availability.obstacle(""):
            raise TargetError(reason)
        hardware = availability.hardware("")
        # CuPy compiles its own kernels at their first use, which must not count against a visit.
        for array in (np.zeros(1, np.float32), np.zeros(1)):
            hardware.inspect(hardware.upload(array), array.shape, array.dtype, census_of)
    found = hardware.properties
    cycles = _SHARE_OF_THE_PEAK * found.multiprocessors * found.clock_hertz
    bandwidth = _SHARE_OF_THE_PEAK * found.memory_bandwidth
    return Rates(bandwidth, cycles * found.float32_rate, cycles * found.float64_rate)
