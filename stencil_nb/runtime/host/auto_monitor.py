"""Watch one loop under `auto`, and switch between NumPy and compiled code."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.session import auto_policy
from stencil_nb.runtime.session.session import Session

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
    def __init__(self, session: Session, site: Site, outer: LoopMonitor | None) -> None:
        self._session, self._site, self._outer = session, site, outer
        self._start = self._iteration_start = self._mark = session.clock()
        self._marked = 0
        self._remaining: int | None = None
        self._numpy_iteration: float | None = None

    def look(self, done: int, total: int | None, roots: tuple[Any, ...], variables: Iterable[Any]) -> None:
        """At a boundary between iterations: wake the compiler if it will repay, or rest it if it has not."""
        session, money, now = self._session, self._session.tier_up, self._session.clock()
        assert money is not None
        self._iteration_start = now
        self._remaining = None if total is None or self._site.may_end_early else total - done
        if not session.idle and not self._outer:
            self._review(done, now)
        if self._outer and now - self._outer._iteration_start < _LONG_STEP_SECONDS:
            return
        if session.idle:
            money.budget = max(money.budget, self._expected(done, now, roots, variables))
            if money.is_promising or (not done and not money.gave_up and self._site.is_built):
                self._numpy_iteration = (
                    (now - self._mark) / (done - self._marked) if done > self._marked else None
                )
                self._mark, self._marked, session.idle = now, done, False
        elif self._remaining is None:
            money.budget = max(money.budget, now - self._start - session.report.compile_seconds)
        if done == 1 and session.idle:  # The first iteration pays for imports and for memory.
            self._mark, self._marked = now, done

    def _expected(self, done: int, now: float, roots: tuple[Any, ...], variables: Iterable[Any]) -> float:
        spent = now - (self._outer or self)._start
        if not done:
            return self._foreseen(roots, variables)
        if self._remaining is None or now - self._mark < _SETTLING_SECONDS or done == self._marked:
            return spent
        each = (now - self._mark) / (done - self._marked)
        repeats = (self._outer._remaining or 1) if self._outer else 1
        return each * (self._remaining + (repeats - 1) * (self._remaining + done))

    def _foreseen(self, roots: tuple[Any, ...], variables: Iterable[Any]) -> float:
        iterations = self._remaining or 1
        largest = max((value.size for value in variables if type(value) is np.ndarray), default=0)
        if self._outer or largest * iterations < (
            _LARGE_NESTED_WORK if self._site.has_inner_loop else _LARGE_WORK
        ):
            return 0.0
        outcome = self._site.analyse(self._session, roots)
        loop = outcome.capture.program.loop if isinstance(outcome, Lowered) else None
        return iterations * auto_policy.numpy_seconds(loop.body) if loop else 0.0

    def _review(self, done: int, now: float) -> None:
        """Small pieces between Python statements can cost more to launch than they save."""
        money = self._session.tier_up
        if money and self._numpy_iteration and done - self._marked >= _TRIAL_ITERATIONS:
            if (now - self._mark) / (done - self._marked) > self._numpy_iteration:
                self._session.idle = money.gave_up = True
            self._numpy_iteration = None
