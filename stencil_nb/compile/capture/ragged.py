"""Arrays whose length only run time knows: `u[mask]`, and slices such as `u[:i]`.

They are computed at full length, and a mask picks what is stored or reduced. Compiled arithmetic cannot
raise, so the surplus elements do no harm. Only a value that the user keeps is ever packed, by the host.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.capture import elementwise, indexing, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.values import Array, Items, Native, Ragged, Value, as_array, is_none
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import (
    BOOL,
    INT,
    Axis,
    Const,
    Expr,
    Index,
    Op,
    Position,
    Reduce,
    Var,
    Wrap,
    cast,
    identity,
)


def has_changing_length(b: Builder, part: Value) -> bool:
    if not (isinstance(part, Items) and part.kind is slice):
        return False
    return any(isinstance(bound, Native) for bound in part.parts) and indexing.fixed_width(b, part) is None


def _split(
    b: Builder, array: Array, parts: Sequence[Value], position: int, width: int
) -> tuple[Array, range]:
    """The view that the other parts select, and where in it the axes of this part lie."""
    view = indexing.view_of(
        b, array, [*parts[:position], *[indexing.everything(b)] * width, *parts[position + 1 :]]
    )
    first = sum(not scalars.is_integer(part) for part in parts[:position])
    return view, range(first, first + width)


def masked(b: Builder, array: Array, parts: Sequence[Value]) -> Ragged:
    """`array[parts]` for one mask, as a view. Reading it takes a `copied` one."""
    position = next(k for k, part in enumerate(parts) if indexing.is_mask(part))
    mask = as_array(parts[position])
    others = [*parts[:position], *parts[position + 1 :]]
    picked = [k for k, part in enumerate(parts) if k == position or scalars.is_integer(part)]
    if (
        not mask.shape
        or any(isinstance(part, Array) for part in others)
        or picked[-1] - picked[0] >= len(picked)
    ):
        raise Decline("this combination of a mask with other indices has no compiled form")
    view, axes = _split(b, array, parts, position, len(mask.shape))
    if view.shape[axes.start : axes.stop] != mask.shape:
        raise WouldRaise("IndexError")
    return Ragged(
        view, elementwise.copy(b, mask), axes, (b.access(mask), mask.shape, b.stamp(mask.buffer)), ()
    )


def sliced(b: Builder, array: Array, parts: Sequence[Value], key: Value) -> Ragged:
    """`array[parts]` for one slice whose length changes. The view starts with it, and wraps round."""
    position = next(k for k, part in enumerate(parts) if has_changing_length(b, part))
    part = parts[position]
    assert isinstance(part, Items)
    view, axes = _split(b, array, parts, position, 1)
    length, step = view.shape[axes.start], indexing.step_of(b, part)
    if not length:
        raise Decline("slicing an empty axis has no compiled form")
    start, count = _start_and_count(b, part, length, step)
    longest = len(range(0, length, abs(step)))
    indices = list(identity(len(view.shape)))
    indices[axes.start] = Index.of(Wrap(Index.of(start) + indices[axes.start] * step, length))
    shape = (*view.shape[: axes.start], longest, *view.shape[axes.stop :])
    valid = b.allocate((longest,), BOOL)
    b.assign(valid, Op("less", (Position(Index.of(Axis(0))), count), BOOL))
    full = Array(view.access.substitute(tuple(indices)), shape, array.writeable, ())
    return Ragged(full, valid, axes, count, (operator.getitem, array, key), Native(count, int, (0, 2**48)))


def _start_and_count(b: Builder, part: Items, length: int, step: int) -> tuple[Var, Var]:
    """Python's rules for a slice, at run time."""

    def op(name: str, left: Expr, right: Expr | int) -> Expr:
        right = Const(right, INT) if isinstance(right, int) else right
        return Op(name, (left, right), BOOL if name == "less" else INT)

    size = b.scalar(scalars.size(b, length), INT)
    lowest, highest = (Const(0, INT), size) if step > 0 else (Const(-1, INT), op("subtract", size, 1))

    def clipped(bound: Value, default: Expr) -> Expr:
        if is_none(bound):
            return default
        if not scalars.is_integer(bound):
            raise WouldRaise("TypeError")
        raw = scalars.expression(b, bound, INT)
        return Op(
            "where",
            (op("less", raw, 0), op("maximum", op("add", raw, size), lowest), op("minimum", raw, highest)),
            INT,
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


def with_values(b: Builder, like: Ragged, full: Array, broadcast: bool = False) -> Ragged:
    """A new array that has `like`'s selection. Broadcasting may have put axes in front."""
    added = len(full.shape) - len(like.full.shape) if broadcast else 0
    like = replace(like, axes=range(like.axes.start + added, like.axes.stop + added))
    key = Items(tuple, (*[indexing.everything(b)] * like.axes.start, like.valid))
    valid = like.valid
    if like.count:
        key = Items(
            tuple, (*key.parts[:-1], Items(slice, (b.tape.constant(None), like.count, b.tape.constant(None))))
        )
        valid = indexing.sliced(valid, 0, 0, full.shape[like.axes.start])
    return replace(like, full=full, valid=valid, origin=(_packed, full, key))


def _packed(full: np.ndarray, key: Any) -> np.ndarray:
    return np.array(full[key])


def copied(b: Builder, view: Ragged) -> Ragged:
    return with_values(b, view, elementwise.copy(b, view.full))


def validity(ragged: Ragged) -> Array:
    """The mask, shaped to broadcast against the full array."""
    trailing = len(ragged.full.shape) - ragged.axes.stop
    return indexing.rearranged(ragged.valid, [*range(len(ragged.axes)), *[None] * trailing])


def count(b: Builder, ragged: Ragged) -> Native:
    if ragged.count:
        return ragged.count
    total = Var("count", INT)
    if 0 in ragged.valid.shape:
        raise Decline("an empty mask has no compiled form")
    b.emit(Reduce(total, "add", cast(b.access(ragged.valid), INT), ragged.valid.shape, (b.span,)))
    return Native(total, int, (0, 2**48))


def _aligned(b: Builder, operands: Sequence[Value]) -> tuple[Ragged, list[Value]]:
    """The first ragged operand, and all operands at one full length."""
    first, *others = raggeds = [operand for operand in operands if isinstance(operand, Ragged)]
    trailing = len(first.full.shape) - first.axes.stop
    for other in others:
        place = len(other.full.shape) - other.axes.stop, len(other.axes), not other.count
        if place != (trailing, len(first.axes), not first.count) or (
            not first.count and other.axes != first.axes
        ):
            raise Decline("arrays of different changing lengths have no compiled form")
        if other.selection != first.selection:
            b.check(_select_alike(b, first, other), "two selections may differ")
    for operand in operands:
        if isinstance(operand, Array):
            ahead = operand.shape[: max(len(operand.shape) - trailing, 0)]
            is_wider = len(ahead) > first.axes.start + 1 and not first.count
            if is_wider or math.prod(ahead[-1:] if first.count else ahead) != 1:
                raise Decline("an array of fixed length meets one whose length changes")

    def full(operand: Value) -> Value:
        if not isinstance(operand, Ragged):
            return operand
        if not first.count:
            return operand.full
        longest = min(ragged.full.shape[ragged.axes.start] for ragged in raggeds)
        shortened = indexing.sliced(operand.full, operand.axes.start, 0, longest)
        return replace(shortened, writeable=operand.full.writeable)

    return first, [full(operand) for operand in operands]


def _select_alike(b: Builder, one: Ragged, other: Ragged) -> Expr:
    if one.count and other.count:
        return Op("equal", (one.count.variable, other.count.variable), BOOL)
    if one.valid.shape != other.valid.shape or 0 in one.valid.shape:
        raise Decline("masks of different shapes have no compiled form")
    verdict = Var("same_mask", BOOL)
    alike = Op("equal", (b.access(one.valid), b.access(other.valid)), BOOL)
    b.emit(Reduce(verdict, "bitwise_and", alike, one.valid.shape, (b.span,)))
    return verdict


def lift(b: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply an elementwise function, whether or not some operands are ragged."""
    if not any(isinstance(operand, Ragged) for operand in operands):
        return function(*operands)
    first, plain = _aligned(b, operands)
    return with_values(b, first, as_array(function(*plain)), broadcast=True)


def store(b: Builder, target: Ragged, value: Value) -> None:
    """`target[...] = value`."""
    _, (full, plain) = _aligned(b, (target, value))
    full = as_array(full)
    if not full.writeable:
        raise WouldRaise("ValueError")
    if (
        isinstance(value, Array)
        and len(value.shape) > 1
        and not target.count
        and len(target.axes) == len(full.shape)
    ):
        raise WouldRaise("TypeError")
    new = b.allocate(full.shape, full.dtype, elementwise.natural_order(b, full.shape, (full,)))
    elementwise.store(b, new, plain)
    valid = elementwise.stretched(b, validity(with_values(b, target, full)), full.shape)
    b.assign(full, Op("where", (valid, b.access(new), b.access(full)), full.dtype))


def update(b: Builder, target: Ragged, function: Callable[..., Value], value: Value) -> Ragged:
    """`target op= value`, where `function(x, y)` does that for arrays of fixed length."""
    store(b, target, lift(b, lambda x, y: function(elementwise.copy(b, x), y), target, value))
    return target
