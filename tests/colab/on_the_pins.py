"""A first session on Colab's versions: one `%pip install`, and then the magic, in the same kernel.

`make test-colab` runs this in an environment that holds `.ci/colab.txt`. Each kernel gets an empty
environment that lies over that one, so whatever pip adds or replaces shows there.
"""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from front_end import WIDGET_VIEW, FrontEnd, connected
from packaging.requirements import Requirement
from support.oracle import ROOT

pytestmark = pytest.mark.xdist_group("colab")

LINES = (ROOT / ".ci/colab.txt").read_text(encoding="utf-8").splitlines()
PINS = [Requirement(line) for line in LINES if not line.startswith("#")]
BY_PATH, BY_URL = f"{ROOT}[notebook,jax]", f"stencil_nb[notebook,jax] @ git+{ROOT.as_uri()}"
KAGGLE = "ipywidgets==8.1.5"

# What anywidget looks for. The real function makes each later display name a manager that can load it.
STAND_IN_FOR_COLAB = """
import sys, types
import bokeh, ipywidgets, jax, matplotlib, numba, numpy as np

output = sys.modules["google.colab.output"] = types.ModuleType("google.colab.output")
output._widgets = types.SimpleNamespace(_installed_url=None)
hook = lambda message: message["content"]["metadata"].update(custom_widget_manager=True) or message
output.enable_custom_widget_manager = lambda: get_ipython().display_pub.register_hook(hook)
"""
HEAT = """
for step in range(40):
    T[1:-1, 1:-1] = 0.25 * (T[2:, 1:-1] + T[:-2, 1:-1] + T[1:-1, 2:] + T[1:-1, :-2])
    extremes = np.abs(T).max(), T[1:-1].max(), T.min()
"""
START = "T = np.random.default_rng(0).random((48, 37)) - 0.5"


class Session(NamedTuple):
    page: FrontEnd
    added: set[str]
    """The packages that `%pip install` installed or replaced."""


def packages_in(folder):
    return {(each.name, each.version) for each in importlib.metadata.distributions(path=[str(folder)])}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((BY_PATH, None), id="colab"),
        pytest.param((BY_URL, None), id="colab-from-git", marks=pytest.mark.slow),
        pytest.param((BY_PATH, KAGGLE), id="kaggle", marks=pytest.mark.slow),
    ],
)
def session(request, tmp_path_factory):
    (source, newer), folder = request.param, tmp_path_factory.mktemp("colab")
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    layer = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    (layer / "pins.pth").write_text(sysconfig.get_path("purelib"))
    if newer:
        subprocess.run([python, "-m", "pip", "install", "--quiet", newer], check=True)
    before = packages_in(layer)
    environment = os.environ | {"PYTHONPATH": "", "IPYTHONDIR": str(folder / "ipython")}
    with connected(python, folder, environment) as page:
        page.run(STAND_IN_FOR_COLAB)
        printed = "".join(each["text"] for each in page.run(f'%pip install --no-compile "{source}"'))
        assert "Successfully installed" in printed, printed
        page.run(f"%load_ext stencil_nb\n{START}\n{HEAT}\nexpected = T.copy(), extremes")
        assert page.value("sys.modules['stencil_nb'].__file__").startswith(str(layer))
        yield Session(page, {name for name, _ in packages_in(layer) - before})


@pytest.fixture
def page(session):
    session.page.run(f"{START}\nextremes = None")
    session.page.updates.clear()
    return session.page


def equals_numpy(page):
    return page.value("bool((T == expected[0]).all() and extremes == expected[1])")


def test_this_environment_has_the_pins():
    pins = [pin for pin in PINS if not pin.marker or pin.marker.evaluate()]
    assert [str(pin) for pin in pins if importlib.metadata.version(pin.name) not in pin.specifier] == []


def test_the_install_changes_none_of_the_pins_and_brings_no_jupyterlab(session):
    assert session.added - {"jedi"} == {"stencil_nb"}


@pytest.mark.parametrize("target", ["numpy", "numba", "jax:cpu"])
def test_live(page, target):
    outputs = page.run(f"%%stencil --strict -t {target} --live T -o report{HEAT}", "the panel's cell")
    (panel,) = [each for each in outputs if WIDGET_VIEW in each.get("data", {})]
    assert panel["metadata"]["custom_widget_manager"]
    assert [each["text"] for each in outputs if "text" in each] == []
    assert any(update.get("frames") for update in page.updates)
    page.wait_for_text("Finished at step 40")
    assert page.value("report.target") == target and equals_numpy(page)


@pytest.mark.parametrize("target", ["numpy", "numba"])
def test_panel(page, target):
    page.run(f"%%stencil --strict -t {target} --panel --live T{HEAT}", "the panel's cell")
    page.wait_for_text("Paused at step 0")
    page.click("Play")
    page.wait_for_text("Finished at step 40")
    assert any(update.get("frames") for update in page.updates)
    assert not equals_numpy(page)
    page.click("Write back")
    page.wait_for_text("variables now hold")
    assert equals_numpy(page)


def test_compare(page):
    (table,) = page.run(f"%%stencil --strict --compare numpy numba{HEAT}")
    rows = table["data"]["text/plain"].splitlines()
    assert "Speed-up" in table["data"]["text/html"]
    assert all(any(row.startswith(target) for row in rows) for target in ("numpy", "numba")), rows
    assert equals_numpy(page)


def test_an_edited_cell_closes_its_panel_and_no_other(page):
    def panel_of(cell_id, steps):
        outputs = page.run(f"%%stencil --live T\nfor _ in range({steps}): T += 1", cell_id)
        return next(each["data"][WIDGET_VIEW]["model_id"] for each in outputs if WIDGET_VIEW in each["data"])

    panels = [panel_of("a", 1), panel_of("b", 1), panel_of("a", 2)]
    assert [panel in page.widgets for panel in panels] == [False, True, True]
    for cell_id in "ab":
        page.run("%%stencil -q\npass", cell_id)


def test_the_doctor_finds_no_fault(page):
    printed = "".join(each["text"] for each in page.run("!{sys.executable} -m stencil_nb doctor -t numba"))
    assert "No faults." in printed and "ok      notebook extra" in printed, printed
