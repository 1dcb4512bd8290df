"""Choose a loop's plan: the tile, the depth, the cells of a thread, and the loading, all together.

The constraints are a card's registers, shared memory and warps, and a tile that is wider than its halo. The
objective is the model's time for a step. Some thousands of plans meet the constraints, so all are tried, each
with the length of tile that is best for each number of waves. The answer is the optimum of the model.

A user's settings come before the time: the plans are ranked first by how far they are from them.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates
from stencil_nb.compile.schedule.gpu.cards import Properties
from stencil_nb.compile.schedule.gpu.tiles.check_once import check_indices_once
from stencil_nb.compile.schedule.gpu.tiles.grid import COLUMNS, PLANES, ROWS
from stencil_nb.compile.schedule.gpu.tiles.main_path import Keeping, main_path
from stencil_nb.compile.schedule.gpu.tiles.memories import Memories
from stencil_nb.compile.schedule.gpu.tiles.model import MOST_REGISTERS, Estimate, Pass, Plan, Tiles
from stencil_nb.compile.schedule.gpu.tiles.step import Step
from stencil_nb.compile.schedule.gpu.tiles.wavefront import Wavefront
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.compile.schedule_settings import ScheduleSettings

DEEPEST = 16
_SIDES, _PREFETCHES, _LOADERS = (1, 2, 4, 8), (1, 2, 3, 4), (1, 2, 4)
_WARPS_WITH_ROWS, _WARPS_APART = (2, 4, 8, 12, 16, 24, 32), (1, 2, 4)
_MOST_WAVES = 16
_MOST_CELLS = 32
"""Of a thread. Each has a bit in a mask."""
_LEAST_CELLS = 1 << 18
"""Fewer make too few tiles to fill a card, and stay in its cache anyway."""


class TileableLoop:
    def __init__(self, loop: ir.Loop, program: ir.Program) -> None:
        """Raises Obstacle."""
        *bolder, plainest = Keeping
        for keeping in bolder:
            with contextlib.suppress(Obstacle):
                self.step = Step(loop, main_path(loop, keeping), program)
                break
        else:
            self.step = Step(loop, main_path(loop, plainest), program)
        self.memories = Memories(self.step, program)
        self.wavefront = functools.cache(functools.partial(Wavefront, self.step, self.memories))
        """For a depth."""


@dataclass(frozen=True)
class Solution:
    tiles: Tiles
    chunk: int
    """The planes that a tile takes."""
    resident_blocks: int
    shared_bytes: int
    unrolling: int
    spare_registers: int
    """By the model's estimate, for each thread."""
    estimate: Estimate

    @property
    def plan(self) -> Plan:
        return self.tiles.plan

    @property
    def settings(self) -> str:
        """As a user would give them."""
        plan = self.plan
        cells = f"{plan.rows}x{plan.columns}" if self.tiles.has_rows else plan.columns
        loading = f"prefetch={plan.prefetch},staging={'on' if plan.is_staged else 'off'}"
        loaders = f",loaders={plan.loaders or 'off'}" * self.tiles.has_rows
        return f"depth={plan.depth},cells={cells},warps={plan.warps},chunk={self.chunk},{loading}{loaders}"


def solve(loop: TileableLoop, card: Properties, settings: ScheduleSettings) -> list[Solution]:
    """Every plan that meets the constraints, the best first."""
    solutions: list[Solution] = []
    for depth in range(1, min(settings.depth or DEEPEST, DEEPEST) + 1):
        found = list(_at_depth(Pass(loop.wavefront(depth), card), card, settings))
        if not found:
            break
        solutions += found
    return sorted(solutions, key=lambda solution: (distance(solution, settings), solution.estimate.seconds))


def distance(solution: Solution, settings: ScheduleSettings) -> tuple[int, ...]:
    """How far it is from each setting, the weightiest first."""
    plan, tiles = solution.plan, solution.tiles
    second_axis = ROWS if tiles.has_rows else COLUMNS
    rows, columns = settings.cells or (None, None)
    pairs = [
        (settings.depth, plan.depth),
        (columns, plan.columns),
        (rows, plan.rows),
        (settings.warps, plan.warps),
        (settings.loaders, plan.loaders),
        (settings.staging, plan.is_staged),
        (settings.prefetch, plan.prefetch),
        (settings.tile, tiles.owned[second_axis]),
    ]
    return tuple(abs(wanted - got) for wanted, got in pairs if wanted is not None)


def _at_depth(model: Pass, card: Properties, settings: ScheduleSettings) -> Iterator[Solution]:
    wavefront = model.wavefront
    has_rows = ROWS in wavefront.grid.axes
    loadings = [(False, 0), *[(True, 0)] * model.can_copy_async, *((True, n) for n in _LOADERS if has_rows)]
    for rows, columns, (is_staged, loaders), prefetch in itertools.product(
        _SIDES if has_rows else (1,), _SIDES, loadings, _PREFETCHES
    ):
        # Without asynchronous copies, a loader waits for each plane, however far ahead it is.
        if loaders and prefetch > 1 and not model.can_copy_async:
            continue
        one_warp = Plan(wavefront.depth, rows, columns, 1, prefetch, is_staged, loaders)
        if model.registers(one_warp) > MOST_REGISTERS or rows * columns > _MOST_CELLS:
            continue
        turns = model.turn(one_warp, is_plain=True), model.turn(one_warp, is_plain=False)
        for warps in _WARPS_WITH_ROWS if has_rows else _WARPS_APART:
            tiles = Tiles(
                wavefront, Plan(wavefront.depth, rows, columns, warps, prefetch, is_staged, loaders)
            )
            if resident := model.resident_blocks(tiles):
                at_once = resident * card.multiprocessors * tiles.in_a_block
                estimate, chunk = min(
                    (model.estimate(tiles, resident, *turns, chunk), chunk)
                    for chunk in _chunks(tiles, at_once, settings)
                )
                spare = model.register_limit(tiles.plan, resident) - model.registers(tiles.plan)
                yield Solution(
                    tiles,
                    chunk,
                    resident,
                    model.shared_bytes(tiles),
                    model.unrolling(tiles.plan),
                    spare,
                    estimate,
                )


def _chunks(tiles: Tiles, at_once: int, settings: ScheduleSettings) -> set[int]:
    """The whole length, and for each number of waves the shortest tile that needs no more."""
    planes, least = tiles.wavefront.grid.shape[PLANES], tiles.wavefront.least_width[PLANES]
    if settings.chunk is not None:
        return {max(min(settings.chunk or planes, planes), least)}
    parts = {max(waves * at_once // tiles.in_a_plane, 1) for waves in range(_MOST_WAVES + 1)}
    return {max(-(-planes // count), least) for count in parts}


def tileable_loops(program: ir.Program, settings: ScheduleSettings) -> dict[ir.Var, TileableLoop | str]:
    """By its counter, each loop whose steps are large enough to gain, or else why a tile cannot take them."""

    def is_wanted(statement: ir.Statement) -> bool:
        least = 2 if settings.asks_for_tiles else _LEAST_CELLS
        return isinstance(statement, ir.Loop) and any(
            math.prod(walk.shape_of(inner)) >= least for inner in walk.statements(statement.body)
        )

    found: dict[ir.Var, TileableLoop | str] = {}
    if settings.fuse and any(map(is_wanted, walk.statements(program.body))):
        program = check_indices_once(rejoin_updates(program))
        for loop in filter(is_wanted, walk.statements(program.body)):
            assert isinstance(loop, ir.Loop)
            try:
                found[loop.counter] = TileableLoop(loop, program)
            except Obstacle as obstacle:
                found[loop.counter] = str(obstacle)
    return found
