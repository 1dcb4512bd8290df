"""The footprint of an index: the planes that each row of a statement touches.

The *dominant axis* of an index is the axis of the statement's box along which the index changes fastest.
A *row* is the part of the box at one place on that axis. Ranks divide a statement by rows, along one *row
axis* for each cut of its target.

    over [8, 5]: v[i0 + 1, i1] = u[2 * i0, i1]          row 3 writes plane 4 of v, and reads plane 6 of u
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.regions import IntervalSet

Rows = dict[int, IntervalSet]
"""Part of a statement's box: the places that it has on each row axis."""


def is_static(index: ir.Index) -> bool:
    """Whether the planes that an index names are known at compile time."""
    return not any(isinstance(atom, ir.Var | ir.Lookup) for atom in index.atoms())


def dominant_axis(index: ir.Index, shape: ir.Shape, among: Container[int] | None = None) -> int | None:
    """None if the index is the same all along those axes of the box."""
    axes = (axis for axis in range(len(shape)) if among is None or axis in among)
    moving = [axis for axis in axes if shape[axis] > 1 and index.slope(axis)]
    return max(moving, key=lambda axis: abs(index.slope(axis)), default=None)


@dataclass(frozen=True)
class Footprint:
    """Row `i` touches the planes from `stride * i + low` to `stride * i + high`, inclusive.

    A periodic index, as from `np.roll`, touches the one plane `base + (stride * i + low) % period`.
    """

    stride: int
    low: int
    high: int
    period: int | None = None
    base: int = 0
    row_axis: int | None = None
    """Without one, the whole box is a single row."""

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(index: ir.Index, shape: ir.Shape, row_axes: tuple[int, ...]) -> Footprint:
        """The index must be static. It is followed along the dominant one of the row axes."""
        row_axis = dominant_axis(index, shape, row_axes)
        match index.terms:
            case ((ir.Wrap(ir.Index(offset, ((ir.Axis(axis), stride),)), period), 1),) if axis == row_axis:
                return Footprint(stride, offset, offset, period, index.offset, row_axis)
        others = dict(index.terms)
        stride = 0 if row_axis is None else others.pop(ir.Axis(row_axis), 0)
        first_row = reach(ir.Index(index.offset, tuple(others.items())), shape)
        assert first_row is not None
        return Footprint(stride, first_row.start, first_row.stop - 1, row_axis=row_axis)

    @property
    def of_first_planes(self) -> Footprint:
        """Each row touches only its first plane, and so has a single owner."""
        return replace(self, high=self.low)

    def image(self, rows: IntervalSet) -> IntervalSet:
        """The planes that the rows touch. The planes that a stride steps over count too."""
        return IntervalSet.of(*(self.planes(p) for part in rows.ranges for p in self.split_at_wraps(part)))

    def preimage(self, planes: IntervalSet, count: int) -> IntervalSet:
        """Those of `count` rows that touch any of the planes."""
        found = []
        for rows, part in itertools.product(self.split_at_wraps(range(count)), planes.ranges):
            least, most = part[0] - self.high - self.shift(rows), part[-1] - self.low - self.shift(rows)
            if self.stride < 0:
                least, most = -most, -least
            if self.stride:
                first, last = -(-least // abs(self.stride)), most // abs(self.stride)
                found.append(range(max(first, rows.start), min(last + 1, rows.stop)))
            elif least <= 0 <= most:
                found.append(rows)
        return IntervalSet.of(*found)

    def split_at_wraps(self, rows: range) -> Iterator[range]:
        """The rows, in parts within which the index does not wrap."""
        while rows:
            count = len(rows)
            if self.period:
                plane = (self.stride * rows[0] + self.low) % self.period
                count = (self.period - 1 - plane if self.stride > 0 else plane) // abs(self.stride) + 1
            yield rows[:count]
            rows = rows[count:]

    def planes(self, rows: range) -> range:
        """The planes that one part from `split_at_wraps` touches."""
        first, last = sorted((self.stride * rows[0], self.stride * rows[-1]))
        shift = self.shift(rows)
        return range(first + self.low + shift, last + self.high + shift + 1)

    def shift(self, rows: range) -> int:
        """What wrapping adds to the index, within one part from `split_at_wraps`."""
        lap = (self.stride * rows[0] + self.low) // self.period * self.period if self.period else 0
        return self.base - lap
