"""Learn how a script is leaving. Python shows a `SystemExit` to no hook, and its status to no `atexit`."""

import builtins
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

Notice = Callable[[int, str, bool], None]
"""It gets the status, the place, and whether a signal's handler has left during a collective call."""
_COLLECTIVE = "stencil_nb.compile.", "stencil_nb.runtime.dispatch.", "stencil_nb.runtime.launch."


def watch(notice: Notice) -> None:
    """`notice` is told of a `sys.exit`, `exit` or `quit` that nothing has caught."""
    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if usual := getattr(module, name, None):
            setattr(module, name, _watched(usual, notice))


def _watched(usual: Callable[..., NoReturn], notice: Notice) -> Callable[..., NoReturn]:
    @functools.wraps(usual, updated=())
    def leave(*arguments: Any, **keywords: Any) -> NoReturn:
        try:
            usual(*arguments, **keywords)
        except SystemExit as plain:
            if threading.current_thread() is not threading.main_thread():
                raise
            watched, caller = _WatchedExit(*plain.args), sys._getframe(1)
        watched.notice, watched.line = notice, f"line {caller.f_lineno} of {caller.f_code.co_filename}"
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
        watched.is_midway = any(str(module).startswith(_COLLECTIVE) for module in modules)
        raise watched

    return leave


class _WatchedExit(SystemExit):
    notice: Notice
    line: str
    is_midway: bool

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # With no frame of Python's below this one, it is the interpreter that asks, on its way out.
        if name == "code" and sys._getframe().f_back is None:
            status = value if isinstance(value, int) else int(value is not None)
            self.notice(
                status, f"sys.exit({'' if value is None else repr(value)}) on {self.line}", self.is_midway
            )
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return SystemExit, self.args
