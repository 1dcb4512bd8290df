"""The widget that carries frames to BokehJS in the browser. Its other half is bokeh_widget.js."""

import functools
import threading
import time
from pathlib import Path
from typing import Any

import anywidget
import bokeh
import numpy as np
import traitlets
from bokeh.util.paths import static_path

from stencil_nb.widgets.drawing.plots import Frame, documents

_PATIENCE_SECONDS = 0.5
"""No answer comes while a cell is running, or from a page that has been closed."""


def _encode(value: Any) -> Any:
    """Arrays become bytes, which ipywidgets sends as binary buffers."""
    match value:
        case np.ndarray():
            little_endian = value.astype(value.dtype.newbyteorder("<"), copy=False)
            return {"dtype": value.dtype.name, "shape": value.shape, "bytes": little_endian.tobytes()}
        case dict():
            return {key: _encode(item) for key, item in value.items()}
        case list():
            return [_encode(item) for item in value]
        case _:
            return value


@functools.cache
def _bokehjs() -> dict[str, str]:
    """The installed package's own copy, so that nothing is fetched."""
    source = (static_path() / "js" / "bokeh.min.js").read_text(encoding="utf-8")
    return {"version": bokeh.__version__, "source": source}


class Board(anywidget.AnyWidget):
    """A row of plots. The newest frames are widget state, so a reloaded page shows them again."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    bokehjs = traitlets.Dict().tag(sync=True)
    documents = traitlets.Dict().tag(sync=True)
    answers = traitlets.Bool().tag(sync=True)
    """Whether the browser says when it has drawn a frame."""
    frames: "traitlets.List[dict[str, Any]]" = traitlets.List().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(bokehjs=_bokehjs(), documents=documents())
        self._lock = threading.Lock()
        self._waiting: list[Frame] | None = None
        self._answer_due = 0.0
        self.on_msg(self._on_drawn)

    def draw(self, frames: list[Frame], urgent: bool = True) -> None:
        """Unless it is urgent, it waits until the browser has drawn the last, and a newer one replaces it."""
        with self._lock:
            self._waiting = frames
            if urgent or time.monotonic() > self._answer_due:
                self._send_waiting()

    def _on_drawn(self, *message: object) -> None:
        with self._lock:
            self._answer_due = 0.0
            self._send_waiting()

    def _send_waiting(self) -> None:
        if self._waiting is not None:
            self.frames = [_encode(vars(frame)) for frame in self._waiting]
            self._waiting, self._answer_due = None, time.monotonic() + _PATIENCE_SECONDS

    def save(self, filename: str, contents: bytes) -> None:
        """As a download in the browser."""
        self.send({"filename": filename}, [contents])
