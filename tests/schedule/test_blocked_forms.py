"""The forms that solvers have around their stencils. Each is blocked, and gives NumPy's result."""

import random
import re
import textwrap

import numpy as np
import pytest
from scipy.ndimage import convolve, gaussian_filter
from support.generators.time_loops import SHAPINGS, draw_schedule

HEAT = "u[1:-1, 1:-1] += 0.1 * laplacian(u)\n"
WAVE = (
    "new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.1 * laplacian(u)\nold, u, new = u, new, old\n"
)
WIDE = "u[3:-3, 3:-3] += 0.01 * (u[6:, 3:-3] + u[:-6, 3:-3] + u[3:-3, 6:] + u[3:-3, :-6])\n"
PADDED = "p = np.pad(u, 3, '{}')\nu = u + 0.01 * (p[6:, 3:-3] + p[:-6, 3:-3] + p[3:-3, 6:] + p[3:-3, :-6])"
RK4 = """\
k1 = {0}(u)
k2 = {0}(u + 0.05 * k1)
k3 = {0}(u + 0.05 * k2)
k4 = {0}(u + 0.1 * k3)
u += 0.1 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)"""
CHANNEL = """\
f[west, -1] = f[west, -2]
density = f.sum(axis=0)
balance = np.empty_like(f)
for q in range(9):
    balance[q] = density / 9
f[opposite[west], 0] = balance[opposite[west], 0] + f[west, 0]
collided = f + 1.2 * (balance - f)
for q in range(9):
    collided[q, solid] = f[opposite[q], solid]
for q in range(9):
    f[q] = np.roll(collided[q], (q // 3 - 1, q % 3 - 1), (0, 1))"""

FORMS = {
    "mirrors": "u[:2], u[-2:] = u[3:1:-1], u[-3:-5:-1]\nu[:, :2] = u[:, 3:1:-1]\n" + HEAT,
    "odd mirrors": "u[:g] = -u[2 * g - 1 : g - 1 : -1]\nu[:, :g] = np.flip(u[:, g : 2 * g], 1)\n" + WIDE,
    "a deep corner": "u[:8, :8] = u[16:8:-1, 16:8:-1]\n" + WIDE,
    "a repeated row": "u[:g] = -u[g]\nu[:, -g:] = u[:, -g - 1, None]\n" + WIDE,
    "a loop over layers": "for k in range(g):\n    u[k] = u[2 * g - 1 - k]\n    u[-1 - k] = u[k - 2 * g]\n"
    + WIDE,
    "faces in a list": "u[[0, -1]] = u[[1, -2]]\nu[:, [0, 1]] = u[:, [3, 2]]\n" + HEAT,
    **{f"padded by {mode}": PADDED.format(mode) for mode in ("reflect", "symmetric", "edge")},
    "a mirrored filter": "u = convolve(u, patch, mode='mirror')",
    "a Gaussian": "u = gaussian_filter(u, 2.0)",
    "radius 8": "new[8:-8, 8:-8] = 0.2 * (u[16:, 8:-8] + u[:-16, 8:-8] + u[8:-8, 16:])\nu, new = new, u",
    "a source on a path": WAVE + "u[x[n], y[n]] += pulse[n]",
    "a source that is read twice": WAVE + "u[x[n], y[n]] = u[x[n], y[n]] + pulse[n]",
    "a source at a speed": HEAT + "t += 0.1\nu[int(5 + 30 * t), 3 + n // 4] = pulse[n]",
    "a moving patch": HEAT + "a, b = x[n], y[n]\nu[a : a + 5, b : b + 5] += patch",
    "moving lines": HEAT + "u[3 + 5 * n] = 1.0\nu[:, y[n]] += 0.5",
    "a moving receiver": "a, b = x[n], y[n]\ntrace[n] = 0.3 * u[a, b] + 0.7 * u[a + 1, b + 1]\n" + WAVE,
    "a moving receiver in a list": WAVE + "log.append(u[x[n], y[n]])",
    "strided receivers": WAVE + "heard[n, :17] = u[::8, 3]\nlog.append(u[5, ::4].copy())",
    "snapshots": WAVE + "film[n] = u[::4, ::4]",
    "bilinear receivers": WAVE + "heard[n] = w * u[i, j] + (1 - w) * u[i + 1, j] + w * u[i + 1, j + 1]",
    "named samples": "low, high = u[i, j], u[i + 1, j]\nheard[n] = w * low + (1 - w) * high\n" + HEAT,
    "a table of corners": WAVE + "heard[n] = (weights * u[ii, jj]).sum(axis=1)",
    "a loop over receivers": WAVE
    + "for r in range(700):\n    heard[n, r] = u[i[r], j[r]] - u[i[r] + 1, j[r]]",
    "injection": WAVE + "u[i, j] += w * pulse[n]\nu[i + 1, j] += (1 - w) * pulse[n]",
    "injection at corners": "u[ii, jj] += weights * pulse[n]\n" + HEAT,
    "add.at": WAVE + "np.add.at(u, (i[:9], j[:9]), pulse[n])\nnp.add.at(u, (ii, jj), weights * pulse[n])",
    "a loop over sources": WAVE
    + "for r in range(700):\n    u[i[r], j[r]] += w[r] * f[0, i[r], j[r]]\n    u[i[r] + 1, j[r]] -= pulse[n]",
    "RK4 with walls": RK4.format("with_walls"),
    "RK4 on a torus": RK4.format("periodic"),
    "RK4 with mirrors": RK4.format("with_mirrors"),
    "a lattice with an inflow": CHANNEL,
}
FOLDED = {
    "padded by symmetric": {"p"},
    "RK4 on a torus": {"k1", "k2", "k3"},
    "RK4 with mirrors": {"k1", "k2", "k3", "p"},
    "a lattice with an inflow": {"density", "collided"},
}


def laplacian(a):
    return a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]


def with_walls(a):
    rate = np.zeros_like(a)
    rate[1:-1, 1:-1] = laplacian(a)
    return rate


def periodic(a):
    return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a


def with_mirrors(a):
    p = np.pad(a, 2, "symmetric")
    return p[4:, 2:-2] + p[:-4, 2:-2] + p[2:-2, 4:] + p[2:-2, :-4] - 4 * a


@pytest.fixture
def target():
    return "numba"


def variables(shape=(133, 101), steps=11):
    rng = np.random.default_rng(0)
    (x, y), (i, j) = ([rng.integers(0, length - 5, count) for length in shape] for count in (steps, 700))
    return {
        **{name: rng.random(shape) for name in ("u", "old", "new")},
        **{f.__name__: f for f in (laplacian, with_walls, periodic, with_mirrors, convolve, gaussian_filter)},
        **{"x": x, "y": y, "i": i, "j": j, "ii": i[:, None] + [0, 1, 0, 1], "jj": j[:, None] + [0, 0, 1, 1]},
        **{"w": rng.random(700), "weights": rng.random((700, 4)), "patch": rng.random((5, 5)) / 13},
        **{"pulse": rng.random(steps), "trace": np.zeros(steps), "heard": np.zeros((steps, 700)), "log": []},
        **{"f": rng.random((9, *shape)), "solid": rng.random(shape) < 0.1},
        **{"west": np.array([0, 2, 1]), "opposite": np.arange(9)[::-1].copy()},
        **{"film": np.zeros((steps, *np.empty(shape)[::4, ::4].shape))},
        **{"steps": steps, "g": 3, "t": 0.0},
    }


def loop(body):
    return "for n in range(steps):\n" + textwrap.indent(body, "    ")


def depth_of(report):
    return max(int(re.match(r"depth=(\d+)", k.schedule)[1]) for k in report.kernels if k.schedule)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_blocked(matches_numpy, eager_threads, name):
    rng = random.Random(name)
    schedule = f"{draw_schedule(rng)},depth=4,{rng.choice(SHAPINGS)}"
    report = matches_numpy(loop(FORMS[name]), threads=3, schedule=schedule, **variables())
    assert depth_of(report) == 4
    folded = re.search(r"Folded to a few planes: ([^.]*)", repr(report))
    assert FOLDED.get(name, set()) <= set(folded[1].split(", ") if folded else ())


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_form_under_any_schedule(matches_numpy, eager_threads, name):
    rng = random.Random(name)
    for threads in (1, 2, 5, 16):
        shape, steps = (rng.randint(129, 136), rng.randint(40, 200)), rng.randint(1, 17)
        schedule = f"{draw_schedule(rng)},{rng.choice(SHAPINGS)}"
        matches_numpy(loop(FORMS[name]), threads=threads, schedule=schedule, **variables(shape, steps))


@pytest.mark.parametrize("name", ["odd mirrors", "padded by reflect", "a moving patch", "a table of corners"])
def test_the_code_does_not_depend_on_the_size_of_the_grid(matches_numpy, name):
    small, large = (
        matches_numpy(loop(FORMS[name]), schedule="spare=off", **variables(shape)).source("numba")
        for shape in ((133, 101), (170, 150))
    )
    assert small == large


@pytest.mark.parametrize(
    "reading",
    [
        "heard[n] = u[i, j] - u[i[::-1], j]",
        "heard[n] = u[i - i, j] - u[i - i - 1, j]",
        "w *= 0.5\nfor r in range(700):\n    w[j[r]] += u[i[r], j[r]] - u[j[r], j[r]]",
    ],
)
def test_points_that_turn_out_to_be_far_apart(matches_numpy, eager_threads, reading):
    matches_numpy(loop(HEAT + reading), threads=3, schedule="depth=4,chunk=2,tile=9", **variables())


@pytest.mark.parametrize("source", ["u[i, n] += w * pulse[n]", "c = w * pulse[n]\nb = y[n]\nu[i, b] += c"])
def test_a_row_of_sources_that_moves(matches_numpy, eager_threads, source):
    matches_numpy(loop(WAVE + source), threads=3, schedule="depth=4,chunk=2,tile=9", **variables())


def test_an_array_that_only_the_prologue_reads_is_still_there_afterwards(matches_numpy):
    a = np.random.default_rng(1).random((20, 16))
    shift = "ratio = np.sqrt(a) / (1 + a) / (2 + a)\nby = (ratio[1:] > ratio[:-1]).sum()\n"
    matches_numpy(loop(HEAT + shift + "u[:] = np.roll(u, by, 0)"), a=a, **variables())


def test_a_repeated_row_of_a_ring_in_a_shared_row_loop(matches_numpy):
    cell = loop("p = 0.9 * u\nu[2:-2] = p[4:] + p[:-4]\nu[:2] = -u[2:3]\nu[:2] += p[2:3]")
    report = matches_numpy(cell, threads=1, schedule="depth=2,spare=off", **variables())
    assert "Folded to a few planes: p" in repr(report)


def test_rows_and_columns_from_the_same_index_arrays(matches_numpy, eager_threads):
    known = variables((101, 101))
    cell = loop(HEAT + "heard[n] += u[i, i] + u[below, below]")
    report = matches_numpy(cell, threads=3, schedule="depth=4,chunk=2,tile=9", below=known["i"] + 1, **known)
    assert depth_of(report) == 4


@pytest.mark.parametrize("name", ["bilinear receivers", "a loop over sources", "a source on a path"])
def test_a_point_outside_the_grid_raises(matches_numpy, name):
    known = variables()
    known["i"][500], known["x"][6] = 132, 133
    matches_numpy(loop(FORMS[name]), raises="IndexError", strict=False, schedule="depth=4", **known)


def test_receivers_that_move_from_shot_to_shot(matches_numpy, eager_threads):
    steps = loop(HEAT + "heard[n] += u[at, j] + u[at + 1, j]")
    cell = "for shot in range(3):\n    at = (i + 40 * shot) % 130\n" + textwrap.indent(steps, "    ")
    assert depth_of(matches_numpy(cell, threads=3, schedule="depth=4,chunk=2", **variables())) == 4
