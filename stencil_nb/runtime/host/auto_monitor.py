"""Time one loop under `auto`, feed the budget of `session/auto_policy.py`, and tier up or back down."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.session.auto_policy import LoopTiming, TierUpPolicy, numpy_seconds
from stencil_nb.runtime.session.session import Session, Suspension

_SETTLING_SECONDS = 0.02
"""A shorter time says too little about the iterations to come."""
_LONG_STEP_SECONDS = 0.2
"""Inner loops decide for themselves only in a step that has lasted this long."""
_LARGE_WORK, _LARGE_NESTED_WORK = 2e7, 5e5
"""Iterations times elements, from which a loop is worth an estimate before its first iteration.

It is less for a loop around loops, which may go an element at a time.
"""
_TRIAL_ITERATIONS = 12


class LoopMonitor:
    def __init__(self, session: Session, policy: TierUpPolicy, site: Site, is_outermost: bool) -> None:
        self._session, self._policy, self._site, self._is_outermost = session, policy, site, is_outermost
        self._mark, self._marked = session.clock.seconds(), 0
        """The time and the count of iterations from which the present speed is measured."""
        self._timing = LoopTiming(self._mark, self._mark)
        if is_outermost:
            policy.outermost = self._timing
        self._numpy_iteration: float | None = None
        """The seconds of an iteration in NumPy, while compiled code is on trial."""

    def review(self, done: int, total: int | None, roots: tuple[Any, ...], variables: Iterable[Any]) -> None:
        """Between two iterations: start compiling if that will repay, and stop if it has not."""
        session, policy, timing, now = (
            self._session,
            self._policy,
            self._timing,
            self._session.clock.seconds(),
        )
        timing.iteration_started = now
        timing.remaining = None if total is None or self._site.may_end_early else total - done
        if self._is_outermost and not session.suspended:
            self._judge_trial(done, now)
        if not self._is_outermost and now - policy.outermost.iteration_started < _LONG_STEP_SECONDS:
            return
        if session.suspended is Suspension.NOT_YET_PROFITABLE:
            expected = self._expected(done, now) if done else self._foreseen(roots, variables)
            policy.budget = max(policy.budget, expected)
            if policy.can_afford_compiling or (not done and self._site.variants.has_machine_code):
                self._numpy_iteration = self._seconds_each(done, now) if done > self._marked else None
                self._mark, self._marked, session.suspended = now, done, None
            elif done == 1:  # The first iteration pays for imports and for memory.
                self._mark, self._marked = now, done
        elif timing.remaining is None:
            policy.budget = max(policy.budget, now - timing.started - session.report.compile_seconds)

    def _seconds_each(self, done: int, now: float) -> float:
        return (now - self._mark) / (done - self._marked)

    def _expected(self, done: int, now: float) -> float:
        """NumPy's time for the rest of the loop and for its later runs, or else the time so far."""
        remaining, outermost = self._timing.remaining, self._policy.outermost
        if remaining is None or now - self._mark < _SETTLING_SECONDS or done == self._marked:
            return now - outermost.started
        runs = 1 if self._is_outermost else outermost.remaining or 1
        return self._seconds_each(done, now) * (remaining + (runs - 1) * (remaining + done))

    def _foreseen(self, roots: tuple[Any, ...], variables: Iterable[Any]) -> float:
        """An estimate from the captured loop, before any iteration has been timed."""
        iterations = self._timing.remaining or 1
        largest = max((value.size for value in variables if type(value) is np.ndarray), default=0)
        least_work = _LARGE_NESTED_WORK if self._site.has_inner_loop else _LARGE_WORK
        if not self._is_outermost or largest * iterations < least_work:
            return 0.0
        analysis = self._site.analyse(self._session, roots)
        loop = analysis.capture.program.loop if isinstance(analysis, Lowered) else None
        return iterations * numpy_seconds(loop.body) if loop else 0.0

    def _judge_trial(self, done: int, now: float) -> None:
        """Small pieces between Python statements can cost more to launch than they save."""
        if self._numpy_iteration and done - self._marked >= _TRIAL_ITERATIONS:
            if self._seconds_each(done, now) > self._numpy_iteration:
                self._session.suspended = Suspension.NO_FASTER
            self._numpy_iteration = None
