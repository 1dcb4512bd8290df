"""Storage folding: keep only those planes of a temporary that are still to be read.

In each split tile, each iteration of a sweep has a *ring*, a circular buffer that is one tile wide:

    flux[p] = u[p + 1] - u[p]               ring[p % 2] = u[p + 1] - u[p]
    u[p] += flux[p] - flux[p - 1]     ->    u[p] += ring[p % 2] - ring[(p - 1) % 2]

Values that outlive a ring are copied to one of three other stores:

- A *boundary buffer* holds what two split tiles both touch. A stage copies there what it has just written,
  and an inverted trapezoid fetches a plane from there before it first touches the plane.
- A *tile buffer* passes the last columns of one tile to the next tile of the same thread.
- The whole array gets the final iteration's values, if the user can see the temporary afterwards.

A *coordinate* is a position plus a use's shift: the temporary's index, except that it goes on rising where
the index wraps round.

Needs: a temporary that `fusion.py` has marked as folded, so all its uses are at short shifts.

Right because a ring has room for every plane between the first stage that touches it and the last.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.skewing import Use
from stencil_nb.compile.schedule.cpu.split_tiling import Cut, Piece, Run
from stencil_nb.compile.schedule.cpu.stages import STREAMING, TILED, grid_axes
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup

CACHE_LINE = 64
_SHORTEST_PADDED_ROW = 24


class Store(NamedTuple):
    """A ring, a boundary buffer or a tile buffer, as a place in scratch memory."""

    area: int | None
    """The thread whose own it is, or None if it is shared."""
    offset: int
    """In bytes, from the start of the area."""
    strides: ir.Shape
    """In elements, for each of the buffer's axes."""


class Scratch:
    """Lays out a plan's scratch memory: an area for each thread, and one that all share."""

    def __init__(self) -> None:
        self.sizes: Counter[int | None] = Counter()
        self._used: Counter[int | None] = Counter()
        self._shared: dict[Hashable, Store] = {}
        self._thread = 0

    def begin_split_tile(self, thread: int) -> None:
        self._thread, self._used[thread] = thread, 0

    def own(self, buffer: ir.Buffer, lengths: dict[int, int], alignment: int = 0) -> Store:
        """A store that lasts for one split tile. Its rows start `alignment` elements into a cache line."""
        store = self._take(self._thread, buffer, lengths)
        return store._replace(offset=store.offset + alignment * buffer.dtype.itemsize % CACHE_LINE)

    def _take(self, area: int | None, buffer: ir.Buffer, lengths: dict[int, int]) -> Store:
        """Room for a buffer with some of its axes at other lengths. Rows start on cache lines."""
        shape, order = [lengths.get(k, n) for k, n in enumerate(buffer.shape)], ir.memory_order(buffer)
        row = next(axis for axis in reversed(order) if buffer.shape[axis] > 1)
        if shape[row] >= _SHORTEST_PADDED_ROW:
            shape[row] += -shape[row] % (CACHE_LINE // buffer.dtype.itemsize)
        store = Store(area, self._used[area], ir.dense_strides(tuple(shape), order))
        cache_lines = -(-store.strides[order[0]] * shape[order[0]] * buffer.dtype.itemsize // CACHE_LINE)
        # An odd count keeps one store after another out of the same cache sets.
        self._used[area] += (cache_lines + 1 | 1) * CACHE_LINE
        self.sizes[area] = max(self.sizes[area], self._used[area])
        return store

    def share(self, key: Hashable, buffer: ir.Buffer, lengths: dict[int, int]) -> Store:
        if key not in self._shared:
            self._shared[key] = self._take(None, buffer, lengths)
        return self._shared[key]


class Copy(NamedTuple):
    """Between a ring and a store. Coordinate `c` of each run is at `c + offset` in the store."""

    outward: bool
    store: Store | None
    """None is the whole array."""
    runs: tuple[Run, ...]
    offsets: tuple[int, ...]
    box: tuple[range, ...]
    """For the axes that are not cut."""
    columns: int
    """How many it copies at each step along the tiled dimension."""
    follows_tile: bool = False
    """The store moves with the tile, as the ring does."""


class _Side:
    """A temporary along one dimension, in one iteration and split tile."""

    def __init__(
        self, cut: Cut, piece: Piece, axis: int, uses: list[Use], skews: list[tuple[int, int]], touched: range
    ) -> None:
        self.cut, self.piece, self.axis, self.uses, self.touched = cut, piece, axis, uses, touched
        waits = [skews[use.stage][0] - use.shift for use in uses]
        self.wait_of = {use[:2]: (wait, use.drift) for use, wait in zip(uses, waits, strict=True)}
        """For each stage and access: how far past a coordinate the wavefront is at index 0, and the drift."""
        self.waits = range(min(waits), max(waits) + 1)
        """From the first use of a coordinate to the last."""
        reverse = [skews[use.stage][1] + use.shift for use in uses]
        left, right = range(-self.waits[-1], -self.waits[0]), range(min(reverse), max(reverse))
        found = [range(left.start, right.stop)] if left.stop > right.start else [left, right]
        self.boundary_ranges = [
            ((axis, boundary, shared.start), range(position + shared.start, position + shared.stop))
            for boundary, position in piece.boundaries
            for shared in found
            if shared
        ]
        """The key and the coordinates of each boundary buffer that the piece touches."""


class Folding:
    """A temporary in one iteration and split tile: its ring, and the copies into and out of the ring."""

    def __init__(
        self,
        buffer: ir.Buffer,
        iteration: int,
        sides: list[_Side],
        wavefronts: list[range],
        scratch: Scratch,
        alignment: int,
    ) -> None:
        self.buffer, self._iteration, self._sides, self._scratch = buffer, iteration, sides, scratch
        self.axes, self._whole_box = [side.axis for side in sides], tuple(map(range, buffer.shape))
        lengths = [w.step + len(side.waits) - 1 for side, w in zip(sides, wavefronts, strict=True)]
        self.planes = lengths[STREAMING] = min(lengths[STREAMING], len(sides[STREAMING].touched))
        self.first_plane = sides[STREAMING].touched.start
        self.first_column = -sides[TILED].waits[-1] if sides[1:] else 0
        """The ring's first column, counted from the wavefront along the tiled dimension."""
        self._tile, self._columns = wavefronts[-1].step, lengths[-1]
        is_cut_in_rows = sides[1:] and buffer.strides[self.axes[TILED]] == 1
        alignment += wavefronts[TILED].start + self.first_column if is_cut_in_rows else 0
        self.ring = scratch.own(buffer, dict(zip(self.axes, lengths, strict=True)), alignment)
        self.first_stage, self.last_stage = sides[STREAMING].uses[0].stage, sides[STREAMING].uses[-1].stage
        self._tile_buffer = None
        if sides[1:] and len(wavefronts[TILED]) > 1 and self._columns > self._tile:
            sizes = len(sides[STREAMING].touched), self._columns - self._tile
            self._tile_buffer = scratch.own(buffer, dict(zip(self.axes, sizes, strict=True)))

    def origin(self, direction: int, stage: int, access: ir.Access, run: Run) -> int:
        """The coordinate that an access touches at index zero of a run.

        A ring's planes are taken to rise with the index. Where they do not, each run is a single plane.
        """
        wait, drift = self._sides[direction].wait_of[stage, access]
        return run.ready_at - wait + (drift * run.low if direction == STREAMING else 0)

    def fetches(self) -> Iterator[Copy]:
        """Before the first stage. A boundary buffer is never older than the tile buffer, so comes last."""
        ready_at = self._sides[STREAMING].waits[0], -self.first_column
        yield from self._through_tile_buffer(False, ready_at)
        copy = Copy(False, None, self._touched(ready_at), (), self._whole_box, self._columns)
        for direction, side in enumerate(self._sides):
            if side.piece.is_inverted:
                yield from self._through_boundary_buffers(direction, copy)

    def publications(
        self,
        stage: int,
        statement: ir.Assign | ir.Reduce,
        target: ir.Access,
        runs: tuple[Run, ...],
        whole: bool,
    ) -> Iterator[Copy]:
        """After a stage has written: exactly its own elements, since a neighbour may write those beside."""
        origins = [self.origin(direction, stage, target, run) for direction, run in enumerate(runs)]
        written = tuple(
            Run(r.low + o, r.high + o, r.ready_at - o) for r, o in zip(runs, origins, strict=True)
        )
        box = tuple(reach(index, statement.shape) or range(0) for index in target.indices)
        copy = Copy(True, None, written, (), box, self._tile)
        for direction in range(len(runs)):
            yield from self._through_boundary_buffers(direction, copy)
        if whole:
            yield from _placed(copy, [self._laps(k, run) for k, run in enumerate(written)])

    def handovers(self) -> Iterator[Copy]:
        """After the last stage: the columns that the next tile needs."""
        ready_at = self._sides[STREAMING].waits[-1], -self.first_column - self._tile
        return self._through_tile_buffer(True, ready_at)

    def _touched(self, ready_at: tuple[int, int]) -> tuple[Run, ...]:
        sides = zip(self._sides, ready_at, strict=False)
        return tuple(Run(side.touched.start, side.touched.stop, ready) for side, ready in sides)

    def _through_tile_buffer(self, outward: bool, ready_at: tuple[int, int]) -> Iterator[Copy]:
        if store := self._tile_buffer:
            offsets, columns = (-self.first_plane, ready_at[TILED]), self._columns - self._tile
            yield Copy(outward, store, self._touched(ready_at), offsets, self._whole_box, columns, True)

    def _through_boundary_buffers(self, direction: int, copy: Copy) -> Iterator[Copy]:
        side, run = self._sides[direction], copy.runs[direction]
        for key, shared in side.boundary_ranges:
            if shared.stop <= run.low or run.high <= shared.start:
                continue
            places = [
                [(shared, -shared.start)] if k == direction else self._laps(k, other)
                for k, other in enumerate(copy.runs)
            ]
            for placed in _placed(copy, places):
                name, lengths = (self.buffer, self._iteration, key), {side.axis: len(shared)}
                yield placed._replace(store=self._scratch.share(name, self.buffer, lengths))

    def _laps(self, direction: int, run: Run) -> list[tuple[range, int]]:
        """The coordinates at which the whole axis lies, each time round."""
        side = self._sides[direction]
        length = self.buffer.shape[side.axis]
        laps = side.cut.laps(run.low, run.high, 0, length)
        return [(range(lap, lap + length), -lap) for lap in laps]


def alignment_of(buffer: ir.Buffer, group: FusionGroup) -> int:
    """Where a temporary's rows begin in those of the arrays that it comes from, so that vectors line up."""
    writers = (stage for stage in group.stages if stage.target and stage.target.buffer is buffer)
    folded = group.folded
    stage = max(writers, key=lambda writer: work(writer.statement))
    offsets = [
        index.offset
        for access in stage.accesses
        for index, stride in zip(access.indices, access.buffer.strides, strict=True)
        if stride == 1 and index.terms and (access is stage.target or access.buffer not in folded)
    ]
    return statistics.median_low(offsets[1:]) - offsets[0] if offsets[1:] else 0


def sides_of(
    buffer: ir.Buffer, cuts: list[Cut], pieces: tuple[Piece, ...], iteration: int, runs: list[list[list[Run]]]
) -> list[_Side]:
    """One for each piece of a split tile. Empty where the split tile does not touch the temporary.

    `runs` has those of each piece and stage.
    """
    sides = []
    for cut, piece, axis, runs_of in zip(cuts, pieces, grid_axes(buffer), runs, strict=False):
        uses, skews = cut.uses[buffer], cut.skews[iteration]
        ends: list[int] = []
        for stage, _, shift, _ in uses:
            for low, high, ready_at, slope in runs_of[stage]:
                origin = ready_at - skews[stage][0] + shift
                ends += origin + slope * low, origin + slope * (high - 1)
        if not ends:
            return []
        sides.append(_Side(cut, piece, axis, uses, skews, range(min(ends), max(ends) + 1)))
    return sides


def _placed(copy: Copy, places: list[list[tuple[range, int]]]) -> Iterator[Copy]:
    """The parts of a copy that fall in each combination of ranges, with the offsets that go with them."""
    for combination in itertools.product(*places):
        runs = tuple(
            Run(max(run.low, within.start), min(run.high, within.stop), run.ready_at)
            for run, (within, _) in zip(copy.runs, combination, strict=True)
        )
        if all(run.low < run.high for run in runs):
            yield copy._replace(runs=runs, offsets=tuple(offset for _, offset in combination))
