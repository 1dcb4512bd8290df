"""Loop skewing: delay each stage until the stages that it depends on have passed.

A fused kernel moves a *wavefront* along a schedule dimension, and each stage works a fixed number of
positions behind it: the stage's *skew*. Below, B may overwrite a plane of `u` only when A has made the next
plane of `v`, so B has a skew of 1. The skews grow with each iteration in a sweep, which is time skewing:

    A: v[1:-1] = u[2:] + u[:-2]         for p in wavefront:
    B: u[1:-1] = v[1:-1]          ->        A(p); B(p - 1)          first iteration
                                            A(p - 2); B(p - 3)      second iteration

The *reverse skew* is what the skew would be if the wavefront moved the other way. Split tiling needs both.

Needs: any two accesses to one element, of which one writes, lie a short distance apart. The distance may
vary, as it does across a mirrored ghost layer, and each of its values then counts as a dependence. Where it
is short only modulo the axis's length, as with `np.roll`, the dimension becomes periodic.

Right because the later stage of each dependence trails the earlier by at least the dependence's distance.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.stages import AffineMap, CpuStage, grid_axes
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

_TOO_FAR = "is read and written at planes that are not a short, fixed distance apart"
_NARROW, _WIDE = 2 * MAX_DISTANCE, 48
"""How far the distances of one stage may spread: on any axis, and on one at least three times as long."""
_MOST_LAYERS = 8

_Distances = dict[tuple[int, int], list[int]]
"""For two stages: how far the second has to trail the first, and how far if the wavefront is reversed."""
_Gap = tuple[Sequence[int], tuple[int, ...], int]
"""Where two stages touch one element: the values of the first's position minus the second's, its periods,
and the axis's length.
"""


class Conflict(NamedTuple):
    """Stage number `earlier` and the stage that is being placed may touch the same element."""

    earlier: int
    first: ir.Access
    second: ir.Access
    in_an_iteration: bool = True
    between_iterations: bool = False


class _Link(NamedTuple):
    """A dependence between two stages, by their numbers."""

    earlier: int
    later: int
    distance: int
    """The earlier stage's position minus the later's."""
    in_an_iteration: bool
    between_iterations: bool


class Use(NamedTuple):
    """A stage touches a temporary at its own position plus `shift`."""

    stage: int
    access: ir.Access
    shift: int
    drift: int = 0
    """What the shift gains from index to index. Such an access has two uses: at its last index, then at 0."""


@dataclass(frozen=True)
class Dimension:
    """One dimension of a schedule: each stage's map onto it, and the dependences between the stages."""

    direction: int
    """`STREAMING` or `TILED`."""
    maps: tuple[AffineMap, ...] = ()
    period: int | None = None
    links: tuple[_Link, ...] = ()
    shapes: tuple[ir.Shape, ...] = ()
    """The box of each stage."""

    @property
    def first(self) -> int:
        return min(affine.origin for affine in self.maps)

    @property
    def extent(self) -> int:
        return max(affine.end for affine in self.maps) - self.first

    def extended(self, stage: CpuStage, conflicts: Iterable[Conflict]) -> Dimension:
        """With one more stage, whose origin is moved to the middle of its dependences. Raises Obstacle."""
        affine, number, period = stage.maps[self.direction], len(self.maps), self.period
        maps, shapes = (*self.maps, affine), (*self.shapes, stage.statement.shape)
        found: dict[tuple[int, int, bool, bool], None] = {}
        others: set[int] = set()  # The distances from earlier stages.
        own: set[int] = set()  # Those from the same stage in another iteration.
        centre = 0
        for earlier, first, second, in_an_iteration, between_iterations in conflicts:
            gap = _gap(maps[earlier], first, affine, second) or _varying_gap(
                (maps[earlier], first, shapes[earlier]), (affine, second, shapes[number])
            )
            if gap is None or (gap[1] and len({period, *gap[1]} - {None}) > 1):
                raise Obstacle(f"{second.buffer.label} {_TOO_FAR}")
            values, periods, length = gap
            for distance in values:
                found[earlier, distance, in_an_iteration, between_iterations] = None
            distances = own if earlier == number else others
            if distances.issuperset(values) and (period or not periods):
                continue
            distances.update(values)
            period = next(iter(periods), period)
            for is_wide, candidate in itertools.product((False, True), (period, period or length or None)):
                nearest = [_nearest(d, candidate) for d in others]
                low, high = min(nearest, default=0), max(nearest, default=0)
                most = min(_WIDE, max(length, *(each.count for each in maps)) // 3) if is_wide else _NARROW
                if max([high - low, *(2 * abs(_nearest(d, candidate)) for d in own)]) <= most:
                    period, centre = candidate, (low + high) // 2
                    break
            else:
                raise Obstacle(f"{second.buffer.label} {_TOO_FAR}")
        links = [_Link(e, number, d - centre * (e != number), *when) for e, d, *when in found]
        moved = replace(affine, origin=affine.origin + centre) if centre else affine
        return Dimension(self.direction, (*self.maps, moved), period, (*self.links, *links), shapes)

    @cached_property
    def _skews(self) -> _Skews:
        return _Skews(self)

    @property
    def reach(self) -> int:
        """The longest distance of a dependence."""
        return self._skews.reach

    def skews(self, depth: int) -> list[tuple[list[int], list[int]]]:
        """For each of `depth` iterations: the skew of each stage, and the reverse skew of each."""
        return self._skews.of(depth)

    def narrowest(self, depth: int) -> int:
        """The least distance between two boundaries of split tiles.

        Inverted trapezoids that far apart depend neither on each other nor on the next sweep's trapezoids.
        """
        forward, reverse = self.skews(depth)[-1]
        return max(forward) + max(reverse) + 2 * self.reach + 1

    def fits_period(self, depth: int) -> bool:
        return self.period is None or self.narrowest(depth) <= self.period

    def uses(self, stages: Sequence[CpuStage], buffer: ir.Buffer) -> list[Use] | None:
        """Each access to a temporary, or None if the temporary cannot be folded along this dimension."""
        axis = next(iter(grid_axes(buffer)[self.direction :]), None)
        if axis is None or buffer.shape[axis] > (self.period or buffer.shape[axis]):
            return None
        found: list[Use] = []
        for number, stage in enumerate(stages):
            affine = self.maps[number]
            for access in stage.by_buffer.get(buffer, ()):
                if affine.moving.offset:  # The code for a ring leaves that out.
                    return None
                index, drift = access.indices[axis], 0
                if affine.axis is not None and access is not stage.target and _is_along(index, affine.axis):
                    drift = index.slope(affine.axis) - affine.slope
                    index = affine.moving + index.offset
                shift, period = affine.shift(index) or (None, None)
                if shift is None or period not in (None, None if self.direction else self.period):
                    return None
                if found and not self.direction:
                    shift = found[0].shift + _nearest(shift - found[0].shift, self.period)
                if drift:
                    found.append(Use(number, access, shift + drift * (affine.count - 1), drift))
                found.append(Use(number, access, shift, drift))
        spread = max(use.shift for use in found) - min(use.shift for use in found)
        most = max(2 * _NARROW, min(_WIDE, buffer.shape[axis] // 3))
        return found if spread <= most and 2 * spread < (self.period or math.inf) else None


class _Skews:
    """The skews of a dimension, worked out iteration by iteration as far as they are asked for."""

    def __init__(self, dimension: Dimension) -> None:
        self._within: _Distances = {}
        self._between: _Distances = {}
        feeding, self.reach = set(), 0
        for earlier, later, distance, in_an_iteration, between_iterations in dimension.links:
            distance = _nearest(distance, dimension.period)
            self.reach = max(self.reach, abs(distance))
            if in_an_iteration:
                _widen(self._within, earlier, later, distance)
            if between_iterations:
                _widen(self._between, earlier, later, distance)
                _widen(self._between, later, earlier, -distance)
            elif in_an_iteration:
                feeding.add(earlier)
        self._producers: dict[int, list[tuple[int, list[int]]]] = {k: [] for k in sorted(feeding)[::-1]}
        """The stages that feed a temporary, the last first, each with its followers and their distances."""
        for (earlier, later), distances in self._within.items():
            if earlier in feeding:
                self._producers[earlier].append((later, distances))
        zeros = [0] * len(dimension.maps)
        self._known = [(self._settled(zeros.copy(), 0), self._settled(zeros, 1))]

    def of(self, depth: int) -> list[tuple[list[int], list[int]]]:
        while len(known := self._known) < depth:  # The list is replaced, since threads may share it.
            self._known = [*known, (self._following(known, 0), self._following(known, 1))]
        return known[:depth]

    def _following(self, known: list[tuple[list[int], list[int]]], side: int) -> list[int]:
        before = known[-1][side]
        if known[1:] and len(gains := {*map(operator.sub, before, known[-2][side])}) == 1:
            (gain,) = gains  # Only differences matter, so what moved all stages alike will do so again.
            return [skew + gain for skew in before]
        now = before.copy()
        _hold_back(now, before, self._between, side)
        return self._settled(now, side)

    def _settled(self, now: list[int], side: int) -> list[int]:
        """A producer runs as late as its followers allow, or the folded temporary would need more planes."""
        _hold_back(now, now, self._within, side)
        for stage, followers in self._producers.items():
            now[stage] = min([now[later] - distances[side] for later, distances in followers])
        return now


def _widen(known: _Distances, earlier: int, later: int, distance: int) -> None:
    distances = known.setdefault((earlier, later), [distance, -distance])
    if distance > distances[0]:
        distances[0] = distance
    elif -distance > distances[1]:
        distances[1] = -distance


def _hold_back(skews: list[int], ahead: list[int], known: _Distances, side: int) -> None:
    """Raise each stage's skew to what its dependences ask for."""
    for (earlier, later), distances in known.items():
        if (least := ahead[earlier] + distances[side]) > skews[later]:
            skews[later] = least


def _is_along(index: ir.Index, axis: int) -> bool:
    """Whether nothing but that axis moves it."""
    return all(atom == ir.Axis(axis) for atom, _ in index.terms)


def _gap(one: AffineMap, first: ir.Access, other: AffineMap, second: ir.Access) -> _Gap | None:
    """The gap, where it is constant."""
    if not (one.moving.terms or other.moving.terms):
        return (one.origin - other.origin,), (), 0
    for before, after, length in zip(first.indices, second.indices, second.buffer.shape, strict=True):
        if (a := one.shift(before)) and (b := other.shift(after)):
            return (b[0] - a[0],), tuple(filter(None, (a[1], b[1]))), length
    # Stages that are placed alike are at one position wherever an element has the same indices in both.
    shared = (index for index, same in zip(first.indices, second.indices, strict=True) if index == same)
    named = {index.terms[0][0] for index in shared if len(index.terms) == 1}
    deciding = (atom for atom in one.moving.atoms() if isinstance(atom, ir.Axis | ir.Var))
    if one.moving == other.moving and all(isinstance(atom, ir.Axis) and atom in named for atom in deciding):
        return (one.origin - other.origin,), (), 0
    return None


def _varying_gap(*sides: tuple[AffineMap, ir.Access, ir.Shape]) -> _Gap | None:
    """From the axis along which both indices stay closest to their stages' positions."""
    (one, first, _), (other, _, _) = sides
    is_thin = one.count * other.count <= _MOST_LAYERS  # As where a row is repeated over a ghost layer.
    gaps: list[_Gap] = [(range(one.origin - other.end + 1, one.end - other.origin), (), 0)] * is_thin
    for axis, length in enumerate(first.buffer.shape):
        a, b = (reach(at.indices[axis] - m.moving + -m.origin, shape) for m, at, shape in sides)
        if a and b and (a[-1] - a[0]) + (b[-1] - b[0]) <= min(_WIDE, length - 1):
            gaps.append((range(b[0] - a[-1], b[-1] - a[0] + 1), (), length))
    return min(gaps, key=lambda gap: len(gap[0]), default=None)


def _nearest(distance: int, period: int | None) -> int:
    return (distance + period // 2) % period - period // 2 if period else distance
