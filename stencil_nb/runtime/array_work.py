"""Whether an operation that Python runs is array work, which the report has to own up to."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture import source
from stencil_nb.compile.capture.memory import Spread, is_cupy
from stencil_nb.compile.capture.world import fetch
from stencil_nb.runtime.rewrite.script import Operation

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
_BOOKKEEPING_TYPES = (tuple, list, dict, types.SimpleNamespace, functools.partial)
_LOOK_AT = 16


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Spread) or is_cupy(value)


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
            return _is_array(operands[0]) or _is_array(operands[-1])
        case Operation.LOAD:
            return _is_array(operands[0])
        case Operation.STORE:
            return _is_array(operands[1])
    function = operands[0]
    if type(function) is types.BuiltinFunctionType and type(function.__self__) in _BOOKKEEPING_TYPES:
        return False
    if isinstance(function, type) and _is_record(function):
        return False
    return any(map(_holds_array, operands)) and not any(
        function is known for known in _BOOKKEEPING + _BOOKKEEPING_TYPES
    )


def _is_record(kind: type) -> bool:
    """Whether making one only stores its arguments."""
    is_dataclass = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
    return is_dataclass or hasattr(kind, "_fields") or kind.__module__.startswith("tqdm")


def _holds_array(value: Any, depth: int = 3) -> bool:
    """Whether the value is an array, or an opaque call could reach one through it."""
    kind = type(value)
    parts: Iterable[Any]
    if _is_array(value) or isinstance(value, int | float | str | None) or not depth:
        return _is_array(value)
    if kind is tuple or kind is list or kind is dict:
        parts = itertools.islice(value.values() if kind is dict else value, _LOOK_AT)
    elif kind is functools.partial:
        parts = value.func, *value.args, *value.keywords.values()
    elif kind is types.MethodType and is_users(value.__func__):
        parts = *getattr(value.__self__, "__dict__", {}).values(), value.__func__
    elif kind is types.MethodType or kind is types.BuiltinFunctionType:
        return _is_array(value.__self__)
    elif is_users(value):
        function: Any = source.unwrap(value)
        cells = (fetch(cell, None) for cell in function.__closure__ or ())
        parts = *map(function.__globals__.get, function.__code__.co_names), *cells
    else:
        return is_users(kind.__call__) and _holds_array(types.MethodType(kind.__call__, value), depth)
    return any(_holds_array(part, depth - 1) for part in parts)
