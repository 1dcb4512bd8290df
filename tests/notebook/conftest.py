"""The tests of the magic and the panel. They need the lab and dev extras, which the other tests do not."""

import atexit
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

IN_CI = bool(os.environ.get("CI"))
NEEDS = {
    "test_magic.py": ["IPython"],
    "test_functions.py": ["IPython"],
    "test_arguments.py": ["IPython"],
    "test_tracebacks.py": ["IPython"],
    "test_progress.py": ["IPython"],
    "test_fields.py": ["bokeh"],
    "test_panel.py": ["IPython", "anywidget", "bokeh", "matplotlib"],
    "test_sliders.py": ["IPython", "anywidget", "bokeh", "matplotlib"],
    "test_view.py": ["IPython", "anywidget", "bokeh", "matplotlib"],
    "test_batch.py": ["IPython", "anywidget", "bokeh", "ipykernel", "nbclient"],
    "test_lessons.py": [
        "IPython",
        "anywidget",
        "bokeh",
        "ipykernel",
        "ipyparallel",
        "jax",
        "matplotlib",
        "mpi4py",
        "nbclient",
    ],
    "test_workshop.py": ["IPython", "matplotlib"],
    "test_browser.py": ["IPython", "anywidget", "bokeh", "jupyterlab", "notebook", "playwright", "voila"],
}
collect_ignore = [
    name for name, modules in NEEDS.items() if not IN_CI and not all(map(importlib.util.find_spec, modules))
]


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """An IPython shell in this process, with the extension loaded and NumPy imported."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), colors="nocolor")
    shell.run_cell("%load_ext stencil_nb\nimport numpy as np").raise_error()
    yield shell
    shell.cleanup()
    atexit.unregister(shell.atexit_operations)  # Each would collect garbage, which takes minutes in all.
    InteractiveShell.clear_instance()


@pytest.fixture
def run(shell):
    """Run a cell that must succeed, and return its value."""

    def run(cell, **variables):
        shell.user_ns.update(variables)
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
        return result.result

    return run


@pytest.fixture
def as_notebook(shell):
    """Make the shell look as a kernel does while JupyterLab runs the cell with this id."""

    def as_notebook(cell_id="first"):
        shell.parent_header = {"content": {"allow_stdin": True}, "metadata": {"cellId": cell_id}}

    as_notebook()
    return as_notebook


@pytest.fixture
def close_widgets_afterwards():
    import ipywidgets
    from panel_driver import open_panels

    yield
    for panel in open_panels():
        panel.close()
    ipywidgets.Widget.close_all()


@pytest.fixture
def live(shell, run, as_notebook, close_widgets_afterwards):
    """Run a cell in a notebook, and return its panel."""
    from panel_driver import newest_panel

    def live(cell, **variables):
        run(cell, **variables)
        return newest_panel(shell)[0]

    return live


@pytest.fixture
def background(shell, live):
    """Open a panel, and return it with its run, once that has paused."""
    from panel_driver import newest_panel, wait_for_status

    def background(cell, **variables):
        wait_for_status(live(cell, **variables), "Paused")
        return newest_panel(shell)

    return background


@pytest.fixture(scope="session")
def jupyter_environment(tmp_path_factory):
    """Environment variables that keep Jupyter out of the user's folders, and on this checkout."""
    home = tmp_path_factory.mktemp("jupyter")
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {name: str(home / name) for name in folders} | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="session")
def chromium_path():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if IN_CI else pytest.skip)("Chromium is not on PATH")
    return path
