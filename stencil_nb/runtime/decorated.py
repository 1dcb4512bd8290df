"""Functions that run compiled wherever they are called."""

import functools
from collections.abc import Callable
from typing import Any

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.runtime.host.device_frame import frame_class
from stencil_nb.runtime.session.auto_policy import CallHistory
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.restore_on_rank_loss import undone_if_lost
from stencil_nb.runtime.tracebacks import drop_leading_frames

_THE_CALL = compile("call", "<call>", "eval")


def compiled_function(function: Any, options: Callable[[], Options]) -> Any:
    """Wrap a function. The wrapper's `report` is that of its last call."""
    function, history = source.unwrap(function), CallHistory()

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        session = Session(options(), history=history)
        vars(wrapper)["report"] = session.report
        try:
            return call_compiled(session, function, args, keywords)
        except BaseException as error:
            drop_leading_frames(error)
            raise  # A bare `raise` does not put this frame back into the user's traceback.

    vars(wrapper).update({source.KERNEL_OF: (wrapper, function), "report": None})
    return wrapper


def call_compiled(session: Session, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    entered = frame_class(session).instrument(session, function)
    if isinstance(entered, Decline):
        note_obstacle(session, function, entered.reason)
        entered = function
    with undone_if_lost(session.target, _THE_CALL, {"call": (function, args, keywords)}), session:
        return entered(*args, **keywords)


def note_obstacle(session: Session, function: Any, reason: str) -> None:
    if not session.suspended:
        session.fall_back(reason, Span(function.__code__.co_filename, function.__code__.co_firstlineno))
