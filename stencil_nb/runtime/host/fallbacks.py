"""Whether an operation that Python runs is array work, and so has to be reported as a fallback."""

import dataclasses
import functools
import inspect
import itertools
import numbers
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.effects import draws
from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.aliasing import Sharded, is_cupy
from stencil_nb.compile.capture.state.environment import MISSING, fetch
from stencil_nb.runtime.host import duck_arrays
from stencil_nb.runtime.host.duck_arrays import has_array_arithmetic, is_array, is_array_or_accessor
from stencil_nb.runtime.reach.reachable import is_users
from stencil_nb.runtime.rewrite.site_table import Operation

_DESCRIBING = (len, isinstance, type, id, hasattr, print, repr, str, format)
_ITERATING = (range, zip, enumerate, reversed, iter, next)
_BOOKKEEPING_TYPES = (tuple, list, dict, types.SimpleNamespace, functools.partial)
_BOOKKEEPING = set(map(id, _DESCRIBING + _ITERATING + _BOOKKEEPING_TYPES))
"""To call one of these with an array is no array work."""
_FILLING = {id(np.empty), id(np.zeros), id(np.ones), id(np.full)}
"""These compile, but alone they would gain nothing."""
_LOOK_AT = 16
_UNWRAPPING = ("values", "value", "data", "magnitude", "mask")
"""By custom, these attributes hand over an array that is already there."""


def may_create(function: Any) -> bool:
    """Whether a call that is given no array may make one: Python's own only hand on what they were given."""
    owner = getattr(function, "__self__", None) if type(function) is not type else None
    if draws.is_method(owner, getattr(function, "__name__", "")):  # Compiled code would call it too.
        return False
    if id(function) in _FILLING:
        return False
    module = type(owner).__module__ if owner is not None and not isinstance(owner, types.ModuleType) else None
    package = str(module or getattr(function, "__module__", "")).partition(".")[0]
    if package in sys.stdlib_module_names or package == "stencil_nb":
        return False
    return source.is_installed_file(getattr(sys.modules.get(package), "__file__", None) or "")


def is_possible(operation: Operation, operands: tuple[Any, ...]) -> bool:
    return _reaches_array(operation, operands) and not any(map(duck_arrays.is_tracer, operands))


def runs_array_code(owner: Any, name: str, *stored: Any) -> bool:
    """Whether getting or setting an attribute may work on an array, as `frame.T` and `u.flat = 0` do."""
    if not is_array_or_accessor(owner):
        return False
    kind, found = type(owner), inspect.getattr_static(owner, name, MISSING)
    is_computed = hasattr(type(found), "__get__") and type(found) is not types.MemberDescriptorType
    if stored:
        is_data = isinstance(stored[0], numbers.Number | list) or is_array(stored[0])
        return is_data and name != "shape" and (is_computed or kind.__setattr__ is not object.__setattr__)
    has_only_views = kind is np.ndarray or is_cupy(owner) or issubclass(kind, Sharded)
    return not has_only_views and name not in _UNWRAPPING and (is_computed or found is MISSING)


def users_accessor(owner: Any, name: str, role: str) -> types.FunctionType | None:
    """The `fget` or `fset` of a property, if it is the user's and is all that the access runs."""
    kind = type(owner)
    for base in kind.__mro__:
        if name in vars(base):
            function = getattr(vars(base)[name], role) if type(vars(base)[name]) is property else None
            is_all = is_users(function) and not hasattr(kind, "__getattr__")
            hooks = ("__getattribute__", "__setattr__")
            return function if is_all and all(getattr(kind, h) is getattr(object, h) for h in hooks) else None
    return None


def _is_indexed_as_array(container: Any, key: Any) -> bool:
    if is_array_or_accessor(container):
        return True
    parts = key if type(key) is tuple else (key,)
    picks_many = any(type(part) is slice or part is ... or is_array(part) for part in parts)
    return picks_many and duck_arrays.wraps_array(container)


def _reaches_array(operation: Operation, operands: tuple[Any, ...]) -> bool:
    match operation:
        case Operation.ARITHMETIC:
            return has_array_arithmetic(operands[0]) or has_array_arithmetic(operands[-1])
        case Operation.LOAD:
            return _is_indexed_as_array(*operands)
        case Operation.STORE:
            return _is_indexed_as_array(*operands[1:])
    function = operands[0]
    if type(function) is types.BuiltinFunctionType and type(function.__self__) in _BOOKKEEPING_TYPES:
        return False
    if isinstance(function, type) and _is_record(function):
        return False
    return id(function) not in _BOOKKEEPING and any(map(_holds_array, operands))


def _is_record(kind: type) -> bool:
    """Whether making one only stores its arguments."""
    is_dataclass = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
    return is_dataclass or hasattr(kind, "_fields") or kind.__module__.startswith("tqdm")


def _holds_array(value: Any, depth: int = 3) -> bool:
    """Whether the value is an array, or an opaque call could reach one through it."""
    kind = type(value)
    parts: Iterable[Any]
    if is_array(value) or isinstance(value, int | float | str | None) or not depth:
        return is_array(value)
    if kind is tuple or kind is list or kind is dict:
        parts = itertools.islice(value.values() if kind is dict else value, _LOOK_AT)
    elif kind is functools.partial:
        parts = value.func, *value.args, *value.keywords.values()
    elif kind is types.MethodType and is_users(value.__func__):
        parts = *getattr(value.__self__, "__dict__", {}).values(), value.__func__
    elif kind in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType):
        return is_array_or_accessor(value.__self__)
    elif is_users(value):
        function: Any = source.unwrap(value)
        cells = (fetch(cell, None) for cell in function.__closure__ or ())
        parts = *map(function.__globals__.get, function.__code__.co_names), *cells
    else:
        return is_users(kind.__call__) and _holds_array(types.MethodType(kind.__call__, value), depth)
    return any(_holds_array(part, depth - 1) for part in parts)
