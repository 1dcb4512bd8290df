"""Share a wave's sweep among threads.

Each line is cut at seams. Between two seams lies a *trapezoid*: every stage keeps its lag and lead away from
them, so it depends on nothing beyond. Around each seam that leaves a *wedge*, which depends only on the
trapezoids on its two sides. A line with seams is always closed to a circle, so that there are as many wedges
as trapezoids, and every thread has one of each. A *zone* is such a piece of each line. Zones run in the order
of how many wedges they are made of, and before each phase a thread waits for its neighbours alone.

On a rank, one more trapezoid, the *rim*, may hold all that touches a halo. It and the wedges run a phase
later, so the first phase needs no message.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.stages import ACROSS, MARCH, SUM_BLOCK, Track, grid_axes
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave


@dataclass(frozen=True)
class Tiling:
    depth: int
    """The iterations in one sweep."""
    tile: int
    """Positions across. Zero is all that a thread has."""
    chunk: int
    """Positions that the front advances at a time."""
    split: tuple[int, int]
    """Threads along each line."""

    @property
    def threads(self) -> int:
        return math.prod(self.split)

    @property
    def cuts_across(self) -> bool:
        return self.tile > 0 or self.split[ACROSS] > 1


@dataclass(frozen=True)
class Run:
    """Indices along a line, from `low` to `high`. Index `p` is due when the front is at `due + pace * p`."""

    low: int
    high: int
    due: int
    pace: int = 1


@dataclass(frozen=True)
class Piece:
    seams: tuple[tuple[int, int], ...] = ()
    """The number and position of each seam that it touches: two for a trapezoid, one for a wedge."""
    is_late: bool = False

    @property
    def is_wedge(self) -> bool:
        return len(self.seams) == 1


class Cut:
    """One line of a wave, divided."""

    def __init__(self, wave: Wave, direction: int, depth: int, parts: int) -> None:
        self.line = line = wave.lines[direction]
        self.delays: list[list[list[int]]] = line.delays(depth).tolist()
        lengths = [buffer.shape[grid_axes(buffer)[direction]] for buffer in wave.folded]
        self.circle = line.period or max([line.extent, *lengths])
        self.uses = {buffer: line.uses(wave.stages, buffer) or [] for buffer in wave.folded}
        self.pieces = [[Piece()]]
        """For each thread along the line: its trapezoid, and the wedge after it. The last has any rim."""
        calm = (
            wave.calm.seams(self.circle, line.narrowest(depth), parts)
            if wave.calm and direction == MARCH
            else []
        )
        self.has_rim = bool(calm)
        has_seams = bool(line.period or parts > 1 or calm)
        self.has_wedges = has_seams and bool(np.any(self.delays[-1]))
        if has_seams:
            positions = calm or _seams(wave, direction, depth, parts, self.circle)
            seams = [*enumerate(positions), (0, positions[0] + self.circle)]
            self.pieces = [
                [Piece(pair, number == parts), Piece(pair[1:], self.has_rim)][: 1 + self.has_wedges]
                for number, pair in enumerate(itertools.pairwise(seams))
            ]
            self.pieces[parts - 1 :] = [list(itertools.chain(*self.pieces[parts - 1 :]))]

    def runs(self, piece: Piece, iteration: int, stage: int) -> list[Run]:
        """A stage's part of a piece: one run for each time that it comes round the circle."""
        track, (lag, lead) = self.line.tracks[stage], self.delays[iteration][stage]
        if not piece.seams:
            return [Run(0, track.count, track.origin + lag, track.pace)]
        start, end = piece.seams[0][1], piece.seams[-1][1]
        low, high = (start - lag, end + lead) if piece.is_wedge else (start + lead, end - lag)
        runs = (
            Run(
                track.first_from(low - lap),
                track.first_from(high - lap),
                track.origin + lap + lag,
                track.pace,
            )
            for lap in self.laps(low, high, track)
        )
        return [run for run in runs if run.low < run.high]

    def laps(self, low: int, high: int, track: Track) -> range:
        """The multiples of the circle that move some of a track into a range."""
        return range(
            (low - track.end) // self.circle * self.circle + self.circle, high - track.origin, self.circle
        )


def most_parts(wave: Wave, direction: int, depth: int) -> int:
    """How many threads fit along a line. Zero if even one cannot go round it."""
    line = wave.lines[direction]
    narrowest = SUM_BLOCK if wave.stages[0].is_blocked else line.narrowest(depth)
    return line.period // narrowest if line.period else max(line.extent // narrowest, 1)


def _seams(wave: Wave, direction: int, depth: int, parts: int, circle: int) -> list[int]:
    """Positions that share the work evenly, or else the length."""
    line, granule = wave.lines[direction], SUM_BLOCK if wave.stages[0].is_blocked else 1
    even = [line.first + number * circle // parts // granule * granule for number in range(parts)]
    if line.period or granule > 1:
        return even
    corners = sorted({corner for track in line.tracks for corner in (track.origin, track.end)})
    done = sum(
        np.interp(corners, (track.origin, track.end), (0, work(stage.statement)))
        for stage, track in zip(wave.stages, line.tracks, strict=True)
    )
    shares = np.interp(np.arange(1, parts) / parts, done / np.max(done), corners)
    fair = [line.first, *map(round, shares)]
    return fair if np.diff([*fair, line.first + circle]).min() >= line.narrowest(depth) else even


def cuts_of(wave: Wave, tiling: Tiling) -> list[Cut]:
    directions = (MARCH, ACROSS)[: 1 + tiling.cuts_across]
    return [Cut(wave, direction, tiling.depth, tiling.split[direction]) for direction in directions]


def zones_of(cuts: list[Cut], thread: int) -> list[list[tuple[Piece, ...]]]:
    """A thread's zones, phase by phase."""
    counts = [len(cut.pieces) for cut in cuts]
    phases: list[list[tuple[Piece, ...]]] = [
        [] for _ in range(1 + sum(cut.has_wedges + cut.has_rim for cut in cuts))
    ]
    if thread < math.prod(counts):
        place = np.unravel_index(thread, counts)
        for zone in itertools.product(*(cut.pieces[k] for cut, k in zip(cuts, place, strict=True))):
            phases[sum(piece.is_wedge + piece.is_late for piece in zone)].append(zone)
    return phases


def neighbours_of(split: tuple[int, int], threads: int, thread: int) -> list[int]:
    """A thread with no zones keeps step with one that has some, so that neither runs far ahead."""
    rows, columns = split
    if thread >= rows * columns:
        return [thread % (rows * columns)]
    row, column = divmod(thread, columns)
    around = {(row + i) % rows * columns + (column + j) % columns for i in (-1, 0, 1) for j in (-1, 0, 1)}
    return sorted({*around, *range(thread, threads, rows * columns)} - {thread})
