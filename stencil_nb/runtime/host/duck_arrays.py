"""Recognise arrays of any library or class, by their protocols and without importing anything."""

import enum
import gc
import sys
import types
import weakref
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import Sharded

_PROTOCOLS = (
    "__array__",
    "__array_ufunc__",
    "__array_function__",
    "__array_interface__",
    "__array_struct__",
    "__array_namespace__",
    "__cuda_array_interface__",
    "__dlpack__",
)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "pow")
_OPERATORS = ("__neg__", *(f"__{form}{name}__" for name in _ARITHMETIC for form in ("", "r", "i")))
_COMMON = frozenset({int, float, bool, str, tuple, list, dict, slice, types.NoneType, types.ModuleType})


class _Kind(enum.Enum):
    ARRAY = enum.auto()
    WITH_OPERATORS = enum.auto()
    OBJECT = enum.auto()
    NO_ARRAY = enum.auto()
    """Nor does it stand for one."""


_kinds: weakref.WeakKeyDictionary[type, _Kind] = weakref.WeakKeyDictionary()


def _kind_of(value: Any) -> _Kind:
    kind = type(value)
    if kind in _COMMON:
        return _Kind.NO_ARRAY
    if (found := _kinds.get(kind)) is None:
        found = _kinds[kind] = _classified(kind)
    return found


def _classified(kind: type) -> _Kind:
    def has(*names: str) -> bool:
        return any(vars(base).get(name) is not None for base in kind.__mro__ for name in names)

    if issubclass(kind, np.ndarray | Sharded):
        return _Kind.ARRAY
    # Lazy arrays compile for themselves.
    is_exempt = str(kind.__module__).startswith("stencil_nb.lazy.") or kind.__module__ == "builtins"
    if is_exempt or issubclass(kind, (np.generic, np.dtype, type, _tracer())):
        return _Kind.NO_ARRAY
    # Sparse matrices follow none of the protocols.
    if has(*_PROTOCOLS) or (has("shape") and has("dtype", "ndim") and has("__getitem__", *_OPERATORS)):
        return _Kind.ARRAY
    return _Kind.WITH_OPERATORS if has(*_OPERATORS) else _Kind.OBJECT


def _tracer() -> Any:
    return getattr(sys.modules.get("jax.core"), "Tracer", ())


def is_tracer(value: Any) -> bool:
    """Whether JAX is only recording what is done with it."""
    return issubclass(type(value), _tracer())


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray or _kind_of(value) is _Kind.ARRAY


def _members(value: Any) -> list[Any]:
    """What an object holds in its attributes or slots. None of its code runs."""
    parts = gc.get_referents(value)
    return [item for part in parts for item in (list(part.values()) if type(part) is dict else (part,))]


def wraps_array(value: Any) -> bool:
    """Whether it is an object with an array for an attribute."""
    return _kind_of(value) is not _Kind.NO_ARRAY and any(map(is_array, _members(value)))


def has_array_arithmetic(value: Any) -> bool:
    """An array, or a class such as a `Field` that defines operators on the arrays that it holds."""
    kind = _Kind.ARRAY if type(value) is np.ndarray else _kind_of(value)
    return kind is _Kind.ARRAY or (kind is _Kind.WITH_OPERATORS and wraps_array(value))


def is_array_or_accessor(value: Any) -> bool:
    """An accessor is what a library puts between its array and an operation, as in `frame.iloc[0]`."""
    kind = _Kind.ARRAY if type(value) is np.ndarray else _kind_of(value)
    if kind in (_Kind.ARRAY, _Kind.NO_ARRAY):
        return kind is _Kind.ARRAY
    library = _library_of(value)
    is_library = library != "__main__" and library in sys.modules
    return is_library and any(is_array(part) and _library_of(part) == library for part in _members(value))


def _library_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]
