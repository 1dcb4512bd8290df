"""Give the user's functions hooks too, as rewritten code calls them."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from stencil_nb.compile.capture.state.source import unwrap
from stencil_nb.compile.errors import Decline
from stencil_nb.runtime.reach.reachable import is_users
from stencil_nb.runtime.rewrite.functions import instrumented, plain_copy
from stencil_nb.runtime.session.session import Session

NOT_INSTRUMENTED = (Decline, types.NoneType)
_HOOKED_CALL_SECONDS, _FREE_SECONDS, _SHARE_FOR_RECURSION = 2e-5, 0.002, 0.02


class Call(NamedTuple):
    """How a frame was entered."""

    is_exempt: bool = False
    """It works for a `print` or an `append`, so `strict` lets it run in NumPy."""
    keeps_device_data: bool = False
    """The caller reads no array on return, so the arrays may stay on a device."""
    only_loops: bool = False
    """Nothing but a loop is worth offering in it."""
    stack: tuple[types.CodeType, ...] = ()
    """The instrumented functions that are running, this one last."""


def hooked(callee: Any, session: Session, frame_class: Callable[..., object], call: Call) -> Any:
    """The instrumented form of a callable of the user's, or why it has none. None for a library's."""
    kind = type(callee)
    if kind is types.FunctionType:
        return hooked_function(callee, session, frame_class, call) if is_users(callee) else None
    is_partial, is_bound = kind is functools.partial, kind is types.MethodType
    inner = callee.func if is_partial else callee.__func__ if is_bound else kind.__call__
    if not (is_partial or type(inner) is types.FunctionType):
        return None
    function = hooked(inner, session, frame_class, call)
    if isinstance(function, NOT_INSTRUMENTED):
        return function
    if is_partial:
        return functools.partial(function, *callee.args, **callee.keywords)
    return types.MethodType(function, callee.__self__ if is_bound else callee)


def hooked_function(
    function: Any, session: Session, frame_class: Callable[..., object], call: Call
) -> types.FunctionType | Decline:
    """A copy that makes a frame of this class on each call, and offers its code."""
    inner = cast(types.FunctionType, unwrap(function))
    if inner.__code__ not in call.stack:
        call = Call(*call[:-1], (*call.stack, inner.__code__))
    elif not _can_afford_recursion(session):
        return plain_copy(inner)
    make_frame = functools.partial(frame_class, session, call=call)
    return instrumented(function, session, make_frame, call.only_loops or bool(session.suspended))


def _can_afford_recursion(session: Session) -> bool:
    """A recursion has no laps. Its hooks may cost a share of the run, and what compiled code has saved."""
    if session.needs_syncs or not session.may_go_plain:
        return True
    allowed = (
        _FREE_SECONDS + _SHARE_FOR_RECURSION * session.clock.seconds() + session.recorder.replaced_seconds
    )
    is_affordable = session.recursive_calls * _HOOKED_CALL_SECONDS < allowed
    session.recursive_calls += is_affordable
    return is_affordable
