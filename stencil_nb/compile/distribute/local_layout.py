"""The local layout of a split array: where the elements that one rank holds lie in the rank's own memory.

Each axis is laid out by itself. Its held planes are packed without gaps, in cyclic order from the widest gap,
so a periodic halo lies beside its block. For the first of four parts, with 96 planes and a halo of two:

    plane      94 95  0  1 ... 23 24 25
    local       0  1  2  3 ... 25 26 27
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape
from stencil_nb.compile.schedule.regions import IntervalSet


@dataclass(frozen=True)
class AxisLayout:
    length: int
    """The number of planes in the whole array."""
    held: IntervalSet
    owned: range
    has_dummy_plane: bool
    """Local plane 0 stands for all planes that are not held, so an index from run time needs no branch."""

    @cached_property
    def _starts(self) -> dict[range, int]:
        parts = self.held.ranges
        gaps = [(part.start - parts[k - 1].stop) % self.length for k, part in enumerate(parts)]
        first = gaps.index(max(gaps)) if parts else 0
        ordered = parts[first:] + parts[:first]
        return {part: self.has_dummy_plane + sum(map(len, ordered[:k])) for k, part in enumerate(ordered)}

    @property
    def size(self) -> int:
        """The number of local planes. There is at least one, so that every buffer has its own address."""
        return max(self.has_dummy_plane + len(self.held), 1)

    def shift(self, planes: range) -> int:
        """What to add to the numbers of held planes, to get their local numbers."""
        return next(start - part.start for part, start in self._starts.items() if planes.start in part)

    def local(self, planes: range) -> range:
        shift = self.shift(planes) if planes else -planes.start
        return range(planes.start + shift, planes.stop + shift)

    def translation_table(self) -> np.ndarray:
        """The local number of every plane, or 0. The pages that hold only zeros take no memory."""
        table = np.zeros(self.length, np.int64)
        for part, start in self._starts.items():
            table[part.start : part.stop] = np.arange(start, start + len(part))
        return table


@dataclass(frozen=True)
class LocalLayout:
    axes: tuple[AxisLayout, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def owned(self) -> Box:
        return tuple(axis.owned for axis in self.axes)

    @property
    def local_block(self) -> Box:
        return self.local(self.owned)

    def local(self, box: Box) -> Box:
        """Where a box that is held lies."""
        return tuple(axis.local(side) for axis, side in zip(self.axes, box, strict=True))
