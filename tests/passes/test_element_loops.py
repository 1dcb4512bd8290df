"""On the CPU, a slice of changing length runs as loops with run-time bounds."""

import math

import numpy as np
import pytest
from support import reference_backend
from support.generators.changing_slices import SETUP, slicing_cell
from support.oracle import assert_matches, prepare
from support.passes import after, assert_listing, assert_unchanged, optimised
from support.random_programs import seeds

from stencil_nb.compile.passes.lowering.element_loops import to_element_loops


@pytest.fixture
def as_loops(on_reference, monkeypatch):
    """The reference back end is given what the pass makes."""
    monkeypatch.setattr(
        reference_backend,
        "build",
        lambda program, *_: reference_backend.Machine(after(to_element_loops, program)),
    )


def test_a_long_slice_is_strips_and_then_elements():
    assert_listing(
        after(to_element_loops, optimised("for n in range(5): long[:n] = 0", long=np.ones(2000))),
        """
        loop n from start to stop by 1:
            slice_start = 0
            count = maximum((minimum(n, size) - slice_start), 0)
            whole = (count & -256)
            if (0 < whole):
                loop block from 0 to whole by 256:
                    over [256]: long[i0 + block] = 0.0
            if (whole < count):
                loop element from whole to count by 1:
                    over []: long[element] = 0.0
        output n
        """,
    )


def test_a_step_of_fixed_shapes_is_left_alone():
    assert_unchanged(to_element_loops, optimised("for n in range(5): u[1:] += v[:-1]"))


@pytest.mark.parametrize("seed", seeds(range(2000, 2020), range(2020, 2500)))
def test_random_cells(as_loops, seed):
    assert_matches(slicing_cell(seed), lambda: prepare(SETUP, N=5 + seed % 5), raises=...)


def test_every_mix_of_strips_and_elements(as_loops):
    cell = "for n in range(0, 17_000, 4099): x[1:n] += 1; out[n % 7] = x[:n:2].sum() + x[: n + 1].max()"
    assert_matches(cell, lambda: prepare("x, out = np.arange(20_000.0), np.zeros(7)"))


@pytest.mark.parametrize("first", [0.1, math.inf])
def test_a_long_sum_keeps_its_rounding_errors(matches_numpy, first):
    cell = "for n in range(9): out[n] = x[: 9000 * n].sum()"
    matches_numpy(cell, rtol=1e-15, x=np.array([first, *[0.1] * 80_000]), out=np.zeros(9))
