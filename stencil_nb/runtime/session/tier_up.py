"""What `auto` may spend on getting compiled code, while NumPy runs.

Capture stops the user's code, and so does the part of a background compile that is Python. Both are paid from
a *budget*, which is a small share of the running time, so a cell that never gains loses only that share.
Capture may also draw on the time that the running loops still have to go. A compile needs no budget if the
iterations to come will repay it. One that gets no leave at all runs once the process is idle.
"""

import contextlib
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, cast

from stencil_nb.compile.backends.mirrors import BoxDevice, Device
from stencil_nb.runtime.session.clock import Clock
from stencil_nb.runtime.session.report import Report, duration, record_of
from stencil_nb.system.background import Job, worker
from stencil_nb.system.pacing import OutOfTime, paced

_SHARE, _SHARE_FOR_FIGURES = 0.025, 0.01
_SHARE_OF_THE_REST = 0.03
"""What takes longer to capture takes too long to compile in this run."""
_LEAST_CAPTURE = 0.015
"""With fewer seconds than these, no capture begins."""
_UNNOTICED, _UNNOTICED_SHARE = 0.025, 0.15
"""Besides the budget, capture gets so many seconds, if they are no more than this share of the run."""
_NOTICEABLE = 0.05
_LONG_STEP = 0.02
"""A step that would save more is not begun beside LLVM, which would be done long before it."""
_REPAID = 2
"""How many times over the likely saving has to repay a compile."""
_AFFORDABLE, _ALWAYS_AFFORDABLE = 0.3, 0.45
"""A step is compiled whole if that takes no more than this share of the time to come, or so many seconds."""
_SHARE_OF_THE_GAINS = 0.5
"""Capture may have this much of the time that compiled code has saved, as for the next grid of a sweep."""
_STEP_TIMED_ALONE, _SHORT_CASE = 0.001, 0.08
_FEWEST_STEPS = 16
"""A shorter loop goes through fields or axes, and not through time."""
_OVERRUN, _MOST_OVERRUN = 1.5, 4
"""Leave is for so many times the estimate, and for more where the saving is large."""
_NEWS_FACTOR = 1.5
"""While `auto` is short of time, plain code goes back to its offers when the run has grown by this factor."""


class Budget:
    """Of one cell or function, over all its runs."""

    def __init__(self, is_a_function: bool = False) -> None:
        self.is_a_function = is_a_function
        self.saved = 0.0
        self.least_capture = _LEAST_CAPTURE
        """It trebles when a capture is given up, so that all the attempts cost little more than the last."""
        self.has_captured = False
        self.kept_apart: frozenset[CodeType] = frozenset()
        """The helpers that are compiled on their own. See `dispatch/repeated_helpers.py`."""

    def earn(self, seconds: float) -> None:
        self.saved += _SHARE * seconds


@dataclass(eq=False, slots=True)
class Outlook:
    """What is known of a running loop."""

    total: int | None = None
    """Its length, if it cannot end early."""
    ends: Sequence[int | None] = (None,)
    """If it can: the iteration at which each of its tests is expected to end it, where that can be told."""
    done: int = 0
    seconds: float = 0.0
    """That it has run for."""
    seconds_each: float | None = None
    guess: float = 0.0
    """The seconds of the whole loop, until an iteration has been timed."""
    has_launches: bool = False
    awaits_code: bool = False
    """It may compile whole, so its parts need no code of their own."""

    @property
    def left(self) -> int:
        """Where nothing better is known, a loop is taken to be half way."""
        if self.total is not None:
            return max(self.total - self.done, 0)
        return min(end - self.done if end and end >= self.done else self.done for end in self.ends or [None])

    @property
    def expected_seconds(self) -> float:
        """Of the whole of this run."""
        return self.seconds + self.left * (self.seconds_each or 0.0)


@dataclass(slots=True)
class _Demand:
    """Where a compile has been wanted."""

    first_run: Outlook
    step: int = -1
    """The outermost loop's iteration in which it was last wanted."""
    times: int = 0
    """How often in that one."""


class TierUp:
    """For one run."""

    def __init__(self, budget: Budget, clock: Clock) -> None:
        self.budget, self._clock = budget, clock
        self.loops: list[Outlook] = []
        """Those that are running, outermost first."""
        self.switch: tuple[int, float] | None = None
        """The steps and the seconds before the first launch."""
        self.paces: dict[Hashable, float] = {}
        """The seconds of an iteration in NumPy, for each loop. Its next run starts out from these."""
        self.gained = 0.0
        """The seconds that loops have saved, against those paces."""
        self._jobs: dict[Job[Any], _Demand] = {}
        self._gains: dict[Job[Any], float] = {}
        """What each would save, beyond repaying itself."""
        self.loading_seconds = 0.0
        """What the first compile would spend on loading the back end. All of them together repay that."""
        self._is_for_figures, self._longest_capture = False, 0.0
        self._news: tuple[object, int] = object(), worker.stops
        self._next_news, self._wants_capture = 0.0, True
        self._awaits_next_case = False
        self._least_cost = math.inf
        """Of the compiles that have been refused leave."""
        self._beside: set[Job[Any]] = set()
        self._first_visit: tuple[BoxDevice, float | None] | None = None
        """The GPU, and the seconds before it. None if no loop ran on the CPU first."""
        self.gpu_trouble = ""
        self.too_large_for_the_gpu: set[object] = set()

    def end(self) -> None:
        budget = self.budget
        budget.earn(self._clock.seconds())
        if not budget.is_a_function:
            # The next cell is not ours to delay. The next run may be far shorter, so it gets one capture.
            budget.saved = min(max(budget.saved, 0.0), 2 * budget.least_capture)
            for job in (*self._jobs, *self._beside):
                job.leave = 0.0
        if self._first_visit:
            with contextlib.suppress(Exception):  # A card that has failed may fail again.
                self._first_visit[0].give_memory_back()

    def start_beside(self, job: Job[Any]) -> None:
        """Have a job run while compiled code does, which needs no GIL."""
        job.leave = math.inf
        self._beside.add(job)
        worker.submit(job)

    def note_visit(self, device: Device | None, is_first_launch: bool) -> None:
        seconds = None if is_first_launch else self._clock.seconds()
        self._first_visit = self._first_visit or (cast(BoxDevice, device), seconds)

    def iterations_left(self) -> list[int]:
        """For each running loop, with its later runs."""
        counts, around = [], 0
        for loop in self.loops:
            counts.append(around := loop.left + max(around - 1, 0) * (loop.total or loop.done))
        return counts

    def _seconds_left(self) -> float:
        loops = zip(self.loops, self.iterations_left(), strict=False)
        each = (left * loop.seconds_each if loop.seconds_each else loop.guess for loop, left in loops)
        return max(each, default=0.0)

    def _allowance(self) -> float:
        left = self._seconds_left() if self.loops else 0.0
        unnoticed = min(_UNNOTICED_SHARE * (self._clock.seconds() + left), _UNNOTICED)
        return self._balance() + _SHARE_OF_THE_REST * left + unnoticed + _SHARE_OF_THE_GAINS * self.gained

    def _is_inside_awaited_loop(self) -> bool:
        """An inner loop waits for the code of the loop around it, unless that one's steps are long."""
        loops = self.loops
        for depth in range(len(loops) - 1, 0, -1):
            if loops[depth - 1].awaits_code:
                runs = math.prod(loop.total or 1 for loop in loops[depth:-1])
                return runs * loops[-1].expected_seconds <= _NOTICEABLE
        return False

    @property
    def offers_statements(self) -> bool:
        """Whether an offer of less than a loop may lead to anything."""
        if self.loops and (self.loops[-1].awaits_code or self._is_inside_awaited_loop()):
            return False
        return self.budget.has_captured or self._allowance() >= self.budget.least_capture

    def news(self) -> object:
        """It changes when offers may give more than they last did."""
        is_due = self._clock.seconds() > self._next_news and self._may_afford_more()
        if is_due or worker.stops != self._news[1]:
            self._next_news = _NEWS_FACTOR * self._clock.seconds() + _LEAST_CAPTURE
            self._news = object(), worker.stops
        return self._news[0]

    def _may_afford_more(self) -> bool:
        if self._wants_capture and self._allowance() >= self.budget.least_capture:
            self._wants_capture = False
            return True
        if self._awaits_next_case:
            self._awaits_next_case = False
            return True
        if any(gain and not job.leave for job, gain in self._gains.items()):  # Later cases may be larger.
            return True
        is_open_ended = any(loop.total is None for loop in self.loops)
        return self._least_cost < (math.inf if is_open_ended else self._balance())

    def _balance(self) -> float:
        return self.budget.saved + _SHARE * self._clock.seconds()

    def affordable_seconds(self) -> float:
        """For compiling one step. There is no limit until a loop has been timed."""
        left = self._seconds_left()
        return max(_AFFORDABLE * left, _ALWAYS_AFFORDABLE) if left else math.inf

    def keep_apart(self, helper: CodeType) -> None:
        """In place of a capture that was given up. The smaller ones that follow get its time afresh."""
        self.budget.kept_apart |= {helper}
        self.budget.least_capture, self.budget.saved = _LEAST_CAPTURE, max(self.budget.saved, 0.0)
        self._news = object(), worker.stops

    def seconds_for_capture(self) -> float:
        """Zero if no capture may begin."""
        allowed = 0.0 if self._is_inside_awaited_loop() else self._allowance()
        if self._is_for_figures:
            allowed = min(allowed, _SHARE_FOR_FIGURES * self._clock.seconds())
            allowed *= allowed > self._longest_capture
        self._wants_capture |= allowed < self.budget.least_capture
        return allowed if allowed >= self.budget.least_capture else 0.0

    @contextlib.contextmanager
    def capturing(self, allowed: float) -> Iterator[None]:
        """The capture raises `OutOfTime` after so many seconds."""
        budget, start = self.budget, time.thread_time()

        def check() -> None:
            if time.thread_time() > start + allowed:
                if not self._is_for_figures:
                    budget.least_capture = 3 * allowed
                raise OutOfTime

        try:
            with paced(check):
                yield
        finally:
            budget.saved -= (seconds := time.thread_time() - start)
            self._longest_capture = max(self._longest_capture, seconds)
        if not self._is_for_figures:
            budget.has_captured, budget.least_capture = True, _LEAST_CAPTURE

    @contextlib.contextmanager
    def for_figures(self) -> Iterator[None]:
        """An analysis that only the report needs gets less time, and is left out if that is too little."""
        self._is_for_figures = True
        try:
            yield
        finally:
            self._is_for_figures = False

    def urge(self, job: Job[Any], estimate: float, saving: float) -> None:
        """Have a compile run, which is expected to delay NumPy by `estimate`.

        It would save `saving` in each iteration of the innermost running loop.
        """
        cost = max(estimate - job.delay, job.delay / 2)  # What has overrun may have far to go.
        runs = self._runs_to_come(job)
        if not job.has_leave:
            self._gains[job] = gain = max(saving * runs - _REPAID * cost, 0.0)
            cost += self.loading_seconds
            if gain and sum(self._gains.values()) > _REPAID * self.loading_seconds:
                job.leave = job.delay + min(max(_OVERRUN * cost, saving * runs / 2), _MOST_OVERRUN * cost)
            elif self._balance() >= cost:
                self.budget.saved -= cost
                job.leave = job.delay + cost
            else:
                self._least_cost = min(self._least_cost, cost)
        worker.submit(job)
        if job.has_leave and saving > _LONG_STEP:
            with self._clock.waiting():
                job.done.wait(2 * (job.leave - job.delay))
        self.lend_time()

    def _runs_to_come(self, job: Job[Any]) -> int:
        loops, left = self.loops or [Outlook()], self.iterations_left() or [0]
        outermost, innermost = loops[0], loops[-1]
        demand = self._jobs.setdefault(job, _Demand(innermost))
        demand.times = demand.times + 1 if demand.step == outermost.done else 1
        demand.step = outermost.done
        # A sweep's next case may be on another grid, and a short case would not repay its own compile.
        is_a_case = len(loops) > 1 and innermost.done + innermost.left > _FEWEST_STEPS
        if is_a_case and demand.first_run is innermost and innermost.expected_seconds < _SHORT_CASE:
            self._awaits_next_case = True
            return max(innermost.left, 1)
        # A helper may be called from many places in a step, which only counting tells.
        is_counted = (outermost.seconds_each or 0.0) > _STEP_TIMED_ALONE
        return max(left[-1], left[0] * demand.times * is_counted, 1)

    def lend_time(self) -> None:
        if worker.wants_time:
            with self._clock.waiting():
                worker.lend_time()

    def explain(self, report: Report) -> None:
        report.choice, record = self._choice(report), record_of(report)
        record.is_still_compiling = any(not job.done.is_set() for job in self._jobs)
        record.seconds_before_switch = self.switch[1] if self.switch and report.compile_seconds else 0.0

    def _places(self, report: Report, when: str) -> str:
        match self._first_visit:
            case (device, None):
                return f"the GPU ({device.name}) {when}"
            case (device, float(seconds)):
                return f"Numba {when}, and the GPU ({device.name}) after {duration(seconds)}"
        return f"{'CUDA kernels' if record_of(report).device else 'Numba'} {when}"

    def _why_not_the_gpu(self) -> str:
        what = "left" if self._first_visit else "could not use"
        return self.gpu_trouble and f" It {what} the GPU: {self.gpu_trouble}."

    def _choice(self, report: Report) -> str:
        if report.kernels:
            steps, seconds = self.switch or (0, 0.0)
            lasted = f"{steps:,} step{'s' * (steps != 1)} and " * bool(steps) + duration(seconds)
            when = f"after {lasted} in NumPy" if steps or seconds > _NOTICEABLE else "from the start"
            back = " It went back to NumPy where that was faster." if report.left_to_numpy else ""
            return f"auto chose {self._places(report, when)}.{back}{self._why_not_the_gpu()}"
        if report.left_to_numpy:
            return "auto chose NumPy: the compiled code is no faster."
        if self._jobs:
            return "auto chose NumPy: the run ended first. Compiling goes on while Python is idle."
        for loop in record_of(report).declined_loops[-1:]:
            return f"auto chose NumPy, and could not compile the loop on line {loop.line}: {loop.reason}."
        return "auto chose NumPy: compiling would not have repaid its time. -t numba compiles at once."
