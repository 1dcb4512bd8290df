"""The `auto` target's choices, on a clock that the tests control."""

import ast
import math
import os
import threading
from unittest import mock

import numpy as np
import pytest
from support.oracle import assert_matches, prepare
from support.processes import in_a_child, needs_fork
from support.tiers import finish, tiers

import stencil_nb
from stencil_nb.runtime.dispatch import builds
from stencil_nb.runtime.host.forecast import Forecast
from stencil_nb.runtime.session.clock import Clock
from stencil_nb.runtime.session.tier_up import TierUp
from stencil_nb.system.background import worker
from stencil_nb.system.locks import BACKGROUND_LOCK
from stencil_nb.system.pacing import paced


@pytest.fixture
def jobs(monkeypatch, fresh_sites):
    """Those that were submitted. One with leave ends at once, and the others wait for the test."""
    submitted, submit = {}, worker.submit

    def at_once(job):
        submitted[job] = None
        if job.has_leave:
            job.leave = float("inf")
            submit(job)
            job.done.wait()

    monkeypatch.setattr(worker, "submit", at_once)
    return submitted


@pytest.fixture
def run_with_clock(monkeypatch, jobs):
    """Time passes only with `u[0]`, which each step raises by one, and only in NumPy."""
    monkeypatch.setattr("time.thread_time", lambda: 0.0)

    def run(cell, seconds_a_step):
        def namespace():
            made = prepare("", u=np.zeros(200_000), log=[])

            def seconds(clock):
                clock.last = getattr(clock, "last", 0.0) if clock._report.kernels else float(made["u"][0])
                return seconds_a_step * clock.last

            monkeypatch.setattr(Clock, "seconds", seconds)
            return made

        return assert_matches(cell, namespace, target="auto", strict=False)

    return run


STEP = "u[:] = (u * 4 + 4) * 0.25 * 3 / 3"
CASE = f"def f(u):\n  for n in range(20): {STEP}"


@pytest.mark.parametrize(
    ("cell", "seconds_a_step", "chosen"),
    [
        (f"for n in range(20): {STEP}", 1e-3, "numpy"),
        (f"for n in range(3000): {STEP}", 0.01, "numba"),
        (f"def f():\n  for n in range(3000): {STEP}\ndef g(): f()\ng()", 0.01, "numba"),
        (f"for n in range(2):\n  for m in range(1500): {STEP}", 0.01, "numba"),
        (f"def f(k):\n  for n in range(8): {STEP}\nr = [f(k) for k in range(300)]", 0.01, "numba"),
        (f"for n in range(10**9):\n  {STEP}\n  if u[0] > 20: break", 1e-3, "numpy"),
        (f"{CASE}\nr = [f(u) for k in range(99)]", 0.002, "numba"),
        (f"{CASE}\nr = [f(u[:-k]) for k in range(1, 30)]", 0.002, "numpy"),
        (f"while u[0] < 20: {STEP}", 1e-3, "numpy"),
        (f"while u[0] < 2000: {STEP}", 0.01, "numba"),
        (f"t = 0\nwhile t < 24:\n  {STEP}\n  t += 1", 0.004, "numpy"),
        (f"for n in range(3000):\n  {STEP}\n  log.insert(0, n)", 0.01, "numba"),
        ("for n in range(3000): u[:2] += 1", 1e-5, "numpy"),
    ],
)
def test_auto_compiles_where_it_pays(run_with_clock, cell, seconds_a_step, chosen):
    report = run_with_clock(cell, seconds_a_step)
    assert (report.target, bool(report.kernels), report.fallbacks) == (chosen, chosen == "numba", [])
    assert f"auto chose {'Numba' if chosen == 'numba' else 'NumPy'}" in str(report)


@pytest.mark.parametrize(
    ("loop", "ends"),
    [
        ("while t < 50: pass", [500]),
        ("while 2 * t <= 100 - 1e-12 and u.any(): pass", [499, None]),
        ("while left > 0: pass", [70]),
        ("while True:\n  if np.sqrt(change) < 2**0.5 * 0.5**50 or t >= 4: break", [75, 40]),
        ("for k in range(9):\n  if t > 3 and change < 1: break", [None]),
        ("for k in range(9):\n  with x: return", [None]),
        ("while stuck > 1e-9 and missing < 1 and text < 1: pass", [None] * 3),
    ],
)
def test_the_forecast_of_a_loops_end(loop, ends):
    """A residual that halves is at 2**-99 after 99 steps, and 0.7 of the way there is believed."""
    state = {}
    forecast = Forecast(ast.parse(loop).body[0], state.__getitem__)
    for done in range(21):
        state |= {"t": done / 10, "left": 70 - done, "change": 0.5**done, "stuck": 1 - done / 99, "text": "a"}
        found = forecast.ends(done)
    assert found == ends


def test_a_slow_first_step_says_nothing_of_the_others(monkeypatch, jobs):
    namespace = {"u": np.zeros(300)}
    monkeypatch.setattr(
        Clock, "seconds", lambda clock: 0.2 * bool(namespace["u"][0]) + 1e-5 * namespace["u"][0]
    )
    assert not stencil_nb.run("for n in range(500): u += 1", namespace).kernels
    assert not any(job.leave for job in jobs)


def test_the_report_says_when_the_switch_came(fresh_sites):
    namespace = {"u": np.zeros(8)}
    with tiers(is_ready=lambda: namespace["u"][0] >= 7):
        report = stencil_nb.run("for n in range(10**6): u += 1", namespace)
    steps = int(report.choice.removeprefix("auto chose Numba after ").split()[0].replace(",", ""))
    assert 7 <= steps < report.steps == namespace["u"][0] == 10**6
    assert report.compile_seconds > 0


def test_a_cell_that_ends_first_leaves_the_code_for_its_next_run(run_with_clock, jobs):
    cell = f"for n in range(30): {STEP}"
    first = run_with_clock(cell, 0.004)
    assert (first.kernels, first.choice.startswith("auto chose NumPy: the run ended first")) == ([], True)
    (job,) = jobs
    assert not job.has_leave
    finish(job)
    assert run_with_clock(cell, 0.0).choice == "auto chose Numba from the start."


def test_a_named_target_does_not_wait_for_the_background(run_with_clock):
    cell = f"for n in range(30): {STEP}"
    assert not run_with_clock(cell, 0.004).kernels
    assert assert_matches(cell, lambda: prepare("u = np.zeros(200_000)")).kernels


def test_auto_looks_at_a_large_loop_before_its_first_step(monkeypatch, jobs):
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.0)
    monkeypatch.setattr("time.thread_time", lambda: 0.0)
    cell = "for n in range(150):\n    u += v * 2 + v * 3 + v"
    report = stencil_nb.run(cell, {"u": np.zeros(6_000_000), "v": np.ones(6_000_000)})
    assert report.choice == "auto chose Numba from the start."


def test_a_function_compiles_once_its_calls_add_up(monkeypatch, jobs):
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.2)

    @stencil_nb.stencil
    def step(u):
        u[:] = (u * 4 + 4) * 0.25

    u, chosen = np.zeros(100_000), []
    for _ in range(60):
        step(u)
        chosen.append(step.report.target)
    assert (chosen[0], "numba" in chosen, u[0]) == ("numpy", True, 60)


def test_a_statement_that_declines_is_taken_apart_from_the_next_run_on(fresh_sites):
    cell, setup = "for n in range(50): u = np.sort(u * 2 + 1)", "u = np.ones(8)"
    with tiers():
        first, second = (
            assert_matches(cell, lambda: prepare(setup), target="auto", strict=False) for _ in "12"
        )
    assert ("np.sort has no compiled form" in first.choice, first.kernels) == (True, [])
    assert second.kernels


def test_a_failure_in_the_background_costs_only_the_speed(monkeypatch, fresh_sites):
    def fail(*args):
        raise MemoryError

    cell, namespace = "for n in range(5000): u += 1", {"u": np.zeros(8)}
    with tiers():
        with monkeypatch.context() as patch:
            patch.setattr(builds, "_compile", fail)
            report = stencil_nb.run(cell, namespace)
        assert (report.kernels, namespace["u"][0]) == ([], 5000)
        assert "not enough memory to compile" in report.fallbacks[0].reason
        assert stencil_nb.run(cell, namespace).kernels


@needs_fork
def test_a_forked_child_finishes_a_compile_that_its_parent_has_begun(monkeypatch, fresh_sites):
    parent, begun, compile = os.getpid(), [], builds._compile

    def halting(*args):
        if os.getpid() == parent and not begun:
            begun.append(threading.Event())
            with paced(None):
                BACKGROUND_LOCK.release()
                halted.set()
                begun[0].wait()
                BACKGROUND_LOCK.acquire()
        return compile(*args)

    def urge(tier_up, job, estimate, saving):
        job.leave = math.inf
        worker.submit(job)
        halted.wait()

    def child():
        with tiers():
            assert stencil_nb.run(cell, {"u": np.zeros(8)}).kernels

    cell, halted = "for n in range(50): u += 1", threading.Event()
    monkeypatch.setattr(builds, "_compile", halting)
    monkeypatch.setattr(worker, "lend_time", lambda: None)
    try:
        with tiers(), mock.patch.object(TierUp, "urge", urge):
            assert not stencil_nb.run(cell, {"u": np.zeros(8)}).kernels
        in_a_child(child)
    finally:
        begun[0].set()


def test_a_capture_that_runs_out_of_time_is_given_up(monkeypatch, jobs):
    namespace, ticks = {"u": np.zeros(8)}, iter(range(10**9))
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.01 * namespace["u"][0])
    monkeypatch.setattr("time.thread_time", lambda: next(ticks))
    report = stencil_nb.run("for n in range(100): u += 1", namespace)
    assert (report.kernels, report.fallbacks, jobs, namespace["u"][0]) == ([], [], {}, 100)
