"""Random programs against NumPy. To see one: `python tests/test_properties.py SEED`."""

import random
import sys

import pytest
from oracle import assert_matches, prepare
from programs import Generator

import stencil_nb

LARGE = {1: (100_003,), 2: (351, 303), 3: (53, 47, 43)}
"""Past the threshold for threads."""


def small_shape(seed):
    rng = random.Random(seed)
    return [rng.randint(5, 60), rng.randint(5, 14), rng.randint(5, 9)]


def check(seed, shape, threads=None):
    program = Generator(seed)
    setup = program.setup(shape or LARGE[program.rank])
    try:
        assert_matches(program.cell, lambda: prepare(setup), raises=..., threads=threads)
    except AssertionError as failure:
        # The one thing that these programs may leave to NumPy, whose result is not that of a copy.
        if not isinstance(failure.__cause__, stencil_nb.CompileError) or "unequal step" not in str(failure):
            failure.add_note(f"seed {seed}\n{setup}\n# %% stencil\n{program.cell}")
            raise
        assert_matches(program.cell, lambda: prepare(setup), raises=..., threads=threads, strict=False)


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.mark.parametrize("seed", seeds(range(300), range(300, 2200)))
def test_capture_and_passes(seed, on_reference):
    check(seed, small_shape(seed))


@pytest.mark.parametrize("seed", seeds(range(5000, 5040), range(5040, 5160)))
def test_schedule_and_kernels(seed, eager_threads):
    for threads in (1, 2, 5):
        check(seed, small_shape(seed + threads), threads)


@pytest.mark.parametrize("seed", seeds(range(6000, 6012), range(6012, 6030)))
def test_both_sides_of_the_threading_threshold(seed):
    check(seed, small_shape(seed))
    check(seed, None, threads=3)


if __name__ == "__main__":
    example = Generator(int(sys.argv[1]))
    print(example.setup(small_shape(int(sys.argv[1]))), "# %% stencil", example.cell, sep="\n")
