"""A loop of the user's as it runs: compiled for as many iterations as possible, and in Python for the others.

Either way it can stop between two steps. That one hook serves interrupts, progress and live plots.
"""

from __future__ import annotations

import ast
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.errors import Decline
from stencil_nb.runtime.dispatch.sites import NotProfitable, Ready, Site, Skip
from stencil_nb.runtime.host import check, escape
from stencil_nb.runtime.host.auto_monitor import LoopMonitor
from stencil_nb.runtime.host.traffic_meter import TrafficMeter
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.launch.stepping import run_iterations
from stencil_nb.runtime.session.observer import Progress

if TYPE_CHECKING:
    from stencil_nb.runtime.host.frame import Frame

_ENDLESS = range(2**61)
_WORTH_A_ROLLBACK = 16
_EAGER_OFFERS = 4
"""After this many declines in a row, a loop is offered ever more seldom."""
_UNWATCHED_ITERATIONS = 256
"""An inner loop in NumPy runs this many iterations at full speed between two looks at the clock."""


def _nothing() -> None:
    pass


class RunningLoop:
    def __init__(self, frame: Frame, site: Site) -> None:
        self._frame, self._site, self._session = frame, site, frame.session
        session = frame.session
        self._outer: RunningLoop | None = session.outermost
        self.meter: TrafficMeter = self._outer.meter if self._outer else TrafficMeter(session, site)
        self.monitor: LoopMonitor | None = (
            LoopMonitor(session, site, self._outer.monitor if self._outer else None)
            if session.tier_up
            else None
        )
        self.verdict: bool | None = None
        """A `while` loop's test, where compiled code has already made it for the next iteration."""
        self._numbers: range | None = None
        self._total: int | None = None
        self._before_each_item: Callable[[], None] = _nothing
        self._done = self._declines = self._next_offer = self._next_look = self._notified_at = 0
        self._in_iteration = self._begun = False
        self._last_decline: Decline | None = None
        self._iterations_in_pieces, self._launches_before, self._start = 0, 0, time.perf_counter()
        self._work_before, self._steps_before = session.array_work, session.report.steps

    def __enter__(self) -> None:
        self._session.outermost = self._outer or self
        self._frame.loops.append(self)

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._frame.loops.pop()
        try:
            if kind is None:
                self._between_iterations(last=True)
            self._note_pieces()
        finally:
            if not self._outer:
                self._session.outermost = None
                self._session.interrupts.mid_step = self._session.interrupts.awaits_ranks = False
                self._session.pending_warnings.flush()

    def _note_pieces(self) -> None:
        if self._iterations_in_pieces > max(self._done // 2, 1):
            decline = self._last_decline
            if decline:
                line = (decline.span or self._site.span).line
                reason = f"on line {line}, " * (line != self._site.span.line) + decline.reason
            elif self._numbers is None and isinstance(self._site.region.statements[0], ast.For):
                reason = "only a loop over a range compiles whole"
            else:
                reason = "most of its steps take a path that has no compiled form"
            self._session.note_split(reason, self._site.span).seconds += time.perf_counter() - self._start

    def iterations(self, iterable: Iterable[Any]) -> Iterable[Any]:
        """The items for which Python has to run the body of a `for` loop."""
        session, read = (
            self._session,
            escape.arrays_read_by(iterable) if self._session.syncs else [],
        )
        # Unpacking an item may read it.
        is_unpacked = not isinstance(getattr(self._site.region.statements[0], "target", None), ast.Name)
        if (
            read is None
            or not self._site.binds_only_names
            or (is_unpacked and type(iterable) not in (zip, enumerate))
        ):
            self._before_each_item = session.mirrors.release
        elif read:
            self._before_each_item = lambda: session.mirrors.download(*read)
        self._before_each_item()
        if isinstance(iterable, range) and not iterable[_ENDLESS.stop :]:
            self._numbers, self._total = iterable, len(iterable)
            return self._counted(iterable)
        items = iter(iterable)
        if type(iterable) in (tuple, list, np.ndarray) or type(iterable).__module__.startswith("tqdm"):
            self._total = (
                len(iterable) if isinstance(iterable, Sized) and getattr(iterable, "total", True) else None
            )
        return items if self._outer and not session.syncs else self._opened(items)

    def _opened(self, items: Iterator[Any]) -> Iterator[Any]:
        self._between_iterations()
        for item in items:
            self._begin_iteration()
            yield item
            self._between_iterations()

    def _counted(self, numbers: range) -> Iterator[int]:
        session = self._session
        self._between_iterations()
        while self._done < len(numbers) and self._frame.flow is None:
            if session.idle and self._outer and not self._site.may_end_early:
                batch = numbers[self._done :][:_UNWATCHED_ITERATIONS]
                yield from batch
                self._done += len(batch)
                self.meter.iterations[self._site.span] += len(batch)
            elif not self._run_compiled(numbers):
                self._begin_iteration()
                yield numbers[self._done]
            self._between_iterations()

    def try_iterations(self) -> bool:
        """At the top of a `while` loop's body: run this iteration, and those after it, compiled if
        possible.
        """
        self._between_iterations()
        if self._run_compiled(_ENDLESS):
            self._between_iterations()
            return True
        self._begin_iteration()
        return False

    def _begin_iteration(self) -> None:
        self._in_iteration, self._launches_before = True, self._session.launches
        if not self._outer:
            self._session.interrupts.mid_step = True

    def _between_iterations(self, last: bool = False) -> None:
        session = self._session
        if self._in_iteration:
            self._in_iteration = False
            self._iterations_in_pieces += session.launches > self._launches_before
            self.meter.iterations[self._site.span] += 1
            self._count(1)
        if not self._outer:
            session.interrupts.mid_step = False
            session.checker.end_step(session)
            if last or not self._begun or session.observer_is_due() or self._iterations_allowed == 0:
                self._begun = True
                self._notify(last)
        if self.monitor and not last and self._done >= self._next_look:
            self._next_look = self._done + 1 + self._done // 8
            self.monitor.look(self._done, self._total, self._roots, self._frame.variables())
        if session.interrupts.pending:
            session.interrupts.deliver()
        self._before_each_item()

    @property
    def _iterations_allowed(self) -> int | None:
        """Before the observer wants its next look."""
        most = self._session.most_iterations
        return None if self._outer or most is None else max(self._notified_at + most - self._done, 0)

    @property
    def _roots(self) -> tuple[Any, ...]:
        return *self._frame.roots, self._numbers or _ENDLESS

    def _count(self, iterations: int) -> None:
        session = self._session
        self._done += iterations
        if not self._outer and (session.idle or session.array_work > self._work_before):
            session.report.steps = self._steps_before + self._done

    def _notify(self, last: bool = False) -> None:
        session = self._session
        is_watched = bool(session.observer and session.observer.reads_variables)
        if last or is_watched:
            self.meter.settle(self._roots, self._numbers is not None, is_watched)
            if isinstance(self.meter.outcome, Skip) and session.array_work == self._work_before:
                session.report.steps = self._steps_before
        frame, (loop,), mirrors = self._frame, self._site.region.statements, session.mirrors
        assert isinstance(loop, ast.For | ast.While)
        self._notified_at = self._done
        access = frame.lookup, mirrors.inspect, mirrors.download_all, frame.assign, frame.is_local
        session.notify(
            Progress(
                self._done,
                self._total,
                session.report,
                *access,
                loop,
                self._site.region.cell_names is not None,
                last,
            )
        )
        if session.is_interactive:
            self._next_offer = self._declines = 0

    def _replay(self, running: Running, item: int) -> None:
        interrupts = self._session.interrupts
        was_mid_step, interrupts.mid_step = interrupts.mid_step, True
        try:
            ending = running.replay(item)
        finally:
            interrupts.mid_step = was_mid_step
        self._frame.set_flow((ending.jump, ending.value))
        self.verdict = ending.goes_on
        self.meter.iterations[self._site.span] += 1
        self._count(1)

    def _run_compiled(self, numbers: range) -> bool:
        session, before, worthwhile = self._session, self._done, False
        if session.idle or before < self._next_offer or session.checker.is_narrowing:
            return False
        ready = self._site.offer(session, self._roots, numbers[before:])
        self._last_decline = ready if isinstance(ready, Decline) else None
        if isinstance(ready, NotProfitable):
            session.idle = True
            return False
        if isinstance(ready, Ready) and (running := self._frame.prepare(ready)):
            if session.options.check:
                flow = check.run_checked(self._frame, self._site, running, numbers[before])
                self._count(flow is not None)
            else:
                flow = run_iterations(
                    session,
                    running,
                    numbers[before:][: self._iterations_allowed],
                    self._count,
                    None if self._outer else self._notify,
                )
            if flow:
                self._frame.set_flow(flow)
                self.verdict = not running.launch.ended
            if running.batches.is_suspect:
                self._replay(running, numbers[self._done])
            worthwhile = self._done - before >= (_WORTH_A_ROLLBACK if running.failed else 1)
        self._declines = 0 if worthwhile else self._declines + 1
        if isinstance(ready, Skip):
            self._next_offer = _ENDLESS.stop
        elif self._declines > _EAGER_OFFERS:
            self._next_offer = self._done + 2 ** (self._declines - _EAGER_OFFERS)
        return self._done > before
