"""The plots, with the controls that choose what they show: a moment, a slice and a colour range."""

import html
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets

from stencil_nb.runtime.session.report import Report
from stencil_nb.widgets.drawing import png_gif
from stencil_nb.widgets.drawing.bokeh_widget import Board
from stencil_nb.widgets.drawing.colours import Scale
from stencil_nb.widgets.drawing.plots import Frame, field_frame, throughput_frame
from stencil_nb.widgets.sampling.fields import Cut
from stencil_nb.widgets.sampling.history import MAX_FRAMES, History, Moment
from stencil_nb.widgets.sampling.throughput import ThroughputHistory
from stencil_nb.widgets.sampling.watch import Watch


def _row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children).add_class("stencil-row")


class Viewer(ipywidgets.VBox):
    def __init__(self, watches: Sequence[Watch]) -> None:
        self.watches = watches
        self.when_still: Callable[[Callable[[], None]], None] = lambda action: action()
        """Does something at a time when the fields can be read."""
        self._lock = threading.RLock()
        self._is_updating = False
        self.board = Board()
        self.warning = ipywidgets.HTML().add_class("stencil-warning")
        self.scrubber = ipywidgets.IntSlider(
            MAX_FRAMES, max=MAX_FRAMES, readout=False, description="History"
        ).add_class("stencil-scrubber")
        self.moment = ipywidgets.Label()
        # It starts where the scrubber does, because the browser copies its value there when it links them.
        self._replay = replay = ipywidgets.Play(
            value=MAX_FRAMES, max=MAX_FRAMES, interval=100, show_repeat=False
        ).add_class("stencil-replay")
        replay.tooltip = "Replay"  # ipywidgets 7 takes no such keyword.
        self.fixed = ipywidgets.Checkbox(description="Fix range", indent=False)
        self.gif = ipywidgets.Button(description="GIF", icon="download", tooltip="Save the history as a GIF")
        self.axis = ipywidgets.Dropdown(description="Axis", options=[0, 1, 2]).add_class("stencil-axis")
        self.slice = ipywidgets.IntSlider(description="Slice").add_class("stencil-slice")
        self._cutting = _row(self.axis, self.slice)
        self._cutting.layout.display = "none"
        self.links = [ipywidgets.jsdlink((replay, "value"), (self.scrubber, "value"))]
        replay.observe(self._on_replay, ["playing", "_playing"])  # The second is its name in ipywidgets 7.
        controls = _row(replay, self.scrubber, self.moment, self._cutting, self.fixed, self.gif)
        super().__init__([self.warning, self.board, controls])
        self.clear()
        self.scrubber.observe(self._on_scrubbed, "value")
        self.fixed.observe(self._on_fixed, "value")
        self.axis.observe(self._on_cut, "value")
        self.slice.observe(self._on_cut, "value")
        self.gif.on_click(lambda _: self.board.save("stencil.gif", self.as_gif()))

    def clear(self) -> None:
        self.history, self.throughput = History(), ThroughputHistory()
        self._fixed: list[Scale | None] = [None] * len(self.watches)
        self._signed = [False] * len(self.watches)
        self._finite_at: list[int | None] = [None] * len(self.watches)
        self._plot = Frame("")
        self.warning.value = ""

    def record(self, report: Report) -> bool:
        """Keep the watches' samples, without drawing. Returns whether a field has just turned NaN."""
        with self._lock:
            self.throughput.record(report)
            self._plot = throughput_frame(self.throughput)
            self._keep_samples(report.steps)
            return sum(self._has_blown_up(number, report.steps) for number in range(len(self.watches))) > 0

    def _keep_samples(self, step: int) -> None:
        self.history.record(Moment(step, [watch.latest for watch in self.watches]))

    def _has_blown_up(self, number: int, step: int) -> bool:
        sample, last = self.watches[number].latest, self._finite_at[number]
        if isinstance(sample, str):
            return False
        self._finite_at[number] = step if sample.is_finite else None
        if sample.is_finite or last is None:
            return False
        when = f"at step {step:,}" if step <= last + 1 else f"between steps {last:,} and {step:,}"
        self.warning.value = html.escape(
            f"{self.watches[number].text} turned NaN or infinite {when}. An explicit scheme does that "
            "when its time step is past the stability limit: try a smaller one."
        )
        return True

    def draw(self, urgent: bool = True) -> None:
        """Show the newest moment."""
        with self._lock:
            self._is_updating = True
            self.scrubber.value = MAX_FRAMES
            self._offer_cuts()
            self._is_updating = False
            self._show(urgent)

    def _solid(self) -> tuple[int, ...] | None:
        """The shape of the first field that has to be cut."""
        shapes = (tuple(length for length in watch.shape if length > 1) for watch in self.watches)
        return next((shape[-3:] for shape in shapes if len(shape) > 2), None)

    def _offer_cuts(self) -> None:
        if shape := self._solid():
            cut, self._cutting.layout.display = self.watches[0].cut, None
            self.slice.max = shape[cut.axis] - 1
            self.slice.value = shape[cut.axis] // 2 if cut.index is None else cut.index

    def _scales(self, moment: Moment) -> list[Scale | None]:
        scales: list[Scale | None] = []
        for number, sample in enumerate(moment.samples):
            fixed, is_signed = self._fixed[number], self._signed[number]
            scale = None if isinstance(sample, str) else fixed or Scale.of(sample, is_signed)
            self._signed[number] |= bool(scale and scale.is_signed)
            self._fixed[number] = scale if self.fixed.value else None
            scales.append(scale)
        return scales

    def _show(self, urgent: bool = True) -> None:
        if moments := self.history.moments:
            moment = moments[round(self.scrubber.value / MAX_FRAMES * (len(moments) - 1))]
            self.moment.value = f"step {moment.step:,}"
            pairs = zip(moment.samples, self._scales(moment), strict=True)
            self.board.draw([*(field_frame(*pair) for pair in pairs), self._plot], urgent)

    def _on_scrubbed(self, change: Any) -> None:
        with self._lock:
            if not self._is_updating:
                self._show()

    def _on_replay(self, change: Any) -> None:
        """Go on from the scrubber, a frame at a time, or from the start if that is at the end."""
        replay = self._replay
        if change.new:
            replay.step = max(MAX_FRAMES // len(self.history.moments), 1)
            place = self.scrubber.value
            replay.value = place if place + replay.step <= MAX_FRAMES else 0
        elif replay.value + replay.step > MAX_FRAMES:
            # The browser stops where a whole stride no longer fits, which can be a frame early.
            replay.value = MAX_FRAMES

    def _on_fixed(self, change: Any) -> None:
        with self._lock:
            self._fixed = [None] * len(self.watches)
            self._show()

    def _on_cut(self, change: Any) -> None:
        with self._lock:
            if self._is_updating:
                return
        for watch in self.watches:
            watch.cut = Cut(self.axis.value, self.slice.value if change.owner is self.slice else None)
        self.when_still(self._cut_again)

    def _cut_again(self) -> None:
        for watch in self.watches:
            watch.again()
        with self._lock:
            self._keep_samples(self.history.moments[-1].step)
            self.draw()

    def as_gif(self) -> bytes:
        with self._lock:
            scenes = [(moment, self._scales(moment)) for moment in self.history.moments]
        return png_gif.encoded(scenes, "gif")

    def as_png(self) -> bytes:
        with self._lock:
            scenes = [(moment, self._scales(moment)) for moment in self.history.moments[-1:]]
            return png_gif.encoded(scenes, "png")
