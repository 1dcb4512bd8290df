"""Work a panel from inside its kernel, with no browser."""

import re
import time

from stencil_nb.widgets.panel.mailbox import Mailbox

PATIENCE_SECONDS = 300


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
