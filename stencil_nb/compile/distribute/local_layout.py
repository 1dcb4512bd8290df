"""The local layout of a split array: where the planes that one rank holds lie in the rank's own memory.

The held planes are packed without gaps, in cyclic order from the widest gap, so a periodic halo lies beside
its slab. For the first of four ranks, with 96 planes and a periodic halo of two:

    plane      94 95  0  1 ... 23 24 25
    local       0  1  2  3 ... 25 26 27
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stencil_nb.compile.distribute.intervals import IntervalSet


@dataclass(frozen=True)
class LocalLayout:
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

    @property
    def local_slab(self) -> range:
        return self.local(self.owned)

    def translation_table(self) -> np.ndarray:
        """The local number of every plane, or 0. The pages that hold only zeros take no memory."""
        table = np.zeros(self.length, np.int64)
        for part, start in self._starts.items():
            table[part.start : part.stop] = np.arange(start, start + len(part))
        return table
