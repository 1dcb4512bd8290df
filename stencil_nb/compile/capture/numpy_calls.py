"""NumPy's functions and array methods. A new one is a handler, a row in a table below, and a test.

A handler takes the arguments that it supports under NumPy's own names. A call that does not fit its
signature is left to NumPy.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture import elementwise, indexing, memory, objects, reductions, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import (
    NUMPY_SCALARS,
    SCALARS,
    Array,
    Items,
    Value,
    as_array,
    given,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import (
    BOOL,
    FLOAT,
    Access,
    Axis,
    Index,
    Op,
    Shape,
    Wrap,
    dense_strides,
    identity,
)

Handler = Callable[..., Value]


def ufunc_call(ufunc: np.ufunc, b: Builder, *args: Value, out: Value | None = None) -> Value:
    if len(args) == ufunc.nin + 1 and out is None:
        *operands, out = args
    else:
        operands = list(args)
    if len(operands) != ufunc.nin:
        raise WouldRaise("TypeError")
    if isinstance(out, Items) and out.kind is tuple and len(out.parts) == 1:
        out = out.parts[0]
    return elementwise.apply(b, ufunc, operands, as_array(out) if given(out) else None)


def _dtype(b: Builder, dtype: Value | None, default: np.dtype) -> np.dtype:
    if not given(dtype):
        return default
    known = objects.plain(b, dtype)
    if known is None:
        raise Decline("this dtype has no compiled form")
    return supported(b.tape.assume(np.dtype, known))


def _several(b: Builder, value: Value) -> list[Value]:
    return [value] if scalar_type(value) else objects.elements(b, value)


def _axis(b: Builder, axis: Value, rank: int) -> int:
    number = scalars.fixed_integer(b, axis)
    if not -rank <= number < rank:
        raise WouldRaise("AxisError")
    return number % rank


def _allocate_like(b: Builder, array: Array, dtype: np.dtype) -> Array:
    """NumPy's order "K"."""
    rank = len(array.shape)
    strides = memory.view_strides(array.access, rank)
    moving = [abs(stride) for stride, length in zip(strides, array.shape, strict=True) if length > 1]
    if moving == sorted(moving, reverse=True):
        return b.allocate(array.shape, dtype)
    return b.allocate(array.shape, dtype, sorted(range(rank), key=lambda axis: -abs(strides[axis])))


def _fill(b: Builder, array: Array, value: Value | int | None) -> Array:
    if isinstance(value, int):
        value = b.tape.constant(value)
    elif value is not None and array.dtype.kind in "iu" and scalar_type(value) is not int:
        # np.full casts silently where an assignment would raise.
        kind = elementwise.promotion_type(value)
        b.assign(
            array,
            elementwise.convert(elementwise.element(b, value, array.shape, np.dtype(kind)), array.dtype),
        )
        return array
    if value is not None:
        elementwise.store(b, array, value)
    return array


def _new(fill: Value | int | None, b: Builder, shape: Value, dtype: Value | None = None) -> Array:
    lengths: Shape = tuple(scalars.fixed_integer(b, length) for length in _several(b, shape))
    if any(length < 0 for length in lengths) or any(
        scalar_type(length) is bool for length in _several(b, shape)
    ):
        raise WouldRaise("ValueError")
    return _fill(b, b.allocate(lengths, _dtype(b, dtype, FLOAT)), fill)


def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value | None = None) -> Array:
    if scalar_type(fill_value) is None:
        raise Decline("filling with an array has no compiled form")
    natural = np.dtype(elementwise.promotion_type(fill_value))
    return _new(fill_value, b, shape, b.tape.constant(_dtype(b, dtype, natural)))


def _like(fill: Value | int | None, b: Builder, a: Value, dtype: Value | None = None) -> Array:
    array = as_array(a)
    return _fill(b, _allocate_like(b, array, _dtype(b, dtype, array.dtype)), fill)


def _full_like(b: Builder, a: Value, fill_value: Value, dtype: Value | None = None) -> Array:
    if scalar_type(fill_value) is None:
        raise Decline("filling with an array has no compiled form")
    return _like(fill_value, b, a, dtype)


def _copy_method(b: Builder, a: Array) -> Array:
    return _copy_into(b, b.allocate(a.shape, a.dtype), a)


def _copy(b: Builder, a: Value) -> Array:
    return _astype(b, a, None)


def _astype(b: Builder, a: Value, dtype: Value | None) -> Array:
    array = as_array(a)
    return _copy_into(b, _allocate_like(b, array, _dtype(b, dtype, array.dtype)), array)


def _array(b: Builder, a: Value, /, dtype: Value | None = None) -> Array:
    return _astype(b, a, dtype)


def _asarray(b: Builder, a: Value, dtype: Value | None = None) -> Array:
    array = as_array(a)
    return array if _dtype(b, dtype, array.dtype) == array.dtype else _astype(b, a, dtype)


def _copy_into(b: Builder, target: Array, source: Array) -> Array:
    elementwise.store(b, target, source)
    return target


def _copyto(b: Builder, dst: Value, src: Value) -> Value:
    target, source = as_array(dst), as_array(src)
    if not np.can_cast(source.dtype, target.dtype, "same_kind"):
        raise WouldRaise("TypeError")
    elementwise.store(b, target, source)
    return b.tape.constant(None)


def _fill_method(b: Builder, a: Array, value: Value, /) -> Value:
    if scalar_type(value) is None:
        raise Decline("filling with an array has no compiled form")
    elementwise.store(b, a, value)
    return b.tape.constant(None)


def _scalar_type(kind: type, b: Builder, value: Value, /) -> Value:
    dtype = SCALARS[kind]
    if isinstance(value, Array) or (dtype.kind in "iu" and scalar_type(value) is float):
        raise Decline(f"np.{kind.__name__} of this argument has no compiled form")
    return elementwise.native(b, scalars.expression(b, value, dtype))


def _where(b: Builder, condition: Value, x: Value, y: Value, /) -> Array:
    return elementwise.where(b, condition, x, y)


def _clip(b: Builder, a: Value, a_min: Value, a_max: Value) -> Value:
    limits = [(name, limit) for name, limit in (("maximum", a_min), ("minimum", a_max)) if given(limit)]
    operands = [as_array(a), *(limit for _, limit in limits)]
    dtype, shape = (
        elementwise.common_type(*operands),
        elementwise.broadcast(*map(elementwise.shape_of, operands)),
    )
    if not limits or not shape:
        raise Decline("this use of clip has no compiled form")
    value = elementwise.element(b, a, shape, dtype)
    for name, limit in limits:
        value = Op(name, (value, elementwise.element(b, limit, shape, dtype)), dtype)
    return elementwise.fresh_result(b, value, shape, operands)


def _diff(b: Builder, a: Value, n: Value | None = None, axis: Value | None = None) -> Value:
    array = as_array(a)
    order = 1 if n is None else scalars.fixed_integer(b, n)
    if order == 0:
        return array
    if order < 0 or not array.shape:
        raise WouldRaise("ValueError")
    along = _axis(b, axis or b.tape.constant(-1), len(array.shape))
    for _ in range(order):
        count = max(array.shape[along] - 1, 0)
        sides = [indexing.sliced(array, along, start, count) for start in (1, 0)]
        array = as_array(elementwise.apply(b, np.not_equal if array.dtype == BOOL else np.subtract, sides))
    return array


def _roll(b: Builder, a: Value, shift: Value, axis: Value | None = None) -> Array:
    array = as_array(a)
    rank = len(array.shape)
    shifts = _several(b, shift)
    if not shifts or not rank or not all(map(scalars.is_integer, shifts)):
        raise Decline("this use of np.roll has no compiled form")
    if not given(axis) and rank > 1:
        return _roll_flat(b, array, shift)
    axes = [_axis(b, each, rank) for each in _several(b, axis)] if given(axis) else [0]
    (count,) = elementwise.broadcast((len(shifts),), (len(axes),))
    source = list(identity(rank))
    for k in range(count):
        along = axes[k % len(axes)]
        source[along] -= _shift(b, shifts[k % len(shifts)], array.shape[along])
    for along, length in enumerate(array.shape):
        if source[along] != Index.of(Axis(along)) and length:
            source[along] = Index.of(Wrap(source[along], length))
    result = _allocate_like(b, array, array.dtype)
    b.assign(result, b.access(array).substitute(tuple(source)))
    return result


def _reduced(shift: Any, length: int) -> int:
    return int(shift) % length if length and abs(int(shift)) >= length else int(shift)


def _shift(b: Builder, shift: Value, length: int) -> Index:
    if isinstance(shift, Known):
        shift = b.tape.apply(_reduced, shift, b.tape.constant(length))
    return scalars.linear(b, shift)


def _roll_flat(b: Builder, array: Array, shift: Value) -> Array:
    def unflattened(flat: Array) -> Array:
        strides = dense_strides(array.shape, range(len(array.shape)))
        position = Index(0, tuple((Axis(k), stride) for k, stride in enumerate(strides)))
        return Array(Access(flat.buffer, (position,)), array.shape)

    flat = b.allocate((math.prod(array.shape),), array.dtype)
    _copy_into(b, unflattened(flat), array)
    return _copy_method(b, unflattened(_roll(b, flat, shift)))


def _scaled(ufunc: np.ufunc, b: Builder, x: Value, /) -> Value:
    """A change of unit, by the factor that NumPy uses for this type."""
    dtype = supported(ufunc.resolve_dtypes((elementwise.common_type(x), None))[-1])
    return elementwise.apply(b, np.multiply, (x, b.tape.constant(ufunc(dtype.type(1)))))


def _transpose(b: Builder, a: Value) -> Array:
    return objects.transposed(as_array(a))


def _attribute(name: str, b: Builder, a: Value) -> Value:
    return objects.get_attribute(b, as_array(a), name)


_SHARED: dict[str, Handler] = {
    "sum": reductions.total,
    "mean": reductions.mean,
    "var": reductions.variance,
    "std": reductions.deviation,
    "max": partial(reductions.extreme, "maximum"),
    "min": partial(reductions.extreme, "minimum"),
    "any": partial(reductions.logical, "bitwise_or"),
    "all": partial(reductions.logical, "bitwise_and"),
    "prod": reductions.product,
    "clip": _clip,
    "astype": _astype,
    "transpose": _transpose,
}

METHODS: dict[str, Handler] = _SHARED | {"copy": _copy_method, "fill": _fill_method}

FUNCTIONS: dict[Any, Handler] = {
    **{ufunc: partial(ufunc_call, ufunc) for ufunc in elementwise.UFUNCS},
    **{kind: partial(_scalar_type, kind) for kind in NUMPY_SCALARS},
    **{getattr(np, name): handler for name, handler in _SHARED.items()},
    **{getattr(np, name): partial(_attribute, name) for name in ("shape", "size", "ndim")},
    **{ufunc: partial(_scaled, ufunc) for ufunc in (np.deg2rad, np.rad2deg, np.radians, np.degrees)},
    np.amax: _SHARED["max"],
    np.amin: _SHARED["min"],
    np.count_nonzero: reductions.count_nonzero,
    np.ptp: reductions.peak_to_peak,
    np.linalg.norm: reductions.norm,
    np.empty: partial(_new, None),
    np.zeros: partial(_new, 0),
    np.ones: partial(_new, 1),
    np.full: _full,
    np.empty_like: partial(_like, None),
    np.zeros_like: partial(_like, 0),
    np.ones_like: partial(_like, 1),
    np.full_like: _full_like,
    np.array: _array,
    np.asarray: _asarray,
    np.copy: _copy,
    np.copyto: _copyto,
    np.diff: _diff,
    np.roll: _roll,
    np.where: _where,
}
