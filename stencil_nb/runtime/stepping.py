"""Run a compiled loop for as many trips as it can, with a pause wherever the host wants one."""

from collections.abc import Callable

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.runtime import lockstep
from stencil_nb.runtime.launching import Flow, Running
from stencil_nb.runtime.session import Session


def run_trips(
    session: Session,
    running: Running,
    numbers: range,
    count: Callable[[int], None],
    notify: Callable[[], None] | None,
) -> Flow | None:
    """`count` is told of finished trips, and `notify` of a due observer. None if no trip ran."""
    launch, interrupts, observer = running.launch, session.interrupts, session.observer if notify else None
    done = 0

    def request() -> Request:
        if interrupts.is_due:
            return interrupts.request()
        return Request.PAUSE if observer and session.observer_is_due() else Request.CONTINUE

    def run(counters: range, final: bool) -> None:
        nonlocal done
        trips = running.advance(counters, final, request)
        done += trips
        count(trips)

    def settle() -> Flow:
        if not (launch.stored or launch.abandoned):
            run(numbers[done:][:1], True)  # It stores the temporaries, which the user is about to see.
        return running.commit()

    def is_over() -> bool:
        return launch.ended or launch.abandoned or running.failed or launch.interruption is not None

    horizon = _Horizon(
        numbers, running.rehearsal(), lambda: Request.ABANDON if interrupts.is_due else Request.PAUSE
    )
    with interrupts.shield():
        try:
            while not is_over():
                cleared, is_last = (range(0), True) if interrupts.is_due else horizon.clear(done)
                if running.ready.lowered.program.spread:
                    cleared, is_last = lockstep.fewest_trips(cleared, is_last, interrupts)
                if not cleared:
                    break
                run(cleared, is_last)
                if observer and notify and session.observer_is_due() and not (is_over() or interrupts.is_due):
                    if session.steered:
                        break
                    if observer.reads_variables and running.binds(session.watched):
                        settle()
                    notify()
        finally:
            flow = settle() if done or launch.abandoned else None
    if launch.abandoned or launch.interruption:
        interrupts.pending = 0
        error = launch.interruption or KeyboardInterrupt()
        if launch.abandoned:
            error.add_note("Stopped inside a step: arrays are partly updated, and names are as at its start.")
        raise error
    return flow


class _Horizon:
    """Which trips may run compiled, as far as the rehearsal has looked ahead."""

    _FIRST_LOOK, _LONGEST_LOOK = 8, 1 << 20

    def __init__(self, numbers: range, rehearsal: Launch | None, request: Callable[[], Request]) -> None:
        self._numbers, self._rehearsal, self._request = numbers, rehearsal, request
        self._end = len(numbers)
        self._safe = 0 if rehearsal else self._end
        self._look = self._FIRST_LOOK

    def clear(self, done: int) -> tuple[range, bool]:
        """The next trips, and whether they end the run. If not, two more are safe: stopping takes one."""
        while self._rehearsal and self._safe < min(self._end, done + self._look // 2):
            self._safe += self._rehearsal.advance(
                self._numbers[self._safe :][: self._look], False, self._request
            )
            if self._rehearsal.interruption:
                raise self._rehearsal.interruption
            if self._rehearsal.ended or self._rehearsal.abandoned:
                self._end = self._safe
        self._look = min(self._look * 4, self._LONGEST_LOOK)
        is_last = self._safe == self._end
        return self._numbers[done : self._end if is_last else self._safe - 2], is_last
