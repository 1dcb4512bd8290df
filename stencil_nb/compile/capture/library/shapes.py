"""NumPy's functions that rearrange, join or extend arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import (
    advanced_indexing,
    basic_indexing,
    changing_slices,
    containers,
    masked,
    scalars,
    static_arguments,
    subscripts,
    ufuncs,
)
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Items, Value, as_array, given, is_a, scalar_type
from stencil_nb.compile.errors import Decline, UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.nodes import Access, Axis, Index, Shape, Wrap, dense_strides, identity


def ask(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """NumPy's own answer for stand-in arguments."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        raise WouldRaise(error) from None


def _phantom(array: Array, shape: Sequence[int] | None = None) -> np.ndarray:
    """An array with this layout and no memory, for functions that only make views."""
    strides = aliasing.view_strides(array.access, len(array.shape))
    return np.lib.stride_tricks.as_strided(np.zeros(1, np.int8), shape or array.shape, strides)


def _miniature(b: Builder, array: Array) -> np.ndarray:
    """A tiny array whose axes lie in the same order."""
    shape = tuple(min(length, 2) for length in array.shape)
    order = ufuncs.natural_order(b, array.shape, (array,))
    return np.zeros([shape[axis] for axis in order], np.int8).transpose(np.argsort(order))


def order_of(array: np.ndarray | np.generic) -> list[int]:
    """The axes of a miniature, the outermost in memory first."""
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def axis_view(
    function: Callable[..., np.ndarray], b: Builder, a: Value, *args: Value, **keywords: Value
) -> Value:
    """A function that only permutes, reverses, adds or drops axes. NumPy shows how, on a probe."""
    array = a if changing_slices.is_sliced(a) and function is not np.squeeze else as_array(a)
    numbers = [static_arguments.fixed(b, arg) for arg in args]
    named = {name: static_arguments.fixed(b, arg) for name, arg in keywords.items()}
    shape = [2 if k in masked.counts_of(array) else n for k, n in enumerate(masked.full_of(array).shape)]
    marks = range(1, len(shape) + 1)
    view = ask(
        function, np.lib.stride_tricks.as_strided(np.zeros(1, np.int8), shape, marks), *numbers, **named
    )
    if not isinstance(view, np.ndarray) or 0 in shape:
        raise Decline("this use has no compiled form")
    found = [mark if length > 1 else 0 for mark, length in zip(view.strides, view.shape, strict=True)]
    remake = (lambda parent: function(parent, *numbers, **named), array)
    if min(found, default=0) < 0:
        none = b.guards.constant(None)
        parts = tuple(Items(slice, (none, none, b.guards.constant(-1 if -k in found else 1))) for k in marks)
        array = subscripts.view(b, array, parts, Items(tuple, parts))
    return changing_slices.rearranged(array, [abs(mark) - 1 if mark else None for mark in found], remake)


def transpose_method(b: Builder, a: Value, *axes: Value) -> Value:
    return axis_view(np.transpose, b, a, *(axes if len(axes) < 2 else [Items(tuple, axes)]))


def _unflattened(flat: Array, shape: Shape) -> Array:
    position = Index(
        0, tuple((Axis(k), stride) for k, stride in enumerate(dense_strides(shape, range(len(shape)))))
    )
    return Array(Access(flat.buffer, (position,)), shape)


def _flattened(b: Builder, array: Array) -> Array:
    flat = b.allocate((math.prod(array.shape),), array.dtype)
    b.assign(_unflattened(flat, array.shape), b.access(array))
    return flat


def is_contiguous(array: Array) -> bool:
    return _phantom(array).flags.c_contiguous


def flatten(b: Builder, a: Value) -> Array:
    return _flattened(b, as_array(a))


def ravel(b: Builder, a: Value) -> Array:
    array = as_array(a)
    if not is_contiguous(array):
        return _flattened(b, array)
    return replace(reshape(b, a, b.guards.constant(-1)), origin=(np.ravel, array))


def reshape_method(b: Builder, a: Value, shape: Value, /, *more: Value) -> Array:
    return reshape(b, a, Items(tuple, (shape, *more)) if more else shape)


def reshape(b: Builder, a: Value, shape: Value, /) -> Array:
    array, wanted = as_array(a), static_arguments.fixed(b, shape)
    lengths = ask(np.reshape, np.broadcast_to(np.int8(0), array.shape), wanted).shape
    origin = (np.reshape, array, b.guards.constant(lengths))
    if (indices := _split_axes(array.shape, lengths)) is not None:
        return Array(array.access.substitute(indices), lengths, array.writeable, origin)
    flat = _flattened(b, array)
    result = flat if len(lengths) == 1 else ufuncs.copy(b, _unflattened(flat, lengths))
    try:
        np.reshape(_phantom(array), lengths, copy=False)
    except ValueError:
        return result
    if flat.buffer is not array.buffer:
        ufuncs.as_view_of(b, flat, array, origin)
    return ufuncs.as_view_of(b, result, array, origin)


def _split_axes(old: Shape, new: Shape) -> tuple[Index, ...] | None:
    """The old indices in terms of the new, if each old axis is only split."""
    indices, axis = [], 0
    for length in old:
        index, covered = Index(), 1
        while covered < length and axis < len(new):
            index = index * new[axis] + Index.of(Axis(axis)) * (new[axis] > 1)
            covered, axis = covered * new[axis], axis + 1
        if covered != length:
            return None
        indices.append(index)
    return tuple(indices)


def roll(b: Builder, a: Value, shift: Value, axis: Value | None = None) -> Array:
    array = as_array(a)
    ndim = len(array.shape)
    shifts = static_arguments.several(b, shift)
    if not shifts or not ndim or not all(map(scalars.is_integer, shifts)):
        raise Decline("this use of np.roll has no compiled form")
    if not given(axis) and ndim > 1:
        return ufuncs.copy(b, _unflattened(roll(b, _flattened(b, array), shift), array.shape))
    axes = (
        [static_arguments.axis_number(b, each, ndim) for each in static_arguments.several(b, axis)]
        if given(axis)
        else [0]
    )
    (count,) = ufuncs.broadcast((len(shifts),), (len(axes),))
    source = list(identity(ndim))
    for k in range(count):
        along = axes[k % len(axes)]
        source[along] -= _shift(b, shifts[k % len(shifts)], array.shape[along])
    for along, length in enumerate(array.shape):
        if source[along] != Index.of(Axis(along)) and length:
            source[along] = Index.of(Wrap(source[along], length))
    return ufuncs.copy(
        b,
        Array(array.access.substitute(tuple(source)), array.shape),
        aliasing.like_order(array.access, array.shape),
    )


def _reduced(shift: Any, length: int) -> int:
    return int(shift) % length if length and abs(int(shift)) >= length else int(shift)


def _shift(b: Builder, shift: Value, length: int) -> Index:
    return scalars.linear(
        b,
        b.guards.apply(_reduced, shift, b.guards.constant(length)) if isinstance(shift, HostValue) else shift,
    )


def array_from(b: Builder, value: Value) -> Array:
    """What `np.asarray` gives, in C order where it is made from a sequence."""
    if isinstance(value, Array):
        return value
    if scalar_type(value):
        result = b.allocate((), ufuncs.common_type(value))
        ufuncs.store(b, result, value)
        return result
    if not is_a(value, list, tuple):
        return as_array(value)
    if static_arguments.plain_with_lists(b, value):
        return ufuncs.copy(b, advanced_indexing.table(b, value))
    return _joined(b, _with_new_axis(_operands(b, value), 0), 0, keep_order=False)


def _operands(b: Builder, arrays: Value) -> list[Array]:
    parts = [array_from(b, part) for part in containers.elements(b, arrays)]
    if not parts:
        raise WouldRaise("ValueError")
    return parts


def _with_new_axis(parts: list[Array], axis: int) -> list[Array]:
    if len({part.shape for part in parts}) > 1:
        raise WouldRaise("ValueError")
    axes = list(range(len(parts[0].shape)))
    return [basic_indexing.rearranged(part, [*axes[:axis], None, *axes[axis:]]) for part in parts]


def _joined(b: Builder, parts: list[Array], axis: int, keep_order: bool = True) -> Array:
    if (
        len({(part.shape[:axis], part.shape[axis + 1 :], len(part.shape)) for part in parts}) > 1
        or not parts[0].shape
    ):
        raise WouldRaise("ValueError")
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    order = order_of(np.concatenate([_miniature(b, part) for part in parts], axis)) if keep_order else None
    result, start = b.allocate(shape, ufuncs.common_type(*parts), order), 0
    for part in parts:
        ufuncs.store(b, basic_indexing.sliced(result, axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return result


def concatenate(b: Builder, arrays: Value, /, axis: Value | None = None) -> Array:
    parts = _operands(b, arrays)
    return _joined(
        b, parts, 0 if axis is None else static_arguments.axis_number(b, axis, len(parts[0].shape))
    )


def stack(b: Builder, arrays: Value, axis: Value | None = None) -> Array:
    parts = _operands(b, arrays)
    along = 0 if axis is None else static_arguments.axis_number(b, axis, len(parts[0].shape) + 1)
    return _joined(b, _with_new_axis(parts, along), along)


def _at_least(ndim: int, part: Array) -> Array:
    return basic_indexing.rearranged(part, [*[None] * (ndim - len(part.shape)), *range(len(part.shape))])


def vstack(b: Builder, tup: Value) -> Array:
    return _joined(b, [_at_least(2, part) for part in _operands(b, tup)], 0)


def hstack(b: Builder, tup: Value) -> Array:
    parts = [_at_least(1, part) for part in _operands(b, tup)]
    return _joined(b, parts, int(len(parts[0].shape) > 1))


def dstack(b: Builder, tup: Value) -> Array:
    parts = _operands(b, tup)
    if any(len(part.shape) < 2 for part in parts):
        raise Decline("np.dstack of rows has no compiled form")
    return _joined(b, [p if p.shape[2:] else basic_indexing.rearranged(p, [0, 1, None]) for p in parts], 2)


def take(b: Builder, a: Value, indices: Value, axis: Value) -> Value:
    array = as_array(a)
    table = advanced_indexing.table(b, indices) if is_a(indices, list, tuple) else indices
    if not given(axis) or not (
        scalars.is_integer(table) or (isinstance(table, Array) and table.dtype.kind == "i")
    ):
        raise Decline("this use of np.take has no compiled form")
    ahead = [basic_indexing.everything(b)] * static_arguments.axis_number(b, axis, len(array.shape))
    picked = subscripts.load(b, array, Items(tuple, (*ahead, indices)))
    return ufuncs.copy(b, picked) if isinstance(picked, Array) else picked


def tile(b: Builder, A: Value, reps: Value) -> Array:
    """Only along axes of length one, where it is broadcasting."""
    times = [scalars.fixed_integer(b, count) for count in static_arguments.several(b, reps)]
    array = _at_least(len(times), as_array(A))
    pairs = list(zip([1] * (len(array.shape) - len(times)) + times, array.shape, strict=True))
    if min(times, default=0) < 1 or max(times) == 1 or any(n > 1 and length != 1 for n, length in pairs):
        raise Decline("this use of np.tile has no compiled form")
    result = b.allocate(tuple(n * length for n, length in pairs), array.dtype)
    b.borrowing.add(result.buffer)
    ufuncs.store(b, result, array)
    return result


def column_stack(b: Builder, tup: Value) -> Array:
    parts = [_at_least(1, part) for part in _operands(b, tup)]
    return _joined(
        b, [basic_indexing.rearranged(part, [0, None]) if len(part.shape) == 1 else part for part in parts], 1
    )


def outer(b: Builder, left: Value, right: Value, /) -> Value:
    column, row = (
        side
        if changing_slices.is_sliced(side) and len(side.full.shape) == 1
        else ravel(b, array_from(b, side))
        for side in (left, right)
    )
    return masked.apply(b, np.multiply, changing_slices.rearranged(column, [0, None]), row)


def ufunc_outer(b: Builder, ufunc: Value, left: Value, right: Value, /) -> Value:
    """`np.add.outer` and the like."""
    assert isinstance(ufunc, HostValue)
    if ufunc.value not in ufuncs.UFUNCS or ufunc.value.nin != 2:
        raise Decline(f"np.{ufunc.value.__name__}.outer has no compiled form")
    one, other = (side if changing_slices.is_sliced(side) else array_from(b, side) for side in (left, right))
    axes = [*range(len(masked.full_of(one).shape)), *[None] * len(masked.full_of(other).shape)]
    return masked.apply(b, ufunc.value, changing_slices.rearranged(one, axes), other)


def repeat(b: Builder, a: Value, repeats: Value, axis: Value | None = None) -> Array:
    if not scalars.is_integer(repeats):
        raise UnsupportedArgument("repeats that are not one integer")
    array, times = array_from(b, a), scalars.fixed_integer(b, repeats)
    if times < 0:
        raise WouldRaise("ValueError")
    array = array if given(axis) and array.shape else _flattened(b, array)
    along = static_arguments.axis_number(b, axis, len(array.shape)) if given(axis) else 0
    before, length, after = array.shape[:along], array.shape[along], array.shape[along + 1 :]
    result, axes = b.allocate((*before, length * times, *after), array.dtype), identity(len(array.shape) + 1)
    target = (*axes[:along], axes[along] * times + axes[along + 1], *axes[along + 2 :])
    source = b.access(array).substitute((*axes[: along + 1], *axes[along + 2 :]))
    b.assign(Array(result.access.substitute(target), (*before, length, times, *after)), source)
    return result


def pad(
    b: Builder,
    array: Value,
    pad_width: Value,
    mode: Value | None = None,
    *,
    constant_values: Value | None = None,
) -> Array:
    inner, kind = as_array(array), "constant" if mode is None else static_arguments.fixed(b, mode)
    ndim = len(inner.shape)
    try:
        widths = np.broadcast_to(static_arguments.fixed(b, pad_width), (ndim, 2))
    except ValueError:
        raise Decline("this pad_width has no compiled form") from None
    is_plain = kind == "constant" or (
        constant_values is None and kind in ("edge", "wrap", "reflect", "symmetric")
    )
    if not is_plain or widths.dtype.kind != "i" or widths.min(initial=0) < 0 or 0 in inner.shape or not ndim:
        raise Decline("this use of np.pad has no compiled form")
    shape = tuple(int(length + sum(pair)) for length, pair in zip(inner.shape, widths, strict=True))
    result = b.allocate(shape, inner.dtype, range(ndim)[:: -1 if _phantom(inner).flags.fnc else 1])

    def core(first_axis: int) -> Array:
        """Without the padding of this axis and those after it."""
        view = result
        for axis in range(first_axis, ndim):
            view = basic_indexing.sliced(view, axis, int(widths[axis][0]), inner.shape[axis])
        return view

    ufuncs.store(b, core(0), inner)
    fill = constant_values or b.guards.constant(0)
    if not scalar_type(fill) or (inner.dtype.kind in "iub" and scalar_type(fill) is not int):
        raise Decline("these constant_values have no compiled form")
    for axis, (length, (before, after)) in enumerate(zip(inner.shape, widths.tolist(), strict=True)):
        rows, skip = core(axis + 1), kind == "reflect"
        if kind not in ("constant", "edge") and max(before, after) > length - skip:
            raise Decline("padding that is wider than the array has no compiled form")
        first, last = before, before + length - 1
        sources = {
            "edge": ((first, 0), (last, 0)),
            "wrap": ((last + 1 - before, 1), (first, 1)),
        }.get(kind, ((first + before - 1 + skip, -1), (last - skip, -1)))
        for start, width, (source, step) in zip((0, last + 1), (before, after), sources, strict=True):
            value = b.access(basic_indexing.sliced(rows, axis, source, width, step))
            side = basic_indexing.sliced(rows, axis, start, width)
            if kind == "constant":
                ufuncs.store(b, side, fill)
            else:
                b.assign(side, value)
    return result
