"""What a cell shares with others: mapped memory, and whatever other threads and signal handlers can reach.

Nothing tells their writes from the cell's, so shared state is never put back.
"""

import signal
import sys
import threading
import traceback
import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.runtime.session.concurrency import is_users_callback, pool_task
from stencil_nb.runtime.snapshots.reachable import Reach, is_ours

_ALL_OF_THEM = compile("held", "<others>", "eval")


def is_mapped_for_writing(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable and not is_private(value)


class SharedState:
    """All that the user's other threads and signal handlers can reach, as of now."""

    def __init__(self) -> None:
        held: list[Any] = list(filter(is_users_callback, map(signal.getsignal, signal.valid_signals())))
        threads = {thread.ident: thread for thread in threading.enumerate()}
        for ident, innermost in sys._current_frames().items():
            if ident != threading.get_ident():
                held += _held_by(threads.get(ident), innermost)
        self._reach = Reach(_ALL_OF_THEM, {"held": held})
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


def _held_by(thread: threading.Thread | None, innermost: types.FrameType) -> list[Any]:
    """A timer has yet to enter its function, and a thread's target may be a library's, such as `u.fill`."""
    held = []
    for names in ("function", "args", "kwargs"), ("_target", "_args", "_kwargs"):
        function, *arguments = (getattr(thread, name, None) for name in names)
        if is_users_callback(function):
            held += [function, *arguments]
    for frame, _ in traceback.walk_stack(innermost):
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
