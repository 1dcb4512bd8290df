"""Parameter sweeps compile once, and so does a helper that a long step calls many times."""

import itertools
from unittest import mock

import numpy as np
import pytest
from support.oracle import assert_matches, prepare
from support.tiers import tiers

import stencil_nb
from stencil_nb.runtime.dispatch import builds, repeated_helpers
from stencil_nb.runtime.host.sweeps import items_in
from stencil_nb.runtime.session.tier_up import TierUp

SIMULATE = """
import functools, itertools
def simulate(rate, steps=9):
    u = np.random.default_rng(0).random(20)
    for _ in range(steps):
        u[1:] += rate * u[:-1]
    return u
rates = np.linspace(0.1, 0.6, 6)
"""
SWEEPS = {
    "a list comprehension": "r = [simulate(x) for x in rates]",
    "a dict comprehension": "r = {k: simulate(x) for k, x in enumerate(rates.tolist())}",
    "a product": "r = [simulate(x, n) for x, n in itertools.product([0.1, 0.2], [7, 8, 9])]",
    "nested loops": "r = {}\nfor x in 0.1, 0.2:\n    for n in 7, 8, 9:\n        r[x, n] = simulate(x, n)",
    "a generator": "r = list(simulate(x) for x in rates)",
    "map": "r = list(map(simulate, rates))",
    "map with a lambda": "r = list(map(lambda x, n: simulate(x, n), rates, range(4, 99)))",
    "map with a partial": "r = [*map(functools.partial(simulate, steps=7), rates)]",
}


@pytest.fixture
def compiled(monkeypatch, fresh_sites):
    programs, compile = [], builds._compile
    monkeypatch.setattr(builds, "_compile", lambda *args: programs.append(args[0]) or compile(*args))
    return programs


@pytest.mark.parametrize("style", SWEEPS)
def test_auto_compiles_a_sweep_once_and_sees_all_its_cases(style, compiled):
    seen = []
    with tiers():
        urge = TierUp.urge

        def note(tier_up, job, *rest):
            seen.append((tier_up.iterations_left()[-1], tier_up.loops[-1].total))
            urge(tier_up, job, *rest)

        with mock.patch.object(TierUp, "urge", note):
            report = assert_matches(SWEEPS[style], lambda: prepare(SIMULATE), target="auto", strict=False)
    (steps_to_come, steps), *_ = seen
    assert report.kernels and len([program for program in compiled if program.loop]) == 1
    assert steps_to_come == 6 * steps


def test_map_compiles_under_strict(matches_numpy):
    cell = "def f(k):\n    for _ in range(3): u[1:] += k * u[:-1]\n    return k\nr = list(map(f, [0.5, 2.0]))"
    assert matches_numpy(cell, u=np.ones(9)).kernels


def test_a_map_stays_lazy_and_may_outlive_the_run():
    namespace = prepare(SIMULATE)
    assert_matches("r = type(map(simulate, rates)).__name__", lambda: prepare(SIMULATE), strict=False)
    assert_matches("r = list(map(simulate))", lambda: prepare(SIMULATE), raises="TypeError", strict=False)
    stencil_nb.run("cases = map(simulate, rates); first = next(cases)", namespace, "numba")
    expected = list(map(namespace["simulate"], namespace["rates"]))
    assert np.array_equal([namespace["first"], *namespace["cases"]], expected)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({1: 2, 3: 4}.items(), 2),
        (enumerate(np.zeros((3, 2))), 3),
        (zip([1, 2, 3], range(2), strict=False), 2),
        (enumerate(itertools.product([1, 2], "abc", repeat=2)), 36),
        (zip([1], itertools.count(), strict=False), None),
        (enumerate(x for x in [1]), None),
        (range(2**70), None),
    ],
)
def test_the_length_of_a_sweep(items, count):
    assert items_in(items) == count
    assert count is None or len(list(items)) == count


ADVANCE = """
def advance(q, speed):
    for _ in 1, 2, 3:
        q = q + 0.1 * speed * (np.roll(q, 1) - q) - 0.01 * q
    return q
def stage(fields):
    return [advance(q, fields[0]) for q in fields]
a, b, c = np.random.default_rng(0).random((3, 40))
"""
LONG_STEP = "for n in range(6):\n    a, b, c = stage(stage([a, b, c]))"


@pytest.fixture
def short_of_time(monkeypatch):
    monkeypatch.setattr(TierUp, "affordable_seconds", lambda tier_up: 0.05)
    monkeypatch.setattr(repeated_helpers, "_SMALL_SECONDS", 0.05)
    monkeypatch.setattr(repeated_helpers, "_WORTH_A_CALL", 0.0)


def test_a_repeated_helper_compiles_once_whichever_of_its_arguments_are_one(compiled, short_of_time):
    with tiers():
        report = assert_matches(LONG_STEP, lambda: prepare(ADVANCE), target="auto", strict=False)
    assert len(compiled) == 1 and "advance is called often" in report.split_loops[0].reason
    whole = assert_matches(LONG_STEP, lambda: prepare(ADVANCE))
    assert whole.kernels and not whole.split_loops


@pytest.mark.parametrize("body", ["x[1:] = y[:-1] * 2; return x + y", "z = x * 2 + y; return y, z, x[1:]"])
def test_overlaps_still_count_where_an_array_is_written_or_handed_on(body, fresh_sites):
    setup = f"def f(x, y): {body}\nu, v = np.arange(9.0), np.ones(9)"
    cell = "r = []\nfor x, y in (u, v), (u, u), (v, u), (v, v):\n    u.sort(); r += [(f(x, y), v.sort())]"
    with tiers():
        assert assert_matches(cell, lambda: prepare(setup), target="auto", strict=False).kernels
