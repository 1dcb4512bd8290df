"""Under `auto`: move a compiled loop to the GPU and back, so that a card that fails costs only time.

`dispatch/gpu_choice.py` decides. The user's arrays stay as they were at the start of a visit, or can be put
back so, until all of them have come home. If the card fails before that, the CPU repeats the visit's
iterations in silence, since what they print and append is out already, and the loop goes on there. A long run
ends its visit now and then, which bounds what can be lost.
"""

import contextlib
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any, cast

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.mirrors import LostDevice
from stencil_nb.runtime.dispatch.gpu_choice import GpuChoice, trouble_from
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.batches import Batches, Handover
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.launch.routine import Routine
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.tier_up import TierUp
from stencil_nb.system.background import worker

_FIRST_LOOK, _FIRST_BATCH = 0.03, 0.004
"""In seconds. A GPU's first batch is what the CPU would do in that time."""
_LEAST_VISIT, _VISIT_OVER_TRANSFERS = 10.0, 50
"""A visit ends after so many seconds, unless that would make its transfers count."""
now = time.perf_counter


def start_timed(session: Session, ready: Ready, choice: GpuChoice, iterations: int) -> Running:
    """On the GPU if that pays and works, and otherwise on the CPU."""
    if _should_visit(session, choice, iterations):
        began = now()
        try:
            return OnTheGpu(session, ready, choice, iterations)
        except Exception as error:
            session.mirrors.discard()
            _give_up(session, choice, error, now() - began)
    return OnTheCpu(session, ready, choice, iterations)


def _should_visit(session: Session, choice: GpuChoice, most_iterations: int) -> bool:
    tier_up = cast(TierUp, session.tier_up)
    pays = choice.pays(min(tier_up.loops[-1].left, most_iterations))
    if choice.trouble:
        tier_up.gpu_trouble = choice.trouble
    return pays and choice not in tier_up.too_large_for_the_gpu and now() >= choice.next_try


def _give_up(session: Session, choice: GpuChoice, error: BaseException, wasted_seconds: float) -> None:
    """Memory may be free again by a later run."""
    tier_up = cast(TierUp, session.tier_up)
    tier_up.gpu_trouble = trouble_from(error)
    if isinstance(error, MemoryError):
        tier_up.too_large_for_the_gpu.add(choice)
        choice.next_try = now() + _VISIT_OVER_TRANSFERS * wasted_seconds
    else:
        choice.trouble = tier_up.gpu_trouble
    session.report.target, session.recorder.record.device = session.options.target, None


class _Timed(Running):
    def __init__(self, session: Session, ready: Ready, choice: GpuChoice, iterations: int) -> None:
        self._choice, self._tier_up, self._began = choice, cast(TierUp, session.tier_up), now()
        self._most_iterations, self._done, self._is_moving = iterations, 0, False
        self._next_look = self._began + _FIRST_LOOK
        super().__init__(session, ready)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        began, pieces = now(), worker.pieces
        iterations = super().advance(counters, final, request)
        self._done += iterations
        choice, self._next_look = self._choice, max(2 * now() - self._began, self._next_look)
        choice.longest_launch = max(choice.longest_launch, self._done)
        self._record(iterations, now() - began, is_disturbed=pieces != worker.pieces or pieces % 2 == 1)
        return iterations

    def _record(self, iterations: int, seconds: float, is_disturbed: bool) -> None:
        raise NotImplementedError

    def _is_better_elsewhere(self) -> bool:
        raise NotImplementedError

    def wants_a_pause(self) -> bool:
        """For a timing, whenever the launch has doubled in length."""
        return now() > self._next_look

    def wants_to_move(self) -> bool:
        self._is_moving = self._is_better_elsewhere()
        return self._is_moving

    def conclude(self, commit: Callable[[], Ending | None]) -> Ending | None:
        if self.launch.ended or self._done == self._most_iterations:
            self._choice.longest_launch *= 2
        elif not self._is_moving:
            self._choice.longest_launch = max(self._done, 1)
        return commit()


class OnTheCpu(_Timed):
    _has_new_figures = False

    def wants_a_pause(self) -> bool:
        return self._choice.has_news or super().wants_a_pause()

    def _record(self, iterations: int, seconds: float, is_disturbed: bool) -> None:
        choice, outlook = self._choice, self._tier_up.loops[-1]
        lap = (
            0
            if is_disturbed and choice.on_the_cpu.is_settled
            else choice.on_the_cpu.record(iterations, seconds)
        )
        if lap:
            self._has_new_figures = True
            in_this_run = max(outlook.done + outlook.left, iterations)
            to_come = max(self._tier_up.iterations_left()[-1] - iterations, 0)
            choice.look_ahead(self._session, lap, in_this_run, to_come)

    def _is_better_elsewhere(self) -> bool:
        is_due, self._has_new_figures = self._has_new_figures or self._choice.has_news, False
        return is_due and _should_visit(self._session, self._choice, self._most_iterations - self._done)


class OnTheGpu(_Timed):
    is_raced = False

    def __init__(self, session: Session, ready: Ready, choice: GpuChoice, iterations: int) -> None:
        assert choice.build
        self._on_the_cpu, self._counters, self._has_failed = ready, range(0), False
        build = replace(choice.build, inspector=ready.build.inspector)
        super().__init__(session, replace(ready, build=build, clearance=None), choice, iterations)
        self._start_seconds = now() - self._began
        transfers = max(choice.visit_seconds, self._start_seconds)
        self._deadline = now() + max(_LEAST_VISIT, _VISIT_OVER_TRANSFERS * transfers)
        session.mirrors.guard()
        self._tier_up.note_visit(build.main.device, is_first_launch=not session.report.kernels)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        self._counters = self._counters or counters
        before, choice = self._done, self._choice
        if not choice.on_the_gpu.is_settled:  # It may be far slower than was estimated.
            counters = counters[: max(before, int(_FIRST_BATCH / choice.on_the_cpu.seconds), 1)]
        try:
            iterations = super().advance(counters, final, request)
            if isinstance(
                self.launch.interruption, Exception
            ):  # No handler of the user's can have raised it.
                raise self.launch.interruption
            return iterations
        except Exception as error:
            self._done = before
            self._repeat_on_the_cpu(error)
            return 0

    def _record(self, iterations: int, seconds: float, is_disturbed: bool) -> None:
        self._choice.on_the_gpu.record(iterations, seconds)

    def wants_a_pause(self) -> bool:
        return now() > self._deadline or super().wants_a_pause()

    def _is_better_elsewhere(self) -> bool:
        if self._choice.has_lost:
            self._tier_up.gpu_trouble = "the CPU was the faster"
        return self._choice.has_lost or now() > self._deadline

    @contextlib.contextmanager
    def downloading(self) -> Iterator[None]:
        try:
            yield
        except LostDevice as error:
            self._repeat_on_the_cpu(error.__cause__ or error)

    def commit(self, spared: Container[tuple[int, Any]] = ()) -> Ending:
        has_results = self._done or self.launch.abandoned
        return super().commit(spared) if has_results else Ending(None, True)

    def conclude(self, commit: Callable[[], Ending | None]) -> Ending | None:
        if not self._has_failed:
            with self.downloading():
                try:
                    ending = super().conclude(commit)
                finally:
                    began = now()
                    self._session.mirrors.release()
                    self._session.mirrors.unguard()
                self._choice.visits.append(self._start_seconds + now() - began)
                return ending
        return commit()

    def _repeat_on_the_cpu(self, error: BaseException) -> None:
        session, ready, handover = self._session, self._on_the_cpu, self.batches.handover
        self._has_failed, self.ready, self._tallied = True, ready, 0
        session.mirrors.discard()
        _give_up(session, self._choice, error, now() - self._began)
        self._routine = routine = Routine(session, ready)
        routine.policy = None  # The warnings have been given.
        self.launch = launch = self._start(ready.build.main, ready.lowered.capture.arrays)
        self.batches = batches = Batches(session, ready, routine, launch)
        start, step = self._counters.start, self._counters.step
        left, repeated = range(start, start + self._done * step, step), 0
        while left[repeated:] and not (batches.handover or launch.ended or launch.abandoned):
            repeated += batches.advance(left[repeated:], True, session.interrupts.request)
            if repeated and session.interrupts.is_due:
                left = left[: repeated + (not launch.stored)]
        self.undone, self._done = self._done - repeated, repeated
        batches.handover = handover if handover and not self.undone else Handover.RUN
        if self.tapes and repeated:
            self.tapes.catch_up(launch)
