"""Hold an interrupt back until the state is whole.

The first waits for the end of the outermost loop's step. A second stops Python at once, and compiled
code at the next trip of any loop.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from stencil_nb.compile.backends import Request

Function = TypeVar("Function", bound=Callable[..., Any])
_protected: set[CodeType] = set()


def protected(function: Function) -> Function:
    """An interrupt stays pending while it runs. Unlike a shield, this holds from its first instruction."""
    _protected.add(function.__code__)
    return function


def _is_protected(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in _protected:
        frame = frame.f_back
    return frame is not None


class Interrupts:
    def __init__(self) -> None:
        self.pending = 0
        self.mid_step = False
        """Python is part way through a step."""
        self.awaits_ranks = False
        """Other ranks of the script take this loop's steps too, and not all have been interrupted yet."""
        self._shielded = False
        """Compiled code has results that the user's variables do not show yet."""
        self._previous: Callable[[int, FrameType | None], Any] | None = None
        self._report_unraisable = sys.unraisablehook
        self._process = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread() and callable(
            previous := signal.getsignal(signal.SIGINT)
        ):
            self._previous = previous
            signal.signal(signal.SIGINT, self._receive)
            self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._recover

    def uninstall(self) -> None:
        # The user's code may have set a hook or a handler of its own, which then stays.
        if sys.unraisablehook == self._recover:
            sys.unraisablehook = self._report_unraisable
        if self._previous and signal.getsignal(signal.SIGINT) == self._receive:
            signal.signal(signal.SIGINT, self._previous)

    def cancel(self, error: type[BaseException]) -> None:
        """From another thread: stop a run that gets no signals, as two interrupts would."""

        def stop(number: int, frame: FrameType | None) -> None:
            raise error

        self._previous, self.pending = stop, 2

    @property
    def is_due(self) -> bool:
        return self.pending > (self.mid_step or self.awaits_ranks)

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def request(self) -> Request:
        return Request(min(self.pending, Request.ABANDON))

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.pending += 1
        if self._process != os.getpid():  # A child that was forked in a step, which it will never finish.
            self._process, self.mid_step = os.getpid(), False
        if not _is_protected(frame):
            self.deliver()

    @protected
    def _recover(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what a finaliser or a callback raises. JAX has one on every garbage collection."""
        if unraisable.exc_type is KeyboardInterrupt:
            self.pending += 1 + self.mid_step
        else:
            self._report_unraisable(unraisable)

    def deliver(self) -> None:
        """Pass a pending interrupt on, if now is the time."""
        if self._previous and self.is_due and not self._shielded:
            self.pending = 0
            self._previous(signal.SIGINT, None)
