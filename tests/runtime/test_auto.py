"""The `auto` target's choices, on a clock that the tests control."""

import numpy as np
import pytest
from support.oracle import assert_matches, prepare

import stencil_nb
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.clock import Clock
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options


@pytest.fixture
def run_with_clock(monkeypatch, fresh_sites):
    """Time passes only with `u[0]`, which each step raises by one."""

    def run(cell, seconds_a_step):
        def namespace():
            made = prepare("", u=np.zeros(8), log=[])
            monkeypatch.setattr(Clock, "seconds", lambda clock: seconds_a_step * float(made["u"][0]))
            return made

        return assert_matches(cell, namespace, target="auto", strict=False)

    return run


@pytest.mark.parametrize(
    ("cell", "seconds_a_step", "chosen"),
    [
        ("for n in range(100): u += 1", 1e-4, "numpy"),
        ("for n in range(100): u += 1", 0.1, "numba"),
        ("def f():\n  for n in range(100): u[:] += 1\ndef g(): f()\ng()", 0.1, "numba"),
        ("for n in range(2):\n  for m in range(2000): u += 1", 0.01, "numba"),
        ("for n in range(10**9):\n  u += 1\n  if u[0] > 20: break", 0.005, "numpy"),
        ("while u[0] < 20: u += 1", 0.005, "numpy"),
        ("while u[0] < 2000: u += 1", 0.005, "numba"),
    ],
)
def test_auto_compiles_where_it_pays(run_with_clock, cell, seconds_a_step, chosen):
    report = run_with_clock(cell, seconds_a_step)
    assert (report.target, bool(report.kernels), report.fallbacks) == (chosen, chosen == "numba", [])
    assert f"auto chose {'Numba' if chosen == 'numba' else 'NumPy'}" in str(report)


def test_auto_goes_back_where_compiled_pieces_are_slower(monkeypatch, fresh_sites):
    namespace, session = {"u": np.zeros(8), "log": []}, Session(Options("auto"))
    monkeypatch.setattr(
        Clock, "seconds", lambda clock: 0.1 * len(namespace["log"]) + session.recorder.array_work
    )
    run_cell(session, "for n in range(200):\n    u += 1\n    log.append(n)", namespace)
    report = session.report
    assert "went back to NumPy" in report.choice
    assert (namespace["u"][0], report.steps) == (200, 200)


def test_auto_compiles_a_large_loop_before_its_first_step(monkeypatch, fresh_sites):
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.0)
    cell = "for n in range(1500):\n    u += v * 2 + v * 3 + v"
    assert stencil_nb.run(cell, {"u": np.zeros(600_000), "v": np.ones(600_000)}).kernels


def test_a_function_compiles_once_its_calls_add_up(monkeypatch):
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.1)

    @stencil_nb.stencil
    def step(u):
        u += 1

    u, chosen = np.zeros(3), []
    for _ in range(30):
        step(u)
        chosen.append(step.report.target)
    assert (chosen[0], chosen[-1], u[0]) == ("numpy", "numba", 30)
