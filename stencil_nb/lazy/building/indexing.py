"""Reading parts of an array, and replacing them."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.lazy.building import elementwise
from stencil_nb.lazy.building.inputs import as_node, as_operand, as_stored, holds_lazy
from stencil_nb.lazy.graph import Handle, Kind, Node, Operation, Shape, Type, literal, record

Span = tuple[int | None, int | None, int | None]
Part = Span | str
"""A slice, or one of the four strings below."""
_NEW_AXIS, _ELLIPSIS, _INTEGER, _ARRAY = "None", "...", "integer", "array"
Limits = tuple[tuple[int, int], ...]
"""The least and the greatest of each operand, as far as they are known."""
Masks = tuple[tuple[int, Shape], ...]
"""For each boolean array, the first of its parts and its shape."""


class _Index(NamedTuple):
    parts: tuple[Part, ...]
    operands: tuple[Node, ...]
    """Integers are operands too, so that a loop over rows repeats one structure."""
    limits: Limits
    masks: Masks


def phantom(shape: Shape) -> np.ndarray:
    """An array whose elements take no memory."""
    return np.empty(shape, np.dtype([]))


def _span(item: slice) -> Span:
    start, stop, step = item.start, item.stop, item.step
    return (
        None if start is None else operator.index(start),
        None if stop is None else operator.index(stop),
        None if step is None else operator.index(step),
    )


def _parse(index: Any) -> _Index:
    parts: list[Part] = []
    operands, limits, masks = [], [], []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, slice):
            parts.append(_span(item))
        elif item is None or item is ...:
            parts.append(_NEW_AXIS if item is None else _ELLIPSIS)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            parts.append(_INTEGER)
            operands.append(as_operand(int(item)))
            limits.append((int(item), int(item)))
        elif isinstance(item, Node) or holds_lazy(item):
            node = as_node(item)
            if node.dtype.kind not in "iu":
                why = ": the shape would depend on the data. Use np.where" if node.dtype == bool else ""
                raise IndexError(f"a lazy array of {node.dtype} cannot be an index{why}")
            parts.append(_ARRAY)
            operands.append(node)
            limits.append((0, 0))
        else:
            table = np.asarray(item, np.intp if isinstance(item, list) and not item else None)
            if table.dtype.kind not in "iub" or (table.dtype == bool and not table.shape):
                raise IndexError(f"an index holds slices, integers, None, ... and arrays, not {item!r:.60}")
            if table.dtype == bool:
                masks.append((len(parts), table.shape))
            for numbers in table.nonzero() if table.dtype == bool else (table,):
                parts.append(_ARRAY)
                operands.append(as_node(numbers))
                limits.append((int(numbers.min(initial=0)), int(numbers.max(initial=0))))
    return _Index(tuple(parts), tuple(operands), tuple(limits), tuple(masks))


@functools.lru_cache(maxsize=4096)
def _selection(
    shape: Shape, parts: tuple[Part, ...], types: tuple[Type, ...], limits: Limits, masks: Masks
) -> tuple[str, Shape]:
    """The text of an index, whose operands are the fields from 1 on, and the shape that it selects."""

    def selected(side: int) -> Shape:
        numbers = (np.broadcast_to(pair[side], kind.shape) for kind, pair in zip(types, limits, strict=True))
        fixed = {_NEW_AXIS: None, _ELLIPSIS: ...}
        key = [
            slice(*p) if isinstance(p, tuple) else fixed[p] if p in fixed else next(numbers) for p in parts
        ]
        return phantom(shape)[tuple(key)].shape

    try:
        selected(0)
        result = selected(1)
    except (IndexError, ValueError) as error:
        raise type(error)(f"cannot index the shape {shape}: {error}") from None
    for position, mask in masks:
        axis = _axes_taken(parts[:position])
        axis += len(shape) - _axes_taken(parts) if _ELLIPSIS in parts[:position] else 0
        if shape[axis : axis + len(mask)] != mask:
            raise IndexError(f"a mask of shape {mask} does not fit the shape {shape} at axis {axis}")
    fields = (f"{{{k}}}" for k in itertools.count(1))

    def text(part: Part) -> str:
        if isinstance(part, tuple):
            return ":".join("" if bound is None else literal(bound) for bound in part)
        return next(fields) if part in (_INTEGER, _ARRAY) else part

    return ", ".join(map(text, parts)) or "()", result


def _axes_taken(parts: Sequence[Part]) -> int:
    return sum(part not in (_NEW_AXIS, _ELLIPSIS) for part in parts)


def _select(shape: Shape, index: _Index) -> tuple[str, Shape]:
    return _selection(shape, index.parts, tuple([n.type for n in index.operands]), index.limits, index.masks)


def subscript(a: Any, index: Any) -> Node:
    node, parsed = as_node(a), _parse(index)
    if not node.shape:
        text, shape = _select((), parsed)
        return record(Kind.VIEW, f"{{0}}[{text}]", shape, node.dtype, node) if shape else node
    operands = (node, *parsed.operands)
    types = tuple([operand.type for operand in operands])
    return Node(_reading(types, parsed.parts, parsed.limits, parsed.masks), operands)


@functools.lru_cache(maxsize=4096)
def _reading(types: tuple[Type, ...], parts: tuple[Part, ...], limits: Limits, masks: Masks) -> Operation:
    text, shape = _selection(types[0].shape, parts, types[1:], limits, masks)
    gathers = any(kind.shape for kind in types[1:])
    template = f"{{0}}[{text}]" + ("[()]" if _ELLIPSIS in parts and not shape else "")
    kind = Kind.VIEW if shape and not gathers else Kind.FRESH
    return Operation(kind, template, Type(shape, types[0].dtype), types, gathers)


def along(node: Node, axis: int, index: Any) -> Node:
    return subscript(node, (*[slice(None)] * axis, index))


@functools.lru_cache(maxsize=1024)
def _fits(piece: Shape, place: Shape) -> bool:
    pairs = itertools.zip_longest(piece[::-1], place[::-1], fillvalue=1)
    return all(length in (1, room) for length, room in pairs)


def overwrite(base: Node, index: Any, value: Any) -> Node:
    piece = elementwise.astype(as_stored(base.dtype, value), base.dtype)
    if isinstance(index, Handle | np.ndarray) and not piece.shape:
        mask = as_node(index)
        if mask.dtype.kind == "b" and mask.shape == base.shape:
            return elementwise.where(mask, piece, base)
    parsed = _parse(index)
    text, shape = _select(base.shape, parsed)
    if not _fits(piece.shape, shape):
        raise ValueError(
            f"a piece of shape {piece.shape} does not fit its place, of shape {shape}, in {base.shape}"
        )
    if surplus := max(piece.ndim - len(shape) * bool(base.shape), 0):
        piece = subscript(piece, (0,) * surplus)
    if not base.shape:
        return piece
    operands = (base, *parsed.operands, piece)
    template = f"{{0}}[{text}] = {{{len(operands) - 1}}}"
    return Node(Operation(Kind.UPDATE, template, base.type, tuple([n.type for n in operands])), operands)


def blank(shape: Shape, dtype: np.dtype) -> Node:
    """To be overwritten whole."""
    return record(Kind.FRESH, f"np.empty({literal(shape)}, {literal(dtype)})", shape, dtype)


def fuse(pairs: Sequence[tuple[Any, Any]], shape: Shape | None) -> Node:
    boxes = [_box(index) for index, _ in pairs]
    pieces = [as_operand(piece) for _, piece in pairs]
    if shape is None:
        shape = _enclosing(boxes, pieces)
    ranges = [_ranges(box, shape) for box in boxes]
    for (first, one), (second, other) in itertools.combinations(enumerate(ranges), 2):
        if all(map(_meet, one, other)):
            raise ValueError(f"fuse: pieces {first} and {second} overlap in the shape {shape}. Use overwrite")
    if (covered := sum(math.prod(map(len, box)) for box in ranges)) < math.prod(shape):
        raise ValueError(
            f"fuse: the pieces cover {covered} of the {math.prod(shape)} elements of the shape {shape}"
        )
    result = blank(shape, np.result_type(*(p.value if p.type.weak else p.dtype for p in pieces)))
    for (index, _), piece in zip(pairs, pieces, strict=True):
        result = overwrite(result, index, piece.value if piece.type.weak else piece)
    return result


def _box(index: Any) -> tuple[Any, ...]:
    parsed = _parse(index)
    if _ARRAY in parsed.parts or _NEW_AXIS in parsed.parts:
        raise IndexError("fuse places its pieces by slices and integers")
    integers = (operand.value for operand in parsed.operands)
    return tuple(
        slice(*p) if isinstance(p, tuple) else next(integers) if p == _INTEGER else ... for p in parsed.parts
    )


def _spelt_out(box: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    box = box if ... in box else (*box, ...)
    at = box.index(...)
    return (*box[:at], *[slice(None)] * (ndim + 1 - len(box)), *box[at + 1 :])


def _enclosing(boxes: list[tuple[Any, ...]], pieces: list[Node]) -> Shape:
    """The least shape that holds every piece."""
    ndim = max(
        max(len(box) - box.count(...), piece.ndim + sum(isinstance(part, int) for part in box))
        for box, piece in zip(boxes, pieces, strict=True)
    )
    ends: list[list[int]] = [[] for _ in range(ndim)]
    for box, piece in zip(boxes, pieces, strict=True):
        lengths = list(piece.shape)
        for found, part in zip(ends[::-1], _spelt_out(box, ndim)[::-1], strict=False):
            start, stop, step = (
                (part, part + 1, 1) if isinstance(part, int) else (part.start or 0, part.stop, part.step or 1)
            )
            length = lengths.pop() if lengths and not isinstance(part, int) else None
            if min(start, stop or 0, step) < 0:
                raise ValueError("fuse needs shape= where an index counts from the end")
            if stop is not None:
                found += [last + 1 for last in range(start, stop, step)[-1:]] or [0]
            elif length is not None:
                found.append(start + step * (length - 1) + 1)
    if not all(ends):
        raise ValueError(f"fuse needs shape=, since no piece gives the length of axis {ends.index([])}")
    return tuple(max(0, *found) for found in ends)


def _ranges(box: tuple[Any, ...], shape: Shape) -> list[range]:
    _select(shape, _parse(box))
    chosen = (range(length)[part] for length, part in zip(shape, _spelt_out(box, len(shape)), strict=True))
    return [range(c, c + 1) if isinstance(c, int) else c[:: 1 if c.step > 0 else -1] for c in chosen]


def _meet(one: range, other: range) -> bool:
    """Within the other's span, membership repeats after `other.step` numbers."""
    first = max(0, -((one.start - other.start) // one.step))
    return any(number in other for number in one[first : first + other.step])
