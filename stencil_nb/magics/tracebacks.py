"""Make an exception look as it would without the magic line.

The exception itself goes on to IPython, so the cell counts as failed and `%debug` works.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from stencil_nb.compile.capture.source import is_own_library_file
from stencil_nb.compile.errors import CompileError

_PACKAGE = Path(__file__).parent.parent


def hide_our_frames(error: BaseException, namespace: dict[str, Any]) -> None:
    """Follow this with a bare `raise`, which adds no frame. A fault of our own keeps its traceback."""
    in_cell = any(entry.tb_frame.f_globals is namespace for entry in _entries(error.__traceback__))
    if not in_cell and not isinstance(error, CompileError | KeyboardInterrupt | SyntaxError):
        return
    _strip(error, set())
    # The frames that called the magic join the traceback later, so they are left out when it is shown.
    if not hasattr(error, "_render_traceback_"):
        vars(error)["_render_traceback_"] = functools.partial(_render, error)


def _strip(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries = _entries(error.__traceback__)
    error.with_traceback(_join([entry for entry in entries if not _is_ours(entry)]))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *members):
        _strip(linked, seen)


def _render(error: BaseException) -> list[str]:
    # The first entry is IPython's own, which runs the cell.
    kept: list[TracebackType] = []
    for entry in list(_entries(error.__traceback__))[1:]:
        if entry.tb_frame.f_code is not InteractiveShell.run_cell_magic.__code__:
            kept.append(entry)
        elif kept and kept[-1].tb_frame.f_code.co_name == "<module>":
            kept.pop()  # The `get_ipython().run_cell_magic(...)` that the cell was turned into.
    formatter = InteractiveShell.instance().InteractiveTB
    if not kept:
        return formatter.get_exception_only(type(error), error)
    return formatter.structured_traceback(type(error), error, _join(kept), tb_offset=0)


def _is_ours(entry: TracebackType) -> bool:
    filename = entry.tb_frame.f_code.co_filename
    return Path(filename).is_relative_to(_PACKAGE) and not is_own_library_file(filename)


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _join(entries: list[TracebackType]) -> TracebackType | None:
    traceback = None
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
