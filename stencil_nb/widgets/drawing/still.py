"""A picture for those who read a saved or exported notebook, where no widget shows."""

import base64
from typing import Any

from IPython.display import DisplayHandle


class Still:
    """panel.css hides the picture while its panel is there."""

    def __init__(self) -> None:
        self._handle = DisplayHandle()
        self._handle.display({"text/plain": ""}, raw=True)

    def show(self, png: bytes, report: Any = None) -> None:
        """With a report, where the cell displays none of its own."""
        data = base64.b64encode(png).decode()
        picture = f'<img alt="The last frame" src="data:image/png;base64,{data}">' if png else ""
        markup = f'<div class="stencil-still">{picture}{report._repr_html_() if report else ""}</div>'
        bundle = {"text/html": markup, "text/plain": repr(report) if report else ""}
        self._handle.update(bundle | ({"image/png": data} if png else {}), raw=True)
