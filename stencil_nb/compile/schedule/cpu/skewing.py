"""Loop skewing: delay each stage until the stages that it depends on have passed.

A fused kernel moves a *wavefront* along a schedule dimension, and each stage works a fixed number of
positions behind it: the stage's *skew*. Below, B may overwrite a plane of `u` only when A has made the next
plane of `v`, so B has a skew of 1. The skews grow with each iteration in a sweep, which is time skewing:

    A: v[1:-1] = u[2:] + u[:-2]         for p in wavefront:
    B: u[1:-1] = v[1:-1]          ->        A(p); B(p - 1)          first iteration
                                            A(p - 2); B(p - 3)      second iteration

The *reverse skew* is what the skew would be if the wavefront moved the other way. Split tiling needs both.

Needs: any two accesses to one element, of which one writes, lie a short and constant distance apart. Where
the distance is short only modulo the axis's length, as with `np.roll`, the dimension becomes periodic.

Right because the later stage of each dependence trails the earlier by at least the dependence's distance.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.stages import AffineMap, CpuStage, grid_axes
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

_TOO_FAR = "is read and written at planes that are not a short, fixed distance apart"
_WIDEST_FOLDING = 4 * MAX_DISTANCE


@dataclass(frozen=True)
class Conflict:
    """Stage number `earlier` and the stage that is being placed may touch the same element."""

    earlier: int
    first: ir.Access
    second: ir.Access
    in_an_iteration: bool = True
    between_iterations: bool = False


@dataclass(frozen=True)
class _Link:
    """A dependence between two stages, by their numbers."""

    earlier: int
    later: int
    distance: int
    """The earlier stage's position minus the later's."""
    in_an_iteration: bool
    between_iterations: bool


@dataclass(frozen=True)
class Use:
    """A stage touches a temporary at its own position plus `shift`."""

    stage: int
    access: ir.Access
    shift: int


@dataclass(frozen=True)
class Dimension:
    """One dimension of a schedule: each stage's map onto it, and the dependences between the stages."""

    direction: int
    """`STREAMING` or `TILED`."""
    maps: tuple[AffineMap, ...] = ()
    period: int | None = None
    links: tuple[_Link, ...] = ()

    @property
    def first(self) -> int:
        return min(affine.origin for affine in self.maps)

    @property
    def extent(self) -> int:
        return max(affine.end for affine in self.maps) - self.first

    def extended(self, stage: CpuStage, conflicts: Iterable[Conflict]) -> Dimension:
        """With one more stage, whose origin is moved to the middle of its dependences. Raises Obstacle."""
        affine, number, period = stage.maps[self.direction], len(self.maps), self.period
        maps = (*self.maps, affine)
        found: dict[tuple[int, int, bool, bool], None] = {}
        centre = 0
        for conflict in conflicts:
            gap = _gap(maps[conflict.earlier], conflict.first, affine, conflict.second)
            if gap is None or len({period, *gap[1]} - {None}) > 1:
                raise Obstacle(f"{conflict.second.buffer.label} {_TOO_FAR}")
            distance, periods, length = gap
            period = next(iter(periods), period)
            found[conflict.earlier, distance, conflict.in_an_iteration, conflict.between_iterations] = None
            for candidate in (period, period or length or None):
                others = [_nearest(d, candidate) for earlier, d, *_ in found if earlier != number]
                own = [abs(_nearest(d, candidate)) for earlier, d, *_ in found if earlier == number]
                low, high = min(others, default=0), max(others, default=0)
                if max(high - low, 2 * max(own, default=0)) <= 2 * MAX_DISTANCE:
                    period, centre = candidate, (low + high) // 2
                    break
            else:
                raise Obstacle(f"{conflict.second.buffer.label} {_TOO_FAR}")
        links = (_Link(e, number, d - centre * (e != number), *when) for e, d, *when in found)
        moved = replace(affine, origin=affine.origin + centre)
        return Dimension(self.direction, (*self.maps, moved), period, (*self.links, *links))

    @cached_property
    def reach(self) -> int:
        """The longest distance of a dependence."""
        return max((abs(_nearest(link.distance, self.period)) for link in self.links), default=0)

    @cached_property
    def _known(self) -> list[np.ndarray]:
        return []

    def skews(self, depth: int) -> np.ndarray:
        """For `depth` iterations, indexed [iteration, stage, 0 for the skew or 1 for the reverse skew]."""
        self._work_out(depth)
        return np.array(self._known[:depth])

    def _work_out(self, depth: int) -> None:
        while len(self._known) < depth:
            now = self._known[-1].tolist() if self._known else [[0, 0] for _ in self.maps]
            before = [list(pair) for pair in now]
            arrows = [(link, _nearest(link.distance, self.period)) for link in self.links]
            for link, distance in arrows if self._known else ():
                if link.between_iterations:
                    _hold_back(now[link.later], before[link.earlier], distance)
                    _hold_back(now[link.earlier], before[link.later], -distance)
            for link, distance in arrows:
                if link.in_an_iteration:
                    _hold_back(now[link.later], now[link.earlier], distance)
            for stage, followers in self._producers:
                now[stage] = [
                    min(now[later][side] - sign * d for later, d in followers)
                    for side, sign in enumerate((1, -1))
                ]
            self._known.append(np.array(now))

    @cached_property
    def _producers(self) -> list[tuple[int, list[tuple[int, int]]]]:
        """The stages that feed a temporary, the last first, each with its followers and their distances.

        A producer runs as late as its followers allow, or the folded temporary would need more planes.
        """
        followers: dict[int, list[tuple[int, int]]] = {}
        for link in (link for link in self.links if link.in_an_iteration):
            followers.setdefault(link.earlier, []).append((link.later, _nearest(link.distance, self.period)))
        feeding = {k.earlier for k in self.links if k.in_an_iteration and not k.between_iterations}
        return [(stage, followers[stage]) for stage in sorted(feeding, reverse=True)]

    def narrowest(self, depth: int) -> int:
        """The least distance between two boundaries of split tiles.

        Inverted trapezoids that far apart depend neither on each other nor on the next sweep's trapezoids.
        """
        self._work_out(depth)
        return int(self._known[depth - 1].max(axis=0).sum()) + 2 * self.reach + 1

    def fits_period(self, depth: int) -> bool:
        return self.period is None or self.narrowest(depth) <= self.period

    def uses(self, stages: Sequence[CpuStage], buffer: ir.Buffer) -> list[Use] | None:
        """Each access to a temporary, or None if the temporary cannot be folded along this dimension."""
        axis = next(iter(grid_axes(buffer)[self.direction :]), None)
        if axis is None or buffer.shape[axis] > (self.period or buffer.shape[axis]):
            return None
        found: list[Use] = []
        for number, (stage, affine) in enumerate(zip(stages, self.maps, strict=True)):
            for access in (access for access in stage.accesses if access.buffer is buffer):
                shift, period = affine.shift(access.indices[axis]) or (None, None)
                if shift is None or period not in (None, None if self.direction else self.period):
                    return None
                if found and not self.direction:
                    shift = found[0].shift + _nearest(shift - found[0].shift, self.period)
                found.append(Use(number, access, shift))
        spread = max(use.shift for use in found) - min(use.shift for use in found)
        return found if spread <= _WIDEST_FOLDING and 2 * spread < (self.period or np.inf) else None


def _gap(
    one: AffineMap, first: ir.Access, other: AffineMap, second: ir.Access
) -> tuple[int, set[int], int] | None:
    """Where both touch one element: `one`'s position minus `other`'s, its periods, and the axis's length."""
    # Two stages that one index array places touch the same element at the same point of that array.
    (point,) = ir.identity(1)
    is_pointwise = (point, point) in zip(first.indices, second.indices, strict=True)
    if one.axis is None and one.moving == other.moving and (is_pointwise or not one.lookup):
        return one.origin - other.origin, set(), 0
    for before, after, length in zip(first.indices, second.indices, second.buffer.shape, strict=True):
        if (a := one.shift(before)) and (b := other.shift(after)):
            return b[0] - a[0], {period for _, period in (a, b) if period}, length
    return None


def _nearest(distance: int, period: int | None) -> int:
    return (distance + period // 2) % period - period // 2 if period else distance


def _hold_back(later: list[int], earlier: list[int], distance: int) -> None:
    """Raise a stage's skew and reverse skew to what one dependence asks for."""
    later[:] = max(later[0], earlier[0] + distance), max(later[1], earlier[1] - distance)
