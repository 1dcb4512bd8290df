"""`x[key]` and `x[key] = value`, sent on by the kind of container and of key."""

from collections.abc import Sequence

from stencil_nb.compile.capture import containers, elementwise, gathers, indexing, ragged
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.values import Array, Items, Ragged, Value, as_array, is_none
from stencil_nb.compile.errors import Decline


def _ragged_view(b: Builder, array: Array, parts: Sequence[Value], key: Value) -> Ragged | None:
    if any(map(indexing.is_mask, parts)):
        return ragged.masked(b, array, parts)
    if any(ragged.has_changing_length(b, part) for part in parts):
        return ragged.sliced(b, array, parts, key)
    return None


def load(b: Builder, container: Value, key: Value) -> Value:
    if isinstance(container, Ragged):
        return _pick_columns(b, container, key)
    if not isinstance(container, Array):
        return containers.get_item(b, container, key)
    if isinstance(key, Ragged) and len(container.shape) == 1 and key.full.dtype.kind in "iu":
        return ragged.lift(b, lambda indices: gathers.gather(b, container, [indices]), key)
    parts, _ = indexing.expanded(b, container, key)
    if selected := _ragged_view(b, container, parts, key):
        return selected if selected.counts else ragged.copied(b, selected)
    if any(map(gathers.is_advanced, parts)):
        return gathers.gather(b, container, parts)
    view, is_element = indexing.select(b, container, key)
    return elementwise.native(b, b.access(view)) if is_element else view


def _pick_columns(b: Builder, rows: Ragged, key: Value) -> Value:
    """`rows[:, columns]`."""
    match indexing.key_parts(b, key):
        case [Items(kind, bounds), columns] if kind is slice and all(map(is_none, bounds)):
            are_rows = not rows.axes[0] and not rows.counts[1:]
            if are_rows and gathers.is_advanced(columns) and not indexing.is_mask(columns):
                whole = Items(tuple, (*[indexing.everything(b)] * len(rows.axes), columns))
                picked = as_array(load(b, rows.full, whole))
                ragged.hint(b, rows, picked)
                column, added = len(rows.axes), len(picked.shape) - len(rows.full.shape)
                rest = [axis + added * (axis > column) for axis in rows.order if axis != column]
                return ragged.with_values(b, rows, picked, [*range(column, column + added + 1), *rest])
    raise Decline("indexing an array whose length changes has no compiled form")


def store(b: Builder, container: Value, key: Value, value: Value) -> None:
    if not isinstance(container, Array):
        containers.set_item(b, container, key, value)
        return
    parts, _ = indexing.expanded(b, container, key)
    if gathers.is_advanced(value) and not isinstance(value, Array):
        value = _as_array(b, value, container)
    if selected := _ragged_view(b, container, parts, key):
        if any(
            isinstance(part, Array) and part.buffer is container.buffer and part is not container
            for part in parts
        ):
            raise Decline("a mask that overlaps its target has no compiled form")
        ragged.store(b, selected, value)
    elif any(map(gathers.is_advanced, parts)):
        elementwise.store(b, gathers.scatter_target(b, container, parts), value)
    else:
        view, is_element = indexing.select(b, container, key)
        if is_element and isinstance(value, Array) and value.shape:
            raise Decline("storing an array in one element has no compiled form")
        elementwise.store(b, view, value)


def _as_array(b: Builder, sequence: Value, like: Array) -> Array:
    """A short sequence of numbers that is being stored in an array."""
    numbers = containers.elements(b, sequence)
    if any(isinstance(number, Array) for number in numbers):
        raise Decline("storing a sequence of arrays has no compiled form")
    result = b.allocate((len(numbers),), like.dtype)
    for position, number in enumerate(numbers):
        elementwise.store(b, indexing.sliced(result, 0, position, 1), number)
    return result
