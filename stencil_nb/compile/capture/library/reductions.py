"""Reductions, of a whole array or along axes."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import cast

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.objects import (
    basic_indexing,
    changing_slices,
    masked,
    scalars,
    static_arguments,
    ufuncs,
)
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder, Products
from stencil_nb.compile.capture.state.guards import HostValue, itself
from stencil_nb.compile.capture.state.values import (
    Array,
    CompiledScalar,
    Masked,
    Value,
    as_array,
    describe,
    given,
    is_a,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import slices
from stencil_nb.compile.ir.walk import reindex

_UNROLL, _UNROLL_ON_A_GRID = 9, 27
"""An axis this short counts components, and is reduced inside the expression so that it fuses."""
_PARTIAL_SUMS = 8
_COUNTS_IN_PYTHON = type(np.count_nonzero([1])) is int
"""Before NumPy 2.3."""

Counts = dict[int, CompiledScalar]
"""For each axis of changing length: that length."""


@dataclass(frozen=True)
class _Over:
    """An array and the axes to reduce."""

    array: Array
    axes: list[int]
    keepdims: bool
    selection: Masked | None = None

    @staticmethod
    def of(b: Builder, a: Value, axis: Value | None, keepdims: Value | None) -> "_Over":
        keep = keepdims is not None and bool(scalars.fixed_integer(b, keepdims))
        if isinstance(a, Masked) and a.mask and given(axis) and scalar_type(axis):
            merged = len(a.axes) - 1
            number = static_arguments.axis_number(b, axis, len(a.full.shape) - merged)
            along = number + merged * (number > a.axes[0])
            if number != a.axes[0] and a.full.shape[along] <= _UNROLL_ON_A_GRID and 0 not in a.full.shape:
                return _Over(a.full, [along], keep, a)
        if isinstance(a, Masked) and a.mask and (given(axis) or keep):
            raise Decline("reducing along an axis of an array whose length changes has no compiled form")
        if given(axis) and not (scalar_type(axis) or is_a(axis, tuple)):
            raise Decline(f"{describe(axis)} as the axes of a reduction has no compiled form")
        a = shapes.array_from(b, a) if is_a(a, list, tuple) else a
        array, selection = (a.full, a) if isinstance(a, Masked) else (as_array(a), None)
        return _Over(array, sorted(static_arguments.axis_numbers(b, axis, len(array.shape))), keep, selection)

    @property
    def count(self) -> int:
        return math.prod(self.array.shape[axis] for axis in self.axes)

    @property
    def is_within_rows(self) -> bool:
        """Whether it combines the components of each element that a mask selects."""
        return bool(self.selection and self.selection.mask and self.selection.axes[0] not in self.axes)

    def nonempty_count(self, b: Builder) -> Value:
        if not self.count:
            raise Decline("NumPy warns or raises for an empty array")
        if self.is_within_rows:
            return scalars.size(b, self.count)
        if self.selection and self.selection.mask:
            rows = self.count // math.prod(self.selection.mask.shape)
            count: Value = scalars.binary(
                b, "multiply", masked.count(b, self.selection), scalars.size(b, rows)
            )
        else:
            count = changing_slices.size_of(b, self.selection or self.array, self.axes)
        if isinstance(count, CompiledScalar):
            b.check(ir.cast(count.variable, ir.BOOL), "a selection may be empty")
        return count


def _reduce(b: Builder, op: str, over: _Over, value: ir.Expr) -> Value:
    """Combine `value`, an expression over the array's indices."""
    if over.selection and over.is_within_rows:
        return _within_rows(b, op, over, over.selection, value)
    if over.selection and over.selection.mask:
        with masked.selecting(b, over.selection):
            return _reduce(b, op, replace(over, selection=None), value)
    shape, dtype = over.array.shape, value.dtype
    if dtype.kind == "c" and op != "add":
        raise Decline("this reduction of complex numbers has no compiled form")
    if op == "add" and dtype.kind in "fc":
        b.sums.add(dtype)
    kept = [axis for axis in range(len(shape)) if axis not in over.axes]
    strides = aliasing.view_strides(over.array.access, len(shape))
    order = aliasing.elementwise_order(shape, [strides])
    shown = list(range(len(shape))) if over.keepdims else kept
    counts = masked.counts_of(over.selection or over.array)
    is_innermost = [-1, *over.axes, *(axis for axis in order if shape[axis] > 1)][-1] in over.axes
    if 0 in shape or not over.axes:
        total = value if over.count == 1 and not over.axes else b.neutral(op, dtype)
    elif kept and _counts_components(over) and counts.keys().isdisjoint(over.axes):
        total = _unrolled(op, value, shape, over.axes, kept, is_innermost)
    elif not kept or is_innermost or (order[0] in over.axes and _may_go_by_blocks(b, op, dtype)):
        total = _along_rows(b, op, value, shape, over.axes, kept, counts)
    else:
        total = _row_by_row(b, op, value, shape, over.axes, [axis for axis in order if axis in kept], counts)
    if not shown:
        return ufuncs.native(b, total)
    lengths = tuple(shape[axis] if axis in kept else 1 for axis in shown)
    result = b.allocate(lengths, dtype, [shown.index(axis) for axis in order if axis in shown])
    _assign(
        b,
        basic_indexing.rearranged(result, [shown.index(axis) for axis in kept]),
        total,
        _hints(counts, kept),
    )
    left = {shown.index(axis): count for axis, count in counts.items() if axis in kept}
    if not (over.selection and left):
        return result
    selection = replace(over.selection, axes=tuple(left), counts=tuple(left.values()))
    return masked.with_values(b, selection, result, [shown.index(axis) for axis in order if axis in shown])


def _may_go_by_blocks(b: Builder, op: str, dtype: np.dtype) -> bool:
    """Row by row, ranks would meet for each row. Only a sum of floats needs that, for NumPy's rounding."""
    return not (op == "add" and dtype.kind in "fc") and b.products() is Products.ON_RANKS


def _within_rows(b: Builder, op: str, over: _Over, rows: Masked, value: ir.Expr) -> Masked:
    """In the order that NumPy's own copy of the rows gives, which need not be that of the full array."""
    (along,), shape = over.axes, over.array.shape
    kept = [axis for axis in range(len(shape)) if axis != along]
    if value.dtype.kind == "c" and op != "add":
        raise Decline("this reduction of complex numbers has no compiled form")
    b.sums.update([value.dtype] if op == "add" and value.dtype.kind in "fc" else [])
    shown = list(range(len(shape))) if over.keepdims else kept
    result = b.allocate(tuple(shape[axis] if axis in kept else 1 for axis in shown), value.dtype)
    total = _unrolled(op, value, shape, over.axes, kept, rows.order[-1] == along)
    b.assign(basic_indexing.rearranged(result, [shown.index(axis) for axis in kept]), total)
    selection = replace(rows, axes=tuple(map(shown.index, rows.axes)))
    return masked.with_values(
        b, selection, result, [shown.index(axis) for axis in rows.order if axis in shown]
    )


def _hints(counts: Counts, box: list[int]) -> tuple[ir.Expr, ...]:
    """Which elements count, in a box of these axes of the array."""
    return tuple(masked.is_within(box.index(axis), count) for axis, count in counts.items() if axis in box)


def _assign(b: Builder, target: Array, value: ir.Expr, only: tuple[ir.Expr, ...]) -> None:
    b.assign(target, value)
    if only and 0 not in target.shape:
        b.path.block[-1] = replace(cast(ir.Assign, b.path.block[-1]), only=only)


def _moved(value: ir.Expr, ndim: int, order: list[int], fixed: dict[int, ir.Index] | None = None) -> ir.Expr:
    """With the axes in `order` renumbered from 0, and the others at `fixed` indices."""
    indices = {axis: ir.Index.of(ir.Axis(number)) for number, axis in enumerate(order)} | (fixed or {})
    return reindex(value, tuple(indices[axis] for axis in range(ndim)))


def _counts_components(over: _Over) -> bool:
    """Whether the axes are short, or at least far shorter than the rest."""
    is_on_a_grid = math.prod(over.array.shape) > 2 * over.count**3
    return over.count <= (_UNROLL_ON_A_GRID if is_on_a_grid else _UNROLL)


def _unrolled(
    op: str, value: ir.Expr, shape: ir.Shape, axes: list[int], kept: list[int], is_innermost: bool
) -> ir.Expr:
    """In NumPy's order: one term after another, but along the innermost axis by way of eight partial sums."""

    def combined(*terms: ir.Expr) -> ir.Expr:
        return reduce(lambda total, term: ir.Op(op, (total, term), value.dtype), terms)

    points = np.ndindex(*(shape[axis] for axis in axes))
    terms = [
        _moved(value, len(shape), kept, dict(zip(axes, map(ir.Index, point), strict=True)))
        for point in points
    ]
    if op != "add" or value.dtype.kind != "f":
        return combined(*terms)
    if is_innermost and (whole := len(terms) - len(terms) % _PARTIAL_SUMS):
        parts = [combined(*terms[first:whole:_PARTIAL_SUMS]) for first in range(_PARTIAL_SUMS)]
        while len(parts) > 1:
            parts = list(map(combined, parts[::2], parts[1::2]))
        terms[:whole] = parts
    return combined(*terms, ir.Const(0.0, value.dtype))  # NumPy's sum starts from zero, so is never -0.0.


def _along_rows(
    b: Builder, op: str, value: ir.Expr, shape: ir.Shape, axes: list[int], kept: list[int], counts: Counts
) -> ir.Expr:
    """Floats are added in double precision, so that a float32 sum is at least as good as NumPy's."""
    dtype = value.dtype
    if dtype.kind == "c":
        parts = (ir.Op(name, (value,), np.finfo(dtype).dtype) for name in ("real", "imag"))
        return ir.Op(
            "complex", tuple(_along_rows(b, op, part, shape, axes, kept, counts) for part in parts), dtype
        )
    value = ir.cast(value, ir.FLOAT) if op == "add" and dtype.kind == "f" else value
    result = (
        b.allocate(tuple(shape[axis] for axis in kept), value.dtype).access
        if kept
        else ir.Var(ir.UNNAMED, value.dtype)
    )
    box = tuple(shape[axis] for axis in kept + axes)
    value = _moved(value, len(shape), kept + axes)
    for counted in _hints({axis: counts[axis] for axis in axes if axis in counts}, kept + axes):
        value = ir.Op("where", (counted, value, b.neutral(op, value.dtype)), value.dtype)
    b.emit(ir.Reduce(result, op, value, box, (b.span,), len(kept), _hints(counts, kept + axes)))
    return ir.cast(result, dtype)


def _row_by_row(
    b: Builder, op: str, value: ir.Expr, shape: ir.Shape, axes: list[int], order: list[int], counts: Counts
) -> ir.Expr:
    """Across rows NumPy combines one after another, and so does this."""
    kept = sorted(order)
    total = b.allocate(tuple(shape[axis] for axis in kept), value.dtype, [kept.index(axis) for axis in order])
    only = _hints(counts, kept)
    _assign(b, total, b.neutral(op, value.dtype), only)
    value = slices.where_selected(value, ()) if counts and not only else value
    with contextlib.ExitStack() as loops:
        rows = [
            loops.enter_context(changing_slices.each_of(b, counts[axis]))
            if axis in counts
            else loops.enter_context(b.nest([shape[axis]]))[0]
            for axis in axes
        ]
        term = _moved(value, len(shape), kept, dict(zip(axes, rows, strict=True)))
        _assign(b, total, ir.Op(op, (total.access, term), value.dtype), only)
    return total.access


def over_last_axes(
    b: Builder, op: str, value: ir.Expr, shape: ir.Shape, kept: int, rows: list[int] | None
) -> ir.Expr:
    """Combine along all but the first `kept` axes. Given those in memory order as `rows`, a row at a time."""
    axes = list(range(kept, len(shape)))
    if rows:
        return _row_by_row(b, op, value, shape, axes, rows, {})
    return _along_rows(b, op, value, shape, axes, list(range(kept)), {})


def _inexact(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "fc" else ir.FLOAT


def total(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    return _reduce(b, "add", over, ir.cast(b.access(over.array), np.zeros(0, over.array.dtype).sum().dtype))


def product(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    if over.array.dtype.kind in "fc":
        raise Decline("a product of floats depends on its order")
    return _reduce(
        b, "multiply", over, ir.cast(b.access(over.array), np.zeros(0, over.array.dtype).prod().dtype)
    )


def mean(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    count = over.nonempty_count(b)
    summed = _reduce(b, "add", over, ir.cast(b.access(over.array), _inexact(over.array.dtype)))
    return masked.apply(b, np.divide, summed, count)


def _squared_size(b: Builder, a: Value) -> Value:
    def squared(array: Array) -> Value:
        value = ir.cast(b.access(array), _inexact(array.dtype))
        dtype = np.finfo(value.dtype).dtype
        parts = (
            [ir.Op(name, (value,), dtype) for name in ("real", "imag")] if value.dtype != dtype else [value]
        )
        squares: list[ir.Expr] = [ir.Op("square", (part,), dtype) for part in parts]
        return ufuncs.fresh_result(
            b, reduce(lambda x, y: ir.Op("add", (x, y), dtype), squares), array.shape, (array,)
        )

    return masked.lift(b, squared, a if isinstance(a, Masked) else as_array(a))


def variance(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    centre = mean(b, a, axis, keepdims=b.guards.constant(given(axis)))
    deviations = masked.apply(b, np.subtract, a, centre)
    return mean(b, _squared_size(b, deviations), axis, keepdims=keepdims)


def deviation(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    return masked.apply(b, np.sqrt, variance(b, a, axis, keepdims=keepdims))


def extreme(
    op: str, b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None
) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    if not over.count:
        raise WouldRaise("ValueError")
    over.nonempty_count(b)
    return _reduce(b, op, over, b.access(over.array))


def peak_to_peak(b: Builder, a: Value, axis: Value | None = None) -> Value:
    return masked.apply(b, np.subtract, *(extreme(op, b, a, axis) for op in ("maximum", "minimum")))


def logical(
    op: str, b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None
) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    return _reduce(b, op, over, ir.cast(b.access(over.array), ir.BOOL))


def ufunc_reduce(b: Builder, ufunc: Value, array: Value, axis: Value | None = None) -> Value:
    """`np.maximum.reduce` and the like."""
    assert isinstance(ufunc, HostValue)
    handlers: dict[np.ufunc, Callable[[Builder, Value, Value], Value]] = {
        np.add: total,
        np.maximum: partial(extreme, "maximum"),
        np.minimum: partial(extreme, "minimum"),
        np.logical_or: partial(logical, "bitwise_or"),
        np.logical_and: partial(logical, "bitwise_and"),
    }
    if ufunc.value not in handlers:
        raise Decline(f"np.{ufunc.value.__name__}.reduce has no compiled form")
    return handlers[ufunc.value](b, array, axis or b.guards.constant(0))


def count_nonzero(b: Builder, a: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    over = _Over.of(b, a, axis, keepdims)
    count = _reduce(b, "add", over, ir.cast(ir.cast(b.access(over.array), ir.BOOL), ir.INT))
    if _COUNTS_IN_PYTHON and not given(axis) and isinstance(count, CompiledScalar):
        return scalars.to_int(b, count)
    return count


def norm(
    b: Builder, x: Value, ord: Value | None = None, axis: Value | None = None, keepdims: Value | None = None
) -> Value:
    over = _Over.of(b, x, axis, keepdims)
    known = static_arguments.plain(b, ord) if given(ord) else b.guards.constant(None)
    kind = b.guards.assume(itself, known) if known else ...
    is_vector = len(over.axes) == 1
    is_euclidean = (kind, len(over.axes)) in ((None, 1), (2, 1), (None, 2), ("fro", 2))
    if is_euclidean or (kind is None and not given(axis)):
        return masked.apply(b, np.sqrt, total(b, _squared_size(b, x), axis, keepdims=keepdims))
    if kind in (1, math.inf) and is_vector and over.count and isinstance(x, Array) and x.dtype.kind in "fc":
        sizes = ufuncs.apply(b, np.absolute, (x,))
        return (
            total(b, sizes, axis, keepdims=keepdims)
            if kind == 1
            else extreme("maximum", b, sizes, axis, keepdims=keepdims)
        )
    raise Decline("this norm has no compiled form")


def summed_product(b: Builder, left: Value, right: Value, axis: Value | None = None) -> Value:
    """The products are never stored: a sum across rows is a loop, into which no pass would move them."""
    over = _Over.of(b, masked.apply(b, np.multiply, left, right), axis, None)
    match b.path.block[-2:]:
        case [ir.Allocate(), ir.Assign(target, value)] if target == over.array.access:
            del b.path.block[-2:]
            return _reduce(b, "add", over, value)
    return _reduce(b, "add", over, b.access(over.array))


def vdot(b: Builder, left: Value, right: Value, /) -> Value:
    if as_array(left).shape != as_array(right).shape:
        raise Decline("np.vdot of different shapes has no compiled form")
    is_complex = as_array(left).dtype.kind == "c"
    return summed_product(b, ufuncs.apply(b, np.conjugate, (left,)) if is_complex else left, right)
