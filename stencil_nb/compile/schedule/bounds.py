"""Bounds inference on boxes: how far past its own box a worker has to compute each value.

A grid is cut into boxes, and each worker, be it a GPU's tile or a rank, owns one. To take several steps
without hearing from the others, it also computes a *halo* round its box. The analysis goes backwards from
what has to be right on the owned box, and widens that by the offsets at which each stage reads. Read upwards:

    u1[i] = u0[i - 1] + u0[i + 1]           u0 is required 2 cells below the box and 2 above
    u2[i] = u1[i - 1] + u1[i + 1]           u1: 1 and 1
    u3[0] = u2[1]                           u2: 0 and 0, since the worker that has cell 0 has cell 1 too

The result is the same for every worker, so it does not depend on their number or on the sizes of their boxes.

Needs: each value is computed by one stage, and boxes are at least `least_width` wide, or the whole axis.
Right because each value is required wherever a stage that is required reads it.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stencil_nb.compile.ir.footprint import Box

Offset = tuple[int, ...]

_EDGE_WIDTH = 8
"""A stage that keeps within so many cells of one end of an axis is a boundary condition there."""


class Margin(NamedTuple):
    """The cells below a box and above it, along one axis. A negative number leaves some of the box out."""

    low: int = 0
    high: int = 0

    def union(self, other: "Margin") -> "Margin":
        return Margin(max(self.low, other.low), max(self.high, other.high))


Halo = tuple[Margin, ...]


@dataclass(frozen=True)
class Domain:
    shape: tuple[int, ...]
    is_periodic: tuple[bool, ...]


@dataclass(frozen=True)
class Producer:
    value: Hashable
    box: Box
    """It holds every cell that the stage may compute."""
    reads: Sequence[tuple[Hashable, Offset]]
    previous: Hashable | None = None
    """What the value is in the other cells."""


class Bounds:
    def __init__(self, producers: Sequence[Producer], results: Iterable[Hashable], domain: Domain) -> None:
        """The `results` have to be right on the owned box."""
        self._domain = domain
        self.halos: dict[Hashable, Halo] = dict.fromkeys(results, (Margin(),) * len(domain.shape))
        """A value that no result depends on has none."""
        self.least_width = [1] * len(domain.shape)
        for producer in reversed(producers):
            if (halo := self.halos.get(producer.value)) is None:
                continue
            if producer.previous is not None:
                self._require(producer.previous, halo)
            for source, offset in producer.reads:
                each_axis = range(len(halo)), halo, producer.box, offset
                self._require(source, tuple(map(self._read_margin, *each_axis)))

    @property
    def widest(self) -> Halo:
        """The halo that holds all the others."""
        return tuple(
            Margin(max(m.low for m in margins), max(m.high for m in margins))
            for margins in zip(*self.halos.values(), strict=True)
        )

    def _require(self, value: Hashable, halo: Halo) -> None:
        self.halos[value] = tuple(map(Margin.union, self.halos.get(value, halo), halo))

    def _read_margin(self, axis: int, margin: Margin, cells: range, distance: int) -> Margin:
        low, high = margin.low - distance, margin.high + distance
        if not self._domain.is_periodic[axis]:
            from_start, from_end = cells[-1] + distance + 1, self._domain.shape[axis] - cells[0] - distance
            if high > 0 and distance > 0 and from_start <= _EDGE_WIDTH:
                high, self.least_width[axis] = 0, max(self.least_width[axis], from_start)
            if low > 0 and distance < 0 and from_end <= _EDGE_WIDTH:
                low, self.least_width[axis] = 0, max(self.least_width[axis], from_end)
        return Margin(low, high)
