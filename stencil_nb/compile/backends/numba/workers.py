"""Our own threads. Numba's would abort the process if two of the user's threads used them at once."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable

_POLL_SECONDS = 0.01

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value or 0

Inbox = queue.SimpleQueue[Callable[[], None]]
_idle: list[Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def _hire() -> Inbox:
    with contextlib.suppress(IndexError):
        return _idle.pop()
    inbox: Inbox = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(inbox,), name="stencil_nb", daemon=True).start()
    return inbox


def run_on_threads(
    count: int, share: Callable[[int], object], poll: Callable[[], None], halt: Callable[[], None]
) -> None:
    """Call `share(0)`, `share(1)` and so on together, and `poll` now and then until all have returned.

    The caller stays in Python, so it takes signals. If one raises, `halt` is called and the threads are
    still waited for, since they write to memory that the caller owns.
    """
    crew = [_hire() for _ in range(count)]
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
            crew[number].put(follow(number))
        share(0)
        for _ in range(1, count):
            finished.get()
        _idle.extend(reversed(crew))
        done.set()

    try:
        crew[0].put(lead)
        while not done.wait(_POLL_SECONDS):
            poll()
    finally:
        while not done.is_set():
            halt()
            with contextlib.suppress(KeyboardInterrupt):
                done.wait(_POLL_SECONDS)
