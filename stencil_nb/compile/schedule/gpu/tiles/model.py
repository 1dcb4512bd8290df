"""The cost model of a pass: what a plan takes of a card, and how long a step then lasts.

A turn of the tiles that share a multiprocessor takes as long as the scarcest of its units needs: those that
issue instructions, do arithmetic, and serve shuffles and shared memory. With too few warps it takes as long
as one warp's chain of dependent instructions, or as the memory's latency, shared among the planes in flight.
The pass takes that many turns, in as many waves as the tiles need, unless its bytes take longer still.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.cards import MOST_THREADS, Properties
from stencil_nb.compile.schedule.gpu.fusion import GpuKernel
from stencil_nb.compile.schedule.gpu.tiles.grid import COLUMNS, PLANES, ROWS
from stencil_nb.compile.schedule.gpu.tiles.wavefront import Node, Wavefront
from stencil_nb.compile.schedule.gpu.tiles.work import arithmetic_of, bytes_moved, total

_ATTAINED = 0.9
"""The share of the peak bandwidth that a copy reaches."""
_CACHE_GAIN = 2.5
"""How much faster than memory the L2 cache is, for arrays that fit half of it."""
_OVERLAP = 4
"""Times that overlap are combined by this norm: equal ones take a fifth longer than either."""
WARP, MOST_REGISTERS, _SECTOR = 32, 255, 32
_SCHEDULERS = 4
"""In a multiprocessor. Each issues one warp's instruction a cycle, and has its own part of the registers."""
_SHUFFLE_LATENCY, _BARRIER_LATENCY, _LAUNCH_SECONDS = 25, 40, 3e-6
_MOST_UNROLLED = 1000
"""The operations in a group of turns. More would overflow the instruction cache."""
_FIXED_REGISTERS, _REGISTERS_FOR_AN_ARRAY, _REGISTERS_FOR_A_STAGE, _VALUES_IN_PASSING = 32, 4, 2, 5
_FIXED_INSTRUCTIONS, _TESTS_FOR_A_STAGE = 12, 6
"""These are fitted to what ptxas makes of the workloads."""


@dataclass(frozen=True)
class Plan:
    """The shape of a tile, and how its planes are loaded."""

    depth: int
    rows: int
    columns: int
    """A thread has `rows` by `columns` cells."""
    warps: int
    """Those that compute. They share a tile if the grid has rows, and otherwise each has its own."""
    prefetch: int
    """The planes that are on their way from memory."""
    is_staged: bool
    """They go to shared memory, and not straight to registers."""
    loaders: int
    """The warps that only load. With none, each thread loads its own cells."""

    @property
    def threads(self) -> int:
        return WARP * (self.warps + self.loaders)


class Estimate(NamedTuple):
    seconds: float
    """For one step."""
    bound: str
    """What takes the longest."""
    bytes: float
    """Of global memory, for one step."""


class TurnCycles(NamedTuple):
    """What one warp's turn takes."""

    busy: float
    """Of the unit of which it needs the most."""
    unit: str
    least: float
    """From its start to its end, even with the multiprocessor to itself."""


def _overlapped(times: dict[str, float]) -> tuple[float, str]:
    return sum(t**_OVERLAP for t in times.values()) ** (1 / _OVERLAP), max(times, key=times.__getitem__)


def _bandwidth(card: Properties, touched: float) -> float:
    return card.memory_bandwidth * _ATTAINED * (_CACHE_GAIN if 2 * touched <= card.l2_bytes else 1)


def single_pass(kernels: list[GpuKernel], card: Properties) -> Estimate:
    """A step without tiles."""
    touched = {a.buffer for k in kernels for statement in k.statements for a in walk.accesses(statement)}
    moved, cycles = sum(map(bytes_moved, kernels)), 0.0
    for statement in (statement for kernel in kernels for statement in kernel.statements):
        if not getattr(statement, "final_only", False):
            cycles += math.prod(statement.shape) * arithmetic_of(statement.value).cycles(card)
    seconds, bound = _overlapped(
        {
            "memory": moved / _bandwidth(card, sum(buffer.nbytes for buffer in touched)),
            "arithmetic": cycles / card.multiprocessors / card.clock_hertz,
        }
    )
    launches = len(kernels) * _LAUNCH_SECONDS
    return Estimate(seconds + launches, bound if seconds > launches else "launches", moved)


class Tiles:
    """How a plan's tiles cover a grid."""

    def __init__(self, wavefront: Wavefront, plan: Plan) -> None:
        self.wavefront, self.plan, shape = wavefront, plan, wavefront.grid.shape
        self.has_rows = ROWS in wavefront.grid.axes
        self.size = {ROWS: plan.rows * plan.warps if self.has_rows else 1, COLUMNS: plan.columns * WARP}
        self.owned = {axis: size - sum(wavefront.halo[axis]) for axis, size in self.size.items()}
        self.are_possible = all(self.owned[axis] >= wavefront.least_width[axis] for axis in self.owned)
        self.are_possible &= wavefront.wraps_once
        self.counts = {axis: -(-shape[axis] // max(owned, 1)) for axis, owned in self.owned.items()}
        self.in_a_plane = math.prod(self.counts.values())
        inner = [max(count - 2, 0) for axis, count in self.counts.items() if axis in wavefront.grid.axes]
        self.share_at_sides = 1 - math.prod(inner) / self.in_a_plane
        self.in_a_block = 1 if self.has_rows else plan.warps

    def count(self, chunk: int) -> int:
        """Where each takes `chunk` planes."""
        return self.in_a_plane * -(-self.wavefront.grid.shape[PLANES] // chunk)

    def blocks(self, chunk: int) -> int:
        return -(-self.count(chunk) // self.in_a_block)

    def ring_bytes(self, field: Node) -> int:
        """Of shared memory, for the planes of a field that are on their way."""
        plan = self.plan
        cells = (plan.prefetch + 1) * plan.warps * plan.rows * plan.columns * WARP
        return cells * field.buffer.dtype.itemsize * plan.is_staged

    def rim_bytes(self, node: Node) -> int:
        plan, rims = self.plan, node.rims
        rows = rims.copies * min(rims.first + rims.last, plan.rows) * plan.warps if rims else 0
        return rows * plan.columns * WARP * node.buffer.dtype.itemsize


class Pass:
    """The model for one depth. What does not depend on the plan is counted once."""

    def __init__(self, wavefront: Wavefront, card: Properties) -> None:
        self.wavefront, self._card = wavefront, card
        bulk = [node for node in wavefront.computed if node.stage and node.stage.is_bulk]
        stages = [node.stage for node in bulk if node.stage]
        self._arithmetic = total([arithmetic_of(stage.statement.value) for stage in stages])
        self._neighbours = [
            (read.offset, read.source.words)
            for node in bulk
            for read in set(node.reads.values())
            if read.offset[ROWS] or read.offset[COLUMNS]
        ]
        self._with_rims = [(node, rims) for node in wavefront.nodes if (rims := node.rims)]
        self._kept = sum(node.kept * node.words for node in wavefront.nodes)
        self._widest = max(node.words for node in wavefront.nodes)
        masked = [n for n in wavefront.computed if n.stage and PLANES in n.stage.spread]
        self._masked_words = sum(node.words + 1 for node in masked)
        """A select for each word and a test, for the stages that a tile at a side runs in every plane."""
        self._loaded = [node.buffer.dtype.itemsize for node in wavefront.loaded]
        self._stored = [name.dtype.itemsize for name in wavefront.memories.stored]
        self._stored += [stage.statement.target.dtype.itemsize for stage in stages if stage.is_probe]
        self._direct = [
            load.dtype.itemsize
            for stage in stages
            for load in walk.loads(stage.statement.value)
            if load not in stage.reads and 2 * load.buffer.size > math.prod(stage.statement.shape)
        ]
        self._loaded_words = sum(node.words for node in wavefront.loaded)
        step, stored = wavefront.step, wavefront.memories.stored
        scalars = [*step.scalars_for_all_steps, *step.scalars_in_stages]
        self._fixed_registers = _FIXED_REGISTERS + sum(-(-s.dtype.itemsize // 4) for s in scalars)
        self._fixed_registers += _REGISTERS_FOR_AN_ARRAY * (len(wavefront.memories.sources) + len(stored))
        self._fixed_registers += sum(1 + 4 * bool(stage.listed) for stage in step.stages)
        self._fixed_registers += _REGISTERS_FOR_A_STAGE * len(wavefront.computed)
        self._warm_up = wavefront.turns[1] - wavefront.turns[0]
        self.can_copy_async = card.has_async_copies and all(size >= 4 for size in self._loaded)

    def registers(self, plan: Plan) -> int:
        """For one thread. It is an estimate, and ptxas has the last word."""
        arriving = self._loaded_words * (1 if plan.is_staged else plan.prefetch + 1)
        words = self._kept + arriving + _VALUES_IN_PASSING * self._widest
        return words * plan.rows * plan.columns + self._fixed_registers + 2 * plan.rows

    def register_limit(self, plan: Plan, resident: int) -> int:
        """What ptxas may give a thread, if so many blocks are to share a multiprocessor."""
        warps = -(-resident * (plan.warps + plan.loaders) // _SCHEDULERS)
        return min(
            self._card.registers_per_multiprocessor // _SCHEDULERS // warps // WARP // 8 * 8, MOST_REGISTERS
        )

    def unrolling(self, plan: Plan) -> int:
        """Enough turns that the queues come round to the same registers, as far as the code stays small."""
        operations = (self._arithmetic.single + self._arithmetic.double) * plan.rows * plan.columns
        # A plane that is on its way must not be moved, since a move waits for it.
        least = 1 if plan.is_staged else plan.prefetch
        return math.lcm(3, least) if math.lcm(3, least) * operations <= _MOST_UNROLLED else least

    def shared_bytes(self, tiles: Tiles) -> int:
        rims = sum(tiles.rim_bytes(node) for node, _ in self._with_rims)
        return rims + sum(map(tiles.ring_bytes, self.wavefront.loaded))

    def resident_blocks(self, tiles: Tiles) -> int:
        """How many share a multiprocessor. None does if the plan breaks a constraint."""
        card, plan, registers = self._card, tiles.plan, self.registers(tiles.plan)
        if not tiles.are_possible or plan.threads > MOST_THREADS:
            return 0
        shared = self.shared_bytes(tiles) + card.reserved_shared_per_block
        by_threads = min(card.threads_per_multiprocessor // plan.threads, card.blocks_per_multiprocessor)
        most = min(by_threads, card.shared_per_multiprocessor // max(shared, 1))
        return next((n for n in range(most, 0, -1) if registers <= self.register_limit(plan, n)), 0)

    def turn(self, plan: Plan, is_plain: bool) -> TurnCycles:
        card, rows, columns = self._card, plan.rows, plan.columns
        cells, arithmetic = rows * columns, self._arithmetic
        exchanged = sum(
            words * (cells - max(rows - abs(offset[ROWS]), 0) * max(columns - abs(offset[COLUMNS]), 0))
            for offset, words in self._neighbours
        )
        exchanged += sum(n.words * min(rims.first + rims.last, rows) * columns for n, rims in self._with_rims)
        exchanged += 2 * self._loaded_words * cells * plan.is_staged
        # A thread's cells are adjacent, so a warp's load or store spans as many lines as it has columns.
        own = [*self._stored, *self._direct, *([] if plan.loaders else self._loaded)]
        lines = sum(-(-size * columns // 4) for size in own) * cells
        lines += self._loaded_words * cells * bool(plan.loaders)
        accesses = (len(self._loaded) + len(self._stored) + len(self._direct)) * (cells + 2 * rows)
        moves = self._kept if self.unrolling(plan) % 3 else self._kept / 8
        issued = (arithmetic.single + arithmetic.double + moves) * cells
        issued += exchanged + accesses + _FIXED_INSTRUCTIONS
        if not is_plain:
            issued += (
                self._masked_words * cells + accesses + _TESTS_FOR_A_STAGE * len(self.wavefront.computed)
            )
        units = {
            "float32 arithmetic": WARP * cells * arithmetic.single / card.float32_rate,
            "float64 arithmetic": WARP * cells * arithmetic.double / card.float64_rate,
            "shuffles and shared memory": WARP * (exchanged + lines) / card.memory_rate,
            "issuing instructions": issued / _SCHEDULERS,
        }
        unit = max(units, key=units.__getitem__)
        chain = arithmetic.latency(card) + _SHUFFLE_LATENCY * bool(self._neighbours)
        barrier = _BARRIER_LATENCY * bool(self._with_rims or plan.loaders)
        alone = max(units[unit] * _SCHEDULERS, chain) + barrier
        return TurnCycles(units[unit], unit, max(alone, card.memory_latency / plan.prefetch))

    def estimate(
        self, tiles: Tiles, resident: int, plain: TurnCycles, side: TurnCycles, chunk: int
    ) -> Estimate:
        card, plan, shape = self._card, tiles.plan, self.wavefront.grid.shape
        blocks, turns = tiles.blocks(chunk), chunk + self._warm_up + plan.prefetch
        most_blocks = -(-blocks // card.multiprocessors)
        waves, each_turn = -(-most_blocks // resident), turns / card.clock_hertz
        # The pass ends with its slowest multiprocessor, which has a tile at the grid's side.
        at_sides = max(most_blocks * tiles.share_at_sides, 1 / tiles.in_a_block)
        busy = plan.warps * (plain.busy * (most_blocks - at_sides) + side.busy * at_sides)
        width = min(tiles.size[COLUMNS], shape[COLUMNS])
        rows_read = tiles.count(chunk) * min(turns, shape[PLANES]) * min(tiles.size[ROWS], shape[ROWS])
        rows_written = shape[PLANES] * shape[ROWS] * tiles.counts[COLUMNS]
        moved = sum(rows_read * (width * size + _SECTOR) for size in (*self._loaded, *self._direct))
        moved += sum(math.prod(shape) * size + rows_written * _SECTOR for size in self._stored)
        touched = math.prod(shape) * sum((*self._loaded, *self._stored))
        seconds, bound = _overlapped(
            {
                "memory": moved / _bandwidth(card, touched),
                plain.unit: busy * each_turn,
                "latency": ((waves - 1) * plain.least + side.least) * each_turn,
            }
        )
        return Estimate((seconds + 2 * _LAUNCH_SECONDS) / plan.depth, bound, moved / plan.depth)
