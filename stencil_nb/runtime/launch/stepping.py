"""Run a compiled loop for as many iterations as it can, with a pause wherever the host wants one.

The loop goes in batches. Between two batches the host may call the observer, and stops the loop if an
interrupt has come, if the inspector has found an iteration that would raise, if another thread has changed
a variable that the code took as given, if it is NumPy's turn in the race, or to move to or from a GPU.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.runtime.dispatch import rank_agreement
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.session.interrupts import Interrupts
from stencil_nb.runtime.session.race import LAP_SECONDS, Race
from stencil_nb.runtime.session.session import Session

_POLL_SECONDS = 0.05
"""Between two polls of what other threads have done, if a poll is quick."""
_LONGEST_SILENCE = 0.1
"""Of a loop that prints, or that has a progress bar."""
_COST_FACTOR = 50
"""How much longer the loop runs between two polls, or two fresh starts, than one takes."""


class _StalenessMonitor:
    """Tells when a loop has to start afresh, for the sake of other threads and processes."""

    def __init__(self, session: Session, running: Running) -> None:
        self._session, self._running = session, running
        now, ready = time.perf_counter(), running.ready
        self._next_poll = math.inf if ready.lowered.program.sharded else now + _POLL_SECONDS
        # Only at its end do others see the loop's variables, and does a device see their arrays.
        is_awaited = ready.concurrent.has_threads or (ready.is_contended and ready.build.main.device)
        period = max(2 * _POLL_SECONDS, _COST_FACTOR / 5 * (now - running.started))
        self._deadline = now + period if is_awaited and not ready.lowered.program.sharded else math.inf
        self._has_changed = False

    def wants_a_fresh_start(self) -> bool:
        now, running = time.perf_counter(), self._running
        if now > self._next_poll and not self._has_changed:
            concurrent = self._session.concurrent_code(running.ready.lowered.program)
            is_new = concurrent.has_threads and not running.ready.concurrent.has_threads
            self._has_changed = is_new or running.is_stale()
            self._next_poll = now + max(_POLL_SECONDS, _COST_FACTOR * (time.perf_counter() - now))
        return self._has_changed or now > self._deadline

    def set_by_others(self) -> set[tuple[int, Any]]:
        may_have_been = self._has_changed or self._running.ready.concurrent.has_threads
        return self._running.changed_by_others() if may_have_been else set()


def run_iterations(
    session: Session,
    running: Running,
    numbers: range,
    count: Callable[[int], object],
    notify: Callable[[], None] | None,
    race: Race | None,
    has_a_bar: bool,
) -> Ending | None:
    """`count` is told of finished iterations, and `notify` of a due observer. None if no iteration ran."""
    interrupts, observer = session.interrupts, session.observer if notify else None
    done, staleness, tapes = 0, _StalenessMonitor(session, running), running.tapes
    silence = _LONGEST_SILENCE if has_a_bar or (tapes and tapes.has_output) else math.inf
    output_due_at = math.inf

    def request() -> Request:
        if interrupts.is_due:
            return interrupts.request()
        is_wanted = (observer and session.observer_is_due()) or staleness.wants_a_fresh_start()
        is_wanted = is_wanted or running.wants_a_pause() or time.perf_counter() > output_due_at
        return Request.PAUSE if is_wanted else Request.CONTINUE

    def run(counters: range, final: bool) -> None:
        nonlocal done, output_due_at
        output_due_at = time.perf_counter() + silence
        if tapes and (most := tapes.prepare(len(counters))) < len(counters):
            counters, final = counters[:most], False
        final = final or bool(tapes and tapes.run_out)
        iterations = running.advance(counters, final, request)
        done += iterations
        count(iterations)
        if tapes and (iterations or (running.launch.abandoned and done)):
            with running.downloading():
                tapes.catch_up(running.launch)

    def commit() -> Ending:
        if not (running.launch.stored or running.launch.abandoned):
            run(numbers[done:][:1], True)  # It stores the temporaries, which the user is about to see.
        return running.commit(staleness.set_by_others())

    def is_over() -> bool:
        launch = running.launch
        has_stopped = launch.ended or launch.abandoned or launch.interruption is not None
        return bool(has_stopped or running.batches.handover or (tapes and tapes.have_run_out))

    least_seconds = running.ready.lowered.estimates.numpy_seconds
    with running.shield():
        try:
            lookahead = _Lookahead(numbers, running.inspector(), interrupts, least_seconds)
            while not is_over():
                lap = race and race.iterations_to_time(least_seconds)
                safe, is_last = (range(0), True) if interrupts.is_due else lookahead.safe_iterations(done)
                if running.ready.lowered.program.sharded:
                    safe, is_last = rank_agreement.fewest_iterations(safe, is_last, interrupts)
                if not safe:
                    break
                if lap and safe[lap + 2 :]:
                    safe, is_last = safe[:lap], False
                run(safe, is_last)
                is_outrun = (race and race.in_numpy) or running.wants_to_move()
                if done and (is_outrun or staleness.wants_a_fresh_start()):
                    break
                if observer and notify and session.observer_is_due() and not (is_over() or interrupts.is_due):
                    if session.is_interactive:
                        break
                    with running.downloading():
                        if observer.reads_variables and running.binds(session.observed_names):
                            commit()
                        notify()
        finally:
            try:
                ending = running.conclude(lambda: commit() if done or running.launch.abandoned else None)
            finally:
                if tapes:
                    tapes.close()
    running.raise_if_stopped()
    return ending


class _Lookahead:
    """Which iterations may run compiled, as far as the inspector has run their hoisted checks."""

    _FIRST_LOOK, _LONGEST_LOOK = 8, 1 << 20

    def __init__(
        self, numbers: range, inspector: Launch | None, interrupts: Interrupts, seconds: float
    ) -> None:
        """`seconds` are NumPy's for an iteration. A batch of less than a lap would be mostly fixed costs."""
        self._numbers, self._inspector = numbers, inspector
        self._request = lambda: Request.ABANDON if interrupts.is_due else Request.PAUSE
        self._end = len(numbers)
        self._safe = 0 if inspector else self._end
        self._look = self._FIRST_LOOK + int(2 * LAP_SECONDS / max(seconds, 1e-7))

    def safe_iterations(self, done: int) -> tuple[range, bool]:
        """The next iterations, and whether they end the run. If not, two more are safe: a stop takes one."""
        while self._inspector and self._safe < min(self._end, done + self._look // 2):
            ahead = self._numbers[self._safe :][: self._look]
            self._safe += self._inspector.advance(ahead, False, self._request)
            if self._inspector.interruption:
                raise self._inspector.interruption
            if self._inspector.ended or self._inspector.abandoned:
                self._end = self._safe
        self._look = min(self._look * 4, self._LONGEST_LOOK)
        is_last = self._safe == self._end
        return self._numbers[done : self._end if is_last else self._safe - 2], is_last
