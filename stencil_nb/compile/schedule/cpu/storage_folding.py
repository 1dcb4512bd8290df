"""Where a folded temporary lives.

In each zone, each iteration of a sweep has a *ring* for it: a few planes, one tile wide. What two zones both
touch is a thin *band* at their boundary. It is copied there as it is written, and a wedge fetches it from
there before it first touches a plane. A *strip* passes the last columns of one tile to the next in the same
way. The final iteration also copies what it writes to the whole array, if the user is to see that.

A coordinate here is a position plus a shift. It goes on rising where an index wraps round.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.skewing import Use
from stencil_nb.compile.schedule.cpu.split_tiling import Cut, Piece, Run
from stencil_nb.compile.schedule.cpu.stages import ACROSS, MARCH, Track, grid_axes
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave

CACHE_LINE = 64
_SHORTEST_PADDED_ROW = 24


@dataclass(frozen=True)
class Store:
    area: int | None
    """The thread whose own it is, or None if it is shared."""
    offset: int
    """In bytes, from the start of the area."""
    strides: ir.Shape
    """In elements, for each of the buffer's axes."""


class Scratch:
    def __init__(self) -> None:
        self.sizes: Counter[int | None] = Counter()
        self._used: Counter[int | None] = Counter()
        self._shared: dict[Hashable, Store] = {}
        self._thread = 0

    def begin_zone(self, thread: int) -> None:
        self._thread, self._used[thread] = thread, 0

    def own(self, buffer: ir.Buffer, lengths: dict[int, int], phase: int = 0) -> Store:
        """For the length of the zone. Its rows start `phase` elements into a cache line."""
        store = self._take(self._thread, buffer, lengths)
        return replace(store, offset=store.offset + phase * buffer.dtype.itemsize % CACHE_LINE)

    def _take(self, area: int | None, buffer: ir.Buffer, lengths: dict[int, int]) -> Store:
        """Room for a buffer with some of its axes at other lengths. Rows start on cache lines."""
        shape, order = [lengths.get(k, n) for k, n in enumerate(buffer.shape)], ir.memory_order(buffer)
        row = next(axis for axis in reversed(order) if buffer.shape[axis] > 1)
        if shape[row] >= _SHORTEST_PADDED_ROW:
            shape[row] += -shape[row] % (CACHE_LINE // buffer.dtype.itemsize)
        store = Store(area, self._used[area], ir.dense_strides(tuple(shape), order))
        lines = -(-store.strides[order[0]] * shape[order[0]] * buffer.dtype.itemsize // CACHE_LINE)
        # An odd count keeps one store after another out of the same cache sets.
        self._used[area] += (lines + 1 | 1) * CACHE_LINE
        self.sizes[area] = max(self.sizes[area], self._used[area])
        return store

    def share(self, key: Hashable, buffer: ir.Buffer, lengths: dict[int, int]) -> Store:
        if key not in self._shared:
            self._shared[key] = self._take(None, buffer, lengths)
        return self._shared[key]


@dataclass(frozen=True)
class Copy:
    """Between a ring and a store. Coordinate `c` of each run is at `c + offset` in the store."""

    outward: bool
    store: Store | None
    """None is the whole array."""
    runs: tuple[Run, ...]
    offsets: tuple[int, ...]
    box: tuple[range, ...]
    """For the axes that are not cut."""
    columns: int
    """How many it takes from the front of a tile."""
    follows_tile: bool = False
    """The store moves with the tile, as the ring does."""


@dataclass(frozen=True)
class _Side:
    """A temporary along one line, in one iteration and zone."""

    cut: Cut
    piece: Piece
    axis: int
    uses: list[Use]
    delays: list[list[int]]
    touched: range

    @property
    def waits(self) -> range:
        """A coordinate is touched from when the front is this far past it."""
        each = [self.delays[use.stage][0] - use.shift for use in self.uses]
        return range(min(each), max(each) + 1)

    def bands(self) -> Iterator[tuple[Hashable, range]]:
        found = []
        for side, sign in enumerate((-1, 1)):
            edges = [sign * self.delays[use.stage][side] + use.shift for use in self.uses]
            found.append(range(min(edges), max(edges)))
        left, right = found
        if left.stop > right.start:
            found = [range(left.start, right.stop)]
        for (seam, position), band in itertools.product(self.piece.seams, filter(None, found)):
            yield (self.axis, seam, band.start), range(position + band.start, position + band.stop)


class Window:
    """A temporary in one iteration and zone."""

    def __init__(
        self,
        buffer: ir.Buffer,
        iteration: int,
        sides: list[_Side],
        fronts: list[range],
        scratch: Scratch,
        phase: int,
    ) -> None:
        self.buffer, self._iteration, self._sides, self._scratch = buffer, iteration, sides, scratch
        self.axes = [side.axis for side in sides]
        lengths = [front.step + len(side.waits) - 1 for side, front in zip(sides, fronts, strict=True)]
        self.planes = lengths[MARCH] = min(lengths[MARCH], len(sides[MARCH].touched))
        self.first_plane = sides[MARCH].touched.start
        self.first_column = -sides[ACROSS].waits[-1] if sides[1:] else 0
        """The ring's first column, counted from the front of the tile."""
        self._tile, self._columns = fronts[-1].step, lengths[-1]
        is_cut_in_rows = sides[1:] and buffer.strides[self.axes[ACROSS]] == 1
        phase += fronts[ACROSS].start + self.first_column if is_cut_in_rows else 0
        self.ring = scratch.own(buffer, dict(zip(self.axes, lengths, strict=True)), phase)
        self.first_stage, self.last_stage = sides[MARCH].uses[0].stage, sides[MARCH].uses[-1].stage
        self._strip = None
        if sides[1:] and len(fronts[ACROSS]) > 1 and self._columns > self._tile:
            sizes = len(sides[MARCH].touched), self._columns - self._tile
            self._strip = scratch.own(buffer, dict(zip(self.axes, sizes, strict=True)))

    def origin(self, direction: int, stage: int, access: ir.Access, run: Run) -> int:
        """The coordinate that an access touches at index zero of a run."""
        side = self._sides[direction]
        shift = next(use.shift for use in side.uses if use.stage == stage and use.access == access)
        return run.due - side.delays[stage][0] + shift

    def fetches(self) -> Iterator[Copy]:
        """Before the first stage. A band is never older than the strip, so it comes last."""
        march = self._sides[MARCH]
        yield from self._through_strip(False, march.waits[0], -self.first_column)
        dues = [march.waits[0], -self.first_column]
        runs = [Run(s.touched.start, s.touched.stop, due) for s, due in zip(self._sides, dues, strict=False)]
        for direction, side in enumerate(self._sides):
            if side.piece.is_wedge:
                box = tuple(map(range, self.buffer.shape))
                yield from self._through_bands(
                    direction, Copy(False, None, tuple(runs), (), box, self._columns)
                )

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
        written = tuple(Run(r.low + o, r.high + o, r.due - o) for r, o in zip(runs, origins, strict=True))
        box = tuple(reach(index, statement.shape) or range(0) for index in target.indices)
        copy = Copy(True, None, written, (), box, self._tile)
        for direction in range(len(runs)):
            yield from self._through_bands(direction, copy)
        if whole:
            yield from _placed(copy, [self._laps(k, run) for k, run in enumerate(written)])

    def handovers(self) -> Iterator[Copy]:
        """After the last stage."""
        return self._through_strip(True, self._sides[MARCH].waits[-1], -self.first_column - self._tile)

    def _through_strip(self, outward: bool, *dues: int) -> Iterator[Copy]:
        if self._strip:
            runs = tuple(
                Run(s.touched.start, s.touched.stop, due) for s, due in zip(self._sides, dues, strict=True)
            )
            box, offsets = tuple(map(range, self.buffer.shape)), (-self.first_plane, dues[ACROSS])
            yield Copy(outward, self._strip, runs, offsets, box, self._columns - self._tile, True)

    def _through_bands(self, direction: int, copy: Copy) -> Iterator[Copy]:
        side = self._sides[direction]
        for key, band in side.bands():
            places = [self._laps(k, run) for k, run in enumerate(copy.runs)]
            places[direction] = [(band, -band.start)]
            for placed in _placed(copy, places):
                store = self._scratch.share(
                    (self.buffer, self._iteration, key), self.buffer, {side.axis: len(band)}
                )
                yield replace(placed, store=store)

    def _laps(self, direction: int, run: Run) -> list[tuple[range, int]]:
        """The coordinates at which the whole axis lies, each time round."""
        side = self._sides[direction]
        length = self.buffer.shape[side.axis]
        return [
            (range(lap, lap + length), -lap)
            for lap in side.cut.laps(run.low, run.high, Track(0, count=length))
        ]


def phase_of(buffer: ir.Buffer, wave: Wave) -> int:
    """Where a temporary's rows begin in those of the arrays that it comes from, so that vectors line up."""
    stage = max(
        (s for s in wave.stages if s.target and s.target.buffer is buffer), key=lambda s: work(s.statement)
    )
    offsets = [
        index.offset
        for access in stage.accesses
        for index, stride in zip(access.indices, access.buffer.strides, strict=True)
        if stride == 1 and index.terms and (access is stage.target or access.buffer not in wave.folded)
    ]
    return statistics.median_low(offsets[1:]) - offsets[0] if offsets[1:] else 0


def sides_of(buffer: ir.Buffer, cuts: list[Cut], zone: tuple[Piece, ...], iteration: int) -> list[_Side]:
    """Empty where the zone does not touch the temporary."""
    sides = []
    for cut, piece, axis in zip(cuts, zone, grid_axes(buffer), strict=False):
        uses = cut.uses[buffer]
        ends = [
            end
            for use in uses
            for run in cut.runs(piece, iteration, use.stage)
            for end in _coordinates(run, cut.delays[iteration][use.stage][0], use.shift)
        ]
        if not ends:
            return []
        sides.append(_Side(cut, piece, axis, uses, cut.delays[iteration], range(min(ends), max(ends) + 1)))
    return sides


def _coordinates(run: Run, lag: int, shift: int) -> tuple[int, int]:
    """The first and the last."""
    origin = run.due - lag + shift
    return origin + run.pace * run.low, origin + run.pace * (run.high - 1)


def _placed(copy: Copy, places: list[list[tuple[range, int]]]) -> Iterator[Copy]:
    """The parts of a copy that fall in each combination of ranges, with the offsets that go with them."""
    for combination in itertools.product(*places):
        runs = tuple(
            Run(max(run.low, within.start), min(run.high, within.stop), run.due)
            for run, (within, _) in zip(copy.runs, combination, strict=True)
        )
        if all(run.low < run.high for run in runs):
            yield replace(copy, runs=runs, offsets=tuple(offset for _, offset in combination))
