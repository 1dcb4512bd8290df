"""What `auto` may spend on getting compiled code, while NumPy runs.

Capture stops the user's code, and so does the part of a background compile that is Python. Both are paid from
a *budget*, which is a small share of the running time, so a cell that never gains loses only that share.
Capture may also draw on the time that the running loops still have to go. A compile needs no budget if the
iterations to come will repay it. One that gets no leave at all runs once the process is idle.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stencil_nb.runtime.session.clock import Clock
from stencil_nb.runtime.session.report import Report, duration, record_of
from stencil_nb.system.background import Job, worker
from stencil_nb.system.pacing import OutOfTime, paced

_SHARE, _SHARE_FOR_FIGURES = 0.025, 0.01
_SHARE_OF_THE_REST = 0.012
"""What takes longer to capture takes too long to compile in this run."""
_LEAST_CAPTURE = 0.015
"""With fewer seconds than these, no capture begins."""
_UNNOTICED, _UNNOTICED_SHARE = 0.025, 0.15
"""Besides the budget, capture gets so many seconds, if they are no more than this share of the run."""
_NOTICEABLE = 0.05
_LONG_STEP = 0.02
"""A step that would save more is not begun beside LLVM, which would be done long before it."""
_REPAID = 3
"""How many times over the likely saving has to repay a compile."""
_OVERRUN = 1.5
"""Leave is for so many times the estimate."""
_SHARE_TO_COME = 0.5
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

    def earn(self, seconds: float) -> None:
        self.saved += _SHARE * seconds


@dataclass(eq=False, slots=True)
class Outlook:
    """What is known of a running loop."""

    total: int | None = None
    """Its length, if it cannot end early."""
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
        """Where the length is unknown, a loop that has gone far is taken to have far to go."""
        return int(_SHARE_TO_COME * self.done) if self.total is None else max(self.total - self.done, 0)

    @property
    def is_long(self) -> bool:
        """Whether it should not wait for the loop around it to reach the end of a step."""
        return self.seconds + self.left * (self.seconds_each or 0.0) > _NOTICEABLE


class TierUp:
    """For one run."""

    def __init__(self, budget: Budget, clock: Clock) -> None:
        self.budget, self._clock = budget, clock
        self.loops: list[Outlook] = []
        """Those that are running, outermost first."""
        self.switch: tuple[int, float] | None = None
        """The steps and the seconds before the first launch."""
        self._jobs: set[Job[Any]] = set()
        self._is_for_figures = False
        self._news: tuple[object, int] = object(), worker.finished
        self._next_news, self._wants_capture = 0.0, True
        self._least_cost = math.inf
        """Of the compiles that have been refused leave."""

    def end(self) -> None:
        budget = self.budget
        budget.earn(self._clock.seconds())
        if not budget.is_a_function:
            # The next cell is not ours to delay. The next run may be far shorter, so it gets one capture.
            budget.saved = min(max(budget.saved, 0.0), 2 * budget.least_capture)
            for job in self._jobs:
                job.leave = 0.0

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
        return self._balance() + _SHARE_OF_THE_REST * left + unnoticed

    def _is_inside_awaited_loop(self) -> bool:
        loops = self.loops
        return any(loop.awaits_code for loop in loops[:-1]) and not loops[-1].is_long

    @property
    def offers_statements(self) -> bool:
        """Whether an offer of less than a loop may lead to anything."""
        if self.loops and (self.loops[-1].awaits_code or self._is_inside_awaited_loop()):
            return False
        return self.budget.has_captured or self._allowance() >= self.budget.least_capture

    def news(self) -> object:
        """It changes when offers may give more than they last did."""
        is_due = self._clock.seconds() > self._next_news and self._may_afford_more()
        if is_due or worker.finished != self._news[1]:
            self._next_news = _NEWS_FACTOR * self._clock.seconds() + _LEAST_CAPTURE
            self._news = object(), worker.finished
        return self._news[0]

    def _may_afford_more(self) -> bool:
        if self._wants_capture and self._allowance() >= self.budget.least_capture:
            self._wants_capture = False
            return True
        is_open_ended = any(loop.total is None for loop in self.loops)
        return self._least_cost < (math.inf if is_open_ended else self._balance())

    def _balance(self) -> float:
        return self.budget.saved + _SHARE * self._clock.seconds()

    def seconds_for_capture(self) -> float:
        """Zero if no capture may begin."""
        allowed = 0.0 if self._is_inside_awaited_loop() else self._allowance()
        if self._is_for_figures:
            allowed = min(allowed, _SHARE_FOR_FIGURES * self._clock.seconds())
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
            budget.saved -= time.thread_time() - start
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
        self._jobs.add(job)
        cost = max(estimate - job.delay, job.delay / 2)  # What has overrun may have far to go.
        runs = max(self.iterations_left()[-1] if self.loops else 0, 1)
        if not job.has_leave:
            if saving * runs > _REPAID * cost:
                job.leave = job.delay + _OVERRUN * cost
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

    def lend_time(self) -> None:
        if worker.is_running:
            with self._clock.waiting():
                worker.lend_time()

    def explain(self, report: Report) -> None:
        report.choice, record = self._choice(report), record_of(report)
        record.is_still_compiling = any(not job.done.is_set() for job in self._jobs)
        record.seconds_before_switch = self.switch[1] if self.switch and report.compile_seconds else 0.0

    def _choice(self, report: Report) -> str:
        if report.kernels:
            steps, seconds = self.switch or (0, 0.0)
            lasted = f"{steps:,} step{'s' * (steps != 1)} and " * bool(steps) + duration(seconds)
            when = f"after {lasted} in NumPy" if steps or seconds > _NOTICEABLE else "from the start"
            back = " It went back to NumPy where that was faster." if report.left_to_numpy else ""
            return f"auto chose Numba {when}.{back}"
        if report.left_to_numpy:
            return "auto chose NumPy: the compiled code is no faster."
        if self._jobs:
            return "auto chose NumPy: the run ended first. Compiling goes on while Python is idle."
        for loop in record_of(report).declined_loops[-1:]:
            return f"auto chose NumPy, and could not compile the loop on line {loop.line}: {loop.reason}."
        return "auto chose NumPy: compiling would not have repaid its time. -t numba compiles at once."
