"""The distribution of an array: which box of it each rank owns. It says nothing of programs or of halos.

The ranks form a grid, and are numbered in C order. Each *cut* divides one axis of the array along one
dimension of that grid, evenly unless a sparse matrix asks otherwise. For 10 by 6 elements on 3 by 2 ranks:

                   0:3   3:6
            0:3     0     1             Cut(axis=0, parts=3, stride=2)
            3:6     2     3             Cut(axis=1, parts=2, stride=1)
            6:10    4     5

With one cut the blocks are slabs, and with none the array is replicated. Where the cuts leave out a dimension
of the grid, as those of a row of coefficients do, the ranks along that dimension own the same box.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape

RankGrid = tuple[int, ...]
"""The number of ranks along each axis. A single number leaves the grid open."""

MOST_CUTS = 3
_FASTER_AXIS_COSTS = 1.05
"""A face across a faster axis has to be that much smaller. So staggered arrays choose as square ones do."""
_EVEN_ENOUGH = 1.03
"""The most work that an even slab may have, as a multiple of the mean. A script's arrays lie in those."""


class Cut(NamedTuple):
    axis: int
    parts: int
    stride: int
    """The difference between the numbers of two ranks that are neighbours along the axis."""
    edges: tuple[int, ...] = ()
    """Of uneven parts, from 0 to the length of one array. Arrays of other lengths are cut in proportion."""

    @property
    def dimension(self) -> tuple[int, int]:
        """Equal for two cuts along one dimension of one grid of ranks."""
        return self.parts, self.stride

    def place(self, rank: int) -> int:
        return rank // self.stride % self.parts

    def planes(self, length: int, place: int) -> range:
        """10 planes in 3 parts are 0:3, 3:6 and 6:10."""
        edges = self.edges or range(self.parts + 1)
        return range(edges[place] * length // edges[-1], edges[place + 1] * length // edges[-1])

    def places(self, length: int, planes: range) -> range:
        """From the part that has the first of the planes to the one that has the last."""
        edges = self.edges or range(self.parts + 1)
        first, last = (
            bisect.bisect(edges, plane, key=lambda edge: edge * length // edges[-1]) - 1
            for plane in (planes[0], planes[-1])
        )
        return range(first, last + 1)


@dataclass(frozen=True)
class Distribution:
    cuts: tuple[Cut, ...] = ()
    """In the order of their axes."""

    @staticmethod
    def in_blocks(shape: Shape, axes: Sequence[int], grid: RankGrid) -> Distribution:
        """`axes` are those that may be cut, the slowest first. An open grid gets the least surface."""
        axes = axes[:MOST_CUTS]
        if len(grid) == 1:
            lengths = [shape[axis] for axis in axes]
            grid = min(_grids(grid[0], len(axes)), key=lambda parts: _surface(lengths, parts))
        else:
            axes, spare = sorted(axes), max(len(grid) - len(axes), 0)
            grid = math.prod(grid[: spare + 1]), *grid[spare + 1 :]
        cuts = [Cut(axes[k], parts, math.prod(grid[k + 1 :])) for k, parts in enumerate(grid)]
        return Distribution(tuple(sorted([cut for cut in cuts if cut.parts > 1] or cuts[:1])))

    @staticmethod
    def balanced(shares: Sequence[int], ranks: int) -> Distribution:
        """Slabs of about equal work. `shares` are the edges of any number of such slabs."""
        work, rows = np.linspace(0, ranks, len(shares)), np.linspace(0, shares[-1], ranks + 1)
        edges = tuple(np.interp(range(ranks + 1), work, shares).round().astype(int).tolist())
        if_even = np.diff([0, *np.interp(rows[1:-1], shares, work), ranks])
        return Distribution((Cut(0, ranks, 1, edges if if_even.max() > _EVEN_ENOUGH else ()),))

    def __bool__(self) -> bool:
        return bool(self.cuts)

    @property
    def axes(self) -> list[int]:
        return [cut.axis for cut in self.cuts]

    @property
    def blocks(self) -> int:
        return math.prod(cut.parts for cut in self.cuts)

    @property
    def middle_rank(self) -> int:
        """One with as many neighbours as any has."""
        return sum((cut.parts - 1) // 2 * cut.stride for cut in self.cuts)

    def box(self, shape: Shape, rank: int) -> Box:
        sides = {cut.axis: cut.planes(shape[cut.axis], cut.place(rank)) for cut in self.cuts}
        return tuple(sides.get(axis, range(length)) for axis, length in enumerate(shape))

    def is_first_owner(self, rank: int) -> bool:
        """Whether no lower rank owns the same box."""
        return rank == sum(cut.place(rank) * cut.stride for cut in self.cuts)

    def owners(self, shape: Shape, box: Box, near: int) -> Iterator[tuple[int, Box]]:
        """The parts of a box, each with a rank that owns it: of several, the one nearest to `near`."""
        if not boxes.size(box):
            return
        for places in itertools.product(*(cut.places(shape[cut.axis], box[cut.axis]) for cut in self.cuts)):
            moves = zip(self.cuts, places, strict=True)
            rank = near + sum((place - cut.place(near)) * cut.stride for cut, place in moves)
            if boxes.size(part := boxes.common(box, self.box(shape, rank))):
                yield rank, part

    def transposed(self, order: Sequence[int]) -> Distribution:
        """That of `array.transpose(order)`."""
        return Distribution(tuple(sorted(cut._replace(axis=order.index(cut.axis)) for cut in self.cuts)))


REPLICATED = Distribution()


def _grids(ranks: int, ndim: int) -> Iterator[RankGrid]:
    """Those with more ranks along slower axes come first."""
    if ndim == 1:
        yield (ranks,)
        return
    for parts in range(ranks, 0, -1):
        if ranks % parts == 0:
            yield from ((parts, *rest) for rest in _grids(ranks // parts, ndim - 1))


def _surface(lengths: Sequence[int], grid: RankGrid) -> tuple[bool, float]:
    """Whether any rank is left with nothing, and the area of all cuts over the array's size."""
    sides = list(zip(lengths, grid, strict=True))
    areas = ((parts - 1) / length * _FASTER_AXIS_COSTS**k for k, (length, parts) in enumerate(sides))
    return any(parts > length for length, parts in sides), sum(areas)
