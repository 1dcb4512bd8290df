"""How arrays and numbers enter a graph."""

import sys
import weakref
from typing import Any

import numpy as np

from stencil_nb.lazy.graph import Handle, Kind, Node, Type, joined, leaf

_PYTHON_NUMBERS = {kind: leaf(Kind.GIVEN, Type((), np.dtype(kind), kind)) for kind in (int, float)}

_snapshots: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
"""By where they were taken, so that a loop which names one NumPy array holds one copy of it."""


def numeric(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufc":
        raise TypeError(f"a lazy array holds booleans or numbers, not {dtype}")
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")  # In native byte order, and under one name.


def given(data: Any, dtype: Any = None, copy: bool = True) -> Node:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(data, masked.MaskedArray):
        raise TypeError("a lazy array has no mask: fill the masked array first")
    plain = np.asarray(data, dtype)
    dtype = numeric(plain.dtype)
    if not plain.shape:
        return Node(leaf(Kind.GIVEN, Type((), dtype)), (), dtype.type(plain))
    held = np.array(plain, dtype, order="C") if copy else np.asarray(plain, dtype).view()
    held.flags.writeable = False
    return Node(leaf(Kind.GIVEN, Type(held.shape, dtype), not held.flags.c_contiguous), (), held)


def holds_lazy(value: Any) -> bool:
    """Whether it is a lazy array, or a list with one at any depth."""
    return isinstance(value, Handle) or (isinstance(value, list | tuple) and any(map(holds_lazy, value)))


def as_node(value: Any) -> Node:
    if isinstance(value, Handle):
        return value._node
    if isinstance(value, Node):
        return value
    if holds_lazy(value):
        rows = [as_node(row) for row in value]
        return joined("stack", rows, 0, (len(rows), *rows[0].shape), len({row.shape for row in rows}) == 1)
    if type(value) is not np.ndarray:
        return given(value)
    place = value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    node = _snapshots.get(place)
    if node is None or node.value.tobytes() != value.tobytes():
        node = _snapshots[place] = given(value)
    return node


def as_operand(value: Any) -> Node:
    """As `as_node`, but a Python integer or float stays one."""
    if isinstance(value, Handle):
        return value._node
    operation = _PYTHON_NUMBERS.get(type(value))
    return Node(operation, (), value) if operation else as_node(value)


def as_stored(dtype: np.dtype, value: Any) -> Node:
    """A value that is about to be stored. Python numbers are converted now, so that they fail now."""
    is_python = type(value) in (int, float, complex, list, tuple) and not holds_lazy(value)
    return given(value, dtype) if is_python else as_node(value)
