"""Keep other threads, forks and interrupts out of work that would not survive them."""

import contextlib
import logging  # noqa: F401  Its lock has to be taken after ours before a fork, so it registers first.
import os
import signal
import threading
from collections.abc import Iterator

COMPILER_LOCK = threading.RLock()
"""Held for parsing and capture, which change the warning filters, and for compiling that a run waits for."""
BACKGROUND_LOCK = threading.RLock()
"""Held for each small piece of compiling in the background."""
LLVM_LOCK = threading.RLock()
"""Held while LLVM works on one function."""

# A child would inherit a lock without the thread that holds it, so a fork takes them all. The handlers run in
# reverse, which is the order in which any thread takes these locks.
for _lock in (LLVM_LOCK, BACKGROUND_LOCK, COMPILER_LOCK) if hasattr(os, "register_at_fork") else ():
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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
