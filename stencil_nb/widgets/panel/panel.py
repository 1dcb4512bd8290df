"""The panel: the settings of a run, its plots, and its code."""

import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets

from stencil_nb.runtime.session.listings import every_listing, title
from stencil_nb.runtime.session.report import Report, record_of
from stencil_nb.runtime.session.targets import Options, resolve, targets
from stencil_nb.system.machine import usable_cores
from stencil_nb.widgets.listing import Listing
from stencil_nb.widgets.panel.code_view import CodeView
from stencil_nb.widgets.panel.viewer import Viewer, row


class _FullScreen(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("full_screen.js").read_text(encoding="utf-8")


class Panel(ipywidgets.VBox):
    children: Sequence[ipywidgets.Widget]

    def __init__(
        self, options: Options, cell: str, viewer: Viewer | None, set_default: Callable[..., None]
    ) -> None:
        """Without a `viewer` it has no plots. `set_default` takes a setting by its keyword."""
        self._cell, self._apply, self._controls_a_run = cell, set_default, False
        self._on_close: Callable[[], None] | None = None
        self._targets = {known.name: known for known in targets()}
        self._report: Report | None = None
        self._code_shown: object = None
        self.is_before_a_step = False
        """A run in the background has yet to take its first, which is when its loop is compiled."""

        choices = [
            (name if t.available else f"{name} (missing: {t.reason})", name)
            for name, t in self._targets.items()
        ]
        choices += [(options.target, options.target)] * (options.target not in self._targets)
        self.target = ipywidgets.Dropdown(description="Target", options=choices, value=options.target)
        counts = sorted({*range(1, usable_cores() + 1), options.threads or 1})
        threads = [("all", None), *((str(count), count) for count in counts)]
        self.threads = ipywidgets.Dropdown(description="Threads", options=threads)
        self.threads.add_class("stencil-threads")
        self.threads.index = [count for _, count in threads].index(options.threads)
        self.fast_math = ipywidgets.Checkbox(options.fast_math, description="Fast math", indent=False)
        self.schedule = ipywidgets.Text(
            options.schedule,
            description="Schedule",
            placeholder="auto, or as in depth=1",
            continuous_update=False,
        ).add_class("stencil-schedule")
        self.stage = ipywidgets.Dropdown(description="Code", options=_stages(options.target))
        self.stage.add_class("stencil-stage")
        self.note = ipywidgets.HTML().add_class("stencil-note")
        self.status = ipywidgets.HTML("Starting…" if viewer else "").add_class("stencil-status")
        self.viewer = viewer
        self.code = CodeView().add_class("stencil-code")
        corner = [self.status, *([_FullScreen().add_class("stencil-full-screen")] if viewer else [])]
        self._header = row(self.target.add_class("stencil-target"), self.threads, *corner)
        self._footer = row(self.stage).add_class("stencil-footer")
        parts = [self._header.add_class("stencil-header"), self.note, viewer, self._footer, self.code]
        super().__init__([part for part in parts if part])
        self.add_class("stencil-panel")
        self.target.observe(self._on_target_chosen, "value")
        self.stage.observe(self._on_stage_chosen, "value")
        self.threads.observe(lambda change: self._set("threads", change.new, self.threads.label), "value")
        self.fast_math.observe(lambda change: self._apply(fast_math=change.new), "value")
        self.schedule.observe(self._on_schedule_typed, "value")

    def attach_run(
        self,
        buttons: Sequence[ipywidgets.Widget],
        sliders: Sequence[ipywidgets.Widget],
        mailbox: ipywidgets.Widget,
        apply: Callable[..., None],
        on_close: Callable[[], None],
    ) -> None:
        """Give the settings to a run in the background, and no longer to the notebook's defaults."""
        self._apply, self._on_close, self._controls_a_run = apply, on_close, True
        target, threads, *corner = self._header.children
        self._header.children = [*buttons, target, *corner]
        self._footer.children = [self.stage, threads, self.fast_math, self.schedule]
        steering = [row(*sliders).add_class("stencil-sliders")] if sliders else []
        self.children = [self._header, *steering, *self.children[1:], mailbox.add_class("stencil-mailbox")]

    def show_run(self, status: str) -> None:
        """Draw the newest frame. `status` is HTML."""
        assert self.viewer is not None
        self.viewer.draw()
        self.status.value = status

    def update_code(self, report: Report) -> None:
        """Of a run that is going on. Listing takes long, so it is done only after a change."""
        state = (
            id(report),
            report.target,
            self.is_before_a_step,
            [kernel.schedule for kernel in report.kernels],
            len(report.fallbacks + report.blas_calls),
            len(record_of(report).listers),
        )
        if state != self._code_shown:
            self._code_shown = state
            self.show_code(report)

    def show_code(self, report: Report, cell: str | None = None) -> None:
        """Show this report's code for the chosen stage, now and whenever the choice changes."""
        self._report, self._cell = report, cell or self._cell
        if self.is_before_a_step and not record_of(report).listers:
            listing = Listing("# The code appears after the first step.")
        else:
            listing = Listing.of(report, self.stage.value)
        self.code.show(listing, self._cell, report)

    def _on_stage_chosen(self, change: object) -> None:
        if self._report is not None and self.stage.value:
            self.show_code(self._report)

    def _on_schedule_typed(self, change: object) -> None:
        try:
            self._apply(schedule=self.schedule.value)
            self.note.value = ""
        except ValueError as reason:
            self.note.value = html.escape(f"The run keeps its schedule: {reason}")

    def _set(self, name: str, value: Any, label: str) -> None:
        self._apply(**{name: value})
        note = f"{label} {'threads ' * (name == 'threads')}is now the default for the next run of any cell."
        self.note.value = "" if self._controls_a_run else html.escape(note)

    def _on_target_chosen(self, change: object) -> None:
        name = self.target.value
        if name in self._targets and not self._targets[name].available:
            kept = "the run stays where it is" if self._controls_a_run else "the default is unchanged"
            self.note.value = html.escape(f"{name} is missing, so {kept}: {self._targets[name].reason}.")
        else:
            self._set("target", resolve(name) if self._controls_a_run else name, name)
        self.stage.options = _stages(name)
        self.stage.index = 0

    def __repr__(self) -> str:
        if self.viewer:
            return "A still from an interactive panel, which plays in a running notebook."
        return "A panel of settings, which shows only in a running notebook."

    def close(self) -> None:
        """Close the parts as well: ipywidgets keeps each widget alive until it is closed."""
        if self.comm is not None:
            if self._on_close:
                self._on_close()
            detached = self.fast_math, self.schedule
            parts = [*_parts(self), *(part for each in detached for part in (each, *_parts(each)))]
            super().close()
            for part in parts:
                part.close()


def _stages(target: str) -> list[tuple[str, str]]:
    return [(title(name), name) for name in every_listing(target)]


def _parts(widget: ipywidgets.Widget) -> list[ipywidgets.Widget]:
    own = [
        *getattr(widget, "links", ()),
        *(getattr(widget, name) for name in ("layout", "style") if hasattr(widget, name)),
    ]
    return own + [part for child in getattr(widget, "children", ()) for part in (child, *_parts(child))]
