"""One thread that compiles behind the user's code, a small piece at a time.

A job runs only while the process is idle, or while it has *leave*: so many seconds by which it may delay the
user's code. LLVM lets go of the GIL, and then runs beside that code. Our own Python cannot, and two threads
that fight for the GIL take several times as long as they would in turn. So at the end of a step the user's
thread *lends* its time to a job that has leave, until the job is in LLVM again.

The thread holds no lock between two pieces, so the next cell, a fork and the exit meet one piece at most.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from stencil_nb.system.garbage import collect_as_before, collect_rarely
from stencil_nb.system.locks import BACKGROUND_LOCK
from stencil_nb.system.machine import usable_cores
from stencil_nb.system.pacing import paced

Result = TypeVar("Result")

_MOST_JOBS = 64
"""The oldest beyond these are dropped."""
_IDLE_SECONDS, _IDLE_SHARE = 0.1, 0.05
"""The process is idle if its other threads have used under this share of a core for so long."""
_PIECE_SECONDS = 0.001
_LONGEST_LOAN = 0.05
"""Interrupts and progress bars wait for this long at most."""
_LISTENING_SECONDS, _DEAF_SECONDS = 0.002, 0.01
"""In an idle process, the thread stops for so long, so often, to see whether the others have work again."""


class Job(Generic[Result]):
    def __init__(self, work: Callable[[], Result], is_lent_time: bool = True) -> None:
        self._work, self.is_lent_time = work, is_lent_time
        self.seconds = 0.0
        """The processor time that it has had."""
        self.delay = 0.0
        """The part of that for which the other threads stood still, or would have."""
        self.leave = 0.0
        """It goes on in a busy process until `delay` reaches this."""
        self.done = threading.Event()
        self._outcome: list[Result] | BaseException = []

    @property
    def has_leave(self) -> bool:
        return self.delay < self.leave

    def run(self) -> None:
        try:
            self._outcome = [self._work()]
        except BaseException as error:
            self._outcome = error

    def result(self) -> Result:
        """Once it is done. This raises what the work raised."""
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome[0]


def _others_seconds() -> float:
    return time.process_time() - time.thread_time()


class _Worker:
    def __init__(self) -> None:
        self.pieces = 0
        """Odd during a piece. A timing across which this was odd, or has changed, was disturbed."""
        self.stops = 0
        """How often a job has ended or used up its leave."""
        self.reset()

    def reset(self) -> None:
        """A forked child has no such thread. It starts a job afresh if it comes to want the job."""
        collect_as_before()
        self._queue: list[Job[Any]] = []
        self._begun: list[Job[Any]] = []
        """A job with leave runs inside the pause of one without."""
        self._changed = threading.Condition()
        self.is_running = self._is_idle = False
        self._spares_the_gil = threading.Event()
        self._thread: threading.Thread | None = None
        self._listened_at, self._others_then = 0.0, 0.0
        self._piece_began = 0.0, 0.0, 0.0

    def submit(self, job: Job[Any]) -> None:
        """Queue a job unless it is there already, and look at its leave again."""
        with self._changed:
            if not (job in self._queue or job in self._begun or job.done.is_set()):
                self._queue = [*self._queue[1 - _MOST_JOBS :], job]
            if not self.is_running:
                self._thread = threading.Thread(target=self._serve, name="stencil_nb compiler", daemon=True)
                self._thread.start()
                self.is_running = True
            if job.has_leave and not job.done.is_set() and self.pieces % 2 == 0:
                self._spares_the_gil.clear()
                self._changed.notify()

    @property
    def wants_time(self) -> bool:
        return self.is_running and any(j.has_leave and j.is_lent_time for j in self._begun + self._queue)

    def lend_time(self) -> None:
        if self.wants_time:
            self._spares_the_gil.wait(_LONGEST_LOAN)

    @contextlib.contextmanager
    def without_the_gil(self) -> Iterator[None]:
        """Around a long call of LLVM's, on any thread. On one core, the user's code would only slow LLVM."""
        is_ours = threading.current_thread() is self._thread and usable_cores() > 1
        if is_ours:
            self._spares_the_gil.set()
        try:
            yield
        finally:
            if is_ours:
                self._spares_the_gil.clear()

    def _serve(self) -> None:
        self._is_idle = False
        self._start_listening()
        while job := self._wait_for_turn(None):
            self._run(job)

    def _run(self, job: Job[Any]) -> None:
        def between_pieces() -> None:
            if time.perf_counter() < self._piece_began[0] + _PIECE_SECONDS and (
                job.has_leave or self._is_idle
            ):
                return
            self._end_piece(job)
            while (other := self._wait_for_turn(job)) and other is not job:
                self._run(other)
            self._begin_piece()

        self._begin_piece()
        with paced(between_pieces):
            job.run()
        self._end_piece(job)
        with self._changed:
            self._begun.pop()
            self.stops += 1
            job.done.set()

    def _begin_piece(self) -> None:
        BACKGROUND_LOCK.acquire()
        collect_rarely()
        self._spares_the_gil.clear()
        self.pieces += 1
        self._piece_began = time.perf_counter(), time.thread_time(), _others_seconds()

    def _end_piece(self, job: Job[Any]) -> None:
        wall, own, others = self._piece_began
        own = time.thread_time() - own
        alone = time.perf_counter() - wall - (_others_seconds() - others)
        job.seconds += own
        had_leave = job.has_leave
        job.delay += max(min(own, alone), 0.0)
        self.stops += had_leave and not job.has_leave
        self.pieces += 1
        BACKGROUND_LOCK.release()
        if not self._is_idle:  # The user's code is not idle if it has only been waiting for the GIL.
            self._start_listening()

    def _wait_for_turn(self, paused: Job[Any] | None) -> Job[Any] | None:
        """The job to go on with. None if there is none, and the thread ends."""
        if self._is_idle and time.perf_counter() > self._listened_at + _DEAF_SECONDS:
            self._start_listening()
            time.sleep(_LISTENING_SECONDS)
            self._listen()
        with self._changed:
            while candidates := [*filter(None, [paused]), *reversed(self._queue)]:
                job = next((each for each in candidates if each.has_leave), None)
                # One that has leave may lie under the paused one, which then has to end first.
                is_in_the_way = paused and any(each.has_leave for each in self._begun)
                if job := job or (candidates[0] if self._is_idle or is_in_the_way else None):
                    if job is not paused:
                        self._queue.remove(job)
                        self._begun.append(job)
                    return job
                collect_as_before()
                self._spares_the_gil.set()
                if not self._changed.wait(_IDLE_SECONDS):
                    self._listen()
            collect_as_before()
            self.is_running = False
            self._spares_the_gil.set()
        return None

    def _start_listening(self) -> None:
        self._listened_at, self._others_then = time.perf_counter(), _others_seconds()

    def _listen(self) -> None:
        busy, lasted = _others_seconds() - self._others_then, time.perf_counter() - self._listened_at
        self._is_idle = busy < _IDLE_SHARE * lasted
        self._start_listening()


worker = _Worker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=worker.reset)
