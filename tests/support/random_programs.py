"""Check a generated program against NumPy."""

import random

import pytest
from support.generators.hostile_programs import HostileGenerator
from support.generators.programs import Generator
from support.oracle import assert_matches, observe, prepare

import stencil_nb

LARGE = {1: (100_003,), 2: (351, 303), 3: (53, 47, 43)}
"""Past the threshold for threads."""


def small_shape(seed):
    rng = random.Random(seed)
    return [rng.randint(5, 60), rng.randint(5, 14), rng.randint(5, 9)]


def draw_resident(seed):
    return f"resident={random.Random(seed).choice(['on', 'off', 'auto', 'auto'])}"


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


def check_hostile(seed, **options):
    """A program that warns is run again with warnings as errors, where it has to stop at the same point."""
    shape, program = small_shape(seed), HostileGenerator(seed)
    check(seed, shape, HostileGenerator, **options)
    if observe(prepare(program.setup(shape)), lambda namespace: exec(program.cell, namespace))[-1]:
        check(seed, shape, HostileGenerator, **options, strict=False, on_warning="error")
