"""Work a panel from inside its kernel, with no browser."""

import re
import time

PATIENCE_SECONDS = 300


def newest_panel(shell):
    """With its run in the background, or None under `--live`."""
    panels = shell.magics_manager.registry["StencilMagics"]._panels
    key, panel = list(panels._open.items())[-1]
    return panel, panels.runs.get(key)


def wait_for_status(panel, pattern):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not re.match(pattern, status := panel.status.value):
        assert time.monotonic() < deadline and "Stopped" not in status, (status, panel.viewer.warning.value)
        time.sleep(0.01)


def try_newest_panel(shell):
    """Assert that it can make a step, accepts its sliders, and draws all its fields."""
    panel, run = newest_panel(shell)
    if run:
        wait_for_status(panel, "Paused at step 0")
        run.step.click()
        wait_for_status(panel, "Paused at step [1-9]|Finished")
        assert not (refusals := "".join(slider.refusal.value for slider in run.sliders)), refusals
    for watch in panel.viewer.watches:
        assert not isinstance(watch.latest, str), watch.latest
