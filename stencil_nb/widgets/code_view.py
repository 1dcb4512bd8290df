"""The panel's scrolling view of generated code. Its other half is code_view.js."""

import itertools
from pathlib import Path

import anywidget
import traitlets

from stencil_nb.widgets.listing import Listing


class CodeView(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    html = traitlets.Unicode().tag(sync=True)
    top_line = traitlets.Int().tag(sync=True)

    def show(self, listing: Listing) -> None:
        """Open at the first quotation of the user's source, since the arithmetic follows it."""
        is_comment = [line.lstrip().startswith(("#", "//")) for line in listing.code.splitlines()]
        comment_ends = (n for n, pair in enumerate(itertools.pairwise(is_comment)) if pair == (True, False))
        with self.hold_sync():
            self.top_line = next(comment_ends, 0)
            self.html = listing._repr_html_()
