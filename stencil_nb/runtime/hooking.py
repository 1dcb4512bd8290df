"""Make the functions of a `%%stencil` cell run compiled when plain code calls them.

Each stays the object that its `def` made, with its own defaults, attributes, closure and globals. Only its
code changes, by a prologue that holds a `Hook` as a constant:

    def step(u): BODY      ->      def step(u):
                                       if hook == 1 and hook.wants(u): return hook.call(u)
                                       BODY

The first test is true only in that function's own frame. So Numba, which folds it, compiles the body alone,
and a copy of the code in another namespace or process is plain Python.
"""

import contextlib
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable
from sys import _getframe
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.environment import MISSING, fetch
from stencil_nb.runtime.decorated import Calls, call_compiled, note_obstacle
from stencil_nb.runtime.rewrite.functions import compile_function, plain_copy
from stencil_nb.runtime.rewrite.templates import PLACEHOLDER, fill, loads, with_placeholder_as
from stencil_nb.runtime.scalar_calls import ScalarCalls
from stencil_nb.runtime.session.race import this_thread
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.tracebacks import drop_leading_frames

_PROLOGUE = """
if HOOK == 1:
    if not HOOK.is_scalar_call(PARAMETERS) and HOOK.wants(PARAMETERS):
        try:
            return HOOK.call(PARAMETERS)
        finally:
            HOOK.hide_frames()
"""
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class LastReport(Report):
    """A function's `report`, which stays behind when the function is sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((None,), 0)


class Hook(np.int64, source.Prologue):
    """It is a NumPy integer because Numba must be able to type a constant, and `marshal` to write it."""

    __hash__ = object.__hash__

    def attach(self, function: Any, definition: source.Definition, options: Callable[[], Options]) -> None:
        self.plain_code = code = source.plain_code(function)
        # The garbage collector does not look inside code objects, so nothing here may hold the namespace.
        self._function, self._globals_id = weakref.ref(function), id(function.__globals__)
        self._calls = Calls(options)
        self._scalar_calls = ScalarCalls(function)
        self.is_scalar_call = self._scalar_calls.recognises
        count = code.co_argcount + code.co_kwonlyargcount
        count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        parameters = loads(code.co_varnames[:count], definition)
        prologue = fill(_PROLOGUE, definition, HOOK=PLACEHOLDER, PARAMETERS=parameters)
        hooked = compile_function(definition, code, [*prologue, *source.body_of(definition)])
        function.__code__ = with_placeholder_as(self, hooked.replace(co_flags=code.co_flags))

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is int and id(_getframe(1).f_globals) == self._globals_id and not this_thread.is_plain
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()

    def wants(self, *arguments: Any) -> bool:
        """Whether the call may do array work, and can run compiled."""
        function: Any = self._function()
        if function is None:
            return False
        if report := self._calls.plain_report(function, arguments):
            _publish(report, function)
            return False
        if self._scalar_calls.includes(arguments):
            return False
        if function.__closure__ and not _has_closure(_getframe(1), function):
            return False
        # Such a function may look at its callers, so it runs in the frame that it has.
        if reason := source.why_not_instrumented(function):
            note_obstacle(self._session(function), function, reason)
        return not reason

    def call(self, *arguments: Any) -> Any:
        function: Any = self._function()
        code = self.plain_code
        named = code.co_argcount + code.co_kwonlyargcount
        args = arguments[: code.co_argcount]
        args += arguments[named] if code.co_flags & inspect.CO_VARARGS else ()
        keywords = {code.co_varnames[k]: arguments[k] for k in range(code.co_argcount, named)}
        keywords |= arguments[-1] if code.co_flags & inspect.CO_VARKEYWORDS else {}
        return call_compiled(self._session(function), plain_copy(function), args, keywords)

    def _session(self, function: Any) -> Session:
        session = self._calls.session()
        _publish(session.report, function)
        return session

    def hide_frames(self) -> None:
        """Without this, a traceback would show the function twice."""
        error = sys.exception()
        if error and error.__traceback__ and error.__traceback__.tb_frame is _getframe(1):
            drop_leading_frames(error)


def _publish(report: Report, function: Any) -> None:
    if isinstance(vars(function).get("report", report), Report):  # The user's own is kept.
        report.__class__ = LastReport
        function.report = report


def _has_closure(frame: types.FrameType, function: Any) -> bool:
    """Whether it is the function that runs in the frame, and no other that was made from its code."""
    seen, cells = frame.f_locals, zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return all(seen.get(name, MISSING) is fetch(cell, None) for name, cell in cells)


def hook_functions(namespace: dict[str, Any], filename: str, options: Callable[[], Options]) -> None:
    """Those that the cell has defined and bound to names."""
    for function in {value for value in list(namespace.values()) if type(value) is types.FunctionType}:
        code = function.__code__
        is_in_a_class = "." in code.co_qualname.replace(".<locals>.", "")  # Its names may be mangled.
        if code.co_filename == filename and not (code.co_flags & _SUSPENDS or is_in_a_class):
            definition = source.syntax_of(function)
            if isinstance(definition, source.Definition):
                with contextlib.suppress(RecursionError):
                    Hook(0).attach(function, definition, options)
