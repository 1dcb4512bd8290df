"""The bounds of a tile, and the plans that the model chooses for each card."""

import itertools
import os
import re

import numpy as np
import pytest

from benchmarks.gpu_plans import LARGE, built_kernel, chosen_kernel, large_module, modelled_gain
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.boxes import is_covered
from stencil_nb.compile.schedule.bounds import Domain, TileBounds
from stencil_nb.compile.schedule.gpu.cards import CARDS
from stencil_nb.compile.schedule.gpu.tiles.model import Pass
from stencil_nb.compile.schedule.gpu.tiles.solver import solve
from stencil_nb.compile.schedule_settings import ScheduleSettings, parse_settings

INSIDE, ALL = (range(1, 99),), (range(100),)


def smoothed(value, source):
    return value, INSIDE, [(source, (-1,)), (source, (2,)), (source, (0,))]


def test_a_halo_grows_by_the_offsets_of_each_stage():
    producers = [smoothed("b", "a"), smoothed("c", "b"), smoothed("unused", "c")]
    bounds = TileBounds(producers, ["c"], Domain((100,), (False,)))
    assert bounds.halos == {"c": ((0, 0),), "b": ((1, 2),), "a": ((2, 4),)}
    assert bounds.widest == ((2, 4),)


@pytest.mark.parametrize(("is_periodic", "halo", "width"), [(False, (1, 2), 4), (True, (2, 5), 1)])
def test_a_boundary_condition_that_reads_inwards_needs_no_more_halo(is_periodic, halo, width):
    low = "b", (range(1),), [("a", (3,)), ("a", (0,))]
    high = "c", (range(99, 100),), [("b", (-1,)), ("b", (0,))]
    bounds = TileBounds([low, high, smoothed("d", "c")], ["d"], Domain((100,), (is_periodic,)))
    assert (bounds.widest, bounds.least_width) == ((halo,), [width])


def test_a_box_is_covered_if_each_of_its_cells_is():
    rng = np.random.default_rng(0)
    verdicts = set()
    for _ in range(300):
        box, *others = ([range(*sorted(rng.integers(0, 5, 2))) for _ in range(2)] for _ in range(5))
        cells = set(itertools.product(*box)).difference(*(itertools.product(*other) for other in others))
        verdicts.add(verdict := is_covered(tuple(box), others))
        assert verdict == (not cells)
    assert verdicts == {True, False}


def gain(name, card, dtype=None):
    module = large_module(name, dtype=dtype)
    return modelled_gain(module, chosen_kernel(module, card), card)


def test_on_a_t4_blocking_pays_in_float32_and_hardly_in_float64():
    assert gain("heat3d", "T4") == 1 < 1.5 < gain("heat3d", "T4", "float32")
    assert gain("jacobi2d", "T4") < 1.7 and gain("jacobi2d", "T4", "float32") > 5
    assert chosen_kernel(large_module("jacobi2d"), "T4").solution.estimate.bound == "float64 arithmetic"
    assert gain("jacobi2d", "A100") > 5


@pytest.mark.parametrize("card", CARDS)
def test_every_plan_keeps_to_the_card_and_the_first_is_the_fastest(card):
    properties, (phase,) = CARDS[card].properties, large_module("acoustic3d").control.tiled
    solutions = solve(phase.loop, properties, ScheduleSettings())
    assert len(solutions) > 100
    for each in solutions:
        registers = Pass(each.tiles.wavefront, properties).registers(each.plan)
        assert each.resident_blocks * each.plan.threads * registers <= properties.registers_per_multiprocessor
        assert each.shared_bytes <= properties.shared_per_block and each.plan.threads <= 1024
        assert each.estimate.seconds >= solutions[0].estimate.seconds
    loadings = {(each.plan.is_staged, bool(each.plan.loaders)) for each in solutions}
    assert loadings == {(False, False), (True, True), *[(True, False)] * properties.has_async_copies}


def test_no_other_length_of_tile_is_faster_by_the_model():
    (phase,), card = large_module("heat3d").control.tiled, CARDS["A100"].properties
    best = solve(phase.loop, card, ScheduleSettings())[0]
    model = Pass(best.tiles.wavefront, card)
    turns = model.turn(best.plan, is_plain=True), model.turn(best.plan, is_plain=False)
    times = [
        model.estimate(best.tiles, best.resident_blocks, *turns, chunk).seconds for chunk in range(1, 513)
    ]
    assert best.estimate.seconds == min(times)


def test_with_one_step_a_pass_tiles_serve_only_where_they_move_fewer_arrays():
    assert chosen_kernel(large_module("heat3d", "depth=1"), "H100") is None
    assert chosen_kernel(large_module("acoustic3d", "depth=1"), "H100").solution.plan.depth == 1


def test_a_setting_that_does_not_fit_is_reduced():
    plan = chosen_kernel(large_module("heat3d", "depth=64,warps=32"), "A100").solution.plan
    assert 3 < plan.depth <= 16


def test_a_plan_that_spills_gives_way_to_one_with_more_registers_to_spare():
    module, asked = large_module("jacobi2d"), []
    first = chosen_kernel(module, "H100").solution
    kernel = chosen_kernel(module, "H100", lambda source: asked.append(source) or len(asked) < 3)
    assert len(set(asked)) == 3 and asked[-1] == module.source_with(kernel)
    assert kernel.solution.estimate.seconds > first.estimate.seconds


def test_a_gpus_settings_are_read():
    settings = parse_settings("cells=4x2 warps=8 prefetch=3 staging=on loaders=off")
    assert settings == ScheduleSettings(cells=(4, 2), warps=8, prefetch=3, staging=True, loaders=0)
    with pytest.raises(ValueError, match="rows by columns as in 4x2, not '9'"):
        parse_settings("cells=9")


QUICK = {("jacobi2d", "T4"), ("wave_loops", "A100"), ("acoustic3d", "H100")}


@pytest.mark.parametrize(
    ("name", "card"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.slow)
        for pair in itertools.product(LARGE, CARDS)
    ],
)
def test_nvrtc_builds_the_chosen_plan_with_no_spills(name, card):
    if not os.environ.get("CI"):
        pytest.importorskip("cupy")
    architecture, module = CARDS[card].architecture, large_module(name)
    kernel = built_kernel(module, card)
    assert kernel or card == "T4"
    for source in [module.source, *([module.source_with(kernel)] if kernel else [])]:
        compiled = nvrtc.compile_source(source, architecture, False)
        assert compiled.usage and not any(spilled for _, spilled in compiled.usage.values())
        assert ".local" not in compiled.ptx
    if kernel:
        assert ("cp.async" in compiled.ptx) == (kernel.solution.plan.is_staged and card != "T4")
        assert bool(re.search(r"fma\.|\.ftz", compiled.ptx)) == (name == "flame")
