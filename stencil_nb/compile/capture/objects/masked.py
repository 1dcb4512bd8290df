"""Masked arrays: those whose length only a run can tell, such as `u[mask]` and `u[:i]`.

Every shape in the IR is fixed. So a `Masked` value is an array at its greatest length, with a *selection*
that says which elements count: a mask, or a count for each sliced axis. Work is done on every element, and
the selection is applied only where a value is stored or reduced (predication):

    u[mask] *= 2           ->      u = where(mask, u * 2, u)
    total = u[:i].sum()    ->      total = sum(where(index < i, u, 0))

Compiled arithmetic cannot raise, so the surplus elements do no harm. Each statement has its selection as a
hint, `only`, by which `passes/shorten.py` bounds the surplus. Two operands must select alike, and a `Check`
sees to that where capture cannot tell. Only a value that outlives the region is ever packed, by the host.

This has nothing to do with `np.ma`.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import basic_indexing, scalars, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import (
    Array,
    CompiledScalar,
    Items,
    Masked,
    Value,
    as_array,
    is_none,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir

_COMPONENTS = 32
"""NumPy reads all of a mask too, so rows up to this long cost only a fixed factor more."""


def has_changing_length(b: Builder, part: Value) -> bool:
    if not (isinstance(part, Items) and part.kind is slice):
        return False
    return (
        any(isinstance(bound, CompiledScalar) for bound in part.parts)
        and basic_indexing.fixed_width(b, part) is None
    )


def _widened(
    b: Builder, array: Array, parts: Sequence[Value], widths: dict[int, int]
) -> tuple[Array, tuple[int, ...]]:
    """The view with so many whole axes instead of these parts, and where in it those axes lie."""
    plain: list[Value] = []
    axes: list[int] = []
    for position, part in enumerate(parts):
        first = sum(not scalars.is_integer(each) for each in plain)
        axes += range(first, first + widths.get(position, 0))
        plain += [basic_indexing.everything(b)] * widths[position] if position in widths else [part]
    return basic_indexing.view_of(b, array, plain), tuple(axes)


def masked(b: Builder, array: Array, parts: Sequence[Value]) -> Masked:
    """`array[parts]` for one mask, as a view. Reading it takes a `copied` one."""
    position = next(k for k, part in enumerate(parts) if basic_indexing.is_mask(part))
    mask = as_array(parts[position])
    others = [*parts[:position], *parts[position + 1 :]]
    picked = [k for k, part in enumerate(parts) if k == position or scalars.is_integer(part)]
    if (
        not mask.shape
        or any(isinstance(part, Array) for part in others)
        or picked[-1] - picked[0] >= len(picked)
    ):
        raise Decline("this combination of a mask with other indices has no compiled form")
    view, axes = _widened(b, array, parts, {position: len(mask.shape)})
    if tuple(view.shape[axis] for axis in axes) != mask.shape:
        raise WouldRaise("IndexError")
    order = (*axes, *(axis for axis in aliasing.like_order(view.access, view.shape) if axis not in axes))
    selection = b.access(mask), mask.shape, b.stamp(mask.buffer)
    b.has_masks = True
    return Masked(view, axes, order, (), mask=ufuncs.copy(b, mask), selection=selection)


def sliced(b: Builder, array: Array, parts: Sequence[Value], key: Value) -> Masked:
    """`array[parts]` for slices whose lengths change. The view starts with them, and wraps round."""
    changing = {k: p for k, p in enumerate(parts) if isinstance(p, Items) and has_changing_length(b, p)}
    view, axes = _widened(b, array, parts, dict.fromkeys(changing, 1))
    indices, shape, counts = list(ir.identity(len(view.shape))), list(view.shape), []
    for axis, part in zip(axes, changing.values(), strict=True):
        length, step = view.shape[axis], basic_indexing.step_of(b, part)
        if not length:
            raise Decline("slicing an empty axis has no compiled form")
        start, count = _start_and_count(b, part, length, step)
        indices[axis] *= step
        if step < 0 or not is_none(part.parts[0]):
            indices[axis] = ir.Index.of(ir.Wrap(ir.Index.of(start) + indices[axis], length))
        shape[axis] = len(range(0, basic_indexing.greatest_width(b, part, length), abs(step)))
        counts.append(CompiledScalar(count, int, (0, 2**48)))
    full = Array(view.access.substitute(tuple(indices)), tuple(shape), array.writeable, ())
    order = tuple(aliasing.like_order(full.access, full.shape))
    b.has_masks = True
    return Masked(full, axes, order, (operator.getitem, array, key), tuple(counts), is_view=True)


def _start_and_count(b: Builder, part: Items, length: int, step: int) -> tuple[ir.Var, ir.Var]:
    """Python's rules for a slice, at run time."""

    def op(name: str, left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
        right = ir.Const(right, ir.INT) if isinstance(right, int) else right
        return ir.Op(name, (left, right), ir.BOOL if name == "less" else ir.INT)

    size = b.scalar(scalars.size(b, length), ir.INT)
    lowest, highest = (
        (ir.Const(0, ir.INT), size) if step > 0 else (ir.Const(-1, ir.INT), op("subtract", size, 1))
    )

    def clipped(bound: Value, default: ir.Expr) -> ir.Expr:
        if is_none(bound):
            return default
        if not scalars.is_integer(bound):
            raise WouldRaise("TypeError")
        raw = scalars.expression(b, bound, ir.INT)
        return ir.Op(
            "where",
            (op("less", raw, 0), op("maximum", op("add", raw, size), lowest), op("minimum", raw, highest)),
            ir.INT,
        )

    ends = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = (
        b.let(clipped(bound, end), name)
        for bound, end, name in zip(part.parts, ends, ("first", "end"), strict=False)
    )
    distance = op("subtract", *((stop, start) if step > 0 else (start, stop)))
    return start, b.let(
        op("maximum", op("floor_divide", op("add", distance, abs(step) - 1), abs(step)), 0), "count"
    )


def with_values(b: Builder, like: Masked, full: Array, order: Sequence[int]) -> Masked:
    """A new array that has `like`'s selection."""
    none = b.guards.constant(None)
    parts: list[Value] = [basic_indexing.everything(b)] * (like.axes[-1] + 1)
    for axis, count in zip(like.axes, like.counts, strict=False):
        parts[axis] = Items(slice, (none, count, none))
    laid_out = list(order)
    if like.mask:
        first, merged = like.axes[0], len(like.axes) - 1
        parts[first:] = [like.mask]
        longest = max(like.axes, key=lambda axis: full.shape[axis])
        kept = (axis for axis in order if axis == longest or axis not in like.axes)
        laid_out = [axis if axis < first else max(axis - merged, first) for axis in kept]
    origin = partial(_packed, laid_out), full, Items(tuple, tuple(parts))
    return replace(like, full=full, order=tuple(order), origin=origin, is_view=False)


def _packed(order: list[int], full: np.ndarray, key: Any) -> np.ndarray:
    picked = full[key]
    packed: np.ndarray = picked.transpose(order).copy()
    return (
        packed if order == sorted(order) else packed.transpose([*map(order.index, sorted(order))]).copy("K")
    )


def copied(b: Builder, view: Masked) -> Masked:
    with selecting(b, view):
        return with_values(b, view, ufuncs.copy(b, view.full), view.order)


def _conditions(b: Builder, selection: Masked, shape: ir.Shape) -> tuple[ir.Expr, ...]:
    """Which elements of a box count. Broadcasting may have put axes in front."""
    axes = [ir.Index.of(ir.Axis(axis + len(shape) - len(selection.full.shape))) for axis in selection.axes]
    if selection.mask:
        return (b.access(selection.mask).substitute(tuple(axes)),)
    pairs = zip(axes, selection.counts, strict=True)
    return tuple(ir.Op("less", (ir.Position(axis), count.variable), ir.BOOL) for axis, count in pairs)


def _all(conditions: Sequence[ir.Expr]) -> ir.Expr:
    return reduce(lambda one, other: ir.Op("bitwise_and", (one, other), ir.BOOL), conditions)


def _hints(b: Builder, selection: Masked, shape: ir.Shape) -> tuple[ir.Expr, ...]:
    is_thin = selection.mask and math.prod(shape) <= _COMPONENTS * math.prod(selection.mask.shape)
    return () if is_thin else _conditions(b, selection, shape)


@contextlib.contextmanager
def selecting(b: Builder, selection: Masked) -> Iterator[None]:
    """What is emitted meanwhile on the full array is wanted only for the selected elements."""
    block, lengths = b.path.block, [selection.full.shape[axis] for axis in selection.axes]
    start = len(block)
    yield
    for position, statement in enumerate(block[start:], start):
        if not isinstance(statement, ir.Assign | ir.Reduce):
            continue
        shape, lead = statement.shape, len(statement.shape) - len(selection.full.shape)
        if lead + selection.axes[0] < 0 or [shape[lead + axis] for axis in selection.axes] != lengths:
            continue
        if isinstance(statement, ir.Reduce):
            dtype = statement.value.dtype
            nothing = b.neutral(statement.op, dtype)
            value = ir.Op("where", (_all(_conditions(b, selection, shape)), statement.value, nothing), dtype)
            statement = replace(statement, value=value)
        block[position] = replace(statement, only=_hints(b, selection, shape))


def hint(b: Builder, selection: Masked, result: Array) -> None:
    """Say that the last statement, which fills `result`, is wanted only for the selected rows."""
    last = b.path.block[-1]
    if isinstance(last, ir.Assign) and last.target == result.access:
        b.path.block[-1] = replace(last, only=_hints(b, replace(selection, full=result), result.shape))


def count(b: Builder, selection: Masked) -> CompiledScalar:
    if selection.mask is None:
        return reduce(lambda one, other: scalars.binary(b, "multiply", one, other), selection.counts)
    if 0 in selection.mask.shape:
        raise Decline("an empty mask has no compiled form")
    total = b.reduce("add", ir.cast(b.access(selection.mask), ir.INT), selection.mask.shape, "count")
    return CompiledScalar(total, int, (0, 2**48))


def _from_the_end(selection: Masked) -> list[int]:
    return [axis - len(selection.full.shape) for axis in selection.axes]


def _aligned(b: Builder, operands: Sequence[Value]) -> tuple[Masked, list[Value]]:
    """The first masked operand, and all operands at one full length."""
    first, *others = selections = [operand for operand in operands if isinstance(operand, Masked)]
    ends = _from_the_end(first)
    for other in others:
        if (_from_the_end(other), not other.mask) != (ends, not first.mask) or (
            first.mask and other.axes != first.axes
        ):
            raise Decline("arrays of different changing lengths have no compiled form")
        if (other.selection, other.counts) != (first.selection, first.counts):
            b.check(_select_alike(b, first, other), "two selections may differ")
    for operand in operands:
        if isinstance(operand, Array):
            ahead = operand.shape[: max(len(operand.shape) + ends[-1] + 1, 0)]
            meeting = ahead if first.mask else [operand.shape[k] for k in ends if -k <= len(operand.shape)]
            if (first.mask and len(ahead) > first.axes[0] + 1) or math.prod(meeting) != 1:
                raise Decline("an array of fixed length meets one whose length changes")

    def full(operand: Value) -> Value:
        if not isinstance(operand, Masked):
            return operand
        array = operand.full
        for axis, end in zip(operand.axes, ends, strict=True):
            if (longest := min(selection.full.shape[end] for selection in selections)) < array.shape[axis]:
                array = replace(basic_indexing.sliced(array, axis, 0, longest), writeable=array.writeable)
        return array

    return replace(first, full=as_array(full(first))), [full(operand) for operand in operands]


def _select_alike(b: Builder, one: Masked, other: Masked) -> ir.Expr:
    if not (one.mask and other.mask):
        pairs = zip(one.counts, other.counts, strict=True)
        return _all([ir.Op("equal", (left.variable, right.variable), ir.BOOL) for left, right in pairs])
    if one.mask.shape != other.mask.shape or 0 in one.mask.shape:
        raise Decline("masks of different shapes have no compiled form")
    alike = ir.Op("equal", (b.access(one.mask), b.access(other.mask)), ir.BOOL)
    return b.reduce("bitwise_and", alike, one.mask.shape, "same_mask")


def _numpys_order(shape: ir.Shape, operands: Sequence[Value]) -> list[int]:
    """How NumPy lays out an elementwise result of these operands."""
    found = []
    for operand in operands:
        if isinstance(operand, Masked):
            lengths, strides = operand.full.shape, ir.dense_strides(operand.full.shape, operand.order)
        elif isinstance(operand, Array):
            lengths, strides = operand.shape, aliasing.view_strides(operand.access, len(operand.shape))
        else:
            continue
        moving = (stride * (length > 1) for length, stride in zip(lengths, strides, strict=True))
        found.append((*[0] * (len(shape) - len(lengths)), *moving))
    return aliasing.elementwise_order(shape, found)


def lift(b: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply an elementwise function, whether or not some operands are masked arrays."""
    if not any(isinstance(operand, Masked) for operand in operands):
        return function(*operands)
    first, plain = _aligned(b, operands)
    with selecting(b, first):
        full = as_array(function(*plain))
    axes = tuple(len(full.shape) + end for end in _from_the_end(first))
    return with_values(b, replace(first, axes=axes), full, _numpys_order(full.shape, operands))


def store(b: Builder, target: Masked, value: Value) -> None:
    """`target[...] = value`."""
    target, (_, plain) = _aligned(b, (target, value))
    full = target.full
    if not full.writeable:
        raise WouldRaise("ValueError")
    is_fully_masked = target.mask and len(target.axes) == len(full.shape)
    if is_fully_masked and len(ufuncs.shape_of(value)) > 1:
        raise WouldRaise("TypeError")
    new = b.allocate(full.shape, full.dtype, ufuncs.natural_order(b, full.shape, (full,)))
    with selecting(b, target):
        ufuncs.store(b, new, plain)
        valid = _all(_conditions(b, target, full.shape))
        b.assign(full, ir.Op("where", (valid, b.access(new), b.access(full)), full.dtype))


def update(b: Builder, target: Masked, function: Callable[..., Value], value: Value) -> Masked:
    """`target op= value`, where `function(x, y)` does that for arrays of fixed length."""
    store(b, target, lift(b, lambda x, y: function(ufuncs.copy(b, x), y), target, value))
    return target
