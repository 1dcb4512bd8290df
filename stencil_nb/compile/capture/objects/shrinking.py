"""Arrays that shrink from step to step, as in `u = u[u > 0]` and `u = u[1:] + u[:-1]`.

A loop carries such an array at its first length, with a count of the elements that are left. That is the form
of a changing slice (see `masked.py`), so the work falls with the count. A mask on it is *compacted*: a table
gets the numbers of the chosen rows, and then serves as an index array:

    u[keep]      ->      found = 0; for row in range(count): rows[found] = row; found += keep[row]
                         u[rows[:found]]
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from stencil_nb.compile.capture.objects import basic_indexing, changing_slices, masked, scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, CompiledScalar, Masked, Value, is_none, parts_of
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import slices, walk

_COUNTS = (0, 2**48)
_Value = TypeVar("_Value", bound=Value)


def _leading(full: np.ndarray, count: int) -> np.ndarray:
    """While nothing has been removed, it may still be the user's own object."""
    return full if count == len(full) else full[:count].copy()


def with_count(full: Array, count: ir.Var) -> Masked:
    """The first rows of a whole buffer in C order."""
    length = CompiledScalar(count, int, _COUNTS)
    return Masked(full, (0,), tuple(range(len(full.shape))), (_leading, full, length), (length,))


def _in_c_order(shape: ir.Shape, order: Sequence[int]) -> bool:
    moving = [axis for axis in order if shape[axis] > 1 or not axis]
    return moving == sorted(moving)


def can_hold(room: Array, value: Value | None) -> bool:
    """Whether the value is an array of its own that could be the first rows of `room`."""
    if isinstance(value, Masked) and value.axes == (0,) and not value.is_view:
        full, order = value.full, list(value.order)
    elif isinstance(value, Array) and not isinstance(value.origin, tuple) and value.shape:
        full, order = value, ir.memory_order(value.buffer)
    else:
        return False
    return (
        (full.dtype, full.shape[1:], full.writeable) == (room.dtype, room.shape[1:], True)
        and bool(room.shape and room.writeable)
        and 0 < full.shape[0] <= room.shape[0]
        and _in_c_order(full.shape, order)
        and room.buffer.strides == ir.dense_strides(room.shape, range(len(room.shape)))
    )


def is_possible(b: Builder) -> bool:
    """Ranks split each axis evenly, a whole call returns fixed shapes, and CuPy compacts in parallel."""
    return not (b.env.sharded or b.env.on_device or b.has_no_host)


def is_held(value: Array | Masked, holders: Iterable[Value]) -> bool:
    """Whether one of these is the value, or looks at its memory."""
    full = masked.full_of(value)
    return any(each is value or each is full or is_held(value, parts_of(each)) for each in holders)


def in_room(b: Builder, room: Array, value: Array | Masked, others: Iterable[Value]) -> tuple[Array, ir.Var]:
    """A whole buffer like `room` that starts with the value's rows, and their number. See `can_hold`.

    It may be a copy, which would part the value from any of the `others` that holds it.
    """
    source, block = masked.full_of(value).buffer, tuple(b.path.block)
    is_private = source in walk.allocated(block) - walk.moved_symbols(block) and not is_held(value, others)
    value = packed(b, value)
    full = masked.full_of(value)
    length = scalars.expression(b, changing_slices.shape_of(b, value)[0], ir.INT)
    count = length if isinstance(length, ir.Var) else b.let(length, "count")
    if not (is_private or (full.buffer is source and source.layout == room.buffer.layout)):
        raise Decline(f"{source.label} shrinks, and may have another name too")
    if full.buffer.layout == room.buffer.layout:
        return full, count
    result = b.allocate(room.shape, room.dtype)
    with masked.selecting(b, with_count(full, count)):
        b.assign(basic_indexing.sliced(result, 0, 0, full.shape[0]), b.access(full))
    return result, count


def _rows(b: Builder, mask: Array | Masked, key: Hashable) -> Masked:
    """The numbers of a mask's true elements. Masks with equal keys share them, and so share a count."""
    full = masked.full_of(mask)
    if not (is_possible(b) and len(full.shape) == 1 and full.shape[0]):
        raise Decline("this mask on an array whose length changes has no compiled form")
    made, rows = b.compactions.get(key, (None, None))
    if rows and any(statement is made for statement in b.path.block):
        return rows
    table, zero = b.allocate(full.shape, ir.INT), b.let(ir.Const(0, ir.INT), "none")
    row, before, after, found = (ir.Var(name, ir.INT) for name in ("row", "before", "after", "found"))
    is_chosen = slices.within(b.access(full)).substitute((ir.Index.of(row),))
    body = (
        ir.Assign(table.access.substitute((ir.Index.of(before),)), row, (), (b.span,)),
        ir.Let(after, ir.Op("add", (before, ir.cast(is_chosen, ir.INT)), ir.INT), (b.span,)),
    )
    count = scalars.expression(b, changing_slices.shape_of(b, mask)[0], ir.INT)
    loop = ir.Loop(row, zero, count, 1, (ir.Carry(before, zero, after),), body, None, b.span, full.shape[0])
    loop = replace(loop, is_one_call=True)
    has_rows = ir.Op("less", (zero, count), ir.BOOL)
    b.emit(made := ir.If(has_rows, (loop, ir.Let(found, after)), (ir.Let(found, zero),), b.span))
    b.has_masks = True
    b.compactions[key] = made, (rows := with_count(table, found))
    return rows


def packed(b: Builder, value: _Value) -> _Value | Masked:
    """What a mask selects, in the form of a changing slice. Other values stay as they are."""
    if not (isinstance(value, Masked) and value.mask):
        return value
    parts: list[Value] = [basic_indexing.everything(b)] * len(value.full.shape)
    parts[value.axes[0]] = _rows(b, value.mask, value.selection)
    return changing_slices.gather(b, value.full, parts)


def without_masks(b: Builder, container: Array | Masked, parts: Sequence[Value]) -> list[Value] | None:
    """A key that does the same on the full array, with changing rows of integers for its masks.

    None if neither the key nor the container needs that.
    """
    masks = [k for k, part in enumerate(parts) if is_a_mask(part)]
    if not (isinstance(container, Masked) and masks) and not any(isinstance(p, Masked) for p in parts):
        return None
    plain: list[Value] = [packed(b, part) for part in parts]
    counts = masked.counts_of(container)
    for position in masks:
        mask, axis = plain[position], sum(not is_none(part) for part in parts[:position])
        assert isinstance(mask, Array | Masked)
        full, (length, *_) = masked.full_of(mask), changing_slices.shape_of(b, mask)
        lengths = [
            scalars.expression(b, n, ir.INT) for n in (length, changing_slices.shape_of(b, container)[axis])
        ]
        if lengths[0] != lengths[1]:
            b.check(ir.Op("equal", tuple(lengths), ir.BOOL), "a mask may not fit its array")
        plain[position] = _rows(b, mask, (b.access(full), full.shape, b.stamp(full.buffer), lengths[0]))
        counts.pop(axis, None)
    if counts or (isinstance(container, Masked) and container.mask):
        raise Decline("indexing an array whose length changes has no compiled form")
    return plain


def is_a_mask(part: Value) -> bool:
    return (
        isinstance(part, Array | Masked)
        and masked.full_of(part).dtype == ir.BOOL
        and bool(masked.full_of(part).shape)
    )
