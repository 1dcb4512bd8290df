"""Functions that run compiled wherever they are called."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from stencil_nb.compile.capture import source
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.runtime.economy import History
from stencil_nb.runtime.frame import open_function
from stencil_nb.runtime.lost_ranks import undone_if_lost
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.targets import Options

_THE_CALL = compile("call", "<call>", "eval")


def kernel(function: Any, options: Callable[[], Options]) -> Any:
    """Wrap a function. The wrapper's `report` is that of its last call."""
    function, history = source.unwrap(function), History()

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        session = Session(options(), history=history)
        vars(wrapper)["report"] = session.report
        entered = open_function(session, function)
        if isinstance(entered, Decline):
            if not session.idle:
                session.fall_back(
                    entered.reason, Span(function.__code__.co_filename, function.__code__.co_firstlineno)
                )
            entered = function
        try:
            with undone_if_lost(session.options, _THE_CALL, {"call": (function, args, keywords)}), session:
                return entered(*args, **keywords)
        except BaseException as error:
            # A bare `raise` does not put this frame back into the user's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    vars(wrapper).update({source.KERNEL_OF: (wrapper, function), "report": None})
    return wrapper


def make_kernels(namespace: dict[str, Any], filename: str, options: Callable[[], Options]) -> None:
    """Turn the functions that a cell has defined into kernels."""
    made: dict[types.FunctionType, Any] = {}
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    for name, value in list(namespace.items()):
        code = value.__code__ if type(value) is types.FunctionType else None
        if code and code.co_filename == filename and not code.co_flags & suspends:
            namespace[name] = made.setdefault(value, kernel(value, options))
