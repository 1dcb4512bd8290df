"""Sets of planes along one axis, and the planes that the rows of a statement touch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir


@dataclass(frozen=True)
class Planes:
    runs: tuple[range, ...] = ()
    """Rising, and with gaps between."""

    @staticmethod
    def of(*runs: range) -> Planes:
        joined: list[range] = []
        for run in sorted(filter(None, runs), key=lambda run: run.start):
            if joined and run.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, run.stop))
            else:
                joined.append(run)
        return Planes(tuple(joined))

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __or__(self, other: Planes) -> Planes:
        return Planes.of(*self.runs, *other.runs)

    def __and__(self, other: Planes) -> Planes:
        pairs = itertools.product(self.runs, other.runs)
        return Planes.of(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def __sub__(self, other: Planes) -> Planes:
        edges = [-(2**62), *(edge for run in other.runs for edge in (run.start, run.stop)), 2**62]
        return self & Planes.of(*map(range, edges[::2], edges[1::2]))

    def __str__(self) -> str:
        return ", ".join(f"{run.start}:{run.stop}" for run in self.runs) or "none"


def union(sets: Iterable[Planes]) -> Planes:
    return Planes.of(*(run for planes in sets for run in planes.runs))


def is_known(index: ir.Index) -> bool:
    """Whether the planes that an index names are fixed before the run."""
    return not any(isinstance(atom, ir.Var | ir.Lookup) for atom in index.atoms())


def driver_of(index: ir.Index, shape: ir.Shape) -> int | None:
    """The axis of a statement that moves an index most."""
    moving = [axis for axis, length in enumerate(shape) if length > 1 and index.slope(axis)]
    return max(moving, key=lambda axis: abs(index.slope(axis)), default=None)


@dataclass(frozen=True)
class Footprint:
    """Row `i` touches the planes from `pace * i + low` to `pace * i + high`.

    With a period it touches one, and that is `base` plus the remainder.
    """

    pace: int
    low: int
    high: int
    period: int | None = None
    base: int = 0

    @staticmethod
    def of(index: ir.Index, shape: ir.Shape, driver: int | None) -> Footprint:
        """The rows lie along the statement's axis `driver`. Without one, there is a single row."""
        match index.terms:
            case ((ir.Wrap(ir.Index(offset, ((ir.Axis(axis), pace),)), period), 1),) if axis == driver:
                return Footprint(pace, offset, offset, period, index.offset)
        pace, low, high = 0, index.offset, index.offset
        for atom, coefficient in index.terms:
            assert isinstance(atom, ir.Axis | ir.Wrap)
            if isinstance(atom, ir.Axis) and atom.number == driver:
                pace = coefficient
                continue
            far = coefficient * ((shape[atom.number] if isinstance(atom, ir.Axis) else atom.period) - 1)
            low, high = low + min(far, 0), high + max(far, 0)
        return Footprint(pace, low, high)

    def image(self, rows: Planes) -> Planes:
        return Planes.of(*(self.span(part) for run in rows.runs for part in self.unbroken(run)))

    def span(self, rows: range) -> range:
        """The planes of rows among which the index does not wrap."""
        first, last = sorted((self.pace * rows[0], self.pace * rows[-1]))
        shift = self.shift(rows)
        return range(first + self.low + shift, last + self.high + shift + 1)

    def shift(self, rows: range) -> int:
        """What wrapping adds to the planes of such rows."""
        lap = (self.pace * rows[0] + self.low) // self.period * self.period if self.period else 0
        return self.base - lap

    def unbroken(self, rows: range) -> Iterator[range]:
        """The rows, in parts among which the index does not wrap."""
        while rows:
            count = len(rows)
            if self.period:
                plane = (self.pace * rows[0] + self.low) % self.period
                count = (self.period - 1 - plane if self.pace > 0 else plane) // abs(self.pace) + 1
            yield rows[:count]
            rows = rows[count:]

    def unwrapped(self, driver: int, rows: range) -> ir.Index:
        """An index with a period, as it is for such rows."""
        return ir.Index(self.low + self.shift(rows), ((ir.Axis(driver), self.pace),))

    def preimage(self, planes: Planes, count: int) -> Planes:
        """Those of `count` rows that touch any of the planes."""
        found = []
        for rows, run in itertools.product(self.unbroken(range(count)), planes.runs):
            least, most = run[0] - self.high - self.shift(rows), run[-1] - self.low - self.shift(rows)
            if self.pace < 0:
                least, most = -most, -least
            if self.pace:
                first, last = -(-least // abs(self.pace)), most // abs(self.pace)
                found.append(range(max(first, rows.start), min(last + 1, rows.stop)))
            elif least <= 0 <= most:
                found.append(rows)
        return Planes.of(*found)


def between_wraps(footprints: Iterable[Footprint], rows: Planes) -> list[range]:
    """The rows, in parts among which none of the indices wraps."""
    parts = list(rows.runs)
    for footprint in footprints:
        parts = [part for run in parts for part in footprint.unbroken(run)]
    return parts
