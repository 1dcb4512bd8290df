"""What a panel leaves for those who read its notebook with no kernel, where no widget shows.

The picture is an output of its own, with no HTML: exports and static viewers escape or drop an `img` element.
panel.css hides it for as long as the panel before it is alive.
"""

import base64
from collections.abc import Sequence

from IPython.display import DisplayHandle, display

from stencil_nb.runtime.comparing.comparison import Comparison
from stencil_nb.widgets.drawing import stills
from stencil_nb.widgets.drawing.colours import Painter
from stencil_nb.widgets.sampling.recording import Recording

_NOTHING = {"text/plain": ""}
# Where JupyterLab has no kernel for a widget, it leaves "Error displaying widget" in its place.
_HIDE_A_DEAD_PANEL = """if (typeof element !== "undefined") element.innerHTML = `<style class="stencil-tidy">
.jp-OutputArea-child:has(.stencil-tidy),
.jp-OutputArea-child:has(.stencil-tidy) + :not(:has(.jp-OutputArea-output *)) {
  display: none !important;
}</style>`;"""


def last_picture(
    recording: Recording, painter: Painter, warnings: Sequence[str] = ()
) -> dict[str, str] | None:
    """The newest frame and the throughput, as the data of an output."""
    moment = recording.history.moments[-1]
    png = stills.last_frame(painter.paint(moment), moment.step, recording.throughput, warnings)
    return _output(png, f"{', '.join(recording.view.fields)} at step {moment.step:,}")


def sweep_picture(comparison: Comparison) -> dict[str, str] | None:
    return _output(stills.sweep(comparison), f"T_eff over {comparison.swept}")


def _output(png: bytes, subject: str) -> dict[str, str] | None:
    return (
        {"image/png": base64.b64encode(png).decode(), "text/plain": f"<A picture of {subject}>"}
        if png
        else None
    )


class SavedOutput:
    """It displays the panel, and keeps places after it for a picture and perhaps a report."""

    def __init__(self, panel: object, has_a_report: bool) -> None:
        display(_NOTHING | {"application/javascript": _HIDE_A_DEAD_PANEL}, raw=True)
        display(panel)
        self._handles = [DisplayHandle() for _ in range(1 + has_a_report)]
        for handle in self._handles:
            handle.display(_NOTHING, raw=True)

    def show_picture(self, picture: dict[str, str] | None) -> None:
        self._handles[0].update(picture or _NOTHING, raw=True)

    def show_report(self, report: dict[str, str] | None) -> None:
        self._handles[1].update(report or _NOTHING, raw=True)
