"""Take our own frames out of a traceback, so that it shows the user's lines alone."""

from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from stencil_nb.compile.capture.state.source import is_own_library_file

_PACKAGE = Path(__file__).parent.parent


def strip_our_frames(error: BaseException) -> None:
    """From the exceptions that are linked to it, too."""
    _strip(error, set())


def drop_leading_frames(error: BaseException) -> None:
    """The frame that is handling the exception, and ours between that one and the user's next."""
    rest = list(entries(error.__traceback__))[1:]
    users = [entry for entry in rest if not _is_ours(entry)]
    error.with_traceback(next(iter(users or rest), None))  # A fault of our own keeps its frames.


def _strip(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.with_traceback(join([entry for entry in entries(error.__traceback__) if not _is_ours(entry)]))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *members):
        _strip(linked, seen)


def _is_ours(entry: TracebackType) -> bool:
    filename = entry.tb_frame.f_code.co_filename
    return Path(filename).is_relative_to(_PACKAGE) and not is_own_library_file(filename)


def entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def join(kept: list[TracebackType]) -> TracebackType | None:
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
