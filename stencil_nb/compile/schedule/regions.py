"""Regions: sets of an array's elements, as unions of boxes.

A five-point stencil requires a cross, which is two boxes. So its halo has no corners, and a rank hears from
four neighbours and not from eight.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from stencil_nb.compile import boxes
from stencil_nb.compile.ir.footprint import Box


@dataclass(frozen=True)
class IntervalSet:
    """A set of integers, such as planes or rows."""

    ranges: tuple[range, ...] = ()
    """In ascending order, with a gap between any two."""

    @staticmethod
    def of(*ranges: range) -> IntervalSet:
        joined: list[range] = []
        for part in sorted(filter(None, ranges), key=lambda part: part.start):
            if joined and part.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, part.stop))
            else:
                joined.append(part)
        return IntervalSet(tuple(joined))

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __or__(self, other: IntervalSet) -> IntervalSet:
        return IntervalSet.of(*self.ranges, *other.ranges)

    def __and__(self, other: IntervalSet) -> IntervalSet:
        pairs = itertools.product(self.ranges, other.ranges)
        return IntervalSet.of(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def __sub__(self, other: IntervalSet) -> IntervalSet:
        edges = [-(2**62), *(edge for part in other.ranges for edge in (part.start, part.stop)), 2**62]
        return self & IntervalSet.of(*map(range, edges[::2], edges[1::2]))

    def __str__(self) -> str:
        return ", ".join(f"{part.start}:{part.stop}" for part in self.ranges) or "none"


EMPTY = IntervalSet()


@dataclass(frozen=True)
class Region:
    parts: tuple[Box, ...] = ()
    """They may overlap, but no two of them make one box."""

    @staticmethod
    def of(*parts: Box) -> Region:
        return NOWHERE._adding(part for part in parts if all(part))

    @staticmethod
    def product(sides: Iterable[IntervalSet]) -> Region:
        return Region(tuple(itertools.product(*(side.ranges for side in sides))))

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __or__(self, other: Region) -> Region:
        return self._adding(other.parts) if self.parts else other

    def __sub__(self, other: Region) -> Region:
        left = list(self.parts)
        for hole in other.parts:
            left = [rest for part in left for rest in boxes.outside(part, hole)]
        return Region.of(*left)

    def planes(self, axis: int) -> IntervalSet:
        return IntervalSet.of(*(part[axis] for part in self.parts))

    def disjoint(self) -> list[Box]:
        """Boxes that have each element once."""
        found: list[Box] = []
        for part in sorted(self.parts, key=boxes.size, reverse=True):
            found += (Region((part,)) - Region(tuple(found))).parts
        return sorted(Region.of(*found).parts, key=lambda part: [side.start for side in part])

    def _adding(self, others: Iterable[Box]) -> Region:
        parts = list(self.parts)
        for box in others:
            position = 0
            while position < len(parts):
                if (both := _as_one(parts[position], box)) is None:
                    position += 1
                elif both is parts[position]:
                    break
                else:
                    del parts[position]
                    box, position = both, 0
            else:
                parts.append(box)
        return Region(tuple(parts))


NOWHERE = Region()


def _as_one(first: Box, second: Box) -> Box | None:
    """The union of two boxes, if that is a box."""
    unequal = [(a, b) for a, b in zip(first, second, strict=True) if a != b]
    if all(a.start <= b.start and b.stop <= a.stop for a, b in unequal):
        return first
    if all(b.start <= a.start and a.stop <= b.stop for a, b in unequal):
        return second
    (a, b), *more = unequal
    return None if more or a.start > b.stop or b.start > a.stop else boxes.hull([first, second])
