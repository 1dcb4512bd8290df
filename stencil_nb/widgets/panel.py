"""The panel of `--live`: a target, the plots, and the generated code."""

import html
from collections.abc import Callable

import ipywidgets

from stencil_nb.runtime.listings import every_listing, title
from stencil_nb.runtime.report import Report
from stencil_nb.runtime.targets import targets
from stencil_nb.widgets.board import Board
from stencil_nb.widgets.code_view import CodeView
from stencil_nb.widgets.listing import Listing


class Panel(ipywidgets.VBox):
    def __init__(self, target: str, set_default_target: Callable[[str], None]) -> None:
        self._set_default_target = set_default_target
        self._targets = {known.name: known for known in targets()}
        self._report: Report | None = None

        choices = [
            (name if known.available else f"{name} (missing: {known.reason})", name)
            for name, known in self._targets.items()
        ]
        self.target = ipywidgets.Dropdown(description="Target", options=choices, value=target)
        self.stage = ipywidgets.Dropdown(description="Code", options=_stages(target))
        self.note = ipywidgets.HTML().add_class("stencil-note")
        self.status = ipywidgets.HTML().add_class("stencil-status")
        self.board = Board()
        self.code = CodeView().add_class("stencil-code")
        header = ipywidgets.HBox([self.target, self.stage, self.note, self.status]).add_class(
            "stencil-header"
        )
        super().__init__([header, self.board, self.code])
        self.add_class("stencil-panel")
        self.target.observe(self._on_target_chosen, "value")
        self.stage.observe(self._on_stage_chosen, "value")

    def show_code(self, report: Report) -> None:
        """Show this report's code for the chosen target, now and whenever the choice changes."""
        self._report = report
        self.code.show(Listing.of(report, self.stage.value))

    def _on_stage_chosen(self, change: object) -> None:
        if self._report is not None and self.stage.value:
            self.show_code(self._report)

    def _on_target_chosen(self, change: object) -> None:
        chosen = self._targets[self.target.value]
        if chosen.available:
            self._set_default_target(chosen.name)
            note = f"{chosen.name} is now the default for the next run of any cell without -t."
        else:
            note = f"{chosen.name} is missing, so the default is unchanged."
        self.note.value = html.escape(note)
        self.stage.options = _stages(chosen.name)
        self.stage.index = 0

    def __repr__(self) -> str:
        return "The live panel shows while the notebook is running. Run the cell to see it."

    def close(self) -> None:
        """Close the parts as well: ipywidgets keeps each widget alive until it is closed."""
        if self.comm is not None:
            parts = _parts(self)
            super().close()
            for part in parts:
                part.close()


def _stages(target: str) -> list[tuple[str, str]]:
    return [(title(name), name) for name in every_listing(target)]


def _parts(widget: ipywidgets.Widget) -> list[ipywidgets.Widget]:
    own = [getattr(widget, name) for name in ("layout", "style") if hasattr(widget, name)]
    return own + [part for child in getattr(widget, "children", ()) for part in (child, *_parts(child))]
