"""`x[key]` and `x[key] = value`, sent on by the kind of container and of key."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stencil_nb.compile.capture.objects import (
    advanced_indexing,
    basic_indexing,
    changing_slices,
    containers,
    masked,
    scalars,
    shrinking,
    ufuncs,
)
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Items, Masked, Value, as_array, is_a, is_none
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.nodes import Expr, Op

_CHANGING = "indexing an array whose length changes has no compiled form"


def load(b: Builder, container: Value, key: Value) -> Value:
    if not isinstance(container, Array | Masked):
        return containers.get_item(b, container, key)
    if isinstance(container, Masked) and not _compiles_as_a_slice(b, container, key):
        return _pick_components(b, container, key)
    array = masked.full_of(container)
    parts, had_ellipsis = basic_indexing.expanded(b, array, key)
    parts = advanced_indexing.without_fixed_masks(b, container, parts)
    if container is array and len(array.shape) == 1 and _is_table(key):
        return masked.lift(b, lambda indices: advanced_indexing.gather(b, array, [indices]), key)
    if rows := shrinking.without_masks(b, container, parts):
        return changing_slices.gather(b, array, rows)
    if any(map(basic_indexing.is_mask, parts)):
        return masked.copied(b, masked.masked(b, array, parts))
    if any(map(advanced_indexing.is_advanced, parts)):
        return advanced_indexing.gather(b, array, parts)
    part = view(b, container, parts, key)
    is_element = isinstance(part, Array) and not part.shape and not had_ellipsis
    if is_element and b.is_unrolling:  # Elsewhere a table's elements seldom decide anything.
        return ufuncs.read(b, masked.full_of(part))
    return ufuncs.native(b, b.access(masked.full_of(part))) if is_element else part


def _is_table(key: Value) -> bool:
    """Whether it holds integers that a mask, or slices of several axes, have selected."""
    return isinstance(key, Masked) and key.full.dtype.kind in "iu" and bool(key.mask or key.full.shape[1:])


def _compiles_as_a_slice(b: Builder, container: Masked, key: Value) -> bool:
    parts = basic_indexing.key_parts(b, key)
    arrays = [part for part in parts if isinstance(part, Masked) or advanced_indexing.is_advanced(part)]
    return not container.mask and all(map(shrinking.is_a_mask, arrays))


def view(b: Builder, container: Array | Masked, parts: Sequence[Value], key: Value) -> Array | Masked:
    if isinstance(container, Masked) or any(changing_slices.has_changing_length(b, part) for part in parts):
        return changing_slices.select(b, container, parts, key)
    return replace(basic_indexing.view_of(b, container, parts), origin=(operator.getitem, container, key))


def _pick_components(b: Builder, rows: Masked, key: Value) -> Masked:
    """`rows[:, columns]` and the like, for a key that leaves the one axis of changing length whole."""
    full, first, last = rows.full, rows.axes[0], rows.axes[-1]
    merged = replace(full, shape=(*full.shape[: first + 1], *full.shape[last + 1 :]))
    parts, _ = basic_indexing.expanded(b, merged, key)
    tables = [part for part in parts if advanced_indexing.is_advanced(part)]
    is_changing = any(
        isinstance(part, Masked) or changing_slices.has_changing_length(b, part) for part in parts
    )
    if rows.counts[1:] or tables[1:] or is_changing or any(map(basic_indexing.is_mask, tables)):
        raise Decline(_CHANGING)
    at = [k for k, part in enumerate(parts) if not is_none(part)][first]
    is_whole = (
        isinstance(whole := parts[at], Items) and whole.kind is slice and all(map(is_none, whole.parts))
    )
    if not is_whole or (tables and not all(is_a(part, slice) or part is tables[0] for part in parts)):
        raise Decline(_CHANGING)
    parts[at : at + 1] = [whole] * len(rows.axes)
    picked = as_array(load(b, full, Items(tuple, tuple(parts))))
    # The axes of `full` in the result. A table has as many as its own.
    added, places = len(picked.shape) - len(full.shape), dict[int, int]()
    axis, place, ahead = 0, 0, list[int]()
    for part in parts:
        if tables and part is tables[0]:
            ahead = list(range(place, place + added + 1))
            place += added + 1
        elif not scalars.is_integer(part):
            places |= {} if is_none(part) else {axis: place}
            place += 1
        axis += not is_none(part)
    order = [*ahead, *(places[axis] for axis in rows.order if axis in places)]
    order += [axis for axis in range(len(picked.shape)) if axis not in order]
    rows_there = replace(rows, axes=tuple(places[axis] for axis in rows.axes))
    if not tables:
        origin = operator.getitem, rows, key
        return replace(rows_there, full=picked, order=tuple(order), origin=origin, is_view=True)
    masked.hint(b, rows_there, picked)
    return masked.with_values(b, rows_there, picked, order)


def store(b: Builder, container: Value, key: Value, value: Value) -> None:
    if isinstance(container, Masked) and not _compiles_as_a_slice(b, container, key):
        if any(map(advanced_indexing.is_advanced, basic_indexing.key_parts(b, key))):
            raise Decline(_CHANGING)
        return masked.store(b, _pick_components(b, container, key), value)
    if not isinstance(container, Array | Masked):
        containers.set_item(b, container, key, value)
        return
    array = masked.full_of(container)
    parts, had_ellipsis = basic_indexing.expanded(b, array, key)
    parts = advanced_indexing.without_fixed_masks(b, container, parts)
    if advanced_indexing.is_advanced(value) and not isinstance(value, Array):
        value = _as_array(b, value, array)
        if value.shape[1:] and len(value.shape) != sum(not scalars.is_integer(part) for part in parts):
            raise Decline("storing this sequence of arrays has no compiled form")
    if rows := shrinking.without_masks(b, container, parts):
        changing_slices.scatter(b, array, rows, shrinking.packed(b, value))
    elif any(map(basic_indexing.is_mask, parts)):
        selected = masked.masked(b, array, parts)
        if any(isinstance(p, Array) and p.buffer is array.buffer and p is not array for p in parts):
            raise Decline("a mask that overlaps its target has no compiled form")
        masked.store(b, selected, value)
    elif any(map(advanced_indexing.is_advanced, parts)):
        advanced_indexing.scatter(b, array, parts, value)
    else:
        part = view(b, container, parts, key)
        if (
            not (masked.full_of(part).shape or had_ellipsis)
            and isinstance(value, Array | Masked)
            and masked.full_of(value).shape
        ):
            raise Decline("storing an array in one element has no compiled form")
        if isinstance(part, Masked) or changing_slices.is_sliced(value):
            masked.store(b, part, value)
        else:
            ufuncs.store(b, part, value)


def ufunc_at(b: Builder, ufunc: Value, a: Value, indices: Value, value: Value, /) -> Value:
    """`np.add.at` and the like: a scatter in which every repeat of an index counts."""
    assert isinstance(ufunc, HostValue)
    array, function = as_array(a), ufunc.value
    parts, _ = basic_indexing.expanded(b, array, indices)
    changing, terms = (
        shrinking.without_masks(b, array, parts),
        value.full if isinstance(value, Masked) else value,
    )
    is_plain = (
        function in (np.add, np.subtract, np.multiply, np.maximum, np.minimum) and array.dtype.kind in "iuf"
    )
    if (
        not (is_plain and (changing or any(map(advanced_indexing.is_advanced, parts))) and array.writeable)
        or ufuncs.common_type(array, terms) != array.dtype
        or np.result_type(ufuncs.promotion_type(terms), array.dtype) != array.dtype
    ):
        raise Decline("this use of ufunc.at has no compiled form")

    def combine(old: Expr, new: Expr) -> Expr:
        return Op(function.__name__, (old, new), array.dtype)

    if changing:
        changing_slices.scatter(b, array, changing, shrinking.packed(b, value), combine)
    else:
        advanced_indexing.scatter_in_turn(b, array, parts, value, combine)
    return b.guards.constant(None)


def _as_array(b: Builder, sequence: Value, like: Array) -> Array:
    """A short sequence of numbers, or of arrays, that is being stored in an array."""
    items = containers.elements(b, sequence)
    shapes, arrays = set(map(ufuncs.shape_of, items)), [item for item in items if isinstance(item, Array)]
    if len(shapes) > 1 or any(array.dtype != like.dtype or not array.shape for array in arrays):
        raise Decline("storing this sequence of arrays has no compiled form")
    result = b.allocate((len(items), *next(iter(shapes), ())), like.dtype)
    for position, item in enumerate(items):
        ufuncs.store(b, basic_indexing.sliced(result, 0, position, 1), item)
    return result
