"""The race between compiled code and NumPy, on made-up times."""

import random

import numpy as np
import pytest
from support.oracle import assert_matches, prepare, run
from support.tiers import tiers

import stencil_nb
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options

pytestmark = pytest.mark.clocked


def seconds_of(race, offered, numpy, iterations, replaced=1e-9):
    """Each side is a function from the iteration's number to its seconds."""
    total = 0.0
    for n in range(iterations):
        seconds = (numpy if race.in_numpy else offered)(n)
        race.record(1, seconds, 0.0 if race.in_numpy else replaced)
        total += seconds
    return total


@pytest.mark.parametrize("has_hooks", [True, False])
@pytest.mark.parametrize("ratio", [0.02, 0.5, 0.9, 1.2, 3, 50])
@pytest.mark.parametrize("each", [2e-6, 1e-4, 3e-4])
def test_the_faster_side_runs_nearly_all_the_time(has_hooks, ratio, each):
    iterations = 200_000
    total = seconds_of(Race(has_hooks), lambda n: ratio * each, lambda n: each, iterations)
    assert total < 1.03 * iterations * min(ratio, 1) * each + 0.005


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ratio", [0.4, 2.5])
def test_a_verdict_that_noise_has_spoilt_does_not_last(seed, ratio):
    rng = random.Random(seed)
    noise = [0.02 * (rng.random() < (0.02 if n < 200 else 2e-4)) for n in range(100_000)]
    total = seconds_of(Race(), lambda n: ratio * 1e-4 + noise[n], lambda n: 1e-4 + noise[n], len(noise))
    assert total - sum(noise) < 1.2 * len(noise) * min(ratio, 1) * 1e-4


def test_a_new_size_brings_compiled_code_back():
    race = Race()
    seconds_of(race, lambda n: 2e-5, lambda n: 1e-5, 50_000)
    assert race.has_lost
    assert seconds_of(race, lambda n: 1e-3, lambda n: 1e-2, 1000) < 1.1


def test_numpy_gets_no_trial_against_code_that_beats_its_least_time():
    race = Race(has_hooks=False)
    assert seconds_of(race, lambda n: 0.5, lambda n: 100, 10, replaced=1.0) == 5
    assert race.iterations_to_time(1.0) is None


def test_hooks_stay_for_the_sake_of_rare_heavy_steps():
    def side(light, heavy):
        return lambda n: heavy if n % 2000 == 1999 else light

    assert seconds_of(Race(), side(5e-6, 0.3), side(1e-6, 3.0), 200_000) < 1.3 * 100 * 0.3


@pytest.mark.parametrize("target", ["auto", "numba", "numpy"])
@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(4000):\n    u[n % 9] += 1\n    log.append(u.max())\n    u *= 0.5",
        "for n in range(300):\n    for m in range(n): u[m % 9] = len(log)\n    log.append(n)",
        "while len(log) < 4000:\n    u[1:] = u[:-1] + 1\n    log.append(np.sort(u)[3])",
    ],
)
def test_the_result_is_numpys_whoever_wins(cell, target, fresh_sites):
    for _ in range(2):
        assert_matches(cell, lambda: prepare("u, log = np.zeros(9), []"), target=target, strict=False)


LOSERS = {
    "loop": "for n in range(40): u += 1",
    "while": "while u[0] < 40: u += 1",
    "pieces": "for n in range(40):\n    u += 1\n    log.insert(0, n)",
}


@pytest.mark.parametrize("cell", LOSERS.values(), ids=LOSERS)
def test_a_named_target_leaves_a_loser_to_numpy_and_says_so(cell, fresh_sites):
    def namespace():
        return prepare("u, log = np.zeros(8), []")

    with tiers(in_numpy=lambda race: True):
        report = assert_matches(cell, namespace, strict=False)
        assert [(entry.line, entry.reason) for entry in report.left_to_numpy] == [
            (1, "compiled, it took 2.0 times as long")
        ]
        assert "Pass --strict to run it compiled" in str(report)
        assert report.steps == 40
        assert "def " in assert_matches(cell, namespace, strict=False).source()
        assert not assert_matches(cell, namespace).left_to_numpy
        session = Session(Options("numba"), insists=True)
        run_cell(session, cell, namespace())
        assert (bool(session.report.kernels), session.report.left_to_numpy) == (True, [])


def test_pieces_that_have_lost_are_left_out_of_the_next_run_unless_the_sizes_change(fresh_sites):
    def kernels(size):
        return run(LOSERS["pieces"], {"u": np.zeros(size), "log": []}).kernels

    with tiers(in_numpy=lambda race: True):
        assert [bool(kernels(size)) for size in (8, 8, 800)] == [True, False, True]


def test_a_large_statement_has_a_race_over_the_cell_s_runs(fresh_sites):
    with tiers(in_numpy=lambda race: True):
        first, second = (
            assert_matches("v = u * 2 + 1\nw = v - u", lambda: prepare("u = np.ones(10**6)"), strict=False)
            for _ in "12"
        )
    assert (bool(first.kernels), first.left_to_numpy) == (True, [])
    assert (second.kernels, len(second.left_to_numpy)) == ([], 1)


def test_a_function_that_loses_runs_as_written_until_its_work_grows(fresh_sites, monkeypatch):
    @stencil_nb.stencil(target="numba")
    def step(u, steps=1):
        for _ in range(steps):
            u += 1

    u = np.zeros(8)
    monkeypatch.setattr("stencil_nb.runtime.session.race.LONG_SECONDS", 1e9)
    with tiers(in_numpy=lambda race: True):
        for _ in range(5):
            step(u)
        assert (u[0], step.report.target, len(step.report.left_to_numpy)) == (5, "numpy", 1)
        step(np.zeros(1000))
        assert step.report.kernels
        for _ in range(5):
            step(u)
        step(u, steps=50_000)
    assert (step.report.target, step.report.steps) == ("numba", 50_000)


def test_a_compiled_function_in_a_plain_lap_keeps_its_target(fresh_sites):
    @stencil_nb.stencil(target="numba", strict=True)
    def step(u):
        u += 1

    with tiers(in_numpy=lambda race: True):
        run("for n in iter(range(30)):\n    if n == 20: step(u)", {"step": step, "u": np.zeros(8)})
    assert step.report.kernels


def test_long_iterations_are_raced_unless_their_inner_loops_are():
    assert seconds_of(Race(), lambda n: 0.06, lambda n: 1e-4, 500) < 2
    race = Race()
    race.has_inner_races = True
    assert seconds_of(race, lambda n: 0.06, lambda n: 1e9, 500) < 31


def test_the_report_forgets_a_turn_of_numpys_that_was_a_mistake(fresh_sites):
    namespace = {"u": np.zeros(8)}
    with tiers(in_numpy=lambda race: 5 < namespace["u"][0] < 20):
        report = run("for n in range(40): u += 1", namespace)
    assert (bool(report.kernels), report.left_to_numpy) == (True, [])


def test_the_target_numpy_compiles_no_function_that_it_calls(fresh_sites):
    @stencil_nb.stencil(target="numba")
    def step(u):
        u += 1

    u = np.zeros(8)
    with tiers(in_numpy=lambda race: True):
        run(
            "for n in range(30): step(u)\nr = [step(u) for n in range(30)]",
            {"step": step, "u": u},
            target="numpy",
        )
    assert (u[0], step.report) == (60, None)
    step(u)
    assert step.report.kernels


def test_launches_that_are_cut_short_for_frames_are_not_raced(fresh_sites, monkeypatch):
    laps = []
    monkeypatch.setattr(Race, "record", lambda race, iterations, *_: laps.append(iterations))

    def watch(progress):
        session.most_iterations = most

    watch.interval, watch.reads_variables = 0.0, False
    for most in (4, None):
        session = Session(Options("numba"), watch)
        run_cell(session, "for n in range(100):\n    u[1:] += u[:-1] % 3", {"u": np.ones((64, 64))})
        assert sum(laps) == (0 if most else 100)
