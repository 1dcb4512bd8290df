"""Running totals and counts: `cumsum`, `cumprod`, a ufunc's `accumulate`, and `bincount`.

NumPy takes their elements strictly in order, and so do these loops, so the results are equal to the last bit.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.library.host_calls.emit import emit_call, miniature
from stencil_nb.compile.capture.objects import scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder, Products
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, as_array, given, supported
from stencil_nb.compile.errors import Decline, UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.routines import Routine

_ACCUMULATING = (
    *(np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)
_SHORT = 8
"""Rows of no more elements than this share cache lines, and are better taken all at once."""
_LONG, _WORK = 4096, 60
"""The elements that are worth a call to NumPy, and its work for each."""


def cumulative(
    ufunc: np.ufunc, b: Builder, a: Value, axis: Value | None = None, dtype: Value | None = None
) -> Array:
    """`cumsum` or `cumprod`."""
    array = as_array(a)
    if not given(axis) and len(array.shape) != 1:
        array = shapes.flatten(b, array)
    return _accumulated(ufunc, b, array, axis if given(axis) else None, dtype)


def accumulate(
    b: Builder, ufunc: Value, array: Value, axis: Value | None = None, dtype: Value | None = None
) -> Array:
    assert isinstance(ufunc, HostValue)
    if ufunc.value not in _ACCUMULATING:
        raise Decline(f"np.{ufunc.value.__name__}.accumulate has no compiled form")
    return _accumulated(ufunc.value, b, as_array(array), axis, dtype)


def _accumulated(ufunc: np.ufunc, b: Builder, array: Array, axis: Value | None, dtype: Value | None) -> Array:
    if not array.shape or 0 in array.shape:
        raise UnsupportedArgument("an array that is empty, or has no axes")
    along = static_arguments.axis_number(b, axis, len(array.shape)) if axis else 0
    wanted = static_arguments.fixed(b, dtype) if given(dtype) else None
    if not np.can_cast(array.dtype, shapes.ask(np.dtype, wanted or array.dtype), "same_kind"):
        raise UnsupportedArgument("a dtype of a lower kind")
    kind = supported(shapes.ask(ufunc.accumulate, np.zeros(2, array.dtype), dtype=wanted).dtype)
    if kind.kind == "c" and ufunc not in (np.add, np.subtract, np.multiply):
        raise UnsupportedArgument("complex numbers")
    order = ufuncs.natural_order(b, array.shape, (array,))
    if _is_better_called(b, array):
        function = partial(ufunc.accumulate, axis=along, dtype=kind)
        routine = Routine(f"np.{ufunc.__name__}.accumulate", function, _WORK * math.prod(array.shape))
        sample = function(miniature(array, [2] * len(array.shape)))
        return emit_call(b, routine, [array], array.shape, sample, may_fail=False)
    result = b.allocate(array.shape, kind, order)
    innermost = [k for k in order if array.shape[k] > 1][-1:]
    is_along_rows = innermost == [along] and array.shape[along] > _SHORT and not b.env.on_device
    if array.shape[along] > 1 and (is_along_rows or len(array.shape) == 1):
        _row_by_row(ufunc, b, array, result, along)
    else:
        _plane_by_plane(ufunc, b, array, result, along)
    return result


def _is_better_called(b: Builder, array: Array) -> bool:
    """XLA takes about twenty times as long as NumPy does for each turn of a scalar loop."""
    if math.prod(array.shape) < _LONG or b.has_no_host or b.env.on_device or b.env.sharded:
        return False
    return b.products() is Products.COMPILED


def _at(b: Builder, array: Array, others: Sequence[ir.Index], along: int, position: ir.Index) -> ir.Access:
    return b.access(array).substitute((*others[:along], position, *others[along:]))


def _plane_by_plane(ufunc: np.ufunc, b: Builder, array: Array, result: Array, along: int) -> None:
    plane = array.shape[:along] + array.shape[along + 1 :]
    source, target = (partial(_at, b, each, ir.identity(len(plane)), along) for each in (array, result))
    b.assign(Array(target(ir.Index()), plane), ufuncs.convert(source(ir.Index()), result.dtype))
    if array.shape[along] > 1:
        with b.nest([array.shape[along] - 1]) as (step,):
            operands = target(step), ufuncs.convert(source(step + 1), result.dtype)
            b.assign(Array(target(step + 1), plane), ir.Op(ufunc.__name__, operands, result.dtype))


def _row_by_row(ufunc: np.ufunc, b: Builder, array: Array, result: Array, along: int) -> None:
    """The total stays in a register. Through memory, each addition would wait for a store and a load."""
    dtype, so_far = result.dtype, ir.Var("total", result.dtype)
    with b.nest(array.shape[:along] + array.shape[along + 1 :]) as row:
        source, target = (partial(_at, b, each, row, along) for each in (array, result))
        first = b.let(ufuncs.convert(source(ir.Index()), dtype), "total")
        b.assign(Array(target(ir.Index()), ()), first)
        with b.nest([array.shape[along] - 1]) as (step,):
            total = b.let(
                ir.Op(ufunc.__name__, (so_far, ufuncs.convert(source(step + 1), dtype)), dtype), "total"
            )
            b.assign(Array(target(step + 1), ()), total)
        loop = b.path.block[-1]
        assert isinstance(loop, ir.Loop)
        b.path.block[-1] = replace(loop, carries=(ir.Carry(so_far, first, total),))
    if dtype.kind in "fc":  # Integers in an array wrap round with no warning.
        b.numpy_scalars.add(total)


def _counted(length: int, bins: np.ndarray, amounts: np.ndarray | None = None) -> np.ndarray:
    """A device goes on past a check that has failed, and the result is then thrown away."""
    return np.bincount(bins.astype(np.intp, copy=False).clip(0, length - 1), amounts, length)


def bincount(b: Builder, x: Value, /, weights: Value | None = None, minlength: Value | None = None) -> Array:
    """The result has to be `minlength` long. NumPy runs any iteration in which an index makes it longer."""
    bins = as_array(x)
    length = scalars.fixed_integer(b, minlength) if minlength else 0
    if length < 1:
        raise UnsupportedArgument("no minlength, so that the data decides the length of its result")
    if len(bins.shape) != 1 or not np.can_cast(bins.dtype, ir.INT):
        raise WouldRaise("ValueError" if len(bins.shape) != 1 else "TypeError")
    if bins.dtype == ir.BOOL or 0 in bins.shape:
        raise UnsupportedArgument("booleans, or an empty array")
    amounts = as_array(weights) if given(weights) else None
    if amounts and (amounts.shape != bins.shape or amounts.dtype.kind == "c"):
        raise WouldRaise("ValueError" if amounts.shape != bins.shape else "TypeError")

    index, end = ir.cast(b.access(bins), ir.INT), b.scalar(scalars.size(b, length), ir.INT)
    limits = (
        ir.Op("greater_equal", (index, ir.Const(0, ir.INT)), ir.BOOL),
        ir.Op("less", (index, end), ir.BOOL),
    )
    inside = b.reduce("bitwise_and", ir.Op("bitwise_and", limits, ir.BOOL), bins.shape, "in_range")
    b.check(inside, "an index of bincount is negative, or not below minlength")

    dtype = ir.FLOAT if amounts else ir.INT
    if _is_better_called(b, bins):
        routine = Routine("np.bincount", partial(_counted, length), _WORK * bins.shape[0])
        arrays = [bins, amounts] if amounts else [bins]
        return emit_call(b, routine, arrays, (length,), np.zeros(2, dtype), may_fail=False)
    result = b.allocate((length,), dtype)
    b.silent.add(result.buffer)
    b.assign(result, b.neutral("add", result.dtype))
    with b.nest(bins.shape) as place:
        chosen = ir.Index.of(ir.Lookup(b.access(bins).substitute(place), length))
        count = result.access.substitute((chosen,))
        term = ir.cast(b.access(amounts).substitute(place), ir.FLOAT) if amounts else ir.Const(1, ir.INT)
        b.assign(Array(count, ()), ir.Op("add", (count, term), result.dtype))
    return result
