"""Random programs against NumPy. To see one: `python tests/test_properties.py SEED`."""

import random
import sys
from functools import partial

import pytest
from hostile_programs import HostileGenerator
from oracle import assert_matches, observe, prepare
from programs import Generator
from sweeps import SHAPINGS, Sweeps, draw_schedule

import stencil_nb

LARGE = {1: (100_003,), 2: (351, 303), 3: (53, 47, 43)}
"""Past the threshold for threads."""


def small_shape(seed):
    rng = random.Random(seed)
    return [rng.randint(5, 60), rng.randint(5, 14), rng.randint(5, 9)]


def check(seed, shape, generator=Generator, **options):
    program = generator(seed)
    options = {"strict": not program.may_fall_back} | options
    setup = program.setup(shape or LARGE[program.rank])
    try:
        assert_matches(program.cell, lambda: prepare(setup), raises=..., **options)
    except AssertionError as failure:
        # The one thing that these programs may leave to NumPy, whose result is not that of a copy.
        if not isinstance(failure.__cause__, stencil_nb.CompileError) or "unequal step" not in str(failure):
            failure.add_note(f"seed {seed}, {options}\n{setup}\n# %% stencil\n{program.cell}")
            raise
        assert_matches(program.cell, lambda: prepare(setup), raises=..., **options | {"strict": False})


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.mark.parametrize("seed", seeds(range(150), range(150, 2200)))
def test_capture_and_passes(seed, on_reference):
    check(seed, small_shape(seed))


def check_hostile(seed, **options):
    """A program that warns is run again with warnings as errors, where it has to stop at the same point."""
    shape, program = small_shape(seed), HostileGenerator(seed)
    check(seed, shape, HostileGenerator, **options)
    if observe(prepare(program.setup(shape)), lambda namespace: exec(program.cell, namespace))[-1]:
        check(seed, shape, HostileGenerator, **options, strict=False, on_warning="error")


@pytest.mark.parametrize("seed", seeds(range(40), range(40, 1000)))
def test_hostile_programs(seed, on_reference):
    check_hostile(seed)


@pytest.mark.parametrize("seed", seeds(range(30_000, 30_004), range(30_004, 30_100)))
def test_hostile_programs_compiled(seed, target):
    check_hostile(seed, target=target)


@pytest.mark.parametrize("seed", seeds(range(5000, 5020), range(5020, 5160)))
def test_schedule_and_kernels(seed, eager_threads):
    rng = random.Random(seed)
    for threads in (1, 2, 5, 16):
        schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
        check(seed, small_shape(seed + threads), threads=threads, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(16), range(16, 500)))
def test_time_loops_under_any_schedule(seed, eager_threads):
    program, rng = Sweeps(seed), random.Random(seed)
    for _ in range(3):
        setup = program.setup(rng)
        for threads in rng.sample([1, 2, 3, 4, 6, 16], 3):
            schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
            print(f"{setup}\n# %% stencil --threads {threads} --schedule {schedule}\n{program.cell}\n")
            assert_matches(program.cell, partial(prepare, setup), threads=threads, schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(6000, 6006), range(6006, 6030)))
def test_both_sides_of_the_threading_threshold(seed):
    check(seed, small_shape(seed))
    check(seed, None, threads=3)


@pytest.mark.parametrize("seed", seeds(range(7000, 7020), range(7020, 7300)))
def test_on_a_device(seed, device_target, device_orders):
    for _ in device_orders:
        check(seed, small_shape(seed), target=device_target)


def rebinding_cell(seed):
    """Arrays that are swapped, aliased, dropped and written, in branches and loops."""
    rng = random.Random(seed)

    def block(depth):
        for _ in range(rng.randint(1, 3) + (depth == 1)):
            x, y, z = rng.sample("abc", 3)
            simple = [f"{x}, {y} = {y}, {x}", f"{x}, {y}, {z} = {y}, {z}, {x}", f"{x} = {y} + {x}[::-1]"]
            simple += [f"{x}[1:] = {y}[:-1] + n", f"{x}[n] += 1", f"{x} -= {y}", f"{x}, {y} = {y}, {y} - {z}"]
            simple += [f"kept = {x}", f"{x} = {y}.copy()"]
            heads = [
                "if n % 2:",
                "if n == 1:",
                f"if {x}[2] > {y}[3]:",
                f"for _ in range({rng.randint(1, 3)}):",
            ]
            if depth < 3 and rng.random() < 0.35:
                yield "    " * depth + rng.choice(heads)
                yield from block(depth + 1)
            else:
                yield "    " * depth + rng.choice(simple)

    ending = [f"    if a[0] > {rng.randint(5, 60)}: break"] * (rng.random() < 0.3)
    ending += rng.choice([[], [], ["    print(n)"], ["    if n % 3 == 1: print(b[1])"]])
    return "\n".join([f"for n in range({rng.randint(3, 6)}):", *block(1), *ending])


@pytest.mark.parametrize("seed", seeds(range(15), range(15, 300)))
def test_names_and_memory_on_a_device(seed, device_target, device_orders):
    cell, setup = rebinding_cell(seed), "a, b, c = (np.arange(7) * k % 5 for k in (1, 2, 3))"
    print(cell)
    for _ in device_orders:
        assert_matches(cell, lambda: prepare(setup), target=device_target)


if __name__ == "__main__":
    example = Generator(int(sys.argv[1]))
    print(example.setup(small_shape(int(sys.argv[1]))), "# %% stencil", example.cell, sep="\n")
