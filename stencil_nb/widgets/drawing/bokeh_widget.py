"""The widget that carries frames to BokehJS in the browser. Its other half is bokeh_widget.js."""

import functools
from pathlib import Path
from typing import Any

import anywidget
import bokeh
import numpy as np
import traitlets
from bokeh.util.paths import static_path

from stencil_nb.widgets.drawing.plots import Frame, documents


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
    """The fields, and last the throughput. The newest frames are widget state, which survives a reload."""

    _esm = "".join(
        Path(__file__).with_name(name).read_text("utf-8") for name in ("layout.js", "bokeh_widget.js")
    )

    bokehjs = traitlets.Dict().tag(sync=True)
    documents = traitlets.Dict().tag(sync=True)
    stretches = traitlets.Bool().tag(sync=True)
    """Whether images give up their proportions to fill the width."""
    frames: "traitlets.List[dict[str, Any]]" = traitlets.List().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(bokehjs=_bokehjs(), documents=documents())

    def draw(self, frames: list[Frame]) -> None:
        self.frames = [_encode(vars(frame)) for frame in frames]

    def save(self, filename: str, contents: bytes) -> None:
        """As a download in the browser."""
        self.send({"filename": filename}, [contents])
