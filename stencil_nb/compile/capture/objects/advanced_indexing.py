"""Indexing with arrays and lists of integers."""

from collections.abc import Callable, Sequence

import numpy as np

from stencil_nb.compile.capture.objects import basic_indexing, scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Value, as_array, is_a, is_none
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, INT, Axis, Expr, Index, Lookup, Op, cast


def is_advanced(part: Value) -> bool:
    return isinstance(part, Array) or is_a(part, list, tuple)


def table(b: Builder, sequence: Value) -> Array:
    """A list or tuple of host numbers, at any depth, as an array that compiled code reads."""
    known = static_arguments.plain_with_lists(b, sequence)
    if known is None:
        raise Decline("a sequence of computed values has no compiled form here")
    return as_array(b.env.admit(b.guards.apply(np.array, known), b.env.labels.get(known.entry, "table")))


def _picked(parts: Sequence[Value]) -> list[int]:
    return [k for k, part in enumerate(parts) if is_advanced(part) or scalars.is_integer(part)]


def _are_adjacent(positions: list[int]) -> bool:
    return positions[-1] - positions[0] < len(positions)


def indirect(b: Builder, array: Array, parts: Sequence[Value]) -> tuple[Array, list[int]]:
    """The elements that the key picks, and the order in which NumPy lays out a copy of them."""
    picked = _picked(parts)
    base = basic_indexing.view_of(
        b, array, [basic_indexing.everything(b) if k in picked else part for k, part in enumerate(parts)]
    )
    tables = {
        k: part if isinstance(part, Array) else table(b, part)
        for k, part in enumerate(parts)
        if is_advanced(part)
    }
    for each in tables.values():
        if each.dtype.kind not in "iu" or not np.can_cast(each.dtype, INT) or each.buffer is array.buffer:
            raise Decline(f"this index of type {each.dtype} has no compiled form")
    try:
        box = np.broadcast_shapes(*(each.shape for each in tables.values()))
    except ValueError:
        raise WouldRaise("IndexError") from None

    # The index arrays' axes go where those stood, if they stood together, or else first.
    others = [k for k in range(len(parts)) if k not in picked]
    lead = picked[0] if _are_adjacent(picked) else 0
    numbers = {k: axis if axis < lead else axis + len(box) for axis, k in enumerate(others)}
    within = tuple(Index.of(Axis(lead + k)) for k in range(len(box)))
    axes = []
    for k, length in enumerate(base.shape):
        if k in tables:
            _require_in_range(b, tables[k], length)
            axes.append(Index.of(Lookup(ufuncs.stretched(b, tables[k], box).substitute(within), length)))
        else:
            axes.append(
                basic_indexing.position_in(b, parts[k], length) if k in picked else Index.of(Axis(numbers[k]))
            )
    lengths = [base.shape[k] for k in others]
    strides = aliasing.view_strides(base.access, len(base.shape))
    rest = sorted(others, key=lambda k: 0 if is_none(parts[k]) else -abs(strides[k]))
    first = list(range(len(box)))
    if not others:
        first = ufuncs.natural_order(b, box, list(tables.values()))
    result = Array(
        base.access.substitute(tuple(axes)), (*lengths[:lead], *box, *lengths[lead:]), array.writeable
    )
    return result, [*(lead + k for k in first), *(numbers[k] for k in rest)]


def _require_in_range(b: Builder, indices: Array, length: int) -> None:
    if not length:
        raise Decline("indexing an empty axis has no compiled form")
    is_ours = any(rows.full.buffer is indices.buffer for _, rows in b.compactions.values())
    if 0 not in indices.shape and not is_ours:
        value = cast(b.access(indices), INT)
        low, high = (b.scalar(scalars.size(b, limit), INT) for limit in (-length, length))
        limits = Op("greater_equal", (value, low), BOOL), Op("less", (value, high), BOOL)
        inside = Op("bitwise_and", limits, BOOL)
        verdict = b.reduce("bitwise_and", inside, indices.shape, "in_range") if indices.shape else inside
        b.check(verdict, basic_indexing.OUT_OF_RANGE)


def gather(b: Builder, array: Array, parts: Sequence[Value]) -> Value:
    picked, order = indirect(b, array, parts)
    if not picked.shape:
        return ufuncs.native(b, b.access(picked))
    result = ufuncs.copy(b, picked, order)
    positions = _picked(parts)
    if positions[0] and _are_adjacent(positions):  # NumPy then transposes the index arrays' axes back.
        b.borrowing.add(result.buffer)
    return result


def scatter_target(b: Builder, array: Array, parts: Sequence[Value]) -> Array:
    orders = (ufuncs.natural_order(b, part.shape, (part,)) for part in parts if isinstance(part, Array))
    if any(order != sorted(order) for order in orders):
        raise Decline("which of two equal indices wins depends on how NumPy walks a transposed index array")
    return indirect(b, array, parts)[0]


def scatter_in_turn(
    b: Builder, array: Array, parts: Sequence[Value], value: Value, combine: Callable[[Expr, Expr], Expr]
) -> None:
    """Combine each picked element with its value, one after another."""
    picked = scatter_target(b, array, parts)
    terms = b.allocate(picked.shape, array.dtype)
    ufuncs.store(b, terms, value)
    if 0 not in picked.shape:
        with b.nest(picked.shape) as at:
            element = Array(picked.access.substitute(at), ())
            b.assign(element, combine(b.access(element), terms.access.substitute(at)))
