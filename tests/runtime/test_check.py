"""`check`: no false alarm on right code, and the first statement and step of wrong code."""

import ast
import threading
from dataclasses import replace

import numpy as np
import pytest
from support.cases import CASES, check
from support.oracle import assert_matches, prepare, read_case

import stencil_nb
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch import lowering

RAISING = [path for path in CASES if "raises" in read_case(path)[2]]


@pytest.mark.parametrize("path", [path for path in CASES if path not in RAISING], ids=lambda path: path.stem)
@pytest.mark.sampled(3)
def test_check_raises_no_false_alarm(path, on_reference):
    report = check(path, check=True)
    assert report.checked and not report.difference, report.difference


@pytest.mark.parametrize("path", RAISING, ids=lambda path: path.stem)
def test_check_lets_numpys_exception_through(path, on_reference):
    """The oracle compares the exception and the variables. A run that raises returns no report."""
    assert check(path, check=True) is None


@pytest.mark.parametrize("call", ["go(u)", "for n in range(3): u += u[0]"])
def test_what_a_traceback_hangs_on_shared_syntax_nodes_is_not_copied(call, monkeypatch, fresh_sites):
    """IPython's tracebacks give the one `Load` of all trees a parent, and with it a whole file."""
    monkeypatch.setattr(ast.parse("x").body[0].value.ctx, "parent", threading.Lock(), raising=False)
    cell = f"def go(u: np.ndarray):\n    for n in range(3):\n        id(0)\n        u += u[0]\n{call}"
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
