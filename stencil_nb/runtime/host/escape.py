"""Escape analysis: what Python can do while the newest contents of the user's arrays are on a device.

Data stays on the device from one compiled region to the next. Before Python runs anything that could reach an
array, the frame *syncs*: all data is brought back, and the device's copies are dropped. These tests name what
cannot reach an array. So `print(n, residual)` of two numbers costs no transfer, and `print(u)` syncs.
"""

import ast
import collections
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.backends.mirrors import Mirrors

_ARRAY_FREE = (int, float, complex, str, bytes, range, np.number, np.bool, types.NoneType)
_LOOK_AT = 16
_PLAIN_ITERATORS = tuple(type(iter(kind())) for kind in (list, tuple, str, dict, set))


def is_array_free(value: Any, depth: int = 3) -> bool:
    """Whether the value can be tested, printed or stored without any array's being read."""
    kind = type(value)
    if kind in (tuple, list, dict):
        parts = [*value, *value.values()] if kind is dict and len(value) <= _LOOK_AT else value
        return depth > 0 and len(value) <= _LOOK_AT and all(is_array_free(part, depth - 1) for part in parts)
    return isinstance(value, _ARRAY_FREE) and kind.__module__ in ("builtins", "numpy")


def is_plain_output(function: Any) -> bool:
    """Whether the function is Python's own `print`, or the `append` of a list."""
    owner = getattr(function, "__self__", None) if type(function) is types.BuiltinFunctionType else None
    return function is print or (type(owner) in (list, collections.deque) and function.__name__ == "append")


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether the attribute is a Python function that no code has to run to fetch."""
    is_ordinary = type(owner).__getattribute__ in (object.__getattribute__, types.ModuleType.__getattribute__)
    return is_ordinary and type(inspect.getattr_static(owner, name, None)) is types.FunctionType


def sync_for_items(loop: ast.AST, iterable: Any, mirrors: Mirrors) -> Callable[[], None] | None:
    """What has to be done before a `for` loop takes each item and binds its target, if anything."""
    assert isinstance(loop, ast.For)
    read, parts = _arrays_read_by(iterable), getattr(loop.target, "elts", [loop.target])
    # Unpacking an item may read the item, unless the item is surely a tuple.
    may_unpack = not isinstance(loop.target, ast.Name) and type(iterable) not in (zip, enumerate)
    if read is None or may_unpack or not all(isinstance(part, ast.Name) for part in parts):
        return mirrors.release
    return (lambda: mirrors.download(*read)) if read else None


def _arrays_read_by(iterable: Any) -> list[np.ndarray] | None:
    """The arrays that iterating reads, or None if iterating may do anything."""
    kind = type(iterable)
    if kind is np.ndarray:
        return [iterable]
    if kind in (list, tuple, dict, set, str, range, type(iter(range(0))), *_PLAIN_ITERATORS):
        return []
    if kind.__module__.startswith("tqdm"):
        return _arrays_read_by(getattr(iterable, "iterable", None))
    if kind not in (enumerate, zip, reversed, type(iter(np.empty(0)))):
        return None
    inner = [_arrays_read_by(part) for part in iterable.__reduce__()[1] if type(part) is not int]
    return None if any(found is None for found in inner) else [a for found in inner for a in found or ()]
