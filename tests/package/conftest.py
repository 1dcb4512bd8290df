"""The tests of the commands, of the built package, and of other systems."""

import os
import subprocess
import sys

import pytest
from support.oracle import ROOT


@pytest.fixture
def environment(tmp_path_factory):
    """It keeps Jupyter out of the user's folders, and Python on this checkout."""
    home = tmp_path_factory.mktemp("jupyter")
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    settings = {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"}
    return os.environ | {name: str(home / name) for name in folders} | settings


@pytest.fixture
def python(tmp_path, environment):
    """Run Python in the test's own folder. Keywords set environment variables."""

    def python(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )

    return python


@pytest.fixture
def command(python):
    """Run `stencil-nb` in a process of its own."""
    return lambda *arguments, **variables: python("-m", "stencil_nb", *arguments, **variables)


@pytest.fixture
def needs_lab():
    if not os.environ.get("CI"):
        for module in ("jupyterlab", "anywidget", "bokeh", "nbclient"):
            pytest.importorskip(module)
