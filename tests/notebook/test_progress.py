import sys

import numpy as np
import pytest

from stencil_nb.widgets import progress

CELL = "for step in range(1200):\n    u += 1"


@pytest.fixture
def published(shell, monkeypatch):
    """Whether each display was an update, and its data."""
    messages = []
    monkeypatch.setattr(
        shell.display_pub, "publish", lambda data, update=False, **_: messages.append((update, data))
    )
    return messages


@pytest.fixture
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)


@pytest.mark.parametrize("ending", ["", "\n1 / 0"])
def test_a_long_run_shows_a_bar_and_takes_it_away(shell, as_notebook, every_run_is_long, published, ending):
    shell.user_ns["u"] = np.zeros(3)
    shell.run_cell(f"%%stencil\n{CELL}{ending}")
    update, first = published[0]
    assert not update
    assert "<progress" in first["text/html"]
    assert "step 0 of 1,200" in first["text/plain"]
    assert [data for update, data in published if update][-1] == {"text/plain": ""}


def test_a_short_run_shows_only_its_report(run, as_notebook, monkeypatch, published):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e6)
    run(f"%%stencil\n{CELL}", u=np.zeros(3))
    ((_, report),) = published
    assert "1,200 steps" in report["text/plain"]


def test_quiet_shows_no_progress(run, as_notebook, every_run_is_long, published):
    run(f"%%stencil -q\n{CELL}", u=np.zeros(3))
    assert published == []


def test_a_terminal_gets_one_line_that_is_wiped(run, every_run_is_long, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run(f"%%stencil\n{CELL}", u=np.zeros(3))
    first, *_, last, after = capsys.readouterr().err.split("\r")
    assert first == "step 0 of 1,200"
    assert last.isspace()
    assert after == ""


def test_a_pipe_gets_no_progress(run, every_run_is_long, capsys):
    run(f"%%stencil\n{CELL}", u=np.zeros(3))
    assert capsys.readouterr().err == ""
