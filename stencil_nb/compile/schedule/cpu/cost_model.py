"""The cost model: estimate the time of every depth, tile, chunk and split, and rank those tilings.

An iteration costs its arithmetic, the overhead of its rows and jobs, and what each cache has to fetch from
the next. A *footprint* is the memory that is in use at one step of the wavefront, and decides the last term:

    a cache that holds                  fetches an element
    the footprint of a whole sweep      once in a sweep
    the footprint of one iteration      once in an iteration
    less                                once for each stage and plane that touches it

So a deeper sweep saves traffic until its footprint outgrows the cache, and a narrower tile shrinks the
footprint but fetches more elements twice. Main memory works during the first iteration of a sweep.

Needs: this machine's cache sizes and `rates`. The other figures hardly change the order of the tilings.

Right because a tiling changes only the speed. `backends/numba/run/tuning.py` times the best.
"""

import math

import numpy as np

from stencil_nb.compile.schedule.cpu.cost_features import cost_features
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling, most_parts
from stencil_nb.compile.schedule.cpu.stages import DIRECTIONS, STREAMING, SUM_BLOCK, TILED
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system import machine, rates
from stencil_nb.system.pacing import give_way

_ROW, _JOB, _SWEEP = 3e-9, 30e-9, 50e-9
"""Seconds to start each."""
_STREAM = 540
"""Starting to prefetch a run of memory takes the time of so many bytes."""
_FIRST_FILL_RATE = 1000e9
"""Bytes a second into one core's first cache, beyond what its arithmetic hides."""
_HIDDEN_FILL = 0.5
"""Arithmetic hides this share of the time that a fetch from the last cache takes."""
_HANDOVERS_IN_A_PHASE = 6
"""To hear from the neighbouring threads, and fetch the first lines that they wrote."""
_COPY_SHARE = 0.45
"""Of memory's rate, for boundary and tile buffers, which come from far away in small pieces."""
_NEAR_SHARE, _CONTESTED_SHARE = 0.5, 0.5
"""How much to plan for: of a core's own caches, and of the usable last cache if others use it too."""
_DEEPEST = 32
_LONGEST_SWEEP = 1.0
"""In seconds. A run can be stopped only between sweeps."""
_SCRATCH_SHARE, _SCRATCH_PER_THREAD = 0.1, 4 << 20
"""Folded temporaries may take that share of the arrays' memory, or else that many bytes."""
_WORTH_TIMING, _WORTH_A_CHALLENGE = 1.35, 2
"""A rival is kept if its estimate is within this factor of the best, and so is a challenger."""


def rank_tilings(group: FusionGroup, threads: int, settings: ScheduleSettings) -> list[Tiling]:
    """The best, and its rivals: the best in a contested cache, at half the depth, and at none."""
    search = _Search(group, threads, settings)
    seconds = search.seconds()
    picks = [seconds.argmin()]
    if not search.stays_near:
        shallower = (max(search.tiling(picks[0]).depth // 2, search.depth.min()), search.depth.min())
        picks.append(search.seconds(_CONTESTED_SHARE).argmin())
        picks += [np.where(search.depth <= depth, seconds, np.inf).argmin() for depth in shallower]
    close = (pick for pick in picks if seconds.flat[pick] <= _WORTH_TIMING * seconds.min())
    return list(dict.fromkeys(map(search.tiling, close)))


def tilings_near(
    centre: Tiling, group: FusionGroup, threads: int, settings: ScheduleSettings
) -> list[Tiling]:
    """It, the model's best and those a stride away, in that order. None if it does not fit the group."""
    search = _Search(group, threads, settings)
    seconds, positions = search.seconds(), search.around(centre)
    if not positions or seconds.flat[positions[0]] == np.inf:
        return []
    positions.append(seconds.argmin())
    close = (each for each in positions if seconds.flat[each] <= _WORTH_A_CHALLENGE * seconds.min())
    return list(dict.fromkeys([centre, *map(search.tiling, sorted(close, key=seconds.flat.__getitem__))]))


class _Search:
    """All tilings at once. Its arrays are indexed by split, depth, tile and chunk."""

    def __init__(self, group: FusionGroup, threads: int, settings: ScheduleSettings) -> None:
        self._group, self.features, self._rates = group, cost_features(group), rates.known()
        depths = _depths(group, settings)
        fits = np.zeros((len(DIRECTIONS), len(depths)), int)  # The most threads along each dimension.
        for direction in range(len(group.dimensions)):
            fits[direction] = [most_parts(group, direction, depth) for depth in depths]
        self.stays_near = self.features.held < machine.own_caches()[:2][-1].size * threads / 2
        """All fits in the cores' own caches."""
        (length, width), narrowest = _lengths(group), 64 if self.features.tiles_rows else 4
        tiles = [0, *_doubling(narrowest, width)] if settings.tile is None else [settings.tile]
        chunks = [0, *_doubling(1, length)] if settings.chunk is None else [settings.chunk]
        if group.stages[-1].is_1d_reduction:
            chunks = [chunk for chunk in chunks if group.stages[1:] and chunk % SUM_BLOCK == 0] or [0]
        self._choices = (
            [settings.split] if settings.split else [(threads // n, n) for n in _column_counts(threads)],
            depths,
            tiles if fits[TILED].all() or settings.tile is None else [0],
            chunks,
        )
        _, self.depth, tile, chunk = np.ix_([0], *self._choices[1:])
        rows, columns = np.array(self._choices[0]).T.reshape(2, -1, 1, 1, 1)
        fits = fits.reshape(2, 1, -1, 1, 1)
        rows = np.minimum(np.minimum(rows, threads), fits[STREAMING])
        self._parts = rows, np.clip(np.minimum(columns, threads // rows), 1, np.maximum(fits[TILED], 1))
        self._is_possible = (tile == 0) | (fits[TILED] > 0)
        give_way()
        self._lay_out(tile, chunk)

    def tiling(self, position: np.intp) -> Tiling:
        _, depths, tiles, chunks = self._choices
        split, depth, tile, chunk = np.unravel_index(position, [len(each) for each in self._choices])
        rows, columns = (int(parts[split, depth, 0, 0]) for parts in self._parts)
        return Tiling(depths[depth], tiles[tile], chunks[chunk], (rows, columns))

    def around(self, centre: Tiling) -> list[np.intp]:
        """Its position, and those with a size about halved or doubled, or with another split."""
        splits, depths, tiles, chunks = self._choices
        if centre.depth not in depths or centre.tile not in tiles or centre.chunk not in chunks:
            return []
        shape, depth = [len(each) for each in self._choices], depths.index(centre.depth)
        tile, chunk = _strides(tiles, centre.tile), _strides(chunks, centre.chunk)
        shallow, deep = (int(abs(np.divide(depths, centre.depth) - ratio).argmin()) for ratio in (0.6, 1.6))
        sizes = [(depth, tile[0], each) for each in chunk] + [(depth, each, chunk[0]) for each in tile]
        # A deeper sweep may fit the cache only in a narrower tile.
        sizes += [(d, t, chunk[0]) for d, other in ((shallow, 2), (deep, 1)) for t in (tile[0], tile[other])]
        across = [np.ravel_multi_index((split, *sizes[0]), shape) for split in range(len(splits))]
        for split, position in enumerate(across):
            if self.tiling(position) == centre:
                moved = (np.ravel_multi_index((split, *each), shape) for each in sizes)
                return [*moved, *across[max(split - 1, 0) : split + 2]]
        return []

    def seconds(self, share: float = 1) -> np.ndarray:
        """For one iteration, if that share of the usable last cache can be had."""
        give_way()
        *near, last = machine.own_caches()
        on_a_core = self._instructions()
        fill_rates = _FIRST_FILL_RATE, self._rates.last_cache / (1 - _HIDDEN_FILL)
        for cache, rate in zip(near, fill_rates, strict=False):
            fetched, _ = self._fetched(cache, _NEAR_SHARE, is_last=False)
            on_a_core = on_a_core + fetched / rate
        seconds = on_a_core / self._threads
        fetched, is_held = self._fetched(last, share * self._rates.usable_cache, is_last=True)
        if fetched.any():
            memory = fetched / rates.memory_bandwidth(self._threads)
            hidden = seconds / np.where(is_held, self._iterations, 1)
            seconds = seconds + np.maximum(memory - hidden, memory / 2)
        waits = (self._threads > 1) * self._phases * _HANDOVERS_IN_A_PHASE / self._rates.handovers
        seconds = seconds + (_SWEEP + waits) / self._iterations

        allowed = np.maximum(_SCRATCH_SHARE * self.features.held, _SCRATCH_PER_THREAD * self._threads)
        is_greedy = self._threads * self._rings + self._boundary_buffers > allowed
        is_slow = (seconds * self.depth > _LONGEST_SWEEP) & (self.depth * self._group.unroll_factor > 4)
        # A tiling past a limit is still better than none, if the user's settings leave no other.
        return np.where(self._is_possible, seconds * (1 + 100 * (is_greedy | is_slow) * self.depth), np.inf)

    def _lay_out(self, tiles: np.ndarray, chunks: np.ndarray) -> None:
        """Lengths are shares of the grid's. `slant` and `spread` are the tiled `skew` and `reach`."""
        group, features, (rows, columns) = self._group, self.features, self._parts
        length, width = _lengths(group)
        # How far the last iteration of a sweep is behind the first, and how far one iteration reaches.
        lasts = ([max(each) for each, _ in d.skews(int(self.depth.max()))] for d in group.dimensions)
        skews = [np.array(last)[self.depth - 1] for last in lasts]
        skew, slant = skews[STREAMING] / length, skews[TILED] / width if skews[1:] else 0 * self.depth
        reach = group.dimensions[STREAMING].reach / length
        spread = group.dimensions[TILED].reach / width if skews[1:] else 0
        self._threads, count = rows * columns, group.iterations
        self._iterations = self.depth if count is None else count / np.ceil(count / self.depth)
        self._tile = tile = np.minimum(np.where(tiles, tiles / width, 1), 1 / columns)
        chunk = np.minimum(np.where(chunks, chunks / length, 1), 1 / rows)
        is_cut, is_tiled = tile < 1, tile < 1 / columns
        has_boundaries = (rows > 1) | bool(group.dimensions[STREAMING].period)
        self._phases = 1 + has_boundaries * (skew > 0) + (columns > 1) * (slant > 0)
        # What is fetched twice: by a sweep at the threads' boundaries and at the sides of its tiles, and by
        # each iteration around a tile.
        across_threads = (columns > 1) * 2 * (slant + spread) * columns
        self._at_boundaries = has_boundaries * 2 * (skew + reach) * rows + across_threads
        self._at_sides, self._halo = is_tiled * (slant + 2 * spread) / tile, is_cut * 2 * spread / tile
        tile_steps = 1 / tile + (columns > 1) * (slant > 0) * columns
        self._wavefront_steps = (1 + self._at_boundaries) / chunk * tile_steps
        self._runs = np.where(is_cut, chunk * length, 1)
        planes = np.minimum(chunk + skew + 2 * reach, 1)
        self._planes = planes * length
        held, folded, extra = features.held, features.folded, features.extra_planes
        self._rings = self.depth * folded * (chunk + extra / length) * tile * (1 + self._halo)
        skewed_tile = np.minimum(tile + is_cut * (slant + 2 * spread), 1)
        self._sweep_footprint = held * planes * skewed_tile + self._rings
        self._iteration_footprint = (held + folded) * (chunk + 2 * reach) * tile * (1 + self._halo)
        boundaries = has_boundaries * 2 * rows / length + (columns > 1) * 2 * columns / width
        between_threads, between_tiles = folded * extra * boundaries, folded * extra * is_tiled / width
        self._boundary_buffers = self.depth * (between_threads + between_tiles * columns)
        self._copied = 2 * (between_threads + between_tiles / tile)

    def _instructions(self) -> np.ndarray:
        features, group = self.features, self._group
        rows = features.rows / (self._tile if features.tiles_rows else 1)
        jobs = len(group.usual) + (self._tile < 1) * 2 * len(group.folded)
        streams = self._runs * features.streams * (not self.stays_near)
        return (
            features.arithmetic / self._rates.arithmetic
            + _ROW * rows
            + self._wavefront_steps * (_JOB * jobs + _STREAM / self._rates.memory * streams)
            + self._copied / (_COPY_SHARE * self._rates.memory)
        )

    def _fetched(self, cache: machine.Cache, usable: float, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that a cache moves in an iteration, and whether it holds some of a sweep's footprint."""
        features, room = self.features, cache.size * usable / np.minimum(cache.sharers, self._threads)
        holds_all, way = (features.held / self._threads + self._rings) < room, cache.size // cache.ways
        # Planes whose distance is a large power of two compete for a few sets, unless addresses are hashed.
        has_ways = is_last | (self._planes * features.arrays * math.gcd(features.pitch, way) <= cache.size)
        held = np.maximum(holds_all, np.clip(2 - self._sweep_footprint / room, 0, 1) * has_ways)
        if_all, if_not = self._at_boundaries * (not is_last), 1 + self._at_boundaries + self._at_sides
        by_sweep = features.moved * np.where(holds_all, if_all, if_not) / self._iterations
        kept = room / np.maximum(self._iteration_footprint, room)
        if_kept = features.moved + features.folded * (not is_last or self.depth > 1)
        by_iteration = kept * if_kept + (1 - kept) * features.streamed
        return held * by_sweep + (1 - held) * by_iteration * (1 + self._halo), held > 0


def _strides(sizes: list[int], size: int) -> list[int]:
    """Where a size is in a list from `_doubling`, and half, twice and four times that. 0 is the largest."""
    ordered = sorted(sizes, key=lambda each: each or math.inf)
    places = np.clip(ordered.index(size) + np.array([0, -2, 2, 4]), 0, len(sizes) - 1)
    return [sizes.index(ordered[place]) for place in places]


def _lengths(group: FusionGroup) -> tuple[int, int]:
    length, *width = (dimension.period or dimension.extent for dimension in group.dimensions)
    return length, width[0] if width else 1


def _depths(group: FusionGroup, settings: ScheduleSettings) -> list[int]:
    """Those that fit a periodic dimension. If the settings give a depth, only the nearest to that."""
    deepest = -(-(settings.depth or _DEEPEST) // group.unroll_factor)
    if group.obstacle:
        deepest = 1
    elif group.iterations and not settings.depth:
        deepest = min(deepest, group.iterations)
    possible = [depth for depth in range(1, deepest + 1) if group.dimensions[STREAMING].fits_period(depth)]
    return possible[-1:] if settings.depth else possible


def _column_counts(threads: int) -> list[int]:
    """For each count of rows, the most columns."""
    return sorted({threads // rows for rows in range(1, threads + 1)})


def _doubling(least: int, limit: int) -> list[int]:
    """The powers of two, and the numbers half way between."""
    sizes = (size * least << power >> 1 for power in range(limit.bit_length()) for size in (2, 3))
    return [size for size in dict.fromkeys(sizes) if size < limit]
