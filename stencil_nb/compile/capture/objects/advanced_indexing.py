"""Indexing with arrays and lists of integers.

Most such keys become a `Lookup`. Fixed indices that pick components, as in `f[opposite]`, become slices.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stencil_nb.compile.capture.objects import basic_indexing, containers, scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state import aliasing, tables
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Items, Value, as_array, is_a, is_none
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, INT, Axis, Expr, Index, Lookup, Op, Shape, cast

_MOST_FACES, _LEAST_FACE = 4, 16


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


def _components(b: Builder, array: Array, parts: Sequence[Value]) -> list[int] | None:
    """What the key's one list or table picks, if that is a few whole slices: components, or faces."""
    (position, key), *others = ((k, part) for k, part in enumerate(parts) if is_advanced(part))
    if others or not (
        length := _axis_of_components(array, parts, position) or _faces(array, parts, position)
    ):
        return None
    if isinstance(key, Array):
        is_short = len(key.shape) == 1 and key.shape[0] <= containers.MAX_UNROLL and key.dtype.kind == "i"
        numbers = tables.numbers(b, key) if is_short else None
    else:
        items = containers.elements(b, key)
        if not all(
            isinstance(n, HostValue) and type(n.value) in (int, np.int64) and not n.varying for n in items
        ):
            return None
        numbers = [scalars.fixed_integer(b, item) for item in items]
    return [n % length for n in numbers] if numbers and all(-length <= n < length for n in numbers) else None


def without_fixed_masks(b: Builder, array: Value, parts: list[Value]) -> list[Value]:
    """The key with a list of indices in the place of a table of booleans that picks components."""
    if not isinstance(array, Array) or len(array.shape) < 3:  # A mask on a matrix's rows is likely to change.
        return parts
    match [(k, part) for k, part in enumerate(parts) if is_advanced(part)]:
        case [(position, Array(shape=(length,)) as mask)] if mask.dtype == BOOL:
            if _axis_of_components(array, parts, position) == length and (flags := tables.numbers(b, mask)):
                picked = Items(list, tuple(b.guards.constant(k) for k in range(length) if flags[k]))
                return [picked if part is mask else part for part in parts] if picked.parts else parts
    return parts


def _axis_of_components(array: Array, parts: Sequence[Value], position: int) -> int | None:
    """The length of the axis that a part of the key stands for, if it is short and has slices beside it."""
    length = array.shape[sum(not is_none(part) for part in parts[:position])]
    is_short = length <= containers.MAX_UNROLL and math.prod(array.shape) >= 4 * length**2
    return length if is_short and any(is_a(part, slice) for part in parts) else None


def _faces(array: Array, parts: Sequence[Value], position: int) -> int | None:
    """The length of a long axis along which a list picks a few faces of a grid, as in `u[:, [0, -1]]`."""
    length, key = array.shape[sum(not is_none(part) for part in parts[:position])], parts[position]
    is_a_grid = length > containers.MAX_UNROLL and math.prod(array.shape) >= _LEAST_FACE * length
    if not is_a_grid or isinstance(key, Array) or not any(is_a(part, slice) for part in parts):
        return None
    return length if isinstance(key, Items) and len(key.parts) <= _MOST_FACES else None


def _slices(
    b: Builder, array: Array, parts: Sequence[Value], numbers: list[int]
) -> tuple[list[tuple[int, Array]], int, list[int]]:
    """Views that make up what the key picks, each with its start; the axis that they lie along; the order."""
    whole, order = indirect(b, array, parts, is_whole=True)
    axis, step = order[0], numbers[1] - numbers[0] if numbers[1:] else 1
    is_near = 0 < abs(step) <= containers.MAX_UNROLL
    if is_near and numbers == list(range(numbers[0], numbers[-1] + step, step)):
        return [(0, basic_indexing.sliced(whole, axis, numbers[0], len(numbers), step))], axis, order
    return [(k, basic_indexing.sliced(whole, axis, n, 1)) for k, n in enumerate(numbers)], axis, order


def _with_length(view: Array, axis: int, length: int) -> Shape:
    return (*view.shape[:axis], length, *view.shape[axis + 1 :])


def indirect(
    b: Builder, array: Array, parts: Sequence[Value], is_whole: bool = False
) -> tuple[Array, list[int]]:
    """The elements that the key picks, and the order in which NumPy lays out a copy of them.

    With `is_whole`, the key's one list or table is taken to pick every index in turn.
    """
    picked = _picked(parts)
    base = basic_indexing.view_of(
        b, array, [basic_indexing.everything(b) if k in picked else part for k, part in enumerate(parts)]
    )
    keys = {
        k: part if isinstance(part, Array) else table(b, part)
        for k, part in enumerate(parts)
        if is_advanced(part) and not is_whole
    }
    for each in keys.values():
        if each.dtype.kind not in "iu" or not np.can_cast(each.dtype, INT) or each.buffer is array.buffer:
            raise Decline(f"this index of type {each.dtype} has no compiled form")
    try:
        box = np.broadcast_shapes(*(each.shape for each in keys.values()))
    except ValueError:
        raise WouldRaise("IndexError") from None
    if is_whole:
        box = tuple(length for length, part in zip(base.shape, parts, strict=True) if is_advanced(part))

    # The index arrays' axes go where those stood, if they stood together, or else first.
    others = [k for k in range(len(parts)) if k not in picked]
    lead = picked[0] if _are_adjacent(picked) else 0
    numbers = {k: axis if axis < lead else axis + len(box) for axis, k in enumerate(others)}
    within = tuple(Index.of(Axis(lead + k)) for k in range(len(box)))
    axes = []
    for k, length in enumerate(base.shape):
        if k in keys:
            if not _picks_from_a_table(b, array, keys[k], length):
                _require_in_range(b, keys[k], length)
            axes.append(Index.of(Lookup(ufuncs.stretched(b, keys[k], box).substitute(within), length)))
        elif is_advanced(parts[k]):
            axes.append(within[0])
        else:
            axes.append(
                basic_indexing.position_in(b, parts[k], length) if k in picked else Index.of(Axis(numbers[k]))
            )
    lengths = [base.shape[k] for k in others]
    strides = aliasing.view_strides(base.access, len(base.shape))
    rest = sorted(others, key=lambda k: 0 if is_none(parts[k]) else -abs(strides[k]))
    first = list(range(len(box)))
    if not others:
        first = ufuncs.natural_order(b, box, list(keys.values()))
    result = Array(
        base.access.substitute(tuple(axes)), (*lengths[:lead], *box, *lengths[lead:]), array.writeable
    )
    return result, [*(lead + k for k in first), *(numbers[k] for k in rest)]


def _picks_from_a_table(b: Builder, array: Array, key: Array, length: int) -> bool:
    """Whether the guards show the key to be in range, as for a lattice's `opposite[inflow]`."""
    is_short = len(key.shape) == 1 and max(*key.shape, array.buffer.size) <= containers.MAX_UNROLL
    numbers = (
        tables.numbers(b, key)
        if is_short and array.dtype.kind == "i" and not b.stores[array.buffer]
        else None
    )
    return bool(numbers) and all(-length <= number < length for number in numbers or ())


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
    if numbers := _components(b, array, parts):
        views, axis, order = _slices(b, array, parts, numbers)
        result = b.allocate(_with_length(views[0][1], axis, len(numbers)), array.dtype, order)
        for start, view in views:
            b.assign(basic_indexing.sliced(result, axis, start, view.shape[axis]), b.access(view))
    else:
        picked, order = indirect(b, array, parts)
        if not picked.shape:
            return ufuncs.native(b, b.access(picked))
        result = ufuncs.copy(b, picked, order)
    positions = _picked(parts)
    if positions[0] and _are_adjacent(positions):  # NumPy then transposes the index arrays' axes back.
        b.borrowing.add(result.buffer)
    return result


def scatter(b: Builder, array: Array, parts: Sequence[Value], value: Value) -> None:
    if not (array.writeable and (numbers := _components(b, array, parts))):
        return ufuncs.store(b, scatter_target(b, array, parts), value)
    views, axis, _ = _slices(b, array, parts, numbers)
    shape = _with_length(views[0][1], axis, len(numbers))
    values = b.allocate(shape, array.dtype, aliasing.like_order(views[0][1].access, shape))
    ufuncs.store(b, values, value)  # All are read before any is stored.
    for start, view in views:
        b.assign(view, b.access(basic_indexing.sliced(values, axis, start, view.shape[axis])))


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
    is_apart = isinstance(value, Array) and value.buffer is not array.buffer
    if isinstance(value, Array) and is_apart and (value.shape, value.dtype) == (picked.shape, array.dtype):
        terms = value
    else:
        ufuncs.store(b, terms := b.allocate(picked.shape, array.dtype), value)
    if 0 not in picked.shape:
        with b.nest(picked.shape) as at:
            element = Array(picked.access.substitute(at), ())
            b.assign(element, combine(b.access(element), b.access(terms).substitute(at)))
