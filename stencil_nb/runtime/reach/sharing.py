"""What a cell shares with others: mapped memory, and whatever other threads and signal handlers can reach.

Nothing tells their writes from the cell's, so shared state is never put back.
"""

import io
import logging
import queue
import signal
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.ownership import is_private, memory_owner
from stencil_nb.runtime.reach.reachable import BY_ANY_NAME, Reach, TooMany, is_ours, is_users
from stencil_nb.runtime.session.concurrency import is_users_callback, pool_task, stack_from

_ALL_OF_THEM = compile("held", "<others>", "eval")
_MOST_OBJECTS = 300
_INTROSPECTING = {
    *BY_ANY_NAME,
    *("getattr", "attrgetter", "__dict__", "__globals__", "modules", "import_module", "__import__"),
    *("f_globals", "f_locals", "get_objects", "get_referrers", "get_ipython", "from_address"),
}
"""Code that uses one of these words may get at any object."""
_SIGNALLING = threading.Event, threading.Condition, threading.Semaphore, threading.Barrier
_CODE = type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type(np.roll)


def is_mapped_for_writing(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable and not is_private(value)


class SharedState:
    """All that the user's other threads and signal handlers can reach, as of now."""

    def __init__(self) -> None:
        held: list[Any] = list(filter(is_users_callback, map(signal.getsignal, signal.valid_signals())))
        self._reach = Reach(_ALL_OF_THEM, {"held": held + _held_by_other_threads()})
        self._arrays = [value for _, value in self._reach.found.values() if isinstance(value, np.ndarray)]

    def can_change(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return any(array.flags.writeable and _meet(value, array) for array in self._arrays)
        return id(value) in self._reach.found

    def names_set_in(self, scope: dict[str, Any]) -> set[str] | None:
        """None stands for all."""
        if id(scope) in self._reach.found:
            return None
        return self._reach.stored if id(scope) in self._reach.scopes else set()


def threads_may_reach(arrays: Iterable[Any]) -> bool:
    """False only if all that the user's other threads can get at is in sight, and has none of this memory."""
    held = _held_by_other_threads()
    try:
        reach = Reach(_ALL_OF_THEM, {"held": held}, most=_MOST_OBJECTS)
    except (TooMany, RuntimeError):  # A thread has changed a container meanwhile.
        return True
    if reach.words & _INTROSPECTING or not all(map(_hides_nothing, [*reach.foreign.values(), *reach.shared])):
        return True
    ours = list(arrays)
    if not all(type(array) is np.ndarray for array in ours):
        return True
    theirs = (_whole(value) for _, value in reach.found.values() if isinstance(value, np.ndarray))
    return any(np.may_share_memory(array, other) for other in theirs for array in ours)


def _whole(array: np.ndarray) -> np.ndarray:
    """A view leads to its base."""
    return owner if isinstance(owner := memory_owner(array), np.ndarray) else array


def _hides_nothing(value: Any) -> bool:
    """Whether an object of a library's is sure to lead to none of the user's."""
    if isinstance(value, _CODE):
        return isinstance(value, types.ModuleType) or not is_users(getattr(value, "__wrapped__", None))
    if isinstance(value, queue.Queue):
        return not value.queue
    if isinstance(value, threading.Thread):  # What a started one holds is on its own stack.
        return value.ident is not None
    is_plain = type(value).__module__.partition(".")[0] in ("_thread", "pathlib", "datetime", "re")
    return is_plain or isinstance(value, (*_SIGNALLING, io.IOBase, logging.Logger, type(iter(range(0)))))


def _held_by_other_threads() -> list[Any]:
    threads, stacks = {thread.ident: thread for thread in threading.enumerate()}, sys._current_frames()
    del stacks[threading.get_ident()]
    return [value for ident, top in stacks.items() for value in _held_by(threads.get(ident), top)]


def _held_by(thread: threading.Thread | None, innermost: types.FrameType) -> list[Any]:
    """A timer has yet to enter its function, and a thread's target may be a library's, such as `u.fill`."""
    held: list[Any] = [thread] if thread and is_users_callback(type(thread).run) else []
    for names in ("function", "args", "kwargs"), ("_target", "_args", "_kwargs"):
        function, *arguments = (getattr(thread, name, None) for name in names)
        if is_users_callback(function):
            held += [function, *arguments]
    for frame in stack_from(innermost):
        code = frame.f_code
        held += pool_task(frame)
        if not source.is_installed_file(code.co_filename) and not is_ours(frame.f_globals):
            cells = tuple(types.CellType() for _ in code.co_freevars)
            held.append(types.FunctionType(code, frame.f_globals, closure=cells))
            held += [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
    # A rewritten function holds its session, and a panel's session leads to the notebook.
    return [value for value in held if not type(value).__module__.startswith("stencil_nb.runtime")]


def _meet(one: np.ndarray, other: np.ndarray) -> bool:
    try:
        return np.shares_memory(one, other, max_work=1000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
