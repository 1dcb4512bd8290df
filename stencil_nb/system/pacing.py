"""Let the caller of the compiler pause it or give it up, between two small pieces of its work."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class OutOfTime(BaseException):
    """The work has been given up. As an interrupt does, this passes the handlers of the compiler's faults."""


class _ThisThread(threading.local):
    pace: Callable[[], None] | None = None


_this_thread = _ThisThread()


def give_way() -> None:
    """It may sleep, or raise `OutOfTime`. A fork may come meanwhile, so call it with no lock of your own."""
    if pace := _this_thread.pace:
        pace()


@contextlib.contextmanager
def paced(pace: Callable[[], None] | None) -> Iterator[None]:
    """On this thread, have `give_way` call `pace`."""
    outer, _this_thread.pace = _this_thread.pace, pace
    try:
        yield
    finally:
        _this_thread.pace = outer
