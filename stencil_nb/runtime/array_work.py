"""Whether an operation that Python runs is array work, which the report has to own up to."""

import itertools
import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture import source
from stencil_nb.compile.capture.world import fetch
from stencil_nb.runtime.rewrite import Operation

_BOOKKEEPING = (
    len,
    isinstance,
    type,
    id,
    print,
    repr,
    str,
    format,
    zip,
    enumerate,
    reversed,
    iter,
    next,
    hasattr,
)
_BOOKKEEPING_TYPES = (tuple, list, dict, types.SimpleNamespace)
_LOOK_AT = 16


def is_users(function: Any) -> bool:
    """Whether it is a Python function of the user's own, or one marked with `@stencil`."""
    if type(function) is not types.FunctionType:
        return False
    return source.unwrap(function) is not function or not source.is_installed(function)


def may_create(function: Any) -> bool:
    """Whether a call that is given no array may return one."""
    owner = getattr(function, "__self__", None) if type(function) is not type else None
    module = type(owner).__module__ if owner is not None and not isinstance(owner, types.ModuleType) else None
    return str(module or getattr(function, "__module__", "")).startswith(("numpy", "scipy"))


def is_possible(operation: Operation, operands: tuple[Any, ...]) -> bool:
    match operation:
        case Operation.ARITHMETIC:
            return isinstance(operands[0], np.ndarray) or isinstance(operands[-1], np.ndarray)
        case Operation.LOAD:
            return isinstance(operands[0], np.ndarray)
        case Operation.STORE:
            return isinstance(operands[1], np.ndarray)
    function = operands[0]
    if type(function) is types.BuiltinFunctionType and type(function.__self__) in _BOOKKEEPING_TYPES:
        return False
    return any(map(_holds_array, operands)) and not any(
        function is known for known in _BOOKKEEPING + _BOOKKEEPING_TYPES
    )


def _holds_array(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is list:
        parts = value
    elif kind is dict:
        parts = value.values()
    elif kind is types.BuiltinFunctionType:
        parts = [value.__self__]
    elif kind is types.MethodType and is_users(value.__func__):
        return _holds_array(getattr(value.__self__, "__dict__", None)) or _holds_array(value.__func__)
    elif kind is types.MethodType:
        parts = [value.__self__]
    elif is_users(value):
        function: Any = source.unwrap(value)
        cells = (fetch(cell, None) for cell in function.__closure__ or ())
        return any(
            isinstance(part, np.ndarray)
            for part in (*map(function.__globals__.get, function.__code__.co_names), *cells)
        )
    else:
        return isinstance(value, np.ndarray)
    return any(isinstance(part, np.ndarray) for part in itertools.islice(parts, _LOOK_AT))
