"""A failing cell fails as it would without the magic line."""

import pickle
import re
import sys
import traceback
from pathlib import Path

import IPython
import numpy as np
import pytest

import stencil_nb

PACKAGE = Path(stencil_nb.__file__).parent


@pytest.fixture
def fail(shell, capsys):
    """Run a cell that must fail. Return its exception and the traceback that the user sees."""

    def fail(cell):
        shell.user_ns["u"] = np.zeros(4)
        result = shell.run_cell(cell, store_history=True)
        assert not result.success
        shown = capsys.readouterr().out
        assert str(PACKAGE) not in "".join(traceback.format_exception(result.error_in_exec))
        return result.error_in_exec, shown

    return fail


def frames(shown):
    """The line number of each frame in a cell, and the path of any other."""
    if IPython.version_info >= (8,):
        found = re.findall(r"^(?:Cell In\[\d+\], line (\d+)|File (\S+))", shown, re.MULTILINE)
    else:
        found = re.findall(r"^(?:<ipython-input\S+ in (?s:.*?)^-+> (\d+)|([/<]\S+) in )", shown, re.MULTILINE)
    return [path or int(line) for line, path in found]


def test_the_traceback_is_the_users_line_alone(shell, fail):
    error, shown = fail("%%stencil\n\n\nfor i in range(9):\n    u[i] = 1")
    assert isinstance(error, IndexError)
    assert frames(shown) == [5]
    assert re.search(r"-> 5 +u\[i\] = 1", shown)
    assert shell.user_ns["u"].tolist() == [1, 1, 1, 1]


def test_a_helper_from_an_earlier_cell_keeps_its_frame(run, fail):
    run("def step(u):\n    u[1:] = u[:2]")
    _, shown = fail("%%stencil\nfor _ in range(3):\n    step(u)")
    assert frames(shown) == [3, 2]
    assert IPython.version_info < (8,) or re.findall(r"Cell In\[(\d)\]", shown) == ["2", "1"]


def test_our_numpy_libraries_keep_their_frames(shell, run):
    run("import numpy as np; from stencil_nb import fd")
    error = shell.run_cell("%%stencil\nfor _ in range(3):\n    fd.d_za(np.ones(4))").error_in_exec
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert names[-3:] == ["d_za", "difference", "chosen"]


def test_a_function_that_calls_the_magic_keeps_its_frame(fail):
    _, shown = fail("def call():\n    get_ipython().run_cell_magic('stencil', '', '1 / 0')\ncall()")
    assert frames(shown) == [3, 2, 2]


def test_a_chained_exception_is_cleaned_too(run, fail):
    run("def step(u):\n    u[1:] = u[:2]")
    _, shown = fail(
        "%%stencil\ntry:\n    step(u)\nexcept ValueError as error:\n    raise KeyError(1) from error"
    )
    assert frames(shown) == [3, 2, 5]


def test_a_compile_error_names_the_line(fail):
    error, shown = fail("%%stencil --strict\nu += 1\nu[:] = np.sort(u)")
    assert isinstance(error, stencil_nb.CompileError)
    assert "line 3 would run in NumPy" in shown
    assert frames(shown) == [3]


def test_an_interrupt_shows_only_the_users_frames(fail):
    loop = "for i in range(10**9):\n    u += 1\n    if i == 3:\n        signal.raise_signal(signal.SIGINT)"
    error, shown = fail(f"%%stencil\nimport signal\n{loop}")
    assert isinstance(error, KeyboardInterrupt)
    assert [type(frame) for frame in frames(shown)] == [int]


def test_a_syntax_error_names_the_line(fail):
    error, shown = fail("%%stencil\nu += 1\nu[1:] = = 2")
    assert isinstance(error, SyntaxError)
    assert re.search(r", line 3\n +u\[1:\] = = 2", shown)


def test_the_debugger_would_start_on_the_users_line(fail):
    fail("%%stencil\nu += 1\n1 / 0")
    assert traceback.extract_tb(sys.last_traceback)[-1].line == "1 / 0"


def test_the_exception_can_still_be_pickled(fail):
    error, _ = fail("%%stencil\nraise ValueError('hot')")
    assert pickle.loads(pickle.dumps(error)).args == ("hot",)


def test_a_fault_of_our_own_keeps_its_frames(shell, monkeypatch, capsys):
    monkeypatch.setattr("stencil_nb.magics.stencil.register_cell", None)
    assert not shell.run_cell("%%stencil\npass").success
    assert "register_cell" in capsys.readouterr().out
