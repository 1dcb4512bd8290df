"""On the CPU, a slice of changing length runs as loops with run-time bounds."""

import math

import numpy as np
import pytest
from support import reference_backend
from support.generators.changing_slices import SETUP, slicing_cell
from support.oracle import assert_matches, prepare
from support.passes import after, assert_listing, assert_unchanged, optimised, text_of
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


def test_a_slice_is_a_vector_loop():
    assert_listing(
        after(to_element_loops, optimised("for n in range(5): long[:n] = 0", long=np.ones(2000))),
        """
        loop n from start to stop by 1:
            slice_start = 0
            count = maximum((minimum(n, size) - slice_start), 0)
            if (0 < count):
                vector loop element from 0 to count by 1:
                    over []: long[element] = 0.0
        output n
        """,
    )


def test_a_very_long_slice_begins_with_strips_for_threads():
    program = after(to_element_loops, optimised("for n in range(5): long[:n] = 0", long=np.ones(200_000)))
    assert "over [32768]: long[i0 + block] = 0.0" in text_of(program)


def test_an_inner_loop_over_short_rows_launches_nothing():
    cell = "for n in range(5):\n    for j in range(1, 6): rows[j] -= rows[j - 1] * (rows[j] @ rows[0])"
    assert "over [40]" not in text_of(after(to_element_loops, optimised(cell, rows=np.ones((6, 40)))))
    assert_unchanged(to_element_loops, optimised(cell, rows=np.ones((6, 4000))))


def test_an_inner_time_loop_is_left_alone():
    cell = "for n in range(5):\n    for _ in range(6): row[1:] += row[:-1]"
    assert_unchanged(to_element_loops, optimised(cell, row=np.ones(40)))


@pytest.mark.parametrize(
    "statement",
    [
        "out[n] = np.exp(-x[:n]).sum() + x[n::-1].max() - x[: n + 1 : 2].min()",
        "x[:n] = np.sin(x[:n]) + np.tan(y[n:0:-1] / 9) + np.cos(n)",
        "out[n] = (x[:n] > 2).sum() + (x[:n] > 0).all() + (y[n:] > 3).any() + at[:n].prod() % 7",
        "out[:n] += abs((x[:n] + 1j * y[at[:n]]) * 2j)",
        "for j in range(1, N): A[j] = np.where(A[j - 1] > 2, A[j], np.roll(x, j)) + np.arange(N)",
    ],
)
def test_every_kind_of_work_in_vectors(matches_numpy, statement):
    matches_numpy(f"for n in range(N):\n    {statement}", SETUP, rtol=1e-13, N=71)


def test_a_step_of_fixed_shapes_is_left_alone():
    assert_unchanged(to_element_loops, optimised("for n in range(5): u[1:] += v[:-1]"))


@pytest.mark.parametrize("seed", seeds(range(2000, 2020), range(2020, 2500)))
def test_random_cells(as_loops, seed):
    assert_matches(slicing_cell(seed), lambda: prepare(SETUP, N=5 + seed % 5), raises=...)


def test_every_mix_of_strips_and_elements(as_loops):
    cell = "for n in range(0, 140_000, 33_001): x[1:n] += 1; out[n % 7] = x[:n:2].sum() + x[: n + 1].max()"
    assert_matches(cell, lambda: prepare("x, out = np.arange(300_000.0), np.zeros(7)"))


@pytest.mark.parametrize("first", [0.1, math.inf])
def test_a_long_sum_keeps_its_rounding_errors(matches_numpy, first):
    cell = "for n in range(9): out[n] = x[: 9000 * n].sum()"
    matches_numpy(cell, rtol=1e-15, x=np.array([first, *[0.1] * 80_000]), out=np.zeros(9))
