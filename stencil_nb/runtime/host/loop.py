"""A loop of the user's as it runs: compiled for as many iterations as possible, and in Python for the others.

    for n in range(nt): BODY      ->      with F.loop(site):
                                              for n in F.iterations(range(nt)): BODY

`iterations` yields only the items that Python has to run, and runs the others compiled between two yields.
If only step 500 of 1,000 takes a branch that does not compile, the generator yields 500 and nothing else.
Either way the loop can stop between two iterations, which serves interrupts, progress and live plots alike.
"""

import ast
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cached_property
from typing import Any

import numpy as np

from stencil_nb.compile.errors import Decline
from stencil_nb.runtime.dispatch.outcomes import NotProfitable, Ready, Skip
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.host import check, escape
from stencil_nb.runtime.host.auto_monitor import LoopMonitor
from stencil_nb.runtime.host.frame_state import FrameState
from stencil_nb.runtime.host.traffic_meter import TrafficMeter
from stencil_nb.runtime.launch.batches import Handover
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.launch.stepping import run_iterations
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.session import OutermostLoop, Suspension

_ENDLESS = range(2**61)
_WORTH_A_ROLLBACK = 16
"""A launch that a failed check ends after fewer iterations than this counts as a decline."""
_EAGER_OFFERS = 4
"""After this many declines in a row, the offers back off exponentially."""
_UNMONITORED_ITERATIONS = 256
"""An inner loop in NumPy runs this many iterations at full speed between two readings of the clock."""


class RunningLoop:
    def __init__(self, frame: FrameState, site: Site, stack: list["RunningLoop"]) -> None:
        """While the loop runs, it is on top of `stack`."""
        self._frame, self._site, self._stack = frame, site, stack
        self._session = session = frame.session
        self._is_outermost, self._outermost = not session.outermost, session.outermost or OutermostLoop()
        self._monitor = session.tier_up and LoopMonitor(session, session.tier_up, site, self._is_outermost)
        self.next_test: bool | None = None
        """A `while` loop's test, where compiled code has already made it for the next iteration."""
        self._numbers: range | None = None
        self._total: int | None = None
        self._sync_before_item: Callable[[], None] | None = None
        self._done = self._declines = self._next_offer = self._next_review = self._notified_at = 0
        self._in_iteration = self._begun = False
        self._last_decline: Decline | None = None
        self._iterations_in_pieces, self._launches_before, self._start = 0, 0, time.perf_counter()
        self._work_before, self._steps_before = session.recorder.array_work, session.report.steps

    def __enter__(self) -> None:
        self._session.outermost = self._outermost
        self._stack.append(self)

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._stack.pop()
        try:
            if kind is None:
                self._between_iterations(last=True)
            if self._iterations_in_pieces > max(self._done // 2, 1):
                self._report_pieces()
        finally:
            if self._is_outermost:
                self._session.outermost = None
                self._session.interrupts.mid_step = self._session.interrupts.awaits_ranks = False
                self._session.pending_warnings.flush()

    def _report_pieces(self) -> None:
        session, span = self._session, self._site.span
        if decline := self._last_decline:
            line = (decline.span or span).line
            reason = f"on line {line}, " * (line != span.line) + decline.reason
        elif self._numbers is None and isinstance(self._site.loop, ast.For):
            reason = "only a loop over a range compiles whole"
        else:
            reason = "most of its steps take a path that has no compiled form"
        entry = session.recorder.note(session.report.split_loops, reason, span)
        entry.seconds += time.perf_counter() - self._start

    def iterations(self, iterable: Iterable[Any]) -> Iterable[Any]:
        """The items for which Python has to run the body of a `for` loop."""
        if self._session.needs_syncs:
            self._sync_before_item = escape.sync_for_items(self._site.loop, iterable, self._session.mirrors)
        if self._sync_before_item:
            self._sync_before_item()
        if isinstance(iterable, range) and not iterable[_ENDLESS.stop :]:
            self._numbers, self._total = iterable, len(iterable)
            return self._over_range(iterable)
        items = iter(iterable)
        has_length = type(iterable) in (tuple, list, np.ndarray) or type(iterable).__module__.startswith(
            "tqdm"
        )
        if has_length and isinstance(iterable, Sized) and getattr(iterable, "total", True):
            self._total = len(iterable)
        return self._over_items(items) if self._is_outermost or self._session.needs_syncs else items

    def _over_items(self, items: Iterator[Any]) -> Iterator[Any]:
        self._between_iterations()
        for item in items:
            self._begin_iteration()
            yield item
            self._between_iterations()

    def _over_range(self, numbers: range) -> Iterator[int]:
        self._between_iterations()
        while self._done < len(numbers) and self._frame.jump is None:
            if self._session.suspended and not (self._is_outermost or self._site.may_end_early):
                batch = numbers[self._done :][:_UNMONITORED_ITERATIONS]
                yield from batch
                self._done += len(batch)
                self._outermost.iterations[self._site.span] += len(batch)
            elif not self._run_compiled(numbers):
                self._begin_iteration()
                yield numbers[self._done]
            self._between_iterations()

    def try_iterations(self) -> bool:
        """At the top of a `while` loop's body: whether one iteration or more have run compiled."""
        self._between_iterations()
        if self._run_compiled(_ENDLESS):
            self._between_iterations()
            return True
        self._begin_iteration()
        return False

    def _begin_iteration(self) -> None:
        self._in_iteration, self._launches_before = True, self._session.recorder.launches
        if self._is_outermost:
            self._session.interrupts.mid_step = True

    def _between_iterations(self, last: bool = False) -> None:
        session = self._session
        if self._in_iteration:
            self._in_iteration = False
            self._iterations_in_pieces += session.recorder.launches > self._launches_before
            self._outermost.iterations[self._site.span] += 1
            self._count(1)
        if self._is_outermost:
            session.interrupts.mid_step = False
            if session.is_bisecting:
                session.suspended = Suspension.CHECK_FAILED
            if last or not self._begun or session.observer_is_due() or self._iterations_allowed == 0:
                self._begun = True
                self._notify(last)
        if self._monitor and not last and self._done >= self._next_review:
            self._next_review = self._done + 1 + self._done // 8
            self._monitor.review(self._done, self._total, self._roots, self._frame.variables())
        if session.interrupts.pending:
            session.interrupts.deliver()
        if self._sync_before_item:
            self._sync_before_item()

    @property
    def _iterations_allowed(self) -> int | None:
        """Before the observer has to be called again."""
        most = self._session.most_iterations if self._is_outermost else None
        return None if most is None else max(self._notified_at + most - self._done, 0)

    @property
    def _roots(self) -> tuple[Any, ...]:
        return *self._frame.roots, self._numbers or _ENDLESS

    def _count(self, iterations: int) -> None:
        session = self._session
        self._done += iterations
        if self._is_outermost and (session.suspended or session.recorder.array_work > self._work_before):
            session.report.steps = self._steps_before + self._done

    @cached_property
    def _meter(self) -> TrafficMeter:
        return TrafficMeter(self._session, self._site, self._outermost)

    def _notify(self, last: bool = False) -> None:
        session, frame, site = self._session, self._frame, self._site
        is_plotted = bool(session.observer and session.observer.reads_variables)
        if last or is_plotted:
            self._meter.add_to_report(self._roots, self._numbers is not None, is_plotted)
            if isinstance(self._meter.analysis, Skip) and session.recorder.array_work == self._work_before:
                session.report.steps = self._steps_before  # It was no time loop after all.
        self._notified_at = self._done
        if session.observer is not None:
            mirrors, in_a_function = session.mirrors, site.region.cell_names is not None
            access = frame.lookup, mirrors.inspect, mirrors.download_all, frame.assign, frame.is_local
            session.notify(
                Progress(self._done, self._total, session.report, *access, site.loop, in_a_function, last)
            )
        if session.is_interactive:
            self._next_offer = self._declines = 0

    def _run_compiled(self, numbers: range) -> bool:
        """Offer the rest of the loop, and return whether any iteration has run."""
        session, before, was_worthwhile = self._session, self._done, False
        if session.suspended or before < self._next_offer or session.is_bisecting:
            return False
        outcome = self._site.offer(session, self._roots, numbers[before:])
        self._last_decline = outcome if isinstance(outcome, Decline) else None
        if isinstance(outcome, NotProfitable):
            session.suspended = Suspension.NOT_YET_PROFITABLE
            return False
        if isinstance(outcome, Ready) and (running := self._frame.start(outcome)):
            self._launch(running, numbers)
            has_failed = running.batches.handover is Handover.RUN
            was_worthwhile = self._done - before >= (_WORTH_A_ROLLBACK if has_failed else 1)
        self._declines = 0 if was_worthwhile else self._declines + 1
        if isinstance(outcome, Skip):
            self._next_offer = _ENDLESS.stop
        elif self._declines > _EAGER_OFFERS:
            self._next_offer = self._done + 2 ** (self._declines - _EAGER_OFFERS)
        return self._done > before

    def _launch(self, running: Running, numbers: range) -> None:
        session, interrupts = self._session, self._session.interrupts
        if session.options.check:
            ending = check.run_checked(session, running, numbers[self._done])
            self._count(ending is not None)
        else:
            allowed = numbers[self._done :][: self._iterations_allowed]
            notify = self._notify if self._is_outermost else None
            ending = run_iterations(session, running, allowed, self._count, notify)
        if ending:
            self._leave(ending)
        if running.batches.handover is Handover.REPLAY:
            was_mid_step, interrupts.mid_step = interrupts.mid_step, True
            try:
                self._leave(running.replay(numbers[self._done]))
            finally:
                interrupts.mid_step = was_mid_step
            self._outermost.iterations[self._site.span] += 1
            self._count(1)

    def _leave(self, ending: Ending) -> None:
        self._frame.leave(ending)
        self.next_test = ending.goes_on
