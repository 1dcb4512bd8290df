"""Compiling never raises the order of work or memory. Both are counted as the reference back end runs."""

import textwrap
from dataclasses import dataclass

import numpy as np
import pytest
from support import reference_backend, reference_ranks
from support.oracle import assert_matches, prepare, run

from stencil_nb.compile.ir import growth
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.runtime.dispatch import builds

SETUP = """
rng = np.random.default_rng(0)
x, y, out = rng.random(N), rng.random(N), np.zeros(N)
side = int(N**0.5)
u, v = rng.random((2, side, side))
v = v.copy()
ptr = np.arange(0, 40, 3)
cols = rng.integers(0, N, N)
few = np.arange(side) % (side // 2) == 1
r = 2
"""
LOCAL = {
    "clipped window": "for i in range(9): out[i] = x[max(0, i - r) : min(N, i + r + 1)].mean()",
    "backward window": "for i in range(9): out[i] = x[i + 2 : max(0, i - 3) : -1].max()",
    "window in 2-D": "for i in range(5): v[i, 1] = u[max(0, i - 1) : i + 2, max(0, i - 3) : i + 1].mean()",
    "window by a branch": "for i in range(9): out[i] = x[i - 2 if i > 2 else 0 : i + 3].sum()",
    "bounds from an array": "for i in range(9): out[i] = x[ptr[i] : ptr[i + 1]].sum()",
    "sparse rows": "for i in range(9): a, b = ptr[i], ptr[i + 1]; out[i] = x[a:b] @ y[cols[a:b]]",
    "growing store": "for i in range(9): x[1 : i + 1] = x[:i] + y[:i]",
    "growing update": "for i in range(9): x[i : 2 * i] *= 2",
    "growing copy": "for i in range(9): kept = x[:i].copy(); out[i] = kept.sum()",
    "growing block": "for i in range(9): u[:i, 1 : 2 * i] += 1",
}


@dataclass
class Counts:
    work: int = 0
    largest: int = 0


@pytest.fixture
def counted(on_reference, monkeypatch):
    """`counted(cell, setup, **variables)` checks a cell against NumPy, and gives what it took."""
    execute, counts = reference_backend.Launch.execute, []

    def counting(launch, statement):
        counts[-1].work += growth.elements(statement)
        if isinstance(statement, ir.Allocate):
            counts[-1].largest = max(counts[-1].largest, statement.buffer.size)
        execute(launch, statement)

    def count(cell, setup=SETUP, strict=True, **variables):
        counts.append(Counts())
        assert_matches(cell, lambda: prepare(setup, **variables), rtol=1e-12, strict=strict)
        assert counts[-1].work
        return counts[-1]

    monkeypatch.setattr(reference_backend.Launch, "execute", counting)
    return count


def in_a_step(body):
    return "for step in range(2):\n" + textwrap.indent(textwrap.dedent(body), "    ")


@pytest.mark.parametrize("cell", LOCAL.values(), ids=LOCAL)
def test_a_short_slice_costs_the_same_in_a_longer_array(counted, cell):
    small, large = (counted(in_a_step(cell), N=size).work for size in (20_000, 200_000))
    assert large <= 2 * small


@pytest.mark.parametrize(
    "body",
    [
        "u[few] = 0.5 * v[few] + step",
        "u[:, few] *= 2",
        "out[step] = u[few].sum()",
        "w = u[few][:, cols[:99] % side]; out[step] = w.max()",
    ],
)
def test_rows_that_are_not_chosen_cost_next_to_nothing(counted, body):
    assert counted(in_a_step(body), N=250_000).work < 250_000 / 4


@pytest.mark.parametrize("value", ["u.ravel()[i]", "u.reshape(2, -1)[1, i]", "z.real[: i + 1].sum()"])
def test_a_view_is_not_copied_for_a_few_of_its_elements(counted, value):
    cell = in_a_step(f"for i in range(20): out[i + 1] = out[i] + {value}")
    assert counted(cell, SETUP + "z = x + 1j", strict=False, N=90_000).work < 90_000


def test_a_rare_branch_is_not_computed_on_every_iteration(counted):
    cell = in_a_step("for i in range(side):\n    if few[i]: out[i] = np.abs(x - x[i]).sum()")
    assert counted(cell, N=40_000).work < 10 * 40_000


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(N): d = x - x[i]; out[i] = (d / np.exp(d).sum()).max() + np.exp(d)[::-1] @ d",
        "for i in range(N): d = np.exp(x - x[i]); out[i] = (d * d[::-1]).sum()",
    ],
)
def test_all_pairs_need_no_table_of_them(counted, body):
    assert counted(in_a_step(body).replace("range(2)", "range(1)"), N=1100).largest <= 1100


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(N): out[i] = np.exp(x - x[i]).sum()",
        "for i in range(N): out[i] = x[max(0, i - 20) : i + 21].sum()",
    ],
)
def test_a_loop_within_the_bound_is_still_one_statement(on_reference, body):
    report = assert_matches(in_a_step(body), lambda: prepare(SETUP, N=1100), rtol=1e-12)
    assert report.source("ir").count("loop ") == 1


def test_a_slice_stays_whole_in_a_step_that_costs_as_much_anyway(on_reference):
    cell = in_a_step("x[:step] -= y[:step]\nu[few] = 0\ny *= 0.5")
    assert "if " not in assert_matches(cell, lambda: prepare(SETUP, N=20_000)).source("ir")


HISTORY = """
u = np.ones((100, 100))
def solve(u, make, dtype):
    history = make((1000, 100, 100), dtype)
    for n in range(1000):
        u *= 0.5
        history[n] = u
        if n == 3:
            break
    return history[:n].copy()
"""


@pytest.mark.parametrize("arguments", ["np.zeros, float", "np.zeros, complex", "np.empty, float"])
def test_the_unused_rows_of_a_roomy_array_are_left_alone(counted, arguments):
    counts = counted(f"for k in range(3): kept = solve(u, {arguments})", HISTORY)
    assert counts.work < 1000 * 100 * 100 / 10


@pytest.mark.parametrize(
    "body",
    [
        "h[k] += u; h[k + 7] += h[k - 1] + 1; return h[: k + 9].sum()",
        "h[2 * k] = u; return h[3 * k : k : -1].max() + h[2].sum()",
        "h[k, 3, 4] = 1; return h[k].sum()",
        "h[k] = u; return h[:, 5, 5].sum()",
        "h[k] = u; return h",
    ],
)
def test_a_roomy_array_starts_as_zeros_on_each_iteration(counted, body):
    setup = f"u = np.ones((100, 100))\ndef f(k):\n    h = np.zeros((1000, 100, 100)); {body}"
    assert counted("for k in range(1, 4): s = f(k)", setup).work < 1000 * 100 * 100 / 10


def test_each_roomy_array_is_a_new_one(on_reference):
    cell = "made = []\nfor k in range(3):\n    h = np.zeros(5_000_000); h[k : k + 2] += 1; made.append(h[:5])"
    assert_matches(cell, lambda: prepare(""))


def test_large_zeros_that_are_used_stay_in_the_loop(on_reference):
    cell = "for k in range(1):\n    w = np.zeros(4_200_000); w[::2] = k; s = w[4]"
    assert "loop " in run(cell, {"np": np}, strict=True).source("ir")


@pytest.mark.parametrize("value", ["np.abs(x - x[:, None]).max()", "np.outer(x, x).sum()"])
def test_a_temporary_that_numpy_cannot_allocate_is_numpys_error(on_reference, value):
    x = np.broadcast_to(1.0, 10**7)
    cell = f"for n in range(3):\n    out += 1\n    out[n] = {value}"
    namespace = {"np": np, "x": x, "out": np.zeros(3)}
    with pytest.raises(MemoryError, match="Unable to allocate"):
        run(cell, namespace, strict=True)
    assert namespace["out"].tolist() == [1, 1, 1]


EVERY_LENGTH = """
for n in range(0, N + 300, N // 7):
    x[1 : n + 1 : 2] += 1
    out[n // 99] = y[n // 2 : n].sum()
for n in range(0, side, 9):
    chosen = np.arange(side) * 7 % side < n
    u[chosen] += 1
    out[n] = v[:, chosen].sum()
"""


def test_every_length_gives_numpys_result(on_reference):
    assert_matches(EVERY_LENGTH, lambda: prepare(SETUP, N=20_000), rtol=1e-12)


def test_a_mask_of_several_axes_on_long_rows(counted):
    setup = "w = np.arange(6.0 * 9 * 400).reshape(6, 9, 400); few = w[:, :, 0] % 10_000 == 400"
    assert counted(in_a_step("w[few] *= 2"), setup).work < 6 * 9 * 400


def test_ranks_take_the_whole_statement(monkeypatch, fresh_sites):
    backend = reference_ranks.Backend(3)
    monkeypatch.setattr(builds, "load_backend", lambda target: backend)
    assert_matches(in_a_step("u[few] += 1\nv[: step + 3] *= 2"), lambda: prepare(SETUP, N=20_000))
    assert not backend.refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell", [*map(in_a_step, LOCAL.values()), EVERY_LENGTH], ids=[*LOCAL, "every length"]
)
def test_on_each_target(matches_numpy, eager_threads, cell):
    matches_numpy(cell, SETUP, rtol=1e-12, threads=2, N=20_000)


@pytest.mark.slow
def test_a_roomy_array_on_each_target(matches_numpy):
    matches_numpy("for k in range(3): kept = solve(u, np.zeros, float)", HISTORY)
