"""The `auto` target's choices, on a clock that the tests control, and `check`."""

import ast
import threading
from dataclasses import replace

import numpy as np
import pytest
from support.cases import CASES, check
from support.oracle import assert_matches, prepare

import stencil_nb
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.dispatch import lowering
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


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_check_raises_no_false_alarm(path, on_reference):
    report = check(path, check=True)
    assert report is None or (report.checked and not report.difference), report.difference


@pytest.mark.parametrize("call", ["go(u)", "for n in range(3): u += u[0]"])
def test_what_a_traceback_hangs_on_shared_syntax_nodes_is_not_copied(call, monkeypatch, fresh_sites):
    """IPython's tracebacks give the one `Load` of all trees a parent, and with it a whole file."""
    monkeypatch.setattr(ast.parse("x").body[0].value.ctx, "parent", threading.Lock(), raising=False)
    cell = f"def go(u: np.ndarray):\n    for n in range(3):\n        print(end='')\n        u += u[0]\n{call}"
    report = assert_matches(cell, lambda: {"np": np, "u": np.ones(4)}, check=True)
    assert report.checked >= 3 and report.difference is None


def test_check_is_calm_about_chaos_and_prints_once(capsys):
    cell = "for n in range(200):\n    x[:] = 3.99 * np.sin(x) ** 1.1 * (1 - x) / 1.2\n    if n == 7: print(n)"
    report = stencil_nb.run(cell, {"np": np, "x": np.linspace(0.1, 0.9, 50)}, check=True)
    assert (report.difference, capsys.readouterr().out) == (None, "7\n")
    assert report.checked >= 200


@pytest.mark.parametrize(
    "body",
    [
        "u[:] += 0.1 * (np.roll(u, 1, 0) - u); drift = np.sum(u) - start",
        "energy = float(np.sum(narrow**2)); u[:] = np.exp(narrow)",
        "new: np.ndarray = np.empty_like(u); new[1:] = u[1:]; print(end=''); new[0] = 0",
    ],
)
def test_check_allows_for_rounding_and_garbage(body):
    setup = "u = 1 + np.random.default_rng(0).random((300, 300)); start, narrow = u.sum(), u.astype('f4')"
    report = stencil_nb.run(f"def go():\n  for t in range(3): {body}\ngo()", prepare(setup), check=True)
    assert (report.difference, report.checked >= 3) == (None, True)


def test_check_names_the_first_statement_and_step_that_differ(monkeypatch, fresh_sites):
    def broken(expr):
        if not isinstance(expr, ir.Op):
            return expr
        return ir.Op(
            "add" if expr.name == "subtract" else expr.name, tuple(map(broken, expr.args)), expr.dtype
        )

    def miscompile(program, passes, run_passes=lowering.run_passes):
        def block(statements):
            return tuple(
                replace(s, value=broken(s.value)) if isinstance(s, ir.Assign) else s for s in statements
            )

        return run_passes(replace(program, body=walk.map_blocks(program.body, block)), passes)

    monkeypatch.setattr(lowering, "run_passes", miscompile)
    helper = "def f(n):\n    v[:] = u * 2\n    u[1:] -= n // 3\n    v[:] += u\n"
    cell = helper + "for n in range(6):\n    u += 1\n    f(n)"
    report = assert_matches(cell, lambda: {"u": np.zeros(4), "v": np.zeros(4)}, check=True)
    assert report.difference.startswith(
        "line 3 differs from NumPy in step 4: u[1] is 5.0, where NumPy gives 3.0"
    )
    assert report.difference in str(report)
