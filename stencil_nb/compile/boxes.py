"""Boxes of adjacent elements in a dense array, in C order."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from stencil_nb.compile.ir import footprint
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape

SHORT_ROW = 512
"""In bytes. A copy engine is taken to spend as long on starting a row as on moving so many."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def size(box: Box | None) -> int:
    return 0 if box is None else math.prod(map(len, box))


def key(box: Box) -> Any:
    return *(slice(side.start, side.stop) for side in box), ...


def hull(boxes: Iterable[Box | None]) -> Box | None:
    filled = {box for box in boxes if box is not None and size(box)}
    return footprint.hull(filled) if filled else None


def common(one: Box, other: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def outside(box: Box, hole: Box | None) -> list[Box]:
    """Disjoint boxes that make up what `hole` leaves of `box`."""
    if hole is None or not size(inside := common(box, hole)):
        return [box]
    return [
        (*inside[:axis], edge, *box[axis + 1 :])
        for axis, (side, middle) in enumerate(zip(box, inside, strict=True))
        for edge in (range(side.start, middle.start), range(middle.stop, side.stop))
        if edge
    ]


def pieces(box: Box | None, most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, which make up this one."""
    if box is None or not size(box):
        return
    if size(box) <= most:
        yield box
        return
    axis = next(axis for axis, side in enumerate(box) if len(side) > 1)
    planes = max(most // size(box[axis + 1 :]), 1)
    for first in range(0, len(box[axis]), planes):
        yield from pieces((*box[:axis], box[axis][first : first + planes], *box[axis + 1 :]), most)


def is_covered(box: Box, others: Iterable[Box]) -> bool:
    """Whether each element of a box lies in one of the others."""
    left = [box] if size(box) else []
    for other in others:
        left = [rest for part in left for rest in outside(part, other)]
    return not left


def without_short_rows(box: Box, shape: Shape, itemsize: int) -> Box:
    """Grown along its last axes where that is quicker to copy, as for one column of an array with three."""
    sides, row = list(box), itemsize
    for axis in reversed(range(1, len(shape))):
        is_short = len(box[axis]) * row < SHORT_ROW and shape[axis] * row < 8 * SHORT_ROW
        if len(box[axis]) < shape[axis] and not (is_short and size(box[:axis]) > 1):
            break
        sides[axis], row = range(shape[axis]), row * shape[axis]
    return tuple(sides)
