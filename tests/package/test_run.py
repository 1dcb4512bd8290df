"""`stencil-nb run`. For a script, what Python does with it is the expected value."""

import json
import re

import pytest

from stencil_nb import cli

HEAT = """\
import numpy as np

def smooth(u, steps):
    for step in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])

u = np.arange(9.0) ** 2
"""
SCRIPTS = {
    "surroundings": '''\
"""Its docstring."""
from __future__ import annotations
import atexit, dataclasses, os, pickle, sys
import neighbour

@dataclasses.dataclass
class Rod:
    length: Undefined

print(__name__, __file__, __doc__, __spec__, __package__, sys.argv, sys.path[0], os.getcwd(), neighbour.x)
print(pickle.loads(pickle.dumps(Rod(2))), sys.modules["__main__"].__dict__ is globals())
print(sorted(name for name in globals() if name not in ("__annotations__", "__cached__")))
atexit.register(lambda: print("at exit", Rod(1)))
7
''',
    "exit with a number": "import sys\nfor n in range(9):\n    if n == 4: sys.exit(n)",
    "exit with words": "raise SystemExit('no input')",
    "empty": "",
    "syntax error": "x = 1\nfor x in\n",
    "error in a helper": HEAT + "print('before')\nsmooth(u[None].T[0, 0], 2)",
    "chained": "try:\n    1 / 0\nexcept ZeroDivisionError as error:\n    raise KeyError(3) from error\n",
    "own hook": "import sys\nsys.excepthook = lambda kind, *_: print('caught', kind)\n[][0]",
    "byte order mark and CRLF": "\ufeffs = '''é\r\n\x0c'''\r\nprint(ascii(s))\r\n{}['é']\r\n",
    "latin-1": "# coding: latin-1\nprint(ascii('é'))\n{}['é']".encode("latin-1"),
    "processes": """\
import multiprocessing
def double(x):
    return 2 * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs_as_in_python(name, tmp_path, python, command):
    script = SCRIPTS[name]
    (tmp_path / "my work").mkdir()
    (tmp_path / "my work/neighbour.py").write_text("x = 5")
    (tmp_path / "my work/script.py").write_bytes(script if isinstance(script, bytes) else script.encode())
    path, arguments = (tmp_path / "my work/script.py").relative_to(tmp_path), ["-t", "a b", "--"]
    want, got = python(path, *arguments), command("run", path, "-t", "numba", "-q", "--", *arguments)
    assert (got.returncode, got.stdout, got.stderr) == (want.returncode, want.stdout, want.stderr)


def test_a_script_is_compiled_and_reported(tmp_path, python, command):
    (tmp_path / "heat").write_text(HEAT + "smooth(u, 7)\nprint(u.tolist())\nraise SystemExit")
    done = command("run", "heat", "-t", "numba", "--strict", "--threads", "1", "--check")
    assert (done.returncode, done.stdout) == (0, python("heat").stdout)
    assert re.search(r"\nnumba · .* 7 steps .* checked against NumPy", done.stderr)


def test_strict_names_the_scripts_line(tmp_path, command):
    (tmp_path / "sort.py").write_text(HEAT + "v = np.sort(u)\n")
    done = command("run", "sort.py", "--strict")
    assert done.returncode == 1 and "line 8 would run in NumPy" in done.stderr
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', done.stderr) == [("sort.py", "8")]


def test_an_interrupt_has_the_status_of_one(tmp_path, command):
    (tmp_path / "stop.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nprint('on')")
    done = command("run", "stop.py")
    assert (done.returncode, done.stdout) == (130, "") and done.stderr.endswith("KeyboardInterrupt\n")


def notebook(*sources, language="python"):
    cells = [{"cell_type": "markdown", "source": "# Title", "metadata": {}}]
    stale = [{"output_type": "stream", "name": "stdout", "text": "stale"}]
    cells += [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": stale, "execution_count": 9}
        for source in sources
    ]
    kernel = {"name": "from-another-machine", "display_name": "Other", "language": language}
    return json.dumps(
        {"nbformat": 4, "nbformat_minor": 4, "metadata": {"kernelspec": kernel}, "cells": cells}
    )


@pytest.mark.parametrize(
    ("name", "contents", "arguments", "message"),
    [
        ("gone.py", None, [], "cannot read gone.py: No such file"),
        (".", None, [], "it is a folder"),
        ("wide.py", "x = 1".encode("utf-16"), [], "null bytes"),
        ("old.py", b"\n\nx = '\xe9'", [], "Save it as UTF-8"),
        ("odd.py", b"# coding: klingon", [], "unknown encoding"),
        ("a.py", b"", ["-t", "nmba"], "Did you mean 'numba'"),
        ("a.py", b"", ["--threads", "5000"], "threads must be"),
        ("a.py", b"", ["-o", "b.ipynb"], "a.py is a script"),
        ("a.ipynb", b"x = 1", [], "not a valid notebook"),
        ("a.ipynb", b"[]", [], "not a valid notebook"),
        ("a.ipynb", b"\xff", [], "not a valid notebook"),
        (
            "a.ipynb",
            b'{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{}]}',
            [],
            "not a valid",
        ),
        ("a.ipynb", notebook(language="julia").encode(), [], "in julia, not Python"),
        ("a.ipynb", notebook().encode(), ["--", "x"], "only a script takes arguments"),
        ("a.ipynb", notebook().encode(), ["-o", "gone/b.ipynb"], "missing or read-only"),
        ("a.ipynb", notebook().encode(), ["-o", "model.py"], "ends in .ipynb"),
    ],
)
def test_bad_input(name, contents, arguments, message, tmp_path, monkeypatch, capsys, request):
    if name.endswith(".ipynb"):
        request.getfixturevalue("needs_lab")
    monkeypatch.chdir(tmp_path)
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    assert cli.main(["run", name, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_notebook_runs_with_its_magics_and_is_left_alone(needs_lab, tmp_path, command):
    text = notebook(
        "%load_ext stencil_nb\n" + HEAT,
        "%%stencil -o first\nsmooth(u, 7)",
        "%%stencil -t numpy -q -o second\nsmooth(u, 1)",
        "print(first.target, first.checked > 0, second.target, open('data.txt').read(), 'é')\n!echo shell",
    )
    (tmp_path / "work").mkdir()
    (tmp_path / "work/data.txt").write_text("beside")
    (tmp_path / "work/heat.ipynb").write_text(text, encoding="utf-8-sig")
    options = ["-t", "numba", "--threads", "1", "--check", "--schedule", "depth=1,tile=off"]
    done = command("run", "work/heat.ipynb", *options, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "7 steps" in done.stdout
    assert done.stdout.split()[-6:] == ["numba", "True", "numpy", "beside", "?", "shell"]
    assert (tmp_path / "work/heat.ipynb").read_text(encoding="utf-8-sig") == text
    assert len(list(tmp_path.rglob("*.ipynb"))) == 1


def test_a_failing_notebook_is_saved_as_far_as_it_ran(needs_lab, tmp_path, command):
    cells = "%load_ext stencil_nb\nprint('one')\n" + HEAT + "'shown'", "%%stencil\nu.sort()", "print('two')"
    (tmp_path / "a.ipynb").write_text(notebook(*cells))
    done = command("run", "a.ipynb", "--strict", "-q", "-o", "a.ipynb")
    assert (done.returncode, done.stdout) == (1, "one\n")
    assert "u.sort()" in done.stderr and "\x1b" not in done.stderr
    assert done.stderr.endswith("cell 3 of a.ipynb raised CompileError\n")
    saved = json.loads((tmp_path / "a.ipynb").read_bytes())["cells"][1:]
    assert tuple("".join(cell["source"]) for cell in saved) == cells
    kinds = [[output["output_type"] for output in cell["outputs"]] for cell in saved]
    assert kinds == [["stream", "execute_result"], ["error"], []]


@pytest.mark.slow
def test_a_kernel_that_dies(needs_lab, tmp_path, command):
    (tmp_path / "a.ipynb").write_text(notebook("import os\nos._exit(3)"))
    done = command("run", "a.ipynb", "-t", "numba")
    assert done.returncode == 1
    assert "has no %%stencil cell" in done.stderr and "the kernel stopped in cell 2" in done.stderr
