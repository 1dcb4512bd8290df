"""Split tiling: share one sweep among threads, with no redundant work.

A dimension is cut at *boundaries*, one for each thread. In the first phase a thread runs the *trapezoid*
between two boundaries, which narrows with each iteration by the skews. In the second phase it runs the
*inverted trapezoid* that is left around one boundary:

    iteration 3     b b A A A a a a a B B B b b         A, B: the trapezoids of two threads
    iteration 2     b A A A A A a a B B B B B b         a, b: their inverted trapezoids
    iteration 1     A A A A A A A B B B B B B B
                   ^             ^                      boundaries

The dimension is closed to a *circle*, even if it is not periodic, so that every thread has one *piece* of
each kind. A *split tile* is a piece of each dimension. Its phase is the number of its inverted pieces, so
cutting both dimensions gives three phases. Before a phase, a thread waits only for its neighbours.

On a rank, one more trapezoid, the *halo region*, may hold all that lies outside the interior along a
dimension. What has a piece of it, or an inverted trapezoid beside the interior, runs a phase later. So the
first phase needs no message.

Needs: boundaries at least `Dimension.narrowest` apart.

Right because a trapezoid depends on nothing outside itself, and an inverted trapezoid depends only on the
trapezoids on its two sides.
"""

import itertools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK, TILED, grid_axes
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup


@dataclass(frozen=True)
class Tiling:
    """How a fusion group runs. The fields are the schedule's settings of the same names."""

    depth: int
    """The iterations in one sweep."""
    tile: int
    """The width of a tile, in columns. Zero is all that a thread has."""
    chunk: int
    """The planes by which the wavefront advances at a time. Zero is all."""
    split: tuple[int, int]
    """The threads along each dimension."""

    @classmethod
    def parsed(cls, text: str) -> "Tiling":
        """From its `repr`."""
        depth, tile, chunk, rows, columns = map(int, re.findall(r"\d+", text))
        return cls(depth, tile, chunk, (rows, columns))

    @property
    def threads(self) -> int:
        return math.prod(self.split)

    @property
    def is_tiled(self) -> bool:
        return self.tile > 0 or self.split[TILED] > 1


class Run(NamedTuple):
    """A stage's indices along one dimension, from `low` up to `high`.

    Index `p` is ready when the wavefront has reached `ready_at + slope * p`.
    """

    low: int
    high: int
    ready_at: int
    slope: int = 1


@dataclass(frozen=True)
class Piece:
    """A trapezoid, an inverted trapezoid or, with no boundaries, a whole dimension."""

    boundaries: tuple[tuple[int, int], ...] = ()
    """The number and position of each: two for a trapezoid, and one for an inverted trapezoid."""
    is_late: bool = False
    """On a rank: it waits one more phase, for the halos."""

    @property
    def is_inverted(self) -> bool:
        return len(self.boundaries) == 1


class Cut:
    """One dimension of a fusion group, divided among threads."""

    def __init__(
        self, group: FusionGroup, direction: int, depth: int, parts: int, interior: list[int]
    ) -> None:
        """`interior` has the boundaries in a rank's interior, if there is to be a halo region."""
        self.dimension = dimension = group.dimensions[direction]
        self.skews = [list(zip(*sides, strict=True)) for sides in dimension.skews(depth)]
        """For each iteration and stage: the skew and the reverse skew."""
        self.circle = _circle(group, direction)
        self.uses = {buffer: dimension.uses(group.stages, buffer) or [] for buffer in group.folded}
        uses = itertools.chain(*self.uses.values()) if direction == STREAMING else ()
        drifting, loops = {use.stage for use in uses if use.drift}, itertools.chain(*group.row_loops.values())
        self._plane_by_plane = {loop.first for loop in loops if not drifting.isdisjoint(loop.numbers)}
        """A row loop goes by the runs of its first stage."""
        self.pieces = [[Piece()]]
        """For each thread: its trapezoid, and the inverted one after it. The last has any halo region."""
        self.has_halo_region = bool(interior)
        has_boundaries = bool(dimension.period or parts > 1 or interior)
        self.has_inverted = has_boundaries and any(map(any, self.skews[-1]))
        if has_boundaries:
            positions = interior or _boundaries(group, direction, depth, parts, self.circle)
            boundaries = [*enumerate(positions), (0, positions[0] + self.circle)]
            self.pieces = [
                [Piece(pair, number == parts), Piece(pair[1:], self.has_halo_region)][: 1 + self.has_inverted]
                for number, pair in enumerate(itertools.pairwise(boundaries))
            ]
            self.pieces[parts - 1 :] = [list(itertools.chain(*self.pieces[parts - 1 :]))]

    def runs(self, piece: Piece, iteration: int, stage: int) -> list[Run]:
        """A stage's part of a piece. One that mirrors or repeats a ring's planes has a run for each plane."""
        runs = self._runs(piece, iteration, stage)
        if stage in self._plane_by_plane:
            return [run._replace(low=p, high=p + 1) for run in runs for p in range(run.low, run.high)]
        return runs

    def _runs(self, piece: Piece, iteration: int, stage: int) -> list[Run]:
        """One for each time that the stage comes round the circle."""
        affine, (skew, reverse_skew) = self.dimension.maps[stage], self.skews[iteration][stage]
        if not piece.boundaries:
            return [Run(0, affine.count, affine.origin + skew, affine.slope)]
        start, end = piece.boundaries[0][1], piece.boundaries[-1][1]
        low, high = start + reverse_skew, end - skew
        if piece.is_inverted:
            low, high = start - skew, end + reverse_skew
        runs = []
        for lap in self.laps(low, high, affine.origin, affine.end):
            first, stop = affine.first_from(low - lap), affine.first_from(high - lap)
            if first < stop:
                runs.append(Run(first, stop, affine.origin + lap + skew, affine.slope))
        return runs

    def laps(self, low: int, high: int, origin: int, end: int) -> range:
        """The multiples of the circle that move some positions from `origin` up to `end` into a range."""
        first = (low - end) // self.circle * self.circle + self.circle
        return range(first, high - origin, self.circle)


def _circle(group: FusionGroup, direction: int) -> int:
    lengths = [buffer.shape[grid_axes(buffer)[direction]] for buffer in group.folded]
    return group.dimensions[direction].period or max([group.dimensions[direction].extent, *lengths])


def most_parts(group: FusionGroup, direction: int, depth: int) -> int:
    """How many threads fit along a dimension. Zero if its period is too short even for one."""
    dimension = group.dimensions[direction]
    if direction == TILED and any(stage.is_by_planes for stage in group.stages):
        return int(not dimension.period)  # The tiles of a plane are reduced one after another, in order.
    narrowest = SUM_BLOCK if group.stages[-1].is_1d_reduction else dimension.narrowest(depth)
    return dimension.period // narrowest if dimension.period else max(dimension.extent // narrowest, 1)


def _boundaries(group: FusionGroup, direction: int, depth: int, parts: int, circle: int) -> list[int]:
    """Positions that share the work evenly, or else the length."""
    dimension, granule = group.dimensions[direction], SUM_BLOCK if group.stages[-1].is_1d_reduction else 1
    even = [dimension.first + number * circle // parts // granule * granule for number in range(parts)]
    if dimension.period or granule > 1:
        return even
    corners = sorted({corner for affine in dimension.maps for corner in (affine.origin, affine.end)})
    done = sum(
        np.interp(corners, (affine.origin, affine.end), (0, work(stage.statement)))
        for stage, affine in zip(group.stages, dimension.maps, strict=True)
    )
    shares = np.interp(np.arange(1, parts) / parts, done / np.max(done), corners)
    fair = [dimension.first, *map(round, shares)]
    return fair if np.diff([*fair, dimension.first + circle]).min() >= dimension.narrowest(depth) else even


def cuts_of(group: FusionGroup, tiling: Tiling) -> list[Cut]:
    depth, split = tiling.depth, tiling.split
    interior = {
        k: each.boundaries(_circle(group, k), group.dimensions[k].narrowest(depth), split[k])
        for k, each in (group.interior or {}).items()
    }
    interior = interior if all(interior.values()) else {}
    directions = (STREAMING, TILED)[: 1 + (tiling.is_tiled or TILED in interior)]
    return [Cut(group, k, depth, split[k], interior.get(k, [])) for k in directions]


def split_tiles_of(cuts: list[Cut], thread: int) -> list[list[tuple[Piece, ...]]]:
    """A thread's split tiles, phase by phase."""
    counts = [len(cut.pieces) for cut in cuts]
    later_phases = sum(cut.has_inverted for cut in cuts) + any(cut.has_halo_region for cut in cuts)
    phases: list[list[tuple[Piece, ...]]] = [[] for _ in range(1 + later_phases)]
    if thread < math.prod(counts):
        place = np.unravel_index(thread, counts)
        for split_tile in itertools.product(*(cut.pieces[k] for cut, k in zip(cuts, place, strict=True))):
            is_late = any(piece.is_late for piece in split_tile)
            phases[sum(piece.is_inverted for piece in split_tile) + is_late].append(split_tile)
    return phases


def neighbours_of(split: tuple[int, int], threads: int, thread: int) -> list[int]:
    """The threads that one thread waits for before a phase.

    A thread with no split tiles keeps step with one that has some, so that neither runs far ahead.
    """
    rows, columns = split
    if thread >= rows * columns:
        return [thread % (rows * columns)]
    row, column = divmod(thread, columns)
    around = {(row + i) % rows * columns + (column + j) % columns for i in (-1, 0, 1) for j in (-1, 0, 1)}
    return sorted({*around, *range(thread, threads, rows * columns)} - {thread})
