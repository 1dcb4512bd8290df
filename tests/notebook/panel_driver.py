"""Work a panel from inside its kernel, with no browser."""

import re
import time

import ipywidgets
import numpy as np

from stencil_nb.widgets.panel.mailbox import Mailbox
from stencil_nb.widgets.panel.panel import Panel

PATIENCE_SECONDS = 300


def open_widgets():
    is_version_7 = ipywidgets.__version__.startswith("7.")
    return list(
        (ipywidgets.Widget.widgets if is_version_7 else ipywidgets.widgets.widget._instances).values()
    )


def open_panels():
    return [widget for widget in open_widgets() if isinstance(widget, Panel)]


def decoded(array):
    """As the browser gets it."""
    return np.frombuffer(array["bytes"], array["dtype"]).reshape(array["shape"])


def plotted(frame):
    return decoded(frame["models"]["source"]["data"]["y"]).tolist()


def newest_panel(shell):
    """With its run in the background, or None under `--live`."""
    panels = shell.magics_manager.registry["StencilMagics"]._panels
    key, panel = list(panels._open.items())[-1]
    return panel, panels.runs.get(key)


def wait_until(panel, condition):
    """Ask for a background run's updates meanwhile, as a browser does."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, (panel.status.value, panel.viewer.warning.value)
        time.sleep(0.01)
        for mailbox in panel.children:
            if isinstance(mailbox, Mailbox) and mailbox.is_expecting:
                mailbox.deliver()


def wait_for_status(panel, pattern):
    wait_until(panel, lambda: re.match(f"{pattern}|Stopped", panel.status.value))
    assert re.match(pattern, panel.status.value), (panel.status.value, panel.viewer.warning.value)


def try_newest_panel(shell):
    """Assert that it can make a step, accepts its sliders, and draws all its fields, axes and arrows."""
    panel, run = newest_panel(shell)
    if run:
        wait_for_status(panel, "Paused at step 0")
        run.step.click()
        wait_for_status(panel, "Paused at step [1-9]|Finished")
        assert not (refusals := "".join(slider.refusal for slider in run.sliders)), refusals
    for watch in panel.viewer.recording.fields:
        assert not isinstance(watch.latest, str), watch.latest
    assert not re.search("--axes|--arrows", panel.viewer.warning.value), panel.viewer.warning.value
