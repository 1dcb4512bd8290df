"""The abstract values: what an expression evaluates to during capture.

    dt, 2 * dt, np      `HostValue`     a host value, which Python has before compiled code starts
    u[3], n + 1         `CompiledScalar`    a compiled scalar, which only compiled code has
    u, u[1:], u + v     `Array`     a view of a buffer, with a fixed shape
    u[u > 0], u[:n]     `Masked`    an array whose length only a run can tell
    (u, v), 1:n         `Items`     a container or a slice that the region has made, by its parts
    u.sum, lambda: u    `Method`, `Closure`

`Unknown` and `Tagged` describe a variable after paths that disagree on it: see `syntax/joins.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.errors import Decline, UnsupportedArgument
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT, Access, Buffer, Index, Shape, Var

PYTHON_SCALARS = {bool: BOOL, int: INT, float: FLOAT, complex: np.dtype(complex)}
NUMPY_SCALARS = {np.dtype(code).type: np.dtype(code) for code in "?bhilqBHILQfdFD"}
SCALARS: dict[type, np.dtype] = PYTHON_SCALARS | NUMPY_SCALARS

MAX_TABLE = 128
"""The elements of an array of integers that the host may read ahead of a launch. See `tables.py`."""

INT_LIMIT = 2**62
"""Compiled code holds a Python integer only while it is smaller than this."""


@dataclass(frozen=True)
class CompiledScalar:
    """A scalar that compiled code computes."""

    variable: Var
    type: type
    bounds: tuple[int, int] = (-INT_LIMIT, INT_LIMIT)
    """Of a Python integer."""
    linear: Index | None = None
    """Of a Python integer: its value in terms of counters, where that is simple."""
    type_tag: Var | None = None
    """Of a union-typed scalar: the type tag, an index into `UNION_TYPES` within `bounds`."""
    at_least: tuple[Index, ...] = ()
    at_most: tuple[Index, ...] = ()
    """Of a Python integer that has been through `max` or `min`: limits in terms of counters."""


UNION_TYPES = (int, float, np.float64)
"""Types that `max(0, u[i])` or a branch may mix. Arithmetic gives the later of its operands' types."""


def tagged_type(value: CompiledScalar, tag: int) -> type:
    """The type that a union-typed scalar has, once a run has set its tag."""
    if value.type is np.bool:
        return np.bool if UNION_TYPES[tag] is np.float64 else bool
    return UNION_TYPES[tag]


@dataclass(frozen=True, eq=False)
class Array:
    """One ndarray object, as a window on a buffer."""

    access: Access
    shape: Shape
    writeable: bool = True
    origin: HostValue | tuple[Any, ...] | None = None
    """The user's own object, or a function and arguments that make this view. None for a whole buffer."""

    @property
    def buffer(self) -> Buffer:
        return self.access.buffer

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Masked:
    """An array whose length only run time knows: the part of `full` that a mask or slices select."""

    full: Array
    axes: tuple[int, ...]
    """Those of `full` along which it selects."""
    order: tuple[int, ...]
    """The axes of `full` as they would lie in NumPy's memory, the outermost first."""
    origin: tuple[Any, ...]
    counts: tuple[CompiledScalar, ...] = ()
    """Of slices: how many elements count, from the start of each of the `axes`."""
    mask: Array | None = None
    """Or else over the `axes`, which collapse into one."""
    selection: Hashable = None
    """Equal for two masks that are sure to select the same elements."""
    is_view: bool = False


@dataclass(frozen=True, eq=False)
class Closure:
    """A function defined inside the region."""

    definition: ast.FunctionDef | ast.Lambda
    scope: Any
    defaults: dict[str, Value]

    @property
    def can_be_remade(self) -> bool:
        """Whether the host can make it from its text, its defaults and the globals alone."""
        hints = (getattr(node, "annotation", None) for node in ast.walk(self.definition.args))
        is_typed = any(hints) or any(
            getattr(self.definition, name, None) for name in ("returns", "type_params")
        )
        return not (self.scope.is_function or is_typed)


@dataclass(frozen=True, eq=False)
class Items:
    """A tuple, list, slice or range by its parts, or a dict by its pairs.

    A mapping proxy stands for a dict's keys, values or items.
    """

    kind: type
    parts: tuple[Value, ...]


@dataclass(frozen=True)
class Method:
    """An array's method by name, or a Python function bound to its first argument."""

    owner: Value
    function: str | HostValue


@dataclass(eq=False)
class Tagged:
    """The value of a variable that only run time can tell: `options[tag - 1]`, or unchanged at tag 0."""

    tag: Var
    options: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Unknown:
    """What a location holds after paths that disagree on it meet at `join`."""

    join: Hashable


Value = HostValue | CompiledScalar | Array | Masked | Items | Method | Closure | Unknown


def parts_of(value: Value) -> Sequence[Value]:
    """The values that this one is made from, such as a container's items, or a view's array and key."""
    match value:
        case Array(origin=(_, *parts)) | Masked(origin=(_, *parts)) | Items(parts=parts):
            return parts
        case Method(owner):
            return (owner,)
        case Closure(defaults=defaults):
            return list(defaults.values())
    return ()


def is_within(part: Value, value: Value) -> bool:
    """Whether it is the value, or one of those that the value is made from, at any depth."""
    return part == value or any(is_within(part, inner) for inner in parts_of(value))


def scalar_type(value: Value) -> type | None:
    """The Python or NumPy type of a scalar that can be compiled, or None."""
    if isinstance(value, CompiledScalar):
        return value.type
    return type(value.value) if isinstance(value, HostValue) and type(value.value) in SCALARS else None


def is_none(value: Value) -> bool:
    return isinstance(value, HostValue) and value.value is None


def given(argument: Value | None) -> TypeGuard[Value]:
    return argument is not None and not is_none(argument)


def as_array(value: Value) -> Array:
    if not isinstance(value, Array):
        remedy = "Convert it beforehand: with .tocsr() if it is a sparse matrix, or else with np.asarray."
        raise UnsupportedArgument(f"{describe(value)}, not an array", remedy)
    return value


def supported(dtype: np.dtype) -> np.dtype:
    if dtype.type not in NUMPY_SCALARS or not dtype.isnative:
        raise Decline(f"{dtype} has no compiled form")
    return dtype


def describe(value: Value) -> str:
    match value:
        case HostValue():
            return f"a value of type {type(value.value).__name__}"
        case CompiledScalar(type=kind):
            return f"a computed {kind.__name__}"
        case Items(kind):
            return f"a {kind.__name__}"
        case Array():
            return "an array"
        case Masked():
            return "an array whose length changes"
    return "a function"


def symbols_of(value: CompiledScalar) -> tuple[Var, ...]:
    """The variable that holds a scalar and, if the scalar is union-typed, its type tag."""
    return (value.variable, value.type_tag) if value.type_tag else (value.variable,)


def is_union(value: Value) -> TypeGuard[CompiledScalar]:
    return isinstance(value, CompiledScalar) and value.type_tag is not None


def is_a(value: Value, *kinds: type) -> bool:
    """Whether it is a container of one of these types, made inside the region or outside."""
    if isinstance(value, Items):
        return value.kind in kinds
    return isinstance(value, HostValue) and type(value.value) in kinds
