"""Rank a wave's tilings by a model of the machine. Every depth, tile, chunk and split is evaluated.

An iteration costs its instructions, the overhead of its rows and jobs, and what each cache has to fetch from
the next. A cache that holds the whole *wavefront*, all that is in use between the first iteration and the
last, fetches each element once in a sweep. One that holds a single iteration's front fetches it once in an
iteration, and a smaller one once for each stage and plane that touches it. Main memory works at the same time
as the first iteration of a sweep. The caches' sizes and main memory's bandwidth are this machine's. The other
figures only have to be in proportion.
"""

import math

import numpy as np

from stencil_nb.compile.schedule.cpu.cost_features import demand_of
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling, most_parts
from stencil_nb.compile.schedule.cpu.stages import ACROSS, DIRECTIONS, MARCH
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system import machine

_OPERATION_PER_BYTE = 3.7e-12
"""In seconds, for a core of 3 GHz that starts about three 32-byte vector operations in a cycle."""
_ROW, _JOB, _STREAM = 3e-9, 30e-9, 30e-9
"""Seconds to start a row, a job, and the prefetching of a run of memory."""
_SWEEP, _PHASE = 5e-8, 4e-7
"""Seconds to start a sweep, and to hear from the neighbouring threads."""
_FILL_RATES = 1000e9, 120e9
"""Bytes a second into one core's first cache and into its second, beyond what its arithmetic hides."""
_COPY_RATE = 8e9
"""Bytes a second into and out of bands and strips, which come from far away in small pieces."""
_NEAR_SHARE, _LAST_SHARE, _CONTESTED_SHARE = 0.5, 0.7, 0.2
"""How much to plan for: of a core's own caches, of the last, and of that if other processes use it too."""
_DEEPEST = 32
_LONGEST_SWEEP = 1.0
"""In seconds. A run can be stopped only between sweeps."""
_SCRATCH_SHARE, _SCRATCH_PER_THREAD = 0.1, 4 << 20
"""Rings and bands may take that share of the arrays' memory, or else that many bytes."""
_WORTH_TIMING = 1.35


def rank_tilings(wave: Wave, threads: int, settings: ScheduleSettings) -> list[Tiling]:
    """The best, and its rivals: the best in a contested cache, at half the depth, and at none."""
    search = _Search(wave, threads, settings)
    seconds = search.seconds(_LAST_SHARE)
    picks = [seconds.argmin()]
    if not search.stays_near:
        shallower = (max(search.tiling(picks[0]).depth // 2, search.depth.min()), search.depth.min())
        picks.append(search.seconds(_CONTESTED_SHARE).argmin())
        picks += [np.where(search.depth <= depth, seconds, np.inf).argmin() for depth in shallower]
    return list(
        dict.fromkeys(search.tiling(k) for k in picks if seconds.flat[k] <= _WORTH_TIMING * seconds.min())
    )


class _Search:
    """Its arrays are indexed by split, depth, tile and chunk."""

    def __init__(self, wave: Wave, threads: int, settings: ScheduleSettings) -> None:
        self._wave, self.demand = wave, demand_of(wave)
        depths = _depths(wave, settings)
        fits = np.array(
            [[most_parts(wave, k, d) if k < len(wave.lines) else 0 for d in depths] for k in DIRECTIONS]
        )
        self.stays_near = self.demand.held < machine.own_caches()[:2][-1].size * threads / 2
        """All fits in the cores' own caches."""
        narrowest = 64 if self.demand.is_row_across else 4
        tiles = (
            [settings.tile]
            if settings.tile is not None
            else [0, *_doubling(narrowest, _lengths(wave)[ACROSS])]
        )
        chunks = [settings.chunk] if settings.chunk is not None else [0, *_doubling(1, _lengths(wave)[MARCH])]
        self._choices = (
            [settings.split]
            if settings.split
            else [(threads // columns, columns) for columns in _column_counts(threads)],
            depths,
            tiles if fits[ACROSS].all() or settings.tile is None else [0],
            [0] if wave.stages[0].is_blocked else chunks,
        )
        _, self.depth, tile, chunk = np.ix_([0], *self._choices[1:])
        rows, columns = np.array(self._choices[0]).T.reshape(2, -1, 1, 1, 1)
        fits = fits.reshape(2, 1, -1, 1, 1)
        rows = np.minimum(np.minimum(rows, threads), fits[MARCH])
        self._parts = rows, np.clip(np.minimum(columns, threads // rows), 1, np.maximum(fits[ACROSS], 1))
        self._is_possible = (tile == 0) | (fits[ACROSS] > 0)
        self._lay_out(tile, chunk)

    def tiling(self, position: np.intp) -> Tiling:
        splits, depths, tiles, chunks = self._choices
        split, depth, tile, chunk = np.unravel_index(
            position, (len(splits), len(depths), len(tiles), len(chunks))
        )
        rows, columns = (int(parts[split, depth, 0, 0]) for parts in self._parts)
        return Tiling(depths[depth], tiles[tile], chunks[chunk], (rows, columns))

    def seconds(self, usable: float) -> np.ndarray:
        """For one iteration, if that share of the last cache can be had."""
        *near, last = machine.own_caches()
        on_a_core = self._instructions()
        for cache, rate in zip(near, _FILL_RATES, strict=False):
            fetched, _ = self._fetched(cache, _NEAR_SHARE, is_last=False)
            on_a_core = on_a_core + fetched / rate
        seconds = on_a_core / self._threads
        fetched, is_held = self._fetched(last, usable, is_last=True)
        if fetched.any():
            memory = fetched / machine.memory_bandwidth(self._threads)
            seconds = seconds + np.maximum(
                memory - seconds / np.where(is_held, self._iterations, 1), memory / 2
            )
        seconds = seconds + (_SWEEP + (self._threads > 1) * _PHASE * self._phases) / self._iterations

        allowed = np.maximum(_SCRATCH_SHARE * self.demand.held, _SCRATCH_PER_THREAD * self._threads)
        is_greedy = self._threads * self._rings + self._bands > allowed
        is_slow = (seconds * self.depth > _LONGEST_SWEEP) & (self.depth * self._wave.span > 4)
        # A tiling past a limit is still better than none, if the user's settings leave no other.
        return np.where(self._is_possible, seconds * (1 + 100 * (is_greedy | is_slow) * self.depth), np.inf)

    def _lay_out(self, tiles: np.ndarray, chunks: np.ndarray) -> None:
        """Lengths are shares of the grid's, along the march and across."""
        wave, demand, (rows, columns) = self._wave, self.demand, self._parts
        length, width = _lengths(wave)
        # How far the last iteration of a sweep is behind the first, and how far one iteration reaches.
        lags = [line.delays(self.depth.max())[self.depth - 1, :, 0].max(axis=-1) for line in wave.lines]
        skew, slant = lags[MARCH] / length, lags[ACROSS] / width if lags[1:] else 0 * self.depth
        reach, spread = wave.lines[MARCH].reach / length, wave.lines[ACROSS].reach / width if lags[1:] else 0
        self._threads = rows * columns
        self._iterations = (
            self.depth if wave.iterations is None else wave.iterations / np.ceil(wave.iterations / self.depth)
        )
        self._tile = tile = np.minimum(np.where(tiles, tiles / width, 1), 1 / columns)
        chunk = np.minimum(np.where(chunks, chunks / length, 1), 1 / rows)
        is_cut, is_tiled = tile < 1, tile < 1 / columns
        has_seams = (rows > 1) | bool(wave.lines[MARCH].period)
        self._phases = 1 + has_seams * (skew > 0) + (columns > 1) * (slant > 0)
        # What is fetched twice: by a sweep at its seams and at its tiles' sides, and by an iteration around a
        # tile.
        self._seams = has_seams * 2 * (skew + reach) * rows + (columns > 1) * 2 * (slant + spread) * columns
        self._sides, self._halo = is_tiled * (slant + 2 * spread) / tile, is_cut * 2 * spread / tile
        self._stops = (1 + self._seams) / chunk * (1 / tile + (columns > 1) * (slant > 0) * columns)
        self._runs = np.where(is_cut, chunk * length, 1)
        planes = np.minimum(chunk + skew + 2 * reach, 1)
        self._planes = planes * length
        self._rings = self.depth * demand.folded * (chunk + demand.span / length) * tile * (1 + self._halo)
        self._wavefront = (
            demand.held * planes * np.minimum(tile + is_cut * (slant + 2 * spread), 1) + self._rings
        )
        self._front = (demand.held + demand.folded) * (chunk + 2 * reach) * tile * (1 + self._halo)
        borders = (
            demand.folded
            * demand.span
            * (has_seams * 2 * rows / length + (columns > 1) * 2 * columns / width)
        )
        strips = demand.folded * demand.span * is_tiled / width
        self._bands, self._copied = self.depth * (borders + strips * columns), 2 * (borders + strips / tile)

    def _instructions(self) -> np.ndarray:
        demand, wave = self.demand, self._wave
        rows = demand.rows / (self._tile if demand.is_row_across else 1)
        jobs = len(wave.usual) + (self._tile < 1) * 2 * len(wave.folded)
        streams = self._runs * demand.streams * (not self.stays_near)
        return (
            _OPERATION_PER_BYTE * demand.arithmetic
            + _ROW * rows
            + self._stops * (_JOB * jobs + _STREAM * streams)
            + self._copied / _COPY_RATE
        )

    def _fetched(self, cache: machine.Cache, usable: float, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that pass in and out of a cache in an iteration, and whether it holds some of the
        wavefront.
        """
        demand, room = self.demand, cache.size * usable / np.minimum(cache.sharers, self._threads)
        holds_all, way = (demand.held / self._threads + self._rings) < room, cache.size // cache.ways
        # Planes whose distance is a large power of two compete for a few sets, unless addresses are hashed.
        has_ways = is_last | (self._planes * demand.arrays * math.gcd(demand.pitch, way) <= cache.size)
        held = np.maximum(holds_all, np.clip(2 - self._wavefront / room, 0, 1) * has_ways)
        by_sweep = (
            demand.moved
            * np.where(holds_all, self._seams * (not is_last), 1 + self._seams + self._sides)
            / self._iterations
        )
        kept = room / np.maximum(self._front, room)
        by_iteration = (
            kept * (demand.moved + demand.folded * (not is_last or self.depth > 1))
            + (1 - kept) * demand.streamed
        )
        return held * by_sweep + (1 - held) * by_iteration * (1 + self._halo), held > 0


def _lengths(wave: Wave) -> tuple[int, int]:
    length, *width = (line.period or line.extent for line in wave.lines)
    return length, width[0] if width else 1


def _depths(wave: Wave, settings: ScheduleSettings) -> list[int]:
    """As deep as was wished for, or else all that fit on a periodic line."""
    deepest = -(-(settings.depth or _DEEPEST) // wave.span)
    deepest = 1 if wave.obstacle else deepest if settings.depth else min(deepest, wave.iterations or deepest)
    possible = [depth for depth in range(1, deepest + 1) if wave.lines[MARCH].can_go_round(depth)]
    return possible[-1:] if settings.depth else possible


def _column_counts(threads: int) -> list[int]:
    """For each count of rows, the most columns."""
    return sorted({threads // rows for rows in range(1, threads + 1)})


def _doubling(least: int, limit: int) -> list[int]:
    """The powers of two, and the numbers half way between."""
    sizes = (size * least << power >> 1 for power in range(limit.bit_length()) for size in (2, 3))
    return [size for size in dict.fromkeys(sizes) if size < limit]
