"""Indexing for slices whose lengths change: `x[a:b]`, parts of such a slice, and its use as an index array.

Each gives a masked array, as `masked.py` describes. `ir/slices.py` shows the form of its indices.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, cast

from stencil_nb.compile.capture.objects import advanced_indexing, basic_indexing, masked, scalars, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import (
    Array,
    CompiledScalar,
    Items,
    Masked,
    Value,
    is_none,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import slices


def is_sliced(value: Value) -> TypeGuard[Masked]:
    return isinstance(value, Masked) and bool(value.counts)


def has_changing_length(b: Builder, part: Value) -> bool:
    if not (isinstance(part, Items) and part.kind is slice):
        return False
    return (
        any(isinstance(bound, CompiledScalar) for bound in part.parts)
        and basic_indexing.fixed_width(b, part) is None
    )


def shape_of(b: Builder, value: Array | Masked) -> list[Value]:
    counts = masked.counts_of(value)
    return [counts.get(k) or scalars.size(b, n) for k, n in enumerate(masked.full_of(value).shape)]


def size_of(b: Builder, value: Array | Masked, axes: Sequence[int]) -> Value:
    """The product of these axes' lengths."""
    counts, shape = masked.counts_of(value), masked.full_of(value).shape
    size: Value = scalars.size(b, math.prod(shape[axis] for axis in axes if axis not in counts))
    for axis in axes:
        size = scalars.binary(b, "multiply", counts[axis], size) if axis in counts else size
    return size


def _view(
    of: Array | Masked, full: Array, counts: dict[int, CompiledScalar], origin: tuple[Any, ...]
) -> Array | Masked:
    if isinstance(of, Masked) and not of.is_view:
        own = aliasing.like_order(of.full.access, of.full.shape)
        if [k for k in own if of.full.shape[k] > 1] != [k for k in of.order if of.full.shape[k] > 1]:
            raise Decline("a view of this array whose length changes has no compiled form")
    if not counts:
        return replace(full, origin=origin)
    order, axes = tuple(aliasing.like_order(full.access, full.shape)), tuple(sorted(counts))
    return Masked(full, axes, order, origin, tuple(counts[axis] for axis in axes), is_view=True)


def select(b: Builder, container: Array | Masked, parts: Sequence[Value], key: Value) -> Array | Masked:
    """`container[parts]` for basic indices. The changing axes are cut first, and then the others."""
    array, known = masked.full_of(container), masked.counts_of(container)
    indices, shape, plain, counts = list(ir.identity(len(array.shape))), list(array.shape), list(parts), {}
    axes = (position for position, part in enumerate(parts) if not is_none(part))
    for axis, position in enumerate(axes):
        part, length = parts[position], array.shape[axis]
        if axis not in known and not has_changing_length(b, part):
            continue
        if not length:
            raise Decline("slicing an empty axis has no compiled form")
        size = known.get(axis) or scalars.size(b, length)
        if scalars.is_integer(part):
            indices[axis], plain[position] = _position(b, part, size), b.guards.constant(0)
            continue
        if not (isinstance(part, Items) and part.kind is slice):
            raise Decline("indexing an array whose length changes has no compiled form")
        step, plain[position] = basic_indexing.step_of(b, part), basic_indexing.everything(b)
        start, count = _start_and_count(b, part, size, step)
        indices[axis] *= step
        if step < 0 or not is_none(part.parts[0]):
            indices[axis] = ir.Index.of(ir.Wrap(ir.Index.of(start) + indices[axis], length))
        shape[axis] = len(range(0, basic_indexing.greatest_width(b, part, length), abs(step)))
        counts[sum(not scalars.is_integer(each) for each in parts[:position])] = count
    cut = Array(array.access.substitute(tuple(indices)), tuple(shape), array.writeable)
    b.has_masks = True
    return _view(container, basic_indexing.view_of(b, cut, plain), counts, (operator.getitem, container, key))


def _op(name: str, left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    right = ir.Const(right, ir.INT) if isinstance(right, int) else right
    return ir.Op(name, (left, right), ir.BOOL if name in scalars.COMPARISONS else ir.INT)


def _position(b: Builder, index: Value, length: Value) -> ir.Index:
    if isinstance(index, CompiledScalar) and index.variable.dtype.kind == "u":
        index = scalars.to_int(b, index)
    raw, size = (scalars.expression(b, value, ir.INT) for value in (index, length))
    at = b.let(ir.Op("where", (_op("less", raw, 0), _op("add", raw, size), raw), ir.INT), "at")
    for inside in _op("greater_equal", at, 0), _op("less", at, size):
        b.check(inside, basic_indexing.OUT_OF_RANGE)
    return ir.Index.of(at)


def _start_and_count(b: Builder, part: Items, length: Value, step: int) -> tuple[ir.Var, CompiledScalar]:
    """Python's rules for a slice, at run time."""
    size = scalars.expression(b, length, ir.INT)
    lowest, highest = (
        (ir.Const(0, ir.INT), size) if step > 0 else (ir.Const(-1, ir.INT), _op("subtract", size, 1))
    )

    def clipped(bound: Value, default: ir.Expr) -> ir.Expr:
        if is_none(bound):
            return default
        if not scalars.is_integer(bound):
            raise WouldRaise("TypeError")
        raw = scalars.expression(b, bound, ir.INT)
        inside = _op("minimum", raw, highest)
        if scalar_type(bound) is int and scalars.bounds(b, bound)[0] >= 0:
            return inside
        return ir.Op(
            "where", (_op("less", raw, 0), _op("maximum", _op("add", raw, size), lowest), inside), ir.INT
        )

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    start = b.let(clipped(part.parts[0], first), slices.START)
    if isinstance(length, CompiledScalar) and abs(step) == 1 and all(map(is_none, part.parts[:2])):
        return start, length
    stop = clipped(part.parts[1], last)
    count = _op("subtract", *((stop, start) if step > 0 else (start, stop)))
    if abs(step) > 1:
        count = _op("floor_divide", _op("add", count, abs(step) - 1), abs(step))
    return start, CompiledScalar(b.let(_op("maximum", count, 0), "count"), int, (0, 2**48))


def rearranged(
    value: Array | Masked, sources: Sequence[int | None], origin: tuple[Any, ...] = ()
) -> Array | Masked:
    """As `basic_indexing.rearranged`, with every changing axis among the sources."""
    counts = {sources.index(axis): count for axis, count in masked.counts_of(value).items()}
    return _view(value, basic_indexing.rearranged(masked.full_of(value), sources), counts, origin)


@contextlib.contextmanager
def each_of(b: Builder, count: CompiledScalar) -> Iterator[ir.Index]:
    """Put what is emitted meanwhile in a loop from 0 up to `count`. Gives the counter."""
    counter, zero, start = ir.Var("row", ir.INT), ir.Const(0, ir.INT), len(b.path.block)
    yield ir.Index.of(counter)
    loop = ir.Loop(counter, zero, count.variable, 1, (), tuple(b.path.block[start:]), None, b.span)
    b.path.block[start:] = [
        ir.If(_op("less", zero, count.variable), (replace(loop, is_one_call=True),), (), b.span)
    ]


def _is_row_of_indices(part: Value) -> bool:
    return is_sliced(part) and len(part.full.shape) == 1 and part.full.dtype.kind in "iu"


def _picked(b: Builder, array: Array, parts: Sequence[Value]) -> Masked:
    """For a key whose only arrays are changing rows of integers."""
    tables = [part for part in parts if isinstance(part, Masked) or advanced_indexing.is_advanced(part)]
    if not all(map(_is_row_of_indices, tables)):
        raise Decline("indexing with an array whose length changes has no compiled form")
    indices, rows = masked.aligned(b, tables)
    assert indices
    plain = [rows.pop(0) if isinstance(part, Masked) else part for part in parts]
    with masked.selecting(b, indices):
        picked, order = advanced_indexing.indirect(b, array, plain)
    return replace(indices, full=picked, axes=(order[0],), order=tuple(order))


def gather(b: Builder, array: Array, parts: Sequence[Value]) -> Masked:
    return masked.copied(b, _picked(b, array, parts))


def scatter(
    b: Builder,
    array: Array,
    parts: Sequence[Value],
    value: Value,
    combine: Callable[[ir.Expr, ir.Expr], ir.Expr] = lambda _, new: new,
) -> None:
    """One index after another, since a surplus index would undo a store to the same element."""
    if not array.writeable:
        raise WouldRaise("ValueError")
    picked = _picked(b, array, parts)

    def laid_out(like: Array, plain: Value) -> Array:
        result = b.allocate(like.shape, array.dtype)
        ufuncs.store(b, result, plain)
        return result

    terms = masked.full_of(cast(Array | Masked, masked.lift(b, laid_out, picked, value)))
    (axis,), others = picked.axes, ir.identity(len(terms.shape) - 1)
    with each_of(b, picked.counts[0]) as row:
        at = (*others[:axis], row, *others[axis:])
        shape = (*terms.shape[:axis], *terms.shape[axis + 1 :])
        target = Array(slices.within(picked.full.access).substitute(at), shape)
        b.assign(target, combine(b.access(target), terms.access.substitute(at)))
