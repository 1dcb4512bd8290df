"""The grid that a loop's fields share, and where an element lies in it.

A grid has three axes, in the order of memory: a tile streams along the *planes*, a block's warps share the
*rows*, and a warp's lanes share the *columns*. Fields of two dimensions have one row, and those of one
dimension have one plane too. A *field* is an array of about the grid's shape, and lies in the middle of it.
"""

from collections.abc import Iterable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.bounds import Domain, Offset
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

PLANES, ROWS, COLUMNS = AXES = range(3)
_AXES_IN_USE = {1: (COLUMNS,), 2: (PLANES, COLUMNS), 3: (PLANES, ROWS, COLUMNS)}

Place = tuple[ir.Index, ...]
"""An index for each axis of the grid."""


def _long_axes(buffer: ir.Buffer) -> list[int]:
    return [axis for axis in ir.memory_order(buffer) if buffer.shape[axis] > 1]


class Grid:
    def __init__(self, largest: ir.Buffer, changing: Iterable[ir.Buffer]) -> None:
        """It takes its axes from the `largest` array, and holds each field that is `changing`."""
        self._typical = [largest.shape[axis] for axis in _long_axes(largest)]
        if len(self._typical) not in _AXES_IN_USE:
            raise Obstacle(f"{largest.label} has {len(self._typical)} axes, and a tile has one to three")
        self.axes = _AXES_IN_USE[len(self._typical)]
        extents = [self.extents(buffer) for buffer in changing if self.is_field(buffer)]
        self.shape: ir.Shape = tuple(map(max, zip(*extents, strict=True)))
        self._periodic: set[int] = set()

    @property
    def domain(self) -> Domain:
        """Once every offset has been asked for."""
        return Domain(self.shape, tuple(axis in self._periodic for axis in AXES))

    def is_field(self, buffer: ir.Buffer) -> bool:
        lengths = [buffer.shape[axis] for axis in _long_axes(buffer)]
        return len(lengths) == len(self._typical) and all(
            abs(length - typical) <= 2 * MAX_DISTANCE and 2 * length > typical + (length < typical)
            for length, typical in zip(lengths, self._typical, strict=True)
        )

    def holds(self, field: ir.Buffer) -> bool:
        """False if it is longer than a periodic axis. Its ends would then share their cells."""
        return all(self.extents(field)[axis] <= self.shape[axis] for axis in self._periodic)

    def axes_of(self, field: ir.Buffer) -> dict[int, int]:
        """The field's own axis for each of the grid's that is in use."""
        return dict(zip(self.axes, _long_axes(field), strict=True))

    def extents(self, field: ir.Buffer) -> ir.Shape:
        own = self.axes_of(field)
        return tuple(field.shape[own[axis]] if axis in own else 1 for axis in AXES)

    def origin(self, field: ir.Buffer) -> Offset:
        """Where its first element lies."""
        return tuple((whole - part) // 2 for whole, part in zip(self.shape, self.extents(field), strict=True))

    def place(self, element: ir.Access) -> Place:
        own, origin = self.axes_of(element.buffer), self.origin(element.buffer)
        return tuple(element.indices[own[k]] + origin[k] if k in own else ir.Index() for k in AXES)

    def offset(self, element: ir.Access, place: Place) -> Offset | None:
        """From a place to an element, if that is short and fixed. It may lead round a periodic axis."""
        distances, periodic = [], set()
        for axis, index, start, length in zip(AXES, self.place(element), place, self.shape, strict=True):
            match index:
                case ir.Index(0, ((ir.Wrap(unwrapped, period), 1),)) if period == length:
                    index = unwrapped
                    periodic.add(axis)
            distance, terms = index - start
            if abs(distance) > MAX_DISTANCE:
                periodic.add(axis)
            if axis in periodic:
                distance = (distance + length // 2) % length - length // 2
            if terms or abs(distance) > MAX_DISTANCE:
                return None
            distances.append(distance)
        self._periodic |= periodic
        return tuple(distances)
