"""Find the user's code that may run while a cell does: other threads, and signal handlers.

A compiled loop keeps its scalars in registers, so `while not stop: ...` would never see another thread set
`stop`. Where such code exists, the loop polls its variables and restarts, and signal handlers are deferred.

A pool's worker counts while it is busy. Jupyter's own threads do not count.
"""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` is thirty times slower.
import _thread
import functools
import itertools
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stencil_nb.compile.capture.state.source import is_installed_file, is_own_library_file

_PACKAGE = Path(__file__).parents[2]
_SIGNALS = tuple(sorted(map(int, signal.valid_signals())))
LOOK_SECONDS = 0.005
"""While no thread starts or ends, the probe's answer holds for this long, unless a loop is new to it."""
running_threads: Callable[[], int] = _thread._count
"""Besides the main one. `threading.active_count` takes ten times as long."""


class ConcurrentCode(NamedTuple):
    has_threads: bool = False
    """One of them may read or write the cell's variables at any time."""
    signals: tuple[int, ...] = ()
    """Those that have a handler of the user's."""

    def __bool__(self) -> bool:
        return self.has_threads or bool(self.signals)


class ConcurrencyProbe:
    def __init__(self) -> None:
        self._found, self._threads, self._next_look = ConcurrentCode(), 0, 0.0

    def look(self, afresh: bool = True) -> ConcurrentCode:
        now, threads = time.perf_counter(), running_threads()
        if afresh or now > self._next_look or threads != self._threads:
            self._threads, self._next_look = threads, now + LOOK_SECONDS
            self._found = ConcurrentCode(_has_users_threads(), _users_signals())
        return self._found


def _users_signals() -> tuple[int, ...]:
    """Handlers run on the main thread, so any other takes them for a thread."""
    if threading.current_thread() is not threading.main_thread():
        return ()
    handlers = list(map(_signal.getsignal, _SIGNALS))
    handled = itertools.compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers))
    return tuple(number for number, handler in handled if is_users_callback(handler))


def is_users_callback(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler) or handler is signal.default_int_handler:
        return False
    code = getattr(handler, "__code__", None)
    return code is None or _is_users_file(code.co_filename)


def _has_users_threads() -> bool:
    """Jupyter's own threads, and a pool's idle workers, run only their libraries' code."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    if not stacks:
        return False
    for thread in threading.enumerate():
        # Ours follow a driver, or run the panel's private copy.
        if thread.name.startswith("stencil_nb"):
            stacks.pop(thread.ident or 0, None)
        elif thread.ident in stacks and _was_given_users_work(thread):
            return True
    frames = (frame for top in stacks.values() for frame in stack_from(top))
    return any(_is_users_file(frame.f_code.co_filename) or pool_task(frame) for frame in frames)


def pool_task(frame: types.FrameType) -> list[Any]:
    """The function and arguments that a pool's worker is busy with, if this is the frame that calls them."""
    name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
    if (module, name) == ("concurrent.futures.thread", "run"):
        return list(getattr(frame.f_locals.get("self"), "__dict__", {}).values())
    if (module, name) == ("multiprocessing.pool", "worker") and (task := frame.f_locals.get("task")):
        return list(task)
    return []


def _was_given_users_work(thread: threading.Thread) -> bool:
    """It may not have come to that work yet."""
    works = type(thread).run, getattr(thread, "_target", None), getattr(thread, "function", None)
    return any(map(is_users_callback, works))


def stack_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _is_users_file(filename: str) -> bool:
    is_ours = Path(filename).is_relative_to(_PACKAGE) and not is_own_library_file(filename)
    return not (is_ours or is_installed_file(filename))
