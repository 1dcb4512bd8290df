"""Defer an interrupt, or another signal's handler, until the variables and the arrays are consistent.

The first interrupt waits for the end of the outermost loop's step, but not for long. A second stops Python at
once, and compiled code at the next iteration of any loop or within a long kernel.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds a slow conversion to and from enums.
import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from stencil_nb.compile.backends import Request
from stencil_nb.runtime.session.concurrency import is_users_callback

Function = TypeVar("Function", bound=Callable[..., Any])
_protected: set[CodeType] = set()
_PATIENCE_SECONDS = 0.8
"""For which code may go on with its step after an interrupt."""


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
        self.is_shielded = False
        """Compiled code has results that the user's variables do not show yet."""
        self._may_abandon, self._first_came = True, 0.0
        self._reminder: _thread.LockType | None = None
        self._cut_lap: Callable[[], None] | None = None
        self._deferred: dict[int, FrameType | None] = {}
        """The signals that have come for the user's handlers while shielded."""
        self._previous: Callable[[int, FrameType | None], Any] | None = None
        self._report_unraisable = sys.unraisablehook
        self._process = os.getpid()

    def install(self) -> None:
        previous = _signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(previous) and not is_users_callback(previous):
            self._previous = previous
            _signal.signal(signal.SIGINT, self._receive)
            self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._recover

    def uninstall(self) -> None:
        self._call_off_reminder()
        # The user's code may have set a hook or a handler of its own, which then stays.
        if sys.unraisablehook == self._recover:
            sys.unraisablehook = self._report_unraisable
        if self._previous and _signal.getsignal(signal.SIGINT) == self._receive:
            _signal.signal(signal.SIGINT, self._previous)

    def begin_lap(self, cut: Callable[[], None]) -> None:
        """Python is about to run several steps with no hooks. `cut` makes the present one the last."""
        self.mid_step, self._cut_lap = True, cut
        if self.pending:
            cut()

    def end_lap(self) -> None:
        self._cut_lap = None

    def cancel(self, error: type[BaseException]) -> None:
        """From another thread: stop a run that gets no signals, as two interrupts would."""

        def stop(number: int, frame: FrameType | None) -> None:
            raise error

        self._previous, self.pending = stop, 2

    @property
    def is_due(self) -> bool:
        return bool(self._deferred) or self._count > (self.mid_step or self.awaits_ranks)

    @property
    def _count(self) -> int:
        """An interrupt that has waited too long counts twice. To stop ranks within a step is to end them."""
        may_insist = self.pending == 1 and self._may_abandon and self._previous is signal.default_int_handler
        return self.pending + (may_insist and time.monotonic() > self._first_came + _PATIENCE_SECONDS)

    def shield(
        self, signals: Iterable[int], may_abandon: bool, finish: Callable[[], None] | None
    ) -> "Shield":
        """At its end `finish` is called, and then the handlers of those `signals` that have come."""
        self._may_abandon = may_abandon
        return Shield(self, signals, finish)

    def defer(self, signals: Iterable[int], handlers: dict[int, Any]) -> None:
        """Each handler goes into `handlers` before it is replaced."""
        for number in signals:
            handlers[number] = _signal.getsignal(number)
            _signal.signal(number, self._deferred.__setitem__)

    def hand_back(self, handlers: dict[int, Any]) -> None:
        with contextlib.ExitStack() as calls:  # One that raises does not silence the others.
            calls.callback(self._deferred.clear)
            for number, handler in handlers.items():
                calls.callback(self._call_if_deferred, number, handler)
            for number, handler in handlers.items():
                calls.callback(_signal.signal, number, handler)

    def _call_if_deferred(self, number: int, handler: Any) -> None:
        if number in self._deferred:
            handler(number, self._deferred.pop(number))

    def request(self) -> Request:
        return Request(min(max(self._count, bool(self._deferred)), Request.ABANDON))

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._first_came = self._first_came if self.pending else time.monotonic()
        self.pending += 1
        if cut := self._cut_lap:
            self._cut_lap = None
            cut()
        if self._process != os.getpid():  # A child that was forked in a step, which it will never finish.
            self._process, self.mid_step = os.getpid(), False
        if not _is_protected(frame):
            self.deliver()
        if self.pending == 1 and self.mid_step and not self._reminder:
            self._reminder = reminder = _thread.allocate_lock()
            reminder.acquire()
            with contextlib.suppress(RuntimeError):  # No thread can be had.
                _thread.start_new_thread(self._insist, (reminder,))

    def _insist(self, reminder: _thread.LockType) -> None:
        """On a thread of its own, since plain code has no hook that would look at the time."""
        is_called_off = reminder.acquire(timeout=_PATIENCE_SECONDS * 1.05)
        if not is_called_off and self.pending == 1 and self._count > 1 and not self.is_shielded:
            _thread.interrupt_main()

    def _call_off_reminder(self) -> None:
        reminder, self._reminder = self._reminder, None
        if reminder:
            reminder.release()

    @protected
    def _recover(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what a finaliser or a callback raises. JAX has one on every garbage collection."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._first_came = time.monotonic()
            self.pending += 1 + self.mid_step
        else:
            self._report_unraisable(unraisable)

    def deliver(self) -> None:
        """Pass a pending interrupt on, if now is the time."""
        if self._previous and self.pending and self.is_due and not self.is_shielded:
            self.pending = 0
            self._call_off_reminder()
            self._previous(signal.SIGINT, None)


class Shield:
    __slots__ = ("_finish", "_handlers", "_interrupts", "_signals")

    def __init__(
        self, interrupts: Interrupts, signals: Iterable[int], finish: Callable[[], None] | None
    ) -> None:
        self._interrupts, self._signals, self._finish = interrupts, signals, finish
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        self._interrupts.is_shielded = True
        if self._signals:
            try:
                self._interrupts.defer(self._signals, self._handlers)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        try:
            if self._finish:
                self._finish()
        finally:
            self._interrupts.is_shielded = False
            if self._handlers:
                self._interrupts.hand_back(self._handlers)
