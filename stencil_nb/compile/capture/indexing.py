"""Basic indexing: integers, slices, `None` and `...`."""

import operator
from typing import Any

from stencil_nb.compile.capture import scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import Array, Items, Native, Value, describe, is_none, scalar_type
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, INT, Axis, Const, Index, Op, cast

_OUT_OF_RANGE = "an index may be out of range"


def select(b: Builder, array: Array, key: Value) -> tuple[Array, bool]:
    """`array[key]` as a view, and whether NumPy would give a scalar instead."""
    parts = _key_parts(b, key)
    ellipses = [k for k, part in enumerate(parts) if isinstance(part, Known) and part.value is ...]
    spare = len(array.shape) - sum(not is_none(part) for part in parts) + len(ellipses)
    for part in parts:
        is_slice = isinstance(part, Items) and part.kind is slice
        if not (
            is_slice or scalars.is_integer(part) or (isinstance(part, Known) and part.value in (None, ...))
        ):
            raise Decline(f"indexing with {describe(part)} has no compiled form")
    if len(ellipses) > 1 or spare < 0:
        raise WouldRaise("IndexError")
    everything = Items(slice, (b.tape.constant(None),) * 3)
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [everything] * spare

    axes: list[Index] = []
    shape: list[int] = []
    for part in parts:
        if is_none(part):
            shape.append(1)
        elif isinstance(part, Items):
            start, count, step = _slice(b, part, array.shape[len(axes)])
            axes.append(start + Index.of(Axis(len(shape))) * step)
            shape.append(count)
        else:
            axes.append(_position(b, part, array.shape[len(axes)]))
    view = Array(
        array.access.substitute(tuple(axes)), tuple(shape), array.writeable, (operator.getitem, array, key)
    )
    return view, not shape and not ellipses


def sliced(array: Array, axis: int, start: int, count: int) -> Array:
    """A view for the compiler's own use."""
    axes = tuple(Index.of(Axis(k)) + (start if k == axis else 0) for k in range(len(array.shape)))
    return Array(array.access.substitute(axes), (*array.shape[:axis], count, *array.shape[axis + 1 :]))


def _key_parts(b: Builder, key: Value) -> list[Value]:
    if isinstance(key, Items) and key.kind is tuple:
        parts = list(key.parts)
    elif isinstance(key, Known) and type(key.value) is tuple:
        parts = [b.world.item(key, k) for k in range(b.tape.assume(len, key))]
    else:
        parts = [key]
    for part in parts:
        if (
            isinstance(part, Known)
            and not scalar_type(part)
            and part.value is not None
            and part.value is not ...
        ):
            raise Decline(f"indexing with {describe(part)} has no compiled form")
    return parts


def _wrapped(position: Any, length: int) -> int:
    return range(length)[position]


def _position(b: Builder, position: Value, length: int) -> Index:
    if isinstance(position, Known):
        wrapped = b.tape.apply(_wrapped, position, b.tape.constant(length))
        b.world.labels.setdefault(wrapped.entry, b.world.labels.get(position.entry, "at"))
        return scalars.linear(b, wrapped)
    assert isinstance(position, Native)
    scalars.require_between(b, position, -length, length - 1, _OUT_OF_RANGE)
    if scalars.bounds(b, position)[0] >= 0:
        return scalars.linear(b, position)
    raw = cast(position.variable, INT)
    from_the_end = Op("add", (raw, b.scalar(b.tape.constant(length, literal=False), INT)), INT)
    return Index.of(
        b.let(Op("where", (Op("less", (raw, Const(0, INT)), BOOL), from_the_end, raw), INT), "at")
    )


def _selected(start: Any, stop: Any, step: Any, length: int) -> range:
    return range(length)[start:stop:step]


def _first(selected: range) -> int:
    return selected[0] if selected else 0


def _count_and_step(selected: range) -> tuple[int, int]:
    return len(selected), selected.step if len(selected) > 1 else 1


def _slice(b: Builder, part: Items, length: int) -> tuple[Index, int, int]:
    """The first index, the number of elements, and the step."""
    for bound in part.parts:
        if not (is_none(bound) or scalar_type(bound)):
            raise Decline(f"{describe(bound)} as a slice bound has no compiled form")
    known = [bound for bound in part.parts if isinstance(bound, Known)]
    if len(known) == 3:
        selected = b.tape.apply(_selected, *known, b.tape.constant(length))
        count, step = b.tape.assume(_count_and_step, selected)
        return scalars.linear(b, b.tape.apply(_first, selected)), count, step
    start, stop, stride = part.parts
    step = 1 if is_none(stride) else scalars.fixed_integer(b, stride)
    if isinstance(start, Native) and isinstance(stop, Native) and start.type is stop.type is int and step > 0:
        width = _fold_parameters(b, scalars.linear(b, stop) - scalars.linear(b, start))
        if not width.terms and 0 < width.offset <= length:
            scalars.require_between(b, start, 0, length - width.offset, "a slice may be clipped")
            return scalars.linear(b, start), len(range(0, width.offset, step)), step
    raise Decline("the length of a slice changes from trip to trip")


def _fold_parameters(b: Builder, index: Index) -> Index:
    entries = {variable: entry for entry, variable in b.parameters.items()}

    def fold(atom: Any) -> Index:
        return (
            Index(scalars.fixed_integer(b, Known(b.tape, entries[atom])))
            if atom in entries
            else Index.of(atom)
        )

    return index.map(fold)
