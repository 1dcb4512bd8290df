"""Whole arrays that the guards read: a filter's kernel, or a sparse matrix.

As with `tables.py`, the region must not write them. A small temporary counts too, if plain arithmetic has
made it from such arrays and from host numbers. The host then repeats that arithmetic:

    ndimage.convolve(u, np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]) / dx**2)         has five terms, not nine
"""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import ownership
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.ir import nodes as ir

DOWNLOAD: contextvars.ContextVar[Callable[[np.ndarray], None]] = contextvars.ContextVar("download")
"""While guards run, and a device may hold newer contents than the host: what brings those back."""
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "square", "not_equal", "greater")
"""These are rounded alike everywhere."""
_MOST_ELEMENTS = 1024


def on_the_host(array: np.ndarray) -> np.ndarray:
    if download := DOWNLOAD.get(None):
        download(array)
    return array


def is_steady(b: Builder, buffer: ir.Buffer) -> bool:
    """Whether it is an input that nothing writes. Capture starts again if the region turns out to."""
    members = [known for known, _ in b.env.arrays_on(buffer)]
    if not members or b.stores[buffer] or b.has_no_host:
        return False
    for known in members:
        is_changed = id(known.value) in b.env.facts.changed_tables
        if (
            is_changed
            or type(known.value) is not np.ndarray
            or not b.guards.assume(ownership.is_private, known)
        ):
            return False
    b.tables.add(buffer)
    return True


def of(b: Builder, array: Array) -> HostValue | None:
    """A small array's contents, if the host can know them before the launch."""
    return _computed(b, b.access(array), array.shape)


def _bytes_of(array: np.ndarray) -> bytes:
    return on_the_host(array).tobytes()


def _computed(b: Builder, value: ir.Expr, shape: ir.Shape) -> HostValue | None:
    """The value over a box, or a number that stands for it."""
    if isinstance(value, ir.Access):
        return _elements(b, value, shape)
    if isinstance(value, ir.Const):
        return b.guards.constant(value.dtype.type(value.value), literal=False)
    if isinstance(value, ir.Var):
        return next(
            (HostValue(b.guards, entry) for entry, each in b.parameters.items() if each is value), None
        )
    if not isinstance(value, ir.Op) or value.name not in ("cast", *_ARITHMETIC) or value.dtype.kind == "c":
        return None
    operands = [known for argument in value.args if (known := _computed(b, argument, shape))]
    if len(operands) < len(value.args):
        return None
    if value.name == "cast":
        return b.guards.apply(_as_type, *operands, b.guards.constant(value.dtype))
    return b.guards.apply(getattr(np, value.name), *operands)


def _as_type(values: Any, dtype: np.dtype) -> Any:
    return values.astype(dtype)


def _elements(b: Builder, access: ir.Access, shape: ir.Shape) -> HostValue | None:
    buffer, constant = access.buffer, b.guards.constant
    if buffer.size > _MOST_ELEMENTS or not all(isinstance(atom, ir.Axis) for atom in access.atoms()):
        return None
    everything = whole(buffer).access, buffer.shape
    known = next((own for own, a in b.env.arrays_on(buffer) if (a.access, a.shape) == everything), None)
    if known and is_steady(b, buffer):
        b.guards.apply(_bytes_of, known)  # By this the host also sees another thread's change.
    elif buffer in b.formulas and b.stores[buffer] == 1 and b.env.facts.folds_temporaries:
        if not (known := _computed(b, b.formulas[buffer], buffer.shape)):
            return None
        b.tables.add(buffer)
        if np.shape(known.value) != buffer.shape:
            known = b.guards.apply(np.full, constant(buffer.shape), known)
    else:
        return None
    if (access, shape) == everything:
        return known
    grid, zeros = np.indices(shape), np.zeros(shape, int)
    key = tuple(
        sum((grid[axis] * index.slope(axis) for axis in range(len(shape))), zeros + index.offset)
        for index in access.indices
    )
    return b.guards.apply(_picked, known, constant(key, literal=False))


def _picked(values: Any, key: tuple[np.ndarray, ...]) -> Any:
    return values[key]
