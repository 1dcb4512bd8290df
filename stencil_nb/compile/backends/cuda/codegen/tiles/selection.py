"""The kernels that are worth a trial: the model's best plans, without those that ptxas says spill."""

from collections.abc import Callable, Iterator

from stencil_nb.compile.backends.cuda.codegen.module import Module
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.schedule.gpu.cards import Properties
from stencil_nb.compile.schedule.gpu.tiles.model import Estimate, Plan, single_pass
from stencil_nb.compile.schedule.gpu.tiles.solver import Solution, distance, solve

_LEAST_GAIN = 1.15
"""Tiles that the model finds less than this much faster than a single pass are not worth compiling."""
_RIVAL = 2
"""A plan that takes this many times the best one's time gets no trial."""
_MORE_SPARE_REGISTERS = 8


def without_tiles(module: Module, phase: TiledPhase, card: Properties) -> Estimate:
    return single_pass([source.kernel for source in module.replaced_by(phase)], card)


def _are_alike(one: Plan, other: Plan) -> bool:
    shallower, deeper = sorted((one.depth, other.depth))
    return one.is_staged == other.is_staged and 4 * shallower > 3 * deeper


def best_kernels(
    module: Module, phase: TiledPhase, card: Properties, spills: Callable[[str], bool]
) -> Iterator[TileKernel]:
    """The best first, each compiled only when it is asked for. `spills` is given a whole source.

    A model is worst at telling depths and kinds of loading apart, so no two kernels are alike in both.
    """
    settings = module.settings
    solutions = solve(phase.loop, card, settings) if card.has_shuffles else []
    slowest = without_tiles(module, phase, card).seconds / _LEAST_GAIN
    taken: list[Solution] = []
    spilling: dict[int, int] = {}
    """For each depth, the most spare registers that have proved too few."""
    for solution in solutions:
        plan, seconds = solution.plan, solution.estimate.seconds
        if taken and distance(solution, settings) > distance(taken[0], settings):
            return
        is_slow = seconds > slowest and not settings.asks_for_tiles
        if is_slow or (taken and seconds > _RIVAL * taken[0].estimate.seconds):
            continue
        is_tight = (
            plan.depth in spilling and solution.spare_registers < spilling[plan.depth] + _MORE_SPARE_REGISTERS
        )
        if is_tight or any(_are_alike(plan, other.plan) for other in taken):
            continue
        kernel = TileKernel(phase, solution, module.layout)
        if spills(module.source_with(kernel)):
            spilling[plan.depth] = 2 * solution.spare_registers
        else:
            taken.append(solution)
            yield kernel
