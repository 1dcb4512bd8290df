"""NumPy's functions that make, fill, copy and convert arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.objects import masked, oversized, scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    Items,
    Masked,
    Value,
    as_array,
    given,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, Op, Position, Shape, identity


def _dtype(b: Builder, dtype: Value | None, default: np.dtype) -> np.dtype:
    if not given(dtype):
        return default
    known = static_arguments.plain(b, dtype)
    if known is None:
        raise Decline("this dtype has no compiled form")
    return supported(b.guards.assume(np.dtype, known))


def allocate_like(b: Builder, array: Array, dtype: np.dtype) -> Array:
    return b.allocate(array.shape, dtype, aliasing.like_order(array.access, array.shape))


def _fill(b: Builder, array: Array, value: Value | int | None) -> Array:
    """None leaves garbage, as `np.empty` does."""
    b.has_garbage |= value is None
    if isinstance(value, int):
        value = b.guards.constant(value)
    elif value is not None and array.dtype.kind in "iu" and scalar_type(value) is not int:
        # np.full casts silently where an assignment would raise.
        kind = ufuncs.promotion_type(value)
        b.assign(array, ufuncs.convert(ufuncs.element(b, value, array.shape, np.dtype(kind)), array.dtype))
        return array
    if value is not None:
        ufuncs.store(b, array, value)
    return array


def new(fill: Value | int | None, b: Builder, shape: Value, dtype: Value | None = None) -> Array:
    lengths: Shape = tuple(scalars.fixed_integer(b, length) for length in static_arguments.several(b, shape))
    if any(length < 0 for length in lengths) or any(
        scalar_type(length) is bool for length in static_arguments.several(b, shape)
    ):
        raise WouldRaise("ValueError")
    kind = _dtype(b, dtype, FLOAT)

    def compiled() -> Array:
        return _fill(b, b.allocate(lengths, kind), fill)

    if fill not in (0, None):
        return compiled()
    b.has_garbage |= fill is None
    return oversized.new(b, np.empty if fill is None else np.zeros, lengths, kind, compiled)


def eye(
    b: Builder, N: Value, M: Value | None = None, k: Value | None = None, dtype: Value | None = None
) -> Array:
    result, shift = new(0, b, Items(tuple, (N, M if given(M) else N)), dtype), _diagonal_number(b, k)
    corner, (along,) = (max(-shift, 0), max(shift, 0)), identity(1)
    length = max(min(size - start for size, start in zip(result.shape, corner, strict=True)), 0)
    _fill(b, Array(result.access.substitute(tuple(along + start for start in corner)), (length,)), 1)
    return result


def identity_matrix(b: Builder, n: Value, dtype: Value | None = None) -> Array:
    return eye(b, n, dtype=dtype)


def _diagonal_number(b: Builder, k: Value | None) -> int:
    if abs(number := 0 if k is None else scalars.fixed_integer(b, k)) >= 2**31:
        raise Decline("a diagonal this far off has no compiled form")
    return number


def triangle(keeps: str, b: Builder, m: Value, k: Value | None = None) -> Array:
    """`np.triu` and `np.tril`. `keeps` compares an element's diagonal with the one that `k` names."""
    array, (row, column) = as_array(m), identity(2)
    if not array.shape:
        raise WouldRaise("TypeError")
    kept = b.allocate((*array.shape, *array.shape)[-2:], BOOL)
    b.assign(kept, Op(keeps, (Position(column), Position(row + _diagonal_number(b, k))), BOOL))
    return ufuncs.where(b, kept, array, b.guards.constant(array.dtype.type(0)))


def _require_number(fill: Value) -> None:
    if scalar_type(fill) is None:
        raise Decline("filling with an array has no compiled form")


def full(b: Builder, shape: Value, fill_value: Value, dtype: Value | None = None) -> Array:
    _require_number(fill_value)
    natural = np.dtype(ufuncs.promotion_type(fill_value))
    return new(fill_value, b, shape, b.guards.constant(_dtype(b, dtype, natural)))


def like(fill: Value | int | None, b: Builder, a: Value, dtype: Value | None = None) -> Value:
    def filled(value: Value) -> Array:
        array = shapes.array_from(b, value) if scalar_type(value) else as_array(value)
        return _fill(b, allocate_like(b, array, _dtype(b, dtype, array.dtype)), fill)

    return masked.lift(b, filled, a)


def full_like(b: Builder, a: Value, fill_value: Value, dtype: Value | None = None) -> Value:
    _require_number(fill_value)
    return like(fill_value, b, a, dtype)


def fill_method(b: Builder, a: Value, value: Value, /) -> Value:
    _require_number(value)
    if isinstance(a, Masked):
        masked.store(b, a, value)
    else:
        ufuncs.store(b, as_array(a), value)
    return b.guards.constant(None)


def copy(b: Builder, a: Value) -> Value:
    return _copy_as(b, a, None)


def copy_method(b: Builder, a: Value) -> Value:
    result = masked.lift(b, lambda array: ufuncs.copy(b, as_array(array)), a)
    if isinstance(result, Masked):
        return masked.with_values(b, result, result.full, range(len(result.full.shape)))
    return result


def astype(b: Builder, a: Value, dtype: Value, *, copy: Value | None = None) -> Value:
    dtype = dtype if given(dtype) else b.guards.constant(FLOAT)  # Here None does not keep the array's own.
    if copy is not None and not scalars.fixed_integer(b, copy):
        return asarray(b, as_array(a), dtype)
    return _copy_as(b, a, dtype)


def _copy_as(b: Builder, a: Value, dtype: Value | None) -> Value:
    def converted(value: Value) -> Array:
        array = as_array(value)
        result = allocate_like(b, array, _dtype(b, dtype, array.dtype))
        ufuncs.store(b, result, array)
        return result

    return masked.lift(b, converted, a)


def new_array(b: Builder, a: Value, /, dtype: Value | None = None) -> Value:
    if isinstance(a, Array):
        return _copy_as(b, a, dtype)
    array = shapes.array_from(b, a)
    if _dtype(b, dtype, array.dtype) == array.dtype:
        return array
    if _dtype(b, dtype, array.dtype).kind in "iu":
        raise Decline("converting a sequence to integers can raise")
    return _copy_as(b, array, dtype)


def asarray(b: Builder, a: Value, dtype: Value | None = None) -> Value:
    return a if isinstance(a, Array) and _dtype(b, dtype, a.dtype) == a.dtype else new_array(b, a, dtype)


def ascontiguousarray(b: Builder, a: Value) -> Value:
    array = as_array(a)
    if not array.shape:
        raise Decline("this use of np.ascontiguousarray has no compiled form")
    return array if shapes.is_contiguous(array) else ufuncs.copy(b, array)


def to_scalar_type(kind: type, b: Builder, value: Value, /) -> Value:
    dtype = SCALARS[kind]
    if isinstance(value, Array) and value.shape:
        return asarray(b, value, b.guards.constant(dtype))
    if isinstance(value, Array) or (dtype.kind in "iu" and scalar_type(value) is float):
        raise Decline(f"np.{kind.__name__} of this argument has no compiled form")
    return ufuncs.native(b, scalars.expression(b, value, dtype))


def copyto(b: Builder, dst: Value, src: Value) -> Value:
    target = as_array(dst)
    source = ufuncs.common_type(src, target) if scalar_type(src) else as_array(src).dtype
    if not np.can_cast(source, target.dtype, "same_kind"):
        raise Decline("this cast has no compiled form")
    ufuncs.store(b, target, src)
    return b.guards.constant(None)


def tabulated(function: Callable[..., Any], b: Builder, *args: Value, **keywords: Value) -> Array:
    """A table that host numbers decide. NumPy makes it before the launch, and compiled code copies it."""
    positional, named = (
        static_arguments.plain_with_lists(b, Items(tuple, tuple(values)))
        for values in (args, keywords.values())
    )
    if positional is None or named is None:
        raise Decline(f"np.{function.__name__} of computed numbers has no compiled form")
    fixed = (b.guards.constant(thing, literal=False) for thing in (function, tuple(keywords)))
    return ufuncs.copy(
        b, as_array(b.env.admit(b.guards.apply(_call, *fixed, positional, named), function.__name__))
    )


def _call(
    function: Callable[..., Any], names: tuple[str, ...], args: tuple[Any, ...], values: tuple[Any, ...]
) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))
