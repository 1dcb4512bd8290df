"""Bounds inference: how much of each value a worker has to compute, to need nothing from the others.

A grid is cut into boxes, and each worker, be it a rank or a GPU's tile, owns one. The analysis goes backwards
from what has to be right on the owned box. A stage computes the region that is required of its value, and so
requires the region that it reads. What is required at the start, and is not owned, is the *halo*. For a
worker that owns 24:48 (read upwards):

    u1[1:-1] = u0[2:] + u0[:-2]             computes 23:49, requires 22:50 of u0
    u2[1:-1] = u1[2:] + u1[:-2]             computes 24:48, requires 23:49 of u1

A rank has code of its own, so `distribute/halo_inference.py` follows its very box, through any index, branch
and loop. All tiles share one kernel, so `TileBounds` follows a box that stands for any of them.

Right because each value is required wherever a stage that is required reads it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from stencil_nb.compile import boxes
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.schedule.regions import NOWHERE, Region

Value = TypeVar("Value", bound=Hashable)
Offset = tuple[int, ...]

_EDGE_WIDTH = 8
"""A stage that keeps within so many cells of one end of an axis is a boundary condition there."""
_ANY_TILE = range(1 << 30)


class Required(dict[Value, Region]):
    """At one point of a program: each value that any worker will still read, and where this worker will."""

    def __missing__(self, value: Value) -> Region:
        return NOWHERE

    def add(self, reads: Iterable[tuple[Value, Region]]) -> Required[Value]:
        for value, region in reads:
            self[value] |= region
        return self

    def union(self, other: Mapping[Value, Region]) -> Required[Value]:
        return Required(self).add(other.items())

    def before_moves(self, moves: Iterable[tuple[Any, Any]]) -> Required[Value]:
        """Of each (destination, source) pair, the source has to have what the destination requires."""
        sources = dict(moves)
        return Required[Value]().add((sources.get(value, value), region) for value, region in self.items())


class Margin(NamedTuple):
    """The cells below a tile and above it, along one axis. A negative number leaves some of the tile out."""

    low: int
    high: int


Halo = tuple[Margin, ...]


class Domain(NamedTuple):
    shape: tuple[int, ...]
    is_periodic: tuple[bool, ...]


class TileBounds:
    """It holds for all tiles that are at least `least_width` wide, or as wide as the grid."""

    def __init__(
        self,
        stages: Sequence[tuple[Hashable, Box, Sequence[tuple[Hashable, Offset]]]],
        results: Iterable[Hashable],
        domain: Domain,
    ) -> None:
        """A stage is its value, a box of all the cells that it may compute, and what it reads."""
        self._domain, self.least_width = domain, [1] * len(domain.shape)
        required = Required(dict.fromkeys(results, Region.of((_ANY_TILE,) * len(domain.shape))))
        for value, cells, reads in reversed(stages):
            if computed := boxes.hull(required[value].parts):
                axes = range(len(cells)), computed, cells
                required.add((source, Region.of(tuple(map(self._read, *axes, at)))) for source, at in reads)
        self.halos = {value: _halo_round(region.parts) for value, region in required.items()}
        """A value that no result depends on has none."""
        self.widest = _halo_round([box for region in required.values() for box in region.parts])

    def _read(self, axis: int, computed: range, cells: range, distance: int) -> range:
        """A boundary condition that reads inwards needs no halo, since one tile has all of its cells."""
        start, stop = computed.start + distance, computed.stop + distance
        if not self._domain.is_periodic[axis]:
            from_start, from_end = cells[-1] + distance + 1, self._domain.shape[axis] - cells[0] - distance
            if stop > _ANY_TILE.stop and distance > 0 and from_start <= _EDGE_WIDTH:
                stop, self.least_width[axis] = _ANY_TILE.stop, max(self.least_width[axis], from_start)
            if start < 0 and distance < 0 and from_end <= _EDGE_WIDTH:
                start, self.least_width[axis] = 0, max(self.least_width[axis], from_end)
        return range(start, stop)


def _halo_round(parts: Iterable[Box]) -> Halo:
    return tuple(Margin(-side.start, side.stop - _ANY_TILE.stop) for side in boxes.hull(parts) or ())
