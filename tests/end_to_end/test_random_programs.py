"""Random programs against NumPy. A failure prints the program."""

import random
from functools import partial

import pytest
from support.generators.adaptive_steps import AdaptiveSteps
from support.generators.hostile_programs import HostileGenerator
from support.generators.lattices import Lattice
from support.generators.logged_loops import LoggedSweeps
from support.generators.programs import Generator
from support.generators.rebinding import rebinding_cell
from support.generators.spectral_loops import SpectralLoop
from support.generators.stopping_loops import StoppingSweeps
from support.generators.time_loops import SHAPINGS, Surveys, Sweeps, draw_gpu_schedule, draw_schedule
from support.oracle import assert_matches, prepare, usable
from support.random_programs import check, check_hostile, draw_resident, seeds, small_shape
from support.tiers import switching_at_random

from stencil_nb.compile.passes.lowering import trim_fills


@pytest.mark.parametrize("seed", seeds(range(150), range(150, 2200)))
def test_capture_and_passes(seed, on_reference):
    check(seed, small_shape(seed))


@pytest.mark.parametrize("seed", seeds(range(40), range(40, 1000)))
def test_hostile_programs(seed, on_reference):
    check_hostile(seed)


@pytest.mark.parametrize("seed", seeds(range(30_000, 30_004), range(30_004, 30_100)))
def test_hostile_programs_compiled(seed, target):
    check_hostile(seed, target=target, schedule=draw_resident(seed))


@pytest.mark.parametrize("seed", seeds(range(40_000, 40_060), range(40_060, 41_000)))
def test_switching_tiers_at_random_steps(seed, on_reference):
    with switching_at_random(seed):
        for target in ("auto", "auto", "numba"):  # The second run finds code from the first.
            check(
                seed, small_shape(seed), (Generator, HostileGenerator)[seed % 2], target=target, strict=False
            )


@pytest.mark.parametrize("seed", seeds(range(8), range(8, 200)))
def test_switching_tiers_in_a_blocked_time_loop(seed, eager_threads):
    program, rng = Sweeps(seed), random.Random(seed)
    setup = partial(prepare, program.setup(rng))
    with switching_at_random(seed):
        for target in ("auto", "auto", "numba"):
            assert_matches(program.cell, setup, target=target, strict=False, schedule=draw_schedule(rng))


@pytest.mark.parametrize("seed", seeds(range(5), range(5, 500)))
def test_time_loops_with_a_reduction_in_every_step(seed, eager_threads):
    program, rng = StoppingSweeps(seed), random.Random(seed)
    setup = partial(prepare, program.setup(rng))
    schedule = f"{draw_schedule(rng)},depth={rng.choice([2, 3, 4, 7])},pair={rng.choice(['on', 'on', 'off'])}"
    options = {"raises": ..., "strict": False, "schedule": schedule}
    assert_matches(program.cell, setup, threads=rng.choice([1, 2, 3, 5]), **options)
    with switching_at_random(seed):
        assert_matches(program.cell, setup, **options)


@pytest.mark.parametrize("seed", seeds(range(5), range(5, 100)))
def test_switching_between_a_device_and_numpy(seed):
    cell, setup = rebinding_cell(seed), "a, b, c = (np.arange(7) * k % 5 for k in (1, 2, 3))"
    with switching_at_random(seed):
        assert_matches(cell, lambda: prepare(setup), target=usable("jax:cpu"), strict=False)


@pytest.mark.parametrize("seed", seeds(range(5000, 5020), range(5020, 5160)))
@pytest.mark.sampled(2)
def test_schedule_and_kernels(seed, eager_threads):
    rng = random.Random(seed)
    for threads in (1, 2, 5, 16):
        schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
        check(seed, small_shape(seed + threads), threads=threads, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(16), range(16, 500)))
@pytest.mark.parametrize("kind", [Sweeps, pytest.param(Surveys, marks=pytest.mark.slow)])
@pytest.mark.sampled(2)
def test_time_loops_under_any_schedule(kind, seed, eager_threads):
    program, rng = kind(seed), random.Random(seed)
    for _ in range(3):
        setup = program.setup(rng)
        for threads in rng.sample([1, 2, 3, 4, 6, 16], 3):
            schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
            print(f"{setup}\n# %% stencil --threads {threads} --schedule {schedule}\n{program.cell}\n")
            assert_matches(program.cell, partial(prepare, setup), threads=threads, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(6), range(6, 500)))
def test_time_loops_in_a_gpus_tiles(seed, cuda_target):
    program, rng = Sweeps(seed), random.Random(seed)
    setup, schedule = program.setup(rng, is_wide=seed % 2), draw_gpu_schedule(rng)
    print(f"{setup}\n# %% stencil --schedule {schedule}\n{program.cell}\n")
    assert_matches(program.cell, partial(prepare, setup), target=cuda_target, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(2), range(2, 200)))
def test_any_program_in_a_gpus_tiles(seed, cuda_target):
    options = {"target": cuda_target, "schedule": draw_gpu_schedule(rng := random.Random(seed))}
    check(seed, small_shape(seed), (Generator, HostileGenerator)[seed % 2], strict=False, **options)
    assert_matches(
        rebinding_cell(seed), lambda: prepare("a, b, c = (np.arange(7) * k for k in (1, 2, 3))"), **options
    )
    program = LoggedSweeps(seed)
    setup = program.setup(rng)
    print(f"{setup}\n# %% stencil {options}\n{program.cell}\n")
    assert_matches(program.cell, partial(prepare, setup), raises=..., strict=False, **options)


@pytest.mark.parametrize("seed", seeds(range(14), range(14, 400)))
def test_arrays_of_components(seed, target, eager_threads):
    program, rng = Lattice(seed), random.Random(seed)
    options = {"threads": rng.choice([1, 2, 3]), "schedule": rng.choice(["", draw_schedule(rng)])}
    print(f"{program.setup}\n# %% stencil {options}\n{program.cell}\n")
    assert_matches(
        program.cell, partial(prepare, program.setup), target=target, raises=..., strict=False, **options
    )


@pytest.mark.parametrize("seed", seeds(range(6), range(6, 400)))
def test_steps_that_share_rows_and_adapt(seed, eager_threads, monkeypatch):
    monkeypatch.setattr(trim_fills, "is_large", bool)
    monkeypatch.setattr(trim_fills, "_LEAST_SHARE", 0)
    rng, shape = random.Random(seed), AdaptiveSteps(seed).shape
    for threads in (1, 3, 16):
        schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
        check(seed, shape, AdaptiveSteps, threads=threads, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(6000, 6006), range(6006, 6030)))
@pytest.mark.sampled(3)
def test_both_sides_of_the_threading_threshold(seed):
    check(seed, small_shape(seed))
    check(seed, None, threads=3)


@pytest.mark.parametrize("seed", seeds(range(7000, 7020), range(7020, 7300)))
@pytest.mark.sampled(2)
def test_on_a_device(seed, device_target, device_orders):
    for _ in device_orders:
        check(seed, small_shape(seed), target=device_target, schedule=draw_resident(seed))


@pytest.mark.parametrize("seed", seeds(range(15), range(15, 300)))
def test_names_and_memory_on_a_device(seed, device_target, device_orders):
    cell, setup = rebinding_cell(seed), "a, b, c = (np.arange(7) * k % 5 for k in (1, 2, 3))"
    print(cell)
    for _ in device_orders:
        assert_matches(cell, lambda: prepare(setup), target=device_target)


@pytest.mark.parametrize("seed", seeds(range(8), range(8, 300)))
def test_transforms_and_solves(seed, target, eager_threads, monkeypatch):
    monkeypatch.setattr("stencil_nb.compile.schedule.cpu.transforms._WORK_PER_THREAD", 1)
    program, rng = SpectralLoop(seed), random.Random(seed)
    options = {"threads": rng.choice([1, 2, 3]), "schedule": rng.choice(["", draw_schedule(rng)])}
    print(f"{program.setup}\n# %% stencil {options}\n{program.cell}\n")
    options |= {"target": target, "rtol": 0 if target == "numba" else 1e-9}
    assert_matches(program.cell, partial(prepare, program.setup), raises=..., strict=False, **options)
