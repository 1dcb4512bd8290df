"""The widget that carries frames to BokehJS in the browser. Its other half is board.js."""

import functools
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anywidget
import bokeh
import numpy as np
import traitlets
from bokeh.util.paths import static_path

from stencil_nb.widgets.plots import Frame, documents

_HERE = Path(__file__).parent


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

    _esm = (_HERE / "board.js").read_text(encoding="utf-8")
    _css = (_HERE / "panel.css").read_text(encoding="utf-8")

    bokehjs = traitlets.Dict().tag(sync=True)
    documents = traitlets.Dict().tag(sync=True)
    frames: traitlets.List[dict[str, Any]] = traitlets.List().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(bokehjs=_bokehjs(), documents=documents())

    def draw(self, frames: list[Frame]) -> None:
        self.frames = [_encode(asdict(frame)) for frame in frames]
