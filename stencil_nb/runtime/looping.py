"""A loop of the user's as it runs: compiled for as many trips as possible, and in Python for the others.

Either way it can stop between two steps. That one hook serves interrupts, progress and live plots.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.runtime.launching import Running, mention
from stencil_nb.runtime.sites import Lowered, Plain, Ready, Site

if TYPE_CHECKING:
    from stencil_nb.runtime.frame import Frame

_ENDLESS = range(2**61)
_WORTH_A_ROLLBACK = 16
_EAGER_OFFERS = 4
"""After this many declines in a row, a loop is offered ever more seldom."""


class RunningLoop:
    def __init__(self, frame: Frame, site: Site) -> None:
        self._frame, self._site, self._session = frame, site, frame.session
        self._outermost = not self._session.loop_depth
        self._total: int | None = None
        self._done = self._declines = self._next_offer = 0
        self._in_trip = self._begun = False
        self._bytes_per_step = 0
        self._work_before, self._steps_before = self._session.array_work, self._session.report.steps

    def __enter__(self) -> None:
        self._session.loop_depth += 1
        self._frame.loops.append(self)

    def __exit__(self, kind: type | None, *_: object) -> None:
        session = self._session
        self._frame.loops.pop()
        session.loop_depth -= 1
        if self._outermost:
            session.interrupts.mid_step = False
            if kind is None:
                self._between_trips(last=True)

    def trips(self, iterable: Iterable[Any]) -> Iterable[Any]:
        """The items for which Python has to run the body of a `for` loop."""
        if isinstance(iterable, range) and not iterable[_ENDLESS.stop :]:
            self._total = len(iterable)
            if self._outermost or self._session.compiles:
                return self._counted(iterable)
        if type(iterable) in (tuple, list):
            self._total = len(iterable)  # type: ignore[arg-type]
        return self._opened(iter(iterable)) if self._outermost else iterable

    def _opened(self, items: Iterator[Any]) -> Iterator[Any]:
        self._between_trips()
        for item in items:
            self._begin_trip()
            yield item
            self._between_trips()

    def _counted(self, numbers: range) -> Iterator[int]:
        self._between_trips()
        while self._done < len(numbers) and self._frame.flow is None:
            if not (self._done >= self._next_offer and self._run_compiled(numbers)):
                self._begin_trip()
                yield numbers[self._done]
            self._between_trips()

    def ran_compiled(self) -> bool:
        """At the top of a `while` loop's body: run this trip, and those after it, compiled if possible."""
        self._between_trips()
        if self._done >= self._next_offer and self._run_compiled(_ENDLESS):
            self._between_trips()
            return True
        self._begin_trip()
        return False

    def _begin_trip(self) -> None:
        self._in_trip = True
        if self._outermost:
            self._session.interrupts.mid_step = True

    def _between_trips(self, last: bool = False) -> None:
        session, trips, self._in_trip = self._session, self._in_trip, False
        self._count(trips)
        if self._outermost:
            session.report.effective_bytes += trips * self._bytes_per_step
            session.interrupts.mid_step = False
            if last or not self._begun or session.observer_is_due():
                self._begun = True
                self._notify()
        if session.interrupts.pending:
            session.interrupts.deliver()

    def _count(self, trips: int) -> None:
        session = self._session
        self._done += trips
        if self._outermost and (session.array_work > self._work_before or not session.compiles):
            session.report.steps = self._steps_before + self._done

    def _notify(self) -> None:
        self._session.notify(self._done, self._total, self._frame.lookup)

    def _run_compiled(self, numbers: range) -> bool:
        session, roots = self._session, (*self._frame.roots, numbers)
        if not session.compiles:
            self._estimate_traffic(roots)
            return False
        ready, before, worthwhile = self._site.offer(session, roots), self._done, False
        if isinstance(ready, Ready) and (running := self._frame.prepare(ready)):
            rehearsal = running.start(ready.build.rehearsal) if ready.build.rehearsal else None
            session.interrupts.shielded = True
            try:
                self._advance(running, _Horizon(numbers, self._done, rehearsal))
            finally:
                session.interrupts.shielded = False
            worthwhile = self._done - before >= (_WORTH_A_ROLLBACK if running.failed else 1)
        self._declines = 0 if worthwhile else self._declines + 1
        if isinstance(ready, Plain) or self._declines > _EAGER_OFFERS:
            self._next_offer = (
                _ENDLESS.stop
                if isinstance(ready, Plain)
                else self._done + 2 ** (self._declines - _EAGER_OFFERS)
            )
        return self._done > before

    def _estimate_traffic(self, roots: tuple[object, ...]) -> None:
        """NumPy's A_eff comes from the same dataflow as every other target's."""
        self._next_offer = _ENDLESS.stop
        if self._outermost:
            outcome = self._site.analyse(self._session, roots)
            if isinstance(outcome, Lowered):
                mention(self._session, outcome)
                self._bytes_per_step = outcome.traffic.expected_per_step
                self._session.report.effective_bytes += self._done * self._bytes_per_step
            elif self._done < _EAGER_OFFERS:
                self._next_offer = self._done + 1

    def _advance(self, running: Running, horizon: _Horizon) -> None:
        session, launch, first = self._session, running.launch, self._done
        interrupts, observer = session.interrupts, session.observer if self._outermost else None

        def request() -> Request:
            if interrupts.pending > interrupts.mid_step:
                return interrupts.request()
            return Request.PAUSE if observer and session.observer_is_due() else Request.CONTINUE

        def run(counters: range, final: bool) -> None:
            self._count(running.advance(counters, final, request))

        def settle() -> None:
            if not (launch.stored or launch.abandoned):
                # A trip that stores the temporaries, which the user is about to see.
                run(horizon.numbers[self._done :][:1], True)
            self._frame.set_flow(running.commit())

        try:
            while not (launch.ended or launch.abandoned or running.failed) and (
                cleared := horizon.clear(self._done)
            ):
                run(cleared, horizon.is_last(cleared))
                if interrupts.pending > interrupts.mid_step:
                    break
                if observer and session.observer_is_due() and not (launch.ended or running.failed):
                    if observer.reads_variables:
                        settle()
                    self._notify()
        finally:
            if self._done > first or launch.abandoned:
                settle()
        if launch.abandoned:
            interrupts.pending = 0
            raise KeyboardInterrupt


class _Horizon:
    """Which trips may run compiled, as far as the rehearsal has looked ahead."""

    _FIRST_LOOK, _LONGEST_LOOK = 64, 1 << 20

    def __init__(self, numbers: range, done: int, rehearsal: Launch | None) -> None:
        self.numbers = numbers
        self._rehearsal = rehearsal
        self._end = len(numbers)
        self._safe = done if rehearsal else self._end
        self._look = self._FIRST_LOOK

    def clear(self, done: int) -> range:
        """The next trips. Unless they end the run, two more are safe, because stopping takes one."""
        while self._rehearsal and self._safe < min(self._end, done + self._look // 2):
            self._safe += self._rehearsal.advance(
                self.numbers[self._safe :][: self._look], False, lambda: Request.PAUSE
            )
            if self._rehearsal.ended or self._rehearsal.abandoned:
                self._end = self._safe
        self._look = min(self._look * 2, self._LONGEST_LOOK)
        return self.numbers[done : self._end if self._safe == self._end else self._safe - 2]

    def is_last(self, cleared: range) -> bool:
        return cleared[-1] == self.numbers[self._end - 1]
