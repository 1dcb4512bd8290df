"""Basic indexing: integers, slices, `None` and `...`."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stencil_nb.compile.capture.objects import scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    Array,
    CompiledScalar,
    Items,
    Value,
    describe,
    is_a,
    is_none,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import (
    BOOL,
    INT,
    Axis,
    Const,
    Index,
    Let,
    Op,
    Shape,
    Var,
    Wrap,
    cast,
    identity,
)

OUT_OF_RANGE = "an index may be out of range"


def select(b: Builder, array: Array, key: Value) -> tuple[Array, bool]:
    """`array[key]` as a view, and whether NumPy would give a scalar instead."""
    parts, had_ellipsis = expanded(b, array, key)
    view = replace(view_of(b, array, parts), origin=(operator.getitem, array, key))
    return view, not view.shape and not had_ellipsis


def everything(b: Builder) -> Items:
    return Items(slice, (b.guards.constant(None),) * 3)


def is_mask(part: Value) -> bool:
    return isinstance(part, Array) and part.dtype == BOOL


def expanded(b: Builder, array: Array, key: Value) -> tuple[list[Value], bool]:
    """A key's parts, with a slice for each axis that it leaves out, and whether it had an ellipsis."""
    parts = key_parts(b, key)
    ellipses = [k for k, part in enumerate(parts) if isinstance(part, HostValue) and part.value is ...]
    used = sum(
        len(part.shape) if isinstance(part, Array) and is_mask(part) else not is_none(part) for part in parts
    )
    omitted = len(array.shape) - used + len(ellipses)
    if len(ellipses) > 1 or omitted < 0:
        raise WouldRaise("IndexError")
    is_empty_inside = ellipses and not omitted and 0 < ellipses[0] < len(parts) - 1
    if is_empty_inside and any(isinstance(part, Array) or is_a(part, list, tuple) for part in parts):
        raise Decline("an empty ... between index arrays has no compiled form")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [everything(b)] * omitted
    return parts, bool(ellipses)


def view_of(b: Builder, array: Array, parts: Sequence[Value]) -> Array:
    axes: list[Index] = []
    shape: list[int] = []
    for part in parts:
        if is_none(part):
            shape.append(1)
        elif isinstance(part, Items) and part.kind is slice:
            start, count, step = _slice(b, part, array.shape[len(axes)])
            axes.append(Index(start.offset, (*start.terms, (Axis(len(shape)), step))))
            shape.append(count)
        elif scalars.is_integer(part):
            axes.append(position_in(b, part, array.shape[len(axes)]))
        else:
            raise Decline(f"indexing with {describe(part)} has no compiled form")
    return Array(array.access.substitute(tuple(axes)), tuple(shape), array.writeable, ())


def rearranged(array: Array, sources: Sequence[int | None], shape: Shape | None = None) -> Array:
    """A view whose axis `k` is the array's axis `sources[k]`, or a new one. Axes left out are taken at 0."""
    axes = tuple(
        Index.of(Axis(sources.index(k))) if k in sources else Index() for k in range(len(array.shape))
    )
    shape = shape or tuple(1 if source is None else array.shape[source] for source in sources)
    return Array(array.access.substitute(axes), shape, array.writeable, ())


def sliced(array: Array, axis: int, start: int, count: int, step: int = 1) -> Array:
    """A view for the compiler's own use."""
    axes = list(identity(len(array.shape)))
    axes[axis] = axes[axis] * step + start
    return Array(array.access.substitute(tuple(axes)), (*array.shape[:axis], count, *array.shape[axis + 1 :]))


def key_parts(b: Builder, key: Value) -> list[Value]:
    if isinstance(key, Items) and key.kind is tuple:
        return list(key.parts)
    if isinstance(key, HostValue) and type(key.value) is tuple:
        return [b.env.item(key, k) for k in range(b.guards.assume(len, key))]
    return [key]


def _wrapped(position: Any, length: int) -> int:
    return range(length)[position]


def position_in(b: Builder, position: Value, length: int) -> Index:
    if isinstance(position, HostValue):
        wrapped = b.guards.apply(_wrapped, position, b.guards.constant(length))
        b.env.labels.setdefault(wrapped.entry, b.env.labels.get(position.entry, "at"))
        return scalars.linear(b, wrapped)
    assert isinstance(position, CompiledScalar)
    known = b.positions.get((position.variable, length))
    if known and any(statement is known for statement in reversed(b.path.block)):
        return Index.of(known.variable)
    scalars.require_between(b, position, -length, length - 1, OUT_OF_RANGE)
    if scalars.exact_bounds(b, position)[0] >= 0:
        return scalars.linear(b, position)
    if position.linear and any(atom in b.extents for atom in position.linear.atoms()):
        low, high = scalars.exact_bounds(b, position)
        index = scalars.linear(b, position)
        return index + length if high < 0 and low >= -length else Index.of(Wrap(index, max(length, 1)))
    raw = cast(position.variable, INT)
    from_the_end = Op("add", (raw, b.scalar(b.guards.constant(length, literal=False), INT)), INT)
    value = Op("where", (Op("less", (raw, Const(0, INT)), BOOL), from_the_end, raw), INT)
    b.positions[position.variable, length] = counted = Let(Var("at", INT), value, (b.span,))
    b.emit(counted)
    return Index.of(counted.variable)


def _selected(start: Any, stop: Any, step: Any, length: int) -> range:
    return range(length)[start:stop:step]


def _first(selected: range) -> int:
    return selected[0] if selected else 0


def _count_and_step(selected: range) -> tuple[int, int]:
    return len(selected), selected.step if len(selected) > 1 else 1


@functools.lru_cache(maxsize=1024)
def _literal_slice(*bounds_and_length: Any) -> tuple[Index, int, int]:
    """Most slices are spelt out, and so need no guard."""
    selected = _selected(*bounds_and_length)
    return Index(_first(selected)), *_count_and_step(selected)


def _slice(b: Builder, part: Items, length: int) -> tuple[Index, int, int]:
    """The first index, the number of elements, and the step."""
    literals = [bound.value for bound in part.parts if type(bound) is HostValue and bound.literal]
    if len(literals) == 3 and {*map(type, literals)} <= {int, type(None)} and literals[2] != 0:
        return _literal_slice(*literals, length)
    for bound in part.parts:
        if not (is_none(bound) or scalar_type(bound)):
            raise Decline(f"{describe(bound)} as a slice bound has no compiled form")
    known = [bound for bound in part.parts if isinstance(bound, HostValue)]
    if len(known) == 3:
        selected = b.guards.apply(_selected, *known, b.guards.constant(length))
        count, step = b.guards.assume(_count_and_step, selected)
        return scalars.linear(b, b.guards.apply(_first, selected)), count, step
    width = fixed_width(b, part)
    if width is None or not isinstance(start := part.parts[0], CompiledScalar):
        raise Decline("the length of a slice changes between iterations")
    step = step_of(b, part)
    if width > length:
        raise Decline("a slice is always clipped")
    scalars.require_between(b, start, 0, length - width, "a slice may be clipped")
    return scalars.linear(b, start), len(range(0, width, step)), step


def step_of(b: Builder, part: Items) -> int:
    step = 1 if is_none(part.parts[2]) else scalars.fixed_integer(b, part.parts[2])
    if not step:
        raise WouldRaise("ValueError")
    return step


def greatest_width(b: Builder, part: Items, length: int) -> int:
    """Of a slice that is clipped, as `max(0, i - 2) : i + 3` is, before its step is taken."""
    low, high = part.parts[:2] if step_of(b, part) > 0 else part.parts[1::-1]
    if not (isinstance(high, CompiledScalar) and high.type is int):
        return length
    gaps = [
        top - bottom
        for top in scalars.linear_limits(high, True)
        for bottom in scalars.linear_limits(low, False)
    ]
    fixed = [gap for gap in gaps if all(atom in b.foldable for atom, _ in gap.terms)]
    # A negative bound counts from the other end.
    if not fixed or (high.bounds[0] < 0 and scalars.exact_bounds(b, high)[0] < 0):
        return length
    return max(min(length, *(scalars.folded(b, gap).offset for gap in fixed)), 1)


def fixed_width(b: Builder, part: Items) -> int | None:
    """Of a slice that moves, as `i - 1 : i + 2` does."""
    start, stop, _ = part.parts
    if not (isinstance(start, CompiledScalar) and isinstance(stop, CompiledScalar)):
        return None
    if start.type is stop.type is int and step_of(b, part) > 0:
        width = scalars.linear(b, stop) - scalars.linear(b, start)
        if not width.terms and width.offset > 0:
            return width.offset
    return None
