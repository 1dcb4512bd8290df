"""Stages placed on a common line of positions, so that all that depend on each other lie close.

Two stages that touch one element, one of them writing, must do so at a short, fixed distance. The later
then *lags* far enough behind the front for the element to be touched in the program's order. Where the
distance is short only the other way round, as with a roll or a periodic ghost layer, the line is a circle.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.stages import Stage, Track, grid_axes
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

_TOO_FAR = "is read and written at planes that are not a short, fixed distance apart"
_WIDEST_WINDOW = 4 * MAX_DISTANCE


@dataclass(frozen=True)
class Conflict:
    """Stage number `earlier` and the one that is being placed may touch the same element."""

    earlier: int
    first: ir.Access
    second: ir.Access
    in_an_iteration: bool = True
    between_iterations: bool = False


@dataclass(frozen=True)
class _Link:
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
class Line:
    direction: int
    tracks: tuple[Track, ...] = ()
    period: int | None = None
    links: tuple[_Link, ...] = ()

    @property
    def first(self) -> int:
        return min(track.origin for track in self.tracks)

    @property
    def extent(self) -> int:
        return max(track.end for track in self.tracks) - self.first

    def extended(self, stage: Stage, conflicts: Iterable[Conflict]) -> Line:
        """The line with one more stage. Raises Obstacle."""
        track, number, period = stage.tracks[self.direction], len(self.tracks), self.period
        tracks = (*self.tracks, track)
        found: dict[tuple[int, int, bool, bool], None] = {}
        centre = 0
        for conflict in conflicts:
            gap = _gap(tracks[conflict.earlier], conflict.first, track, conflict.second)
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
        moved = replace(track, origin=track.origin + centre)
        return Line(self.direction, (*self.tracks, moved), period, (*self.links, *links))

    @cached_property
    def reach(self) -> int:
        """The longest distance of a dependence."""
        return max((abs(_nearest(link.distance, self.period)) for link in self.links), default=0)

    @cached_property
    def _known(self) -> list[np.ndarray]:
        return []

    def delays(self, depth: int) -> np.ndarray:
        """The lag and the lead of each stage in each of `depth` iterations, indexed [iteration, stage, 0 or
        1].

        A stage runs its lag behind the front, stops that far short of a seam, and starts its lead past one.
        """
        self._work_out(depth)
        return np.array(self._known[:depth])

    def _work_out(self, depth: int) -> None:
        while len(self._known) < depth:
            now = self._known[-1].tolist() if self._known else [[0, 0] for _ in self.tracks]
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
        """The stages that feed a temporary, the last first, each with all that have to follow it in an
        iteration.

        They run as late as those allow, or the temporary's window would have to span the wait.
        """
        followers: dict[int, list[tuple[int, int]]] = {}
        for link in (link for link in self.links if link.in_an_iteration):
            followers.setdefault(link.earlier, []).append((link.later, _nearest(link.distance, self.period)))
        feeding = {
            link.earlier for link in self.links if link.in_an_iteration and not link.between_iterations
        }
        return [(stage, followers[stage]) for stage in sorted(feeding, reverse=True)]

    def narrowest(self, depth: int) -> int:
        """Seams this far apart have wedges that are independent, also of the next sweep's trapezoids."""
        self._work_out(depth)
        return int(self._known[depth - 1].max(axis=0).sum()) + 2 * self.reach + 1

    def can_go_round(self, depth: int) -> bool:
        return self.period is None or self.narrowest(depth) <= self.period

    def uses(self, stages: Sequence[Stage], buffer: ir.Buffer) -> list[Use] | None:
        """How a temporary is touched, if a window that moves along this line can hold it."""
        axis = next(iter(grid_axes(buffer)[self.direction :]), None)
        if axis is None or buffer.shape[axis] > (self.period or buffer.shape[axis]):
            return None
        found: list[Use] = []
        for number, (stage, track) in enumerate(zip(stages, self.tracks, strict=True)):
            for access in (access for access in stage.accesses if access.buffer is buffer):
                shift, period = track.shift(access.indices[axis]) or (None, None)
                if shift is None or period not in (None, None if self.direction else self.period):
                    return None
                if found and not self.direction:
                    shift = found[0].shift + _nearest(shift - found[0].shift, self.period)
                found.append(Use(number, access, shift))
        spread = max(use.shift for use in found) - min(use.shift for use in found)
        return found if spread <= _WIDEST_WINDOW and 2 * spread < (self.period or np.inf) else None


def _gap(one: Track, first: ir.Access, other: Track, second: ir.Access) -> tuple[int, set[int], int] | None:
    """Where both touch one element: `one`'s position minus `other`'s, its periods, and the axis's length."""
    # Stages that are placed by the same indices meet where each is at the same point of its list.
    is_pointwise = any(
        a == b == ir.identity(1)[0] for a, b in zip(first.indices, second.indices, strict=True)
    )
    if one.axis is None and one.moving == other.moving and (is_pointwise or not one.lookup):
        return one.origin - other.origin, set(), 0
    for before, after, length in zip(first.indices, second.indices, second.buffer.shape, strict=True):
        if (a := one.shift(before)) and (b := other.shift(after)):
            return b[0] - a[0], {period for _, period in (a, b) if period}, length
    return None


def _nearest(distance: int, period: int | None) -> int:
    return (distance + period // 2) % period - period // 2 if period else distance


def _hold_back(later: list[int], earlier: list[int], distance: int) -> None:
    later[:] = max(later[0], earlier[0] + distance), max(later[1], earlier[1] - distance)
