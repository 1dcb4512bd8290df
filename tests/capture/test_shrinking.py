"""A loop whose arrays lose rows at each step is one compiled loop."""

import random

import pytest
from support.oracle import assert_matches, prepare
from support.passes import captured
from support.random_programs import seeds

from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.estimates import Estimates

SETUP = """
rng = np.random.default_rng(N)
w, v = (rng.integers(0, 40, N).astype(float) for _ in range(2))
P, ids = rng.integers(0, 9, (N, 3)).astype(float), np.arange(N)
out, grid, first = np.zeros(N), np.zeros((N, 3)), w
"""
IDIOMS = {
    "absorption": "w -= 3; keep = w > 0; w = w[keep]; v = v[keep]; out[n] = len(w) + (w * v).sum()",
    "rows of positions": "P += 1; P = P[P[:, 0] < 12]; out[n] = P.sum()",
    "a list of survivors": "w[ids] -= 5; ids = ids[w[ids] > 0]",
    "a binomial tree": "w = (w[1:] + w[:-1]) % 7",
    "now and then": "w -= 2\n    if n % 3 == 0: w = w[w > 0]",
    "until none is left": "if not len(w): break\n    np.subtract(w, 9, out=w); w = w[w > 0]",
    "a record of each exit": "w -= 4; m = w < 0; grid[ids[m], ids[m] % 3] = w[m]; ids, w = ids[~m], w[~m]",
    "a masked update": "w[w > 9] -= v[w > 9]; w[v < 5] = 1; w, v = w[v > n], v[v > n]",
    "a tally": "w -= 3; np.add.at(out, ids[w < 0] % 5, w[w < 0]); ids = ids[w >= 0]; w = w[w >= 0]",
    "its size": "w -= 3; P = P[P[:, 1] > n]; w = w[w > 0]; out[n] = w.size + P.shape[0] + P.size * P.ndim",
    "the step before": "last = w; w = w[w > n] - 1",
}


@pytest.mark.parametrize("step", IDIOMS.values(), ids=IDIOMS)
def test_an_idiom_is_one_loop(matches_numpy, step):
    cell = f"for n in range(14):\n    {step}"
    assert captured(cell, **prepare(SETUP, N=50)).program.loop
    assert not matches_numpy(cell, SETUP, N=50).split_loops


def test_arrays_that_shrink_together_need_no_check():
    cell = "for n in range(9):\n    w -= v\n    if n % 2: keep = w > 0; w, v = w[keep], v[keep]"
    assert not walk.has_checks(captured(cell, **prepare(SETUP, N=50)).program.body)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("w -= 1; w = w[v > 30]", "IndexError"),
        ("w += v; w = w[w < 50]", "ValueError"),
        ("w += 1; out[n] = w[7]; w = w[w < 9]", "IndexError"),
        ("w += 1; out[n + 50] = 1; w = w[w < 9]", "IndexError"),
    ],
)
def test_an_error_is_numpys(matches_numpy, step, error):
    matches_numpy(f"for n in range(14):\n    {step}", SETUP, raises=error, N=50)


STATEMENTS = [
    *("w -= 3", "v += 1", "w = w[w > n]", "m = w > 4; w = w[m]; v = v[m]", "w = w[1:] + w[:-1] % 3"),
    *("w, v = v, w", "v = w", "old = w", "out[n] = w.sum()", "w[w > 20] = 7", "part = w[:3]", "w = w.copy()"),
    *("if w.sum() % 2: w = w[w > 2]", "if n == 2: kept = w", "if len(w) < 4: break", "w = v[v > 9]"),
    *("if n % 2: w = v", "new = w[:-1] + 1", "if n == 1: kept = new", "w = new", "first += 1"),
]


@pytest.mark.parametrize("seed", seeds(range(150), range(150, 3000)))
def test_names_keep_their_objects(on_reference, seed):
    draw = random.Random(seed)
    cell = "\n    ".join(["for n in range(5):", *draw.choices(STATEMENTS, k=draw.randint(2, 5))])
    print(cell)
    setup = SETUP + ("first = None" if seed % 2 else "")
    assert_matches(cell, lambda: prepare(setup, N=12), raises=..., strict=False)


@pytest.mark.parametrize("step", [IDIOMS["absorption"], IDIOMS["a record of each exit"]])
def test_numpy_is_not_presumed_slower(step):
    """The race would then never give it a turn, though the arrays may have become short."""
    small, large = (
        Estimates(captured(f"for n in range(9):\n    {step}", **prepare(SETUP, N=size)).program)
        for size in (50, 50_000)
    )
    assert not large.is_open_ended
    assert large.numpy_seconds == small.numpy_seconds
