"""Rank a wave's tilings by a model of the machine. Every depth, tile, chunk and split is evaluated.

A trip costs its instructions, the overhead of its rows and jobs, and what each cache has to fetch from the next.
A cache that holds the whole *wavefront*, all that is in use between the first trip and the last, fetches each
element once in a sweep. One that holds a single trip's front fetches it once in a trip, and a smaller one once
for each stage and plane that touches it. Main memory works at the same time as the first trip of a sweep.
The caches' sizes and main memory's bandwidth are this machine's. The other figures only have to be in proportion.
"""

import math
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile import machine
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.stages import ACROSS, DIRECTIONS, MARCH, grid_axes, plane_of
from stencil_nb.compile.schedule.waves import Wave
from stencil_nb.compile.schedule.wishes import Wishes
from stencil_nb.compile.schedule.zones import Tiling, most_parts

# In seconds, for a core of 3 GHz that starts two 32-byte vector operations in a cycle.
_OPERATION_PER_BYTE, _ROW, _JOB, _STREAM, _PHASE, _SWEEP = 5.2e-12, 3e-9, 12e-9, 12e-9, 4e-7, 5e-8
_FILL_RATES = 200e9, 60e9
"""Bytes a second into one core's first cache and into its second, beyond what its arithmetic hides."""
_USABLE = 0.6, 0.2, 0.0
"""The shares of the last cache to plan for. Other processes take an unknown part, so each gives a candidate."""
_DEEPEST = 32
_LONGEST_SWEEP = 1.0
"""In seconds. A run can be stopped only between sweeps."""
_SCRATCH_SHARE, _SCRATCH_PER_THREAD = 0.1, 4 << 20
"""Rings and bands may take that share of the arrays' memory, or else that many bytes."""
_WORTH_TIMING = 1.35


@dataclass(frozen=True)
class _Demand:
    """What one trip of a wave asks for."""

    arithmetic: float
    rows: float
    streams: int
    """Stages times the planes that each touches."""
    arrays: int
    held: float
    """The bytes of the arrays that it touches."""
    moved: float
    """Those, and again the ones that it writes."""
    streamed: float
    """The same, if nothing were kept from one stage or plane to the next."""
    folded: float
    """The bytes that its folded temporaries would have if whole, each times the planes that its uses span."""
    pitch: int
    """Bytes from one plane of the largest array to the next."""
    is_row_across: bool

    @staticmethod
    def of(wave: Wave) -> "_Demand":
        touched: dict[ir.Buffer, float] = {}
        written: set[ir.Buffer] = set()
        arithmetic = rows = streamed = 0.0
        streams = 0
        for stage in wave.usual:
            shape, size = stage.statement.shape, stage.statement.value.dtype.itemsize
            arithmetic += work(stage.statement) * size * _OPERATION_PER_BYTE
            rows += math.prod(shape[:-1])
            covered = math.prod(shape) * math.prod(track.pace for track in stage.tracks)
            for buffer, _ in set(map(plane_of, stage.accesses)):
                amount = min(covered, buffer.size) * buffer.dtype.itemsize
                touched[buffer] = max(touched.get(buffer, 0), amount)
                streamed, streams = streamed + amount, streams + 1
            written.update([stage.target.buffer] if stage.target else [])
        whole = {buffer: amount for buffer, amount in touched.items() if buffer not in wave.folded}
        largest = max(whole, key=whole.__getitem__, default=None)
        strides = (
            [abs(largest.strides[k]) * largest.dtype.itemsize for k in grid_axes(largest)] if largest else []
        )
        shifts = {
            buffer: [use.shift for use in wave.lines[MARCH].uses(wave.stages, buffer) or ()]
            for buffer in wave.folded
        }
        return _Demand(
            arithmetic,
            rows,
            streams,
            sum(2 * amount > max(whole.values()) for amount in whole.values()),
            sum(whole.values()),
            sum(amount * (1 + (buffer in written)) for buffer, amount in whole.items()),
            streamed,
            sum(touched.get(buffer, 0) * max(max(each) - min(each), 1) for buffer, each in shifts.items()),
            max(strides, default=1),
            len(strides) == 2,
        )


def rank_tilings(wave: Wave, threads: int, wishes: Wishes) -> list[Tiling]:
    """The few that are worth timing, the likeliest first."""
    search = _Search(wave, threads, wishes)
    seconds = search.seconds(_USABLE[0])
    picks = [seconds.argmin()]
    if search.demand.held > machine.caches()[:2][-1].size * threads / 2:
        picks += [search.seconds(share).argmin() for share in _USABLE[1:]]
        picks.append(np.where(search.depth == search.depth.min(), seconds, np.inf).argmin())
    return list(
        dict.fromkeys(search.tiling(k) for k in picks if seconds.flat[k] <= _WORTH_TIMING * seconds.min())
    )


class _Search:
    """Its arrays are indexed by split, depth, tile and chunk."""

    def __init__(self, wave: Wave, threads: int, wishes: Wishes) -> None:
        self._wave, self.demand = wave, _Demand.of(wave)
        depths = _depths(wave, wishes)
        fits = np.array(
            [[most_parts(wave, k, d) if k < len(wave.lines) else 0 for d in depths] for k in DIRECTIONS]
        )
        self._lengths = [line.period or line.extent for line in wave.lines] + [1]
        narrowest = 64 if self.demand.is_row_across else 4
        tiles = (
            [wishes.tile] if wishes.tile is not None else [0, *_doubling(narrowest, self._lengths[ACROSS])]
        )
        chunks = [wishes.chunk] if wishes.chunk is not None else [0, *_doubling(1, self._lengths[MARCH])]
        self._choices = (
            [wishes.split]
            if wishes.split
            else [(threads // columns, columns) for columns in _column_counts(threads)],
            depths,
            tiles if fits[ACROSS].all() or wishes.tile is None else [0],
            [0] if wave.stages[0].is_blocked else chunks,
        )
        _, self.depth, self._tile, self._chunk = np.ix_([0], *self._choices[1:])
        rows, columns = np.array(self._choices[0]).T.reshape(2, -1, 1, 1, 1)
        fits = fits.reshape(2, 1, -1, 1, 1)
        rows = np.minimum(np.minimum(rows, threads), fits[MARCH])
        self._parts = rows, np.clip(np.minimum(columns, threads // rows), 1, np.maximum(fits[ACROSS], 1))
        self._is_possible = (self._tile == 0) | (fits[ACROSS] > 0)
        # How far the last trip of a sweep is behind the first, and how far one trip reaches.
        self._skews = [
            line.delays(depths[-1])[np.array(depths) - 1, :, 0].max(axis=1).reshape(self.depth.shape)
            for line in wave.lines
        ] + [0 * self.depth]
        self._reaches = [line.reach for line in wave.lines] + [0]

    def tiling(self, position: np.intp) -> Tiling:
        split, depth, tile, chunk = np.unravel_index(position, tuple(map(len, self._choices)))
        _, depths, tiles, chunks = self._choices
        rows, columns = (int(parts[split, depth, 0, 0]) for parts in self._parts)
        return Tiling(depths[depth], tiles[tile], chunks[chunk], (rows, columns))

    def seconds(self, usable: float) -> np.ndarray:
        """For one trip, if that share of the last cache can be had."""
        wave, demand, (length, width), (rows, columns) = (
            self._wave,
            self.demand,
            self._lengths[:2],
            self._parts,
        )
        threads, (skew, slant), (reach, spread) = rows * columns, self._skews[:2], self._reaches[:2]
        depth = self.depth if wave.trips is None else wave.trips / np.ceil(max(wave.trips, 1) / self.depth)
        tile = np.minimum(np.where(self._tile, self._tile, width), width / columns)
        chunk = np.minimum(np.where(self._chunk, self._chunk, length), length / rows)
        is_cut, is_split = tile < width, (rows > 1) | bool(wave.lines[MARCH].period)
        # What a sweep fetches twice: at its seams, and at the sides of its tiles.
        seams = (
            is_split * 2 * (skew + reach) * rows / length
            + (columns > 1) * 2 * (slant + spread) * columns / width
        )
        sides = (tile < width / columns) * (slant + 2 * spread) / tile
        halo = is_cut * 2 * spread / tile

        stops = (1 + seams) * length / chunk * width / tile
        copies = is_cut * 2 * len(wave.folded)
        restarts = (
            np.where(is_cut, chunk, 1)
            * demand.streams
            * (demand.held > machine.caches()[:2][-1].size * threads)
        )
        seconds = demand.arithmetic + _ROW * demand.rows * (width / tile if demand.is_row_across else 1)
        seconds = seconds + stops * (_JOB * (len(wave.usual) + copies) + _STREAM * restarts)

        planes = np.minimum(chunk + skew + 2 * reach, length)
        rings = self.depth * (chunk + 1) * (tile + 2 * spread) * demand.folded / (length * width)
        wavefront = (
            demand.held * planes * np.minimum(tile + is_cut * (slant + 2 * spread), width) / (length * width)
            + rings
        )
        front = (demand.held + demand.folded) * (chunk + 2 * reach) * tile * (1 + halo) / (length * width)
        own = (demand.held + demand.folded) / threads
        by_trip, by_stage = (
            demand.moved * (1 + halo) + demand.folded,
            demand.streamed + demand.moved - demand.held,
        )
        *near, last = machine.caches()
        for cache, rate in zip([*near, last], [*_FILL_RATES[: len(near)], None], strict=False):
            room = cache.size * (usable if cache is last else _USABLE[0]) / np.minimum(cache.sharers, threads)
            # Planes whose distance is a large power of two compete for the same few sets.
            way = cache.size // cache.ways
            is_crowded = (
                rate is not None and planes * demand.arrays * math.gcd(demand.pitch, way) > way * cache.ways
            )
            by_sweep = (
                demand.moved * np.where(own < room, seams * (rate is not None), 1 + seams + sides) / depth
            )
            is_held = (own < room) | ((wavefront < room) & ~np.array(is_crowded))
            fetched = np.where(is_held, by_sweep, np.where(front < room, by_trip, by_stage * (1 + halo)))
            if rate:
                seconds = seconds + fetched / rate
            elif fetched.any():
                memory = fetched / machine.memory_bandwidth(demand.held)
                seconds = seconds / threads + np.maximum(
                    memory - seconds / threads / np.where(is_held, depth, 1), memory / 10
                )
                break
        else:
            seconds = seconds / threads
        phases = 1 + is_split * (skew > 0) + (columns > 1) * (slant > 0)
        seconds = seconds + (_SWEEP + (threads > 1) * _PHASE * phases) / depth

        bands = (
            self.depth
            * demand.folded
            * (is_split * 2 * rows / length + is_cut * (1 + 2 * (columns > 1)) * columns / width)
        )
        is_greedy = threads * rings + bands > np.maximum(
            _SCRATCH_SHARE * demand.held, _SCRATCH_PER_THREAD * threads
        )
        is_slow = (seconds * self.depth > _LONGEST_SWEEP) & (self.depth * wave.span > 4)
        # A tiling past a limit is still better than none, if the user's wishes leave no other.
        return np.where(self._is_possible, seconds * (1 + 100 * (is_greedy | is_slow) * self.depth), np.inf)


def _depths(wave: Wave, wishes: Wishes) -> list[int]:
    """As deep as was wished for, or else all that fit on a periodic line."""
    deepest = -(-(wishes.depth or _DEEPEST) // wave.span)
    deepest = 1 if wave.obstacle else deepest if wishes.depth else min(deepest, max(wave.trips or deepest, 1))
    possible = [depth for depth in range(1, deepest + 1) if wave.lines[MARCH].can_go_round(depth)]
    return possible[-1:] if wishes.depth else possible


def _column_counts(threads: int) -> list[int]:
    """Those that leave fewer threads idle than any smaller count with as many rows."""
    return sorted({threads // rows for rows in range(1, threads + 1)})


def _doubling(least: int, limit: int) -> list[int]:
    """The powers of two, and the numbers half way between."""
    sizes = (size * least << power >> 1 for power in range(limit.bit_length()) for size in (2, 3))
    return [size for size in dict.fromkeys(sizes) if size < limit]
