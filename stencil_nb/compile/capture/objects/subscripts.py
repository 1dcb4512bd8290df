"""`x[key]` and `x[key] = value`, sent on by the kind of container and of key."""

from collections.abc import Sequence

from stencil_nb.compile.capture.objects import advanced_indexing, basic_indexing, containers, masked, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Items, Masked, Value, as_array, is_none
from stencil_nb.compile.errors import Decline


def _masked_view(b: Builder, array: Array, parts: Sequence[Value], key: Value) -> Masked | None:
    if any(map(basic_indexing.is_mask, parts)):
        return masked.masked(b, array, parts)
    if any(masked.has_changing_length(b, part) for part in parts):
        return masked.sliced(b, array, parts, key)
    return None


def load(b: Builder, container: Value, key: Value) -> Value:
    if isinstance(container, Masked):
        return _pick_columns(b, container, key)
    if not isinstance(container, Array):
        return containers.get_item(b, container, key)
    if isinstance(key, Masked) and len(container.shape) == 1 and key.full.dtype.kind in "iu":
        return masked.lift(b, lambda indices: advanced_indexing.gather(b, container, [indices]), key)
    parts, _ = basic_indexing.expanded(b, container, key)
    if selected := _masked_view(b, container, parts, key):
        return selected if selected.counts else masked.copied(b, selected)
    if any(map(advanced_indexing.is_advanced, parts)):
        return advanced_indexing.gather(b, container, parts)
    view, is_element = basic_indexing.select(b, container, key)
    return ufuncs.native(b, b.access(view)) if is_element else view


def _pick_columns(b: Builder, rows: Masked, key: Value) -> Value:
    """`rows[:, columns]`."""
    match basic_indexing.key_parts(b, key):
        case [Items(kind, bounds), columns] if kind is slice and all(map(is_none, bounds)):
            are_rows = not rows.axes[0] and not rows.counts[1:]
            if are_rows and advanced_indexing.is_advanced(columns) and not basic_indexing.is_mask(columns):
                whole = Items(tuple, (*[basic_indexing.everything(b)] * len(rows.axes), columns))
                picked = as_array(load(b, rows.full, whole))
                masked.hint(b, rows, picked)
                column, added = len(rows.axes), len(picked.shape) - len(rows.full.shape)
                rest = [axis + added * (axis > column) for axis in rows.order if axis != column]
                return masked.with_values(b, rows, picked, [*range(column, column + added + 1), *rest])
    raise Decline("indexing an array whose length changes has no compiled form")


def store(b: Builder, container: Value, key: Value, value: Value) -> None:
    if not isinstance(container, Array):
        containers.set_item(b, container, key, value)
        return
    parts, _ = basic_indexing.expanded(b, container, key)
    if advanced_indexing.is_advanced(value) and not isinstance(value, Array):
        value = _as_array(b, value, container)
    if selected := _masked_view(b, container, parts, key):
        if any(
            isinstance(part, Array) and part.buffer is container.buffer and part is not container
            for part in parts
        ):
            raise Decline("a mask that overlaps its target has no compiled form")
        masked.store(b, selected, value)
    elif any(map(advanced_indexing.is_advanced, parts)):
        ufuncs.store(b, advanced_indexing.scatter_target(b, container, parts), value)
    else:
        view, is_element = basic_indexing.select(b, container, key)
        if is_element and isinstance(value, Array) and value.shape:
            raise Decline("storing an array in one element has no compiled form")
        ufuncs.store(b, view, value)


def _as_array(b: Builder, sequence: Value, like: Array) -> Array:
    """A short sequence of numbers that is being stored in an array."""
    numbers = containers.elements(b, sequence)
    if any(isinstance(number, Array) for number in numbers):
        raise Decline("storing a sequence of arrays has no compiled form")
    result = b.allocate((len(numbers),), like.dtype)
    for position, number in enumerate(numbers):
        ufuncs.store(b, basic_indexing.sliced(result, 0, position, 1), number)
    return result
