"""Masked arrays: those whose length only a run can tell, such as `u[mask]` and `u[:i]`.

Every shape in the IR is fixed. So a `Masked` value is an array at its greatest length, with a *selection*
that says which elements count: a mask, or a count for each sliced axis. Work is done on every element, and
the selection is applied only where a value is stored or reduced (predication):

    u[mask] *= 2           ->      u = where(mask, u * 2, u)
    total = u[:i].sum()    ->      total = sum(where(index < i, u, 0))

Compiled arithmetic cannot raise, so the surplus elements do no harm. Each statement has its selection as a
hint, `only`, by which `passes/shorten.py` bounds the surplus. Two operands must select alike, and a `Check`
sees to that where capture cannot tell. `changing_slices.py` makes the views. Only a value that outlives the
region is ever packed, by the host.

This has nothing to do with `np.ma`.
"""

import contextlib
import math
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
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import slices
from stencil_nb.compile.ir.predication import harmless

_COMPONENTS = 32
"""NumPy reads all of a mask too, so rows up to this long cost only a fixed factor more."""


def full_of(value: Array | Masked) -> Array:
    return value.full if isinstance(value, Masked) else value


def counts_of(value: Value) -> dict[int, CompiledScalar]:
    """For each axis that a changing slice has cut: its length."""
    return dict(zip(value.axes, value.counts, strict=False)) if isinstance(value, Masked) else {}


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
    whole = [*parts[:position], *[basic_indexing.everything(b)] * len(mask.shape), *parts[position + 1 :]]
    first = sum(not scalars.is_integer(part) for part in parts[:position])
    view, axes = basic_indexing.view_of(b, array, whole), tuple(range(first, first + len(mask.shape)))
    if tuple(view.shape[axis] for axis in axes) != mask.shape:
        raise WouldRaise("IndexError")
    order = (*axes, *(axis for axis in aliasing.like_order(view.access, view.shape) if axis not in axes))
    selection = b.access(mask), mask.shape, b.stamp(mask.buffer)
    b.has_masks = True
    return Masked(view, axes, order, (), mask=ufuncs.copy(b, mask), selection=selection)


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
    if isinstance(full, aliasing.Sharded) and not isinstance(picked, aliasing.Sharded):
        return picked  # A selection from a distributed array is never packed.
    packed: np.ndarray = picked.transpose(order).copy()
    return (
        packed if order == sorted(order) else packed.transpose([*map(order.index, sorted(order))]).copy("K")
    )


def copied(b: Builder, view: Masked) -> Masked:
    with selecting(b, view):
        return with_values(b, view, ufuncs.copy(b, view.full), view.order)


def _conditions(b: Builder, selection: Masked, shape: ir.Shape) -> tuple[ir.Expr, ...]:
    """Which elements of a box count. Broadcasting may have put axes in front."""
    axes = [axis + len(shape) - len(selection.full.shape) for axis in selection.axes]
    if selection.mask:
        return (b.access(selection.mask).substitute(tuple(ir.Index.of(ir.Axis(k)) for k in axes)),)
    return tuple(map(is_within, axes, selection.counts))


def is_within(axis: int, count: CompiledScalar) -> ir.Expr:
    return ir.Op("less", (ir.Position(ir.Index.of(ir.Axis(axis))), count.variable), ir.BOOL)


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
        if selection.mask and isinstance(statement, ir.Assign):
            statement = replace(statement, value=harmless(statement.value, *_conditions(b, selection, shape)))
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
    """Of the elements that a mask selects."""
    assert selection.mask
    if 0 in selection.mask.shape:
        raise Decline("an empty mask has no compiled form")
    total = b.reduce("add", ir.cast(b.access(selection.mask), ir.INT), selection.mask.shape, "count")
    return CompiledScalar(total, int, (0, 2**48))


def _from_the_end(selection: Masked) -> list[int]:
    return [axis - len(selection.full.shape) for axis in selection.axes]


def aligned(b: Builder, operands: Sequence[Value]) -> tuple[Masked | None, list[Value]]:
    """What the operands select together, if anything, and all operands at one full length."""
    selections = [operand for operand in operands if isinstance(operand, Masked)]
    if not any(selection.mask for selection in selections):
        return _slices_aligned(b, operands)
    first, *others = selections
    for other in others:
        if not (first.mask and other.mask) or (_from_the_end(other), other.axes) != (
            _from_the_end(first),
            first.axes,
        ):
            raise Decline("arrays of different changing lengths have no compiled form")
        if other.selection != first.selection:
            b.check(_select_alike(b, first.mask, other.mask), "two selections may differ")
    return first, [
        operand.full if isinstance(operand, Masked) else _beside(first, operand) for operand in operands
    ]


def _beside(selection: Masked, operand: Value) -> Value:
    """An operand of fixed length, with an axis for each that the mask merges into one."""
    ndim, merged = len(ufuncs.shape_of(operand)), len(selection.axes) - 1
    axis = ndim + _from_the_end(selection)[-1]
    if not isinstance(operand, Array) or axis < 0:
        return operand
    if operand.shape[axis] != 1 or axis > selection.axes[0]:
        raise Decline("an array of fixed length meets one whose length changes")
    sources = [*range(axis), *[None] * merged, *range(axis, ndim)]
    return basic_indexing.rearranged(operand, sources) if axis else operand


def _slices_aligned(b: Builder, operands: Sequence[Value]) -> tuple[Masked | None, list[Value]]:
    """A changing axis that meets one of fixed length has to have that length, and so is fixed too."""
    plain: list[Value] = [operand.full if isinstance(operand, Masked) else operand for operand in operands]
    shapes = list(map(ufuncs.shape_of, plain))
    own = [
        {k - len(shape): n for k, n in counts_of(each).items()}
        for each, shape in zip(operands, shapes, strict=True)
    ]
    counts: dict[int, CompiledScalar] = {}
    for end in sorted(set().union(*own)):
        cut = [k for k, ends in enumerate(own) if end in ends]
        fixed = {s[end] for k, s in enumerate(shapes) if k not in cut and -end <= len(s)} - {1}
        length = min(shapes[k][end] for k in cut)
        if fixed and not 0 < min(fixed) <= length:
            raise Decline("an array of fixed length meets one whose length changes")
        if fixed:
            length = min(fixed)
            count = b.scalar(scalars.size(b, length), ir.INT)
        else:
            counts[end] = own[cut[0]][end]
            count = counts[end].variable
        for k in cut:
            if own[k][end].variable is not count:
                b.check(ir.Op("equal", (own[k][end].variable, count), ir.BOOL), "two selections may differ")
            array = as_array(plain[k])
            plain[k] = replace(array, shape=(*array.shape[:end], length, *array.shape[end:][1:]))
    if not counts:
        return None, [
            replace(x, access=slices.within(x.access)) if isinstance(x, Array) and ends else x
            for x, ends in zip(plain, own, strict=True)
        ]
    first = next(operand for operand in operands if isinstance(operand, Masked))
    box = replace(first.full, shape=ufuncs.broadcast(*map(ufuncs.shape_of, plain)))
    axes = tuple(len(box.shape) + end for end in counts)
    return replace(first, full=box, axes=axes, counts=tuple(counts.values())), plain


def _select_alike(b: Builder, one: Array, other: Array) -> ir.Expr:
    if one.shape != other.shape or 0 in one.shape:
        raise Decline("masks of different shapes have no compiled form")
    alike = ir.Op("equal", (b.access(one), b.access(other)), ir.BOOL)
    return b.reduce("bitwise_and", alike, one.shape, "same_mask")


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
    first, plain = aligned(b, operands)
    if first is None:
        return function(*plain)
    with selecting(b, first):
        full = as_array(function(*plain))
    axes = tuple(len(full.shape) + end for end in _from_the_end(first))
    seen = [each if isinstance(each, Masked) else other for each, other in zip(operands, plain, strict=True)]
    return with_values(b, replace(first, axes=axes), full, _numpys_order(full.shape, seen))


def store(b: Builder, target: Array | Masked, value: Value) -> None:
    """`target[...] = value`."""
    selection, (whole, plain) = aligned(b, (target, value))
    full = as_array(whole)
    if selection is None:
        return ufuncs.store(b, full, plain)
    if isinstance(target, Array) or not set(_from_the_end(selection)) <= set(_from_the_end(target)):
        raise Decline("an array of fixed length meets one whose length changes")
    target = selection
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


def apply(b: Builder, ufunc: np.ufunc, *operands: Value) -> Value:
    return lift(b, lambda *plain: ufuncs.apply(b, ufunc, plain), *operands)


def update(b: Builder, target: Masked, function: Callable[..., Value], value: Value) -> Masked:
    """`target op= value`, where `function(x, y)` does that for arrays of fixed length."""
    store(b, target, lift(b, lambda x, y: function(ufuncs.copy(b, x), y), target, value))
    return target
