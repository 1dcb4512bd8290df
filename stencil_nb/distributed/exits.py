"""Learn how a script is leaving. Python shows a `SystemExit` to no hook, and its status to no `atexit`.

All that it does is to read the exception's `code`. So that attribute becomes a property, which gives notice.
"""

import ctypes
import functools
import gc
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

Notice = Callable[[int, str, bool], None]
"""It gets the status, the place, and whether a signal's handler has left during a collective call."""
_COLLECTIVE = "stencil_nb.compile.", "stencil_nb.runtime.dispatch.", "stencil_nb.runtime.launch."


def watch(notice: Notice) -> None:
    """`notice` is told of a `SystemExit` that nothing has caught."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    stored, usual_exit = attributes["code"], sys.exit
    script = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") == "__main__"
    ]

    def code(error: SystemExit) -> Any:
        value = stored.__get__(error)
        # With no frame of Python's below this one, it is the interpreter that asks, on its way out.
        if sys._getframe().f_back is None:
            notice(
                value if isinstance(value, int) else int(value is not None), *_place_of(error, script[-1:])
            )
        return value

    @functools.wraps(usual_exit)
    def leave(status: Any = None, /) -> NoReturn:
        try:
            usual_exit(status)
        except SystemExit:  # Unless something catches it, Python 3.11 makes no object of it.
            raise

    attributes["code"], sys.exit = property(code, stored.__set__, stored.__delete__), leave
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _place_of(error: SystemExit, script: list[FrameType]) -> tuple[str, bool]:
    """And whether it lies in a collective call. A traceback has only the frames below the last `try`."""
    frames = list(traceback.walk_tb(error.__traceback__)) or [(frame, frame.f_lineno) for frame in script]
    if frames and frames[0][0].f_back:
        frames[:0] = reversed(list(traceback.walk_stack(frames[0][0].f_back)))
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    is_a_call = modules[-1:] in ([__name__], ["_sitebuiltins"])
    place = f"{'sys.exit' if is_a_call else 'SystemExit'}({'' if error.code is None else repr(error.code)})"
    for frame, line in frames[: -1 if is_a_call else None][-1:]:
        place += f" on line {line} of {frame.f_code.co_filename}"
    return place, any(module.startswith(_COLLECTIVE) for module in modules)
