"""Short loops unroll, small tables of integers fold in, and fixed indices on a short axis become slices."""

import numpy as np
import pytest
from support.passes import captured

import stencil_nb
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

SETUP = """
import itertools
rng = np.random.default_rng(0)
c = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)])
(cx, cy), back, w = c.T, np.array([0, 3, 4, 1, 2]), rng.random(5)
f, g, u = rng.random((5, 14, 12)), rng.random((14, 12, 5)), rng.random((14, 12))
wall = u > 0.7
"""
STEPS = {
    "a row as the shifts": "for q in range(5): f[q] = np.roll(f[q], c[q], axis=(0, 1))",
    "one table's columns": "for q, s in enumerate(zip(cx, cy)): g[..., q] = np.roll(g[..., q], s, (0, 1))",
    "arithmetic on a table": "for q in range(5): f[q] = np.roll(f[back[q]], tuple(-c[q]), axis=(0, 1))",
    "slices": "for x, y in c: u[1:-1, 1:-1] += f[0, 1 + x : 13 + x, 1 + y : 11 + y]",
    "a start": "for k, weight in enumerate(w[1:], start=1): u += weight * np.roll(u, k, 0)",
    "product": "for x, y in itertools.product((-1, 1), repeat=2): u += np.roll(u, (x, y), (0, 1))",
    "ndindex": "for x, y in np.ndindex(2, 3): u[:-1, :-2] += f[1, x : 13 + x, y : 10 + y]",
    "a sum with a start": "u = sum((a * f[q] for q, a in reversed(list(enumerate(w)))), u)",
    "a star": "for x, y in zip(*[cx, cy]): u -= np.roll(u, x, 0) * y",
    "picked faces": "f[[0, 1, 2], -1] = f[[4, 0, 1], -2]; g[0, :, [1, 1, 3]] = g[1, :, [0, 2, 4]]",
    "a permutation": "h, k = f[back], g[:, :, back]; f[back] = f * 2",
    "bounce-back, first": "saved = f[:, wall]; f *= 0.5; f[:, wall] = saved[back]; one = saved[2] + 1",
    "bounce-back, last": "saved = g[wall][:, ::-1]; g *= 0.5; g[wall] = saved",
    "a store into a selection": "saved = g[wall, :]; saved[:, 1] += saved[:, 0]; g[wall] = saved[:, back]",
}


def in_a_loop(step):
    return f"for n in range(3):\n    {step}"


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_every_shift_and_index_is_fixed(step, matches_numpy):
    assert not matches_numpy(in_a_loop(step), SETUP).split_loops
    namespace = {"np": np}
    exec(SETUP, namespace)
    everything = walk.statements(captured(in_a_loop(step), **namespace).program.loop.body)
    assert not any(isinstance(statement, ir.Loop | ir.Check) for statement in everything)
    assert not walk.in_indices(tuple(everything))


CHANGES = {
    "later in the step": "u += np.roll(u, cx[1:2], 0); cx[1] += 1",
    "through another view": "u += np.roll(u, cx[1:2], 0); c[1] += 1",
    "under another name": "u += np.roll(u, back[1:2], 0); back, other = other, back; other[1] += n",
    "in a temporary": "s = -back\n    for _ in range(2): u += np.roll(u, s[1:2], 0); s[1] += 1",
    "an index": "f[:] = f[back] * 2; back[0] = n",
}


@pytest.mark.parametrize("step", CHANGES.values(), ids=CHANGES)
def test_a_table_that_changes_is_read_anew(step, matches_numpy):
    assert not matches_numpy(in_a_loop(step), SETUP + "other = back + 1").split_loops


def test_a_table_that_an_earlier_region_has_written(matches_numpy, device_target):
    cell = "for n in range(3):\n    back += 1\n    sorted([])\n    u += np.roll(u, back[1:2], 0)"
    matches_numpy(cell, SETUP, target=device_target, strict=False)


def test_a_table_with_new_contents_in_the_next_run():
    shifts, cell = np.array([1, 2]), "for n in range(2): u += np.roll(u, shifts[1:])"
    for shifts[1] in (2, 3, -1):
        ours, numpys = ({"np": np, "u": np.arange(9.0), "shifts": shifts} for _ in range(2))
        stencil_nb.run(cell, ours, "numba", strict=True)
        exec(cell, numpys)
        assert np.array_equal(ours["u"], numpys["u"])


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("for k in range(4): u += u[::-1]", id="it only repeats"),
        pytest.param("for k in range(1, 5): f[k] -= w[k] * f[k - 1]", id="it marches along the grid"),
        pytest.param("for k in range(5): u[k] *= w[k]", id="its statements are small"),
    ],
)
def test_what_stays_a_loop(step):
    loop = captured(in_a_loop(step), u=np.ones((14, 12)), f=np.ones((5, 14, 12))).program.loop
    assert any(isinstance(statement, ir.Loop) for statement in loop.body)


@pytest.mark.parametrize("components", [7, 9, 19])
def test_a_sum_of_components_rounds_as_numpys_does(components, matches_numpy):
    last = np.random.default_rng(0).random((30, 30, components), np.float32) - 0.5
    last[0, 0] = -0.0
    matches_numpy("a, b = last.sum(-1), first.sum(0)", last=last, first=np.moveaxis(last, -1, 0).copy())


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("u += 1; f[[0, 5]] = 0", "IndexError"),
        ("for q in range(6): u += np.roll(u, cx[q], 0)", "IndexError"),
        ("for x, y in zip(cx, w[1:], strict=True): u += x", "ValueError"),
        ("u += 1; f[[0, 1]] = f[:3]", "ValueError"),
    ],
)
def test_errors_are_numpys(step, error, matches_numpy):
    matches_numpy(in_a_loop(step), SETUP, raises=error, strict=False)
