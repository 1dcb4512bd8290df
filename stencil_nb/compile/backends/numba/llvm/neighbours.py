"""Make a row's shifted vectors in registers, from vectors that line up with each other.

A load that straddles two cache lines costs twice, and at 64 bytes every shifted one does. So `u[i, j - 1]`,
`u[i, j]` and `u[i, j + 1]` take one whole load, two single elements and two shuffles:

    element       -1 | 0  1  2  3  4  5  6  7 | 8
    u[i, j - 1]    a   b  b  b  b  b  b  b
    u[i, j + 1]           b  b  b  b  b  b  b   c

No load reaches past the elements that the shifted vectors would have touched.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stencil_nb.compile.backends.numba.llvm.values import Value

Row = tuple[str, str]
"""The names of a grid's origin, and of the distance from there to a row."""


@dataclass(frozen=True)
class Neighbours:
    """The offsets at which a loop reads one row."""

    least: int
    centre: int
    most: int

    def at(self, offset: int, lanes: int, load: Callable[[int, int], Value]) -> Value:
        """`load` gives so many elements from an offset on."""
        cut = offset + (self.centre - offset) % lanes
        if cut == offset:
            return load(offset, lanes)
        (left_start, left), (right_start, right) = (self._part(k, lanes, load) for k in (cut - lanes, cut))
        wanted = range(offset, offset + lanes)
        return left.shuffled([k - left_start if k < cut else lanes + k - right_start for k in wanted], right)

    def _part(self, start: int, lanes: int, load: Callable[[int, int], Value]) -> tuple[int, Value]:
        """What is wanted of the vector at `start`: the offset of the first lane, and the lanes."""
        wanted = lanes - max(self.least - start, start - self.most, 0)
        count = 1 << (wanted - 1).bit_length()
        start = self.least if start < self.least else min(start, self.most + lanes - count)
        part = load(start, count)
        if count == 1:
            return start, Value(part.code, part.name_for(lanes), part.dtype, lanes)
        return start, part if count == lanes else part.shuffled([k % count for k in range(lanes)])


def neighbours_in(offsets: Mapping[Row, Sequence[int]]) -> dict[Row, Neighbours]:
    """For each row that is read at several. Its centre is where most of the grid's rows are read."""
    found = {}
    for row, own in offsets.items():
        if min(own) < max(own):
            centre = statistics.median_low(
                k for other in offsets if other[0] == row[0] for k in offsets[other]
            )
            found[row] = Neighbours(min(own), min(max(centre, min(own)), max(own)), max(own))
    return found
