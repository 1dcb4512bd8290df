"""Our own threads. Numba's would abort the process if two of the user's threads used them at once."""

import contextlib
import ctypes
import functools
import operator
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from stencil_nb.compile.errors import OutOfThreads

_POLL_SECONDS = 0.01
_call: Callable[..., Any] = operator.call

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
    _sleep, NAP = ctypes.windll.kernel32.Sleep, 1
    _clock = ctypes.cdll.ucrtbase._timespec64_get
else:
    _yield = ctypes.CDLL(None).sched_yield
    _sleep, NAP = ctypes.CDLL(None).usleep, 100
    _clock = ctypes.CDLL(None).timespec_get
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value or 0
SLEEP_ADDRESS = ctypes.cast(_sleep, ctypes.c_void_p).value or 0
CLOCK_ADDRESS = ctypes.cast(_clock, ctypes.c_void_p).value or 0


class Inbox(queue.SimpleQueue[Callable[[], None]]):
    thread: int
    """The system's number for it."""
    cores: set[int]


_idle: list[Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def hire(count: int) -> None:
    """See that this many threads are idle, on the cores that the caller may use."""
    while len(_idle) < count:
        inbox = Inbox()
        try:
            thread = threading.Thread(target=_serve, args=(inbox,), name="stencil_nb", daemon=True)
            thread.start()
        except (RuntimeError, MemoryError) as error:
            raise OutOfThreads("the system would start no more threads") from error
        inbox.thread, inbox.cores = thread.native_id or 0, set()
        _idle.append(inbox)
    if sys.platform == "linux":  # There each thread has an affinity of its own.
        cores = os.sched_getaffinity(0)
        for inbox in [inbox for inbox in _idle if inbox.cores != cores]:
            inbox.cores = cores
            with contextlib.suppress(OSError):
                os.sched_setaffinity(inbox.thread, cores)


def _take(count: int) -> list[Inbox]:
    """If another run has taken those that were hired, and no more can be started, wait for them."""
    while True:
        team: list[Inbox] = []
        with contextlib.suppress(IndexError):
            while len(team) < count:
                team.append(_idle.pop())
            return team
        _idle.extend(team)
        try:
            hire(count)
        except OutOfThreads:
            time.sleep(_POLL_SECONDS)


def run_on_threads(
    count: int, share: Callable[[int], object], poll: Callable[[], None], halt: Callable[[], None]
) -> None:
    """Call `share(0)`, `share(1)` and so on together, and `poll` now and then until all have returned.

    The caller has hired that many. It stays in Python, so it takes signals. If one raises, `halt` is called
    and the threads are still waited for, since they write to memory that the caller owns.
    """
    team = _take(count)
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    done = threading.Event()

    def follow(number: int) -> Callable[[], None]:
        def job() -> None:
            share(number)
            finished.put(None)

        return job

    def lead() -> None:
        # One thread starts the others, so that an exception in the caller cannot leave half a team waiting.
        for number in range(1, count):
            team[number].put(follow(number))
        share(0)
        for _ in range(1, count):
            finished.get()
        _idle.extend(reversed(team))
        done.set()

    try:
        team[0].put(lead)
        while not done.wait(_POLL_SECONDS):
            poll()
    finally:
        while not done.is_set():
            with contextlib.suppress(BaseException):
                halt()
                done.wait(_POLL_SECONDS)


def run_with_caller(count: int, share: Callable[[int], Any], own: Iterable[Callable[[], Any]]) -> list[Any]:
    """For brief work: `share(1)`, `share(2)` and so on, while the caller makes the calls in `own`.

    Returns the result of each share, and of the last of `own`. Those have to be built-in callables. Python
    then runs no signal handler between the waking of the others and the caller's share, and so no exception
    can leave them waiting for the caller.
    """
    team = _take(count - 1)
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    theirs: list[Any] = []
    ours: list[Any] = []

    def follow(number: int) -> None:
        theirs.append(share(number))
        finished.put(None)

    waking = [functools.partial(inbox.put, functools.partial(follow, k)) for k, inbox in enumerate(team, 1)]
    try:
        ours.extend(map(_call, [*waking, *own]))
        while len(theirs) < len(team):
            finished.get()
    finally:
        while ours and len(theirs) < len(team):
            with contextlib.suppress(BaseException):
                finished.get(timeout=_POLL_SECONDS)
        _idle.extend(reversed(team))
    return [*theirs, ours[-1]]
