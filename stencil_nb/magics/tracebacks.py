"""Make an exception look as it would without the magic line.

The exception itself goes on to IPython, so the cell counts as failed and `%debug` works.
"""

import functools
import inspect
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from stencil_nb.compile.errors import CompileError
from stencil_nb.runtime.tracebacks import entries, join, strip_our_frames


def hide_our_frames(error: BaseException, namespace: dict[str, Any]) -> None:
    """Follow this with a bare `raise`, which adds no frame. A fault of our own keeps its traceback."""
    in_cell = any(entry.tb_frame.f_globals is namespace for entry in entries(error.__traceback__))
    if not in_cell and not isinstance(error, CompileError | KeyboardInterrupt | SyntaxError):
        return
    strip_our_frames(error)
    # The frames that called the magic join the traceback later, so they are left out when it is shown.
    if not hasattr(error, "_render_traceback_"):
        vars(error)["_render_traceback_"] = functools.partial(_render, error)


def _render(error: BaseException) -> list[str]:
    # The first entry is IPython's own, which runs the cell.
    kept: list[TracebackType] = []
    for entry in list(entries(error.__traceback__))[1:]:
        if entry.tb_frame.f_code is not InteractiveShell.run_cell_magic.__code__:
            kept.append(entry)
        elif kept and not kept[-1].tb_frame.f_code.co_flags & inspect.CO_NEWLOCALS:
            kept.pop()  # The `get_ipython().run_cell_magic(...)` that the cell was turned into.
    formatter = InteractiveShell.instance().InteractiveTB
    if not kept:
        return formatter.get_exception_only(type(error), error)
    return formatter.structured_traceback(type(error), error, join(kept), tb_offset=0)
