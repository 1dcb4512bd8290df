"""Keep other threads, forks and interrupts out of work that would not survive them."""

import contextlib
import logging  # noqa: F401  Its lock has to be taken after ours before a fork, so it registers first.
import os
import signal
import threading
from collections.abc import Iterator

COMPILER_LOCK = threading.RLock()
"""Held for parsing, capture and compiling, which change the warning filters and take Numba's locks.

A fork waits for it too, or the child would inherit those locks without the thread that holds them.
"""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=COMPILER_LOCK.release,
    )


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put interrupts off. One in the middle of an import or of Numba can spoil it for the whole process."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for number in received:
            handler(number, None)
