"""`%%stencil` in an IPython shell behaves as `%%time` does."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from IPython.utils.capture import capture_output

import stencil_nb

SMOOTH = "for step in range(5):\n    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])\n"


def squares():
    return np.arange(40.0) ** 2


def smoothed():
    namespace = {"u": squares()}
    exec(SMOOTH, namespace)
    return namespace["u"]


def test_the_cell_runs_compiled_in_the_users_namespace(shell, run):
    u = squares()
    run(f"%%stencil --strict -o report\n{SMOOTH}", u=u)
    report = shell.user_ns["report"]
    np.testing.assert_array_equal(u, smoothed())
    assert shell.user_ns["step"] == 4
    assert isinstance(report, stencil_nb.Report)
    assert (report.target, report.steps) == ("numba", 5)
    assert report.kernels[0].lines == (3,)


def test_only_the_cells_own_names_are_bound(shell, run):
    shell.user_ns["u"] = squares()
    before = set(shell.user_ns)
    shell.run_cell(f"%%stencil\n{SMOOTH}").raise_error()
    assert set(shell.user_ns) - before == {"step"}


@pytest.mark.parametrize(
    ("body", "value"), [("x = 2\nx + 1", 3), ("x = 2\nx + 1;", None), ("1;  # hush", None), ("x = 2", None)]
)
def test_a_trailing_expression_is_the_cells_value(run, body, value):
    assert run(f"%%stencil -q\n{body}") == value


@pytest.mark.parametrize("command", ["!echo", "%sx echo"])
def test_line_magics_and_shell_lines_work(shell, run, capsys, command):
    if "get_ipython" not in shell.transform_cell(f"words = {command}"):
        pytest.skip("IPython 7 does not know this form on Python 3.12 and later, even in a plain cell")
    assert run(f"%%stencil -q\n%time x = 6 * 7\nwords = {command} {{x}}\nwords") == ["42"]
    assert "Wall time" in capsys.readouterr().out


def test_dollars_and_braces_are_not_expanded(shell, run, capsys):
    assert run("%%stencil -q\n'$name {name}'", name="numpy") == "$name {name}"
    assert not shell.run_cell("%%stencil -t $name\npass").success
    assert "'$name'" in capsys.readouterr().err


def test_future_imports_of_earlier_cells_hold(run):
    run("from __future__ import annotations")
    assert run("%%stencil -q\ndef f(x: Undefined): pass\nf.__annotations__") == {"x": "Undefined"}


def test_an_embedded_shells_locals_are_used(shell):
    shell.user_ns = {**shell.user_ns, "local": 2}
    shell.user_global_ns["outer"] = 3
    shell.run_cell_magic("stencil", "-q", "product = local * outer")
    assert shell.user_ns["product"] == 6
    assert "product" not in shell.user_global_ns


def test_the_report_is_displayed_unless_quiet(run):
    with capture_output() as captured:
        run(f"%%stencil\n{SMOOTH}", u=squares())
        run(f"%%stencil -q\n{SMOOTH}")
    (output,) = captured.outputs
    assert "5 steps" in output.data["text/plain"]
    assert "5 steps" in output.data["text/html"]


def test_the_report_is_stored_when_the_cell_fails(shell):
    shell.user_ns["u"] = squares()
    assert not shell.run_cell(f"%%stencil -o report\n{SMOOTH}1 / 0").success
    assert shell.user_ns["report"].steps == 5


@pytest.mark.parametrize(
    ("options", "listed"), [("--show", "numba"), ("--show ir", "ir"), ("-t numpy --show numba", "numba")]
)
def test_show_displays_the_generated_code(shell, run, options, listed):
    run("get_ipython().display_formatter.active_types = ['text/plain', 'text/html']")
    with capture_output() as captured:
        run(f"%%stencil -q -o report {options}\n{SMOOTH}", u=squares())
    (output,) = captured.outputs
    assert output.data["text/plain"] == shell.user_ns["report"].source(listed).rstrip("\n")
    assert "Nothing was compiled" not in output.data["text/plain"]
    assert "<span style=" in output.data["text/html"]


def test_config_sets_the_default_and_the_cell_overrides_it(shell, run):
    run("%config StencilMagics.target = 'numpy'")
    run(f"%%stencil -o default\n{SMOOTH}", u=squares())
    run(f"%%stencil -t numba -o explicit\n{SMOOTH}")
    assert (shell.user_ns["default"].target, shell.user_ns["explicit"].target) == ("numpy", "numba")


def test_config_limits_the_threads(shell, run):
    run("%config StencilMagics.threads = 1")
    run("%%stencil -o report\nfor _ in range(2):\n    u[1:] = u[1:] * 2", u=np.ones((1500, 1500)))
    assert shell.user_ns["report"].threads == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("target = 'nunba'", "Did you mean 'numba'?"),
        ("target = 'jax:tpu'", "not available"),
        ("threads = 0", "from 1"),
    ],
)
def test_config_refuses_a_bad_default(run, caplog, setting, message):
    run(f"%config StencilMagics.{setting}")
    assert message in caplog.text
    assert run("%config StencilMagics.target") == "auto"
    assert run("%config StencilMagics.threads") is None


def test_a_function_from_the_cell_follows_the_notebooks_target(shell, run):
    # Under --strict, a compiling target refuses the sort and NumPy runs it.
    run("%%stencil --strict\ndef order(u):\n    u[:] = np.sort(u)", u=np.arange(4.0)[::-1])
    assert isinstance(shell.run_cell("order(u)").error_in_exec, stencil_nb.CompileError)
    run("%config StencilMagics.target = 'numpy'")
    run("order(u)")
    assert shell.user_ns["u"].tolist() == [0, 1, 2, 3]


def test_inspect_finds_a_function_from_the_cell(run):
    function = run("%%stencil -q\n\ndef double(u):\n    return 2 * u\ndouble")
    assert inspect.getsourcelines(function) == (["def double(u):\n", "    return 2 * u\n"], 3)


def test_help_has_the_options_and_examples(run, capsys):
    run("%%stencil?")
    text = capsys.readouterr().out
    for part in ("--fast-math", "--live FIELD", "Examples", "%config StencilMagics.target"):
        assert part in text


def test_live_outside_a_notebook_says_so_and_runs(run, capsys):
    u = squares()
    run(f"%%stencil --live u\n{SMOOTH}", u=u)
    np.testing.assert_array_equal(u, smoothed())
    assert "Running without plots" in capsys.readouterr().err


def test_terminal_ipython_without_the_lab_extra(jupyter_environment):
    hide_extra = "import sys; sys.modules.update(dict.fromkeys(['anywidget', 'bokeh', 'ipywidgets']))"
    cell = f"%%stencil --live u --show\nimport numpy\nu = numpy.ones(9)\n{SMOOTH}"
    script = f"{hide_extra}\n%load_ext stencil_nb\nget_ipython().run_cell({cell!r});"
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "-c", script],
        env=jupyter_environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "pip install anywidget bokeh ipywidgets" in done.stderr
    assert "5 steps" in done.stdout
    assert "def " in done.stdout
    assert "<span" not in done.stdout


@pytest.mark.parametrize("options", ["", "--compare numba", "--panel"])
@pytest.mark.parametrize("line", ["await job()", "async with lock: pass", "[x async for x in stream]"])
def test_a_top_level_await_is_refused_before_anything_runs(shell, options, line):
    error = shell.run_cell(f"%%stencil {options}\nran = True\n{line}").error_in_exec
    assert "Await in a cell without the magic" in str(error)
    assert "ran" not in shell.user_ns


def test_a_plain_cell_can_await_and_call_what_the_magic_defined(shell, run):
    run("%%stencil\nasync def two():\n    return 2\nasync def later():\n    return await two()")
    run("%%stencil -t numba\ndef scale(u, by):\n    u *= by")
    run("scale(u, await later())", u=np.ones(3))
    assert shell.user_ns["u"].tolist() == [2, 2, 2]
