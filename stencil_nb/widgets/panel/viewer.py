"""The plots, with the controls that choose what they show: a moment, a slice and colours."""

import html
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets

from stencil_nb.widgets.drawing import stills
from stencil_nb.widgets.drawing.bokeh_widget import Board
from stencil_nb.widgets.drawing.colours import Painter
from stencil_nb.widgets.drawing.plots import field_frame, throughput_frame
from stencil_nb.widgets.sampling.fields import Cut, Image
from stencil_nb.widgets.sampling.history import MAX_FRAMES
from stencil_nb.widgets.sampling.recording import Recording
from stencil_nb.widgets.view import COLOUR_MAPS


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children).add_class("stencil-row")


def _show_if(is_shown: bool, *widgets: ipywidgets.Widget) -> None:
    for widget in widgets:
        widget.layout.display = None if is_shown else "none"


class Viewer(ipywidgets.VBox):
    def __init__(self, recording: Recording, painter: Painter) -> None:
        self.recording, self._painter = recording, painter
        self.when_still: Callable[[Callable[[], None]], None] = self._at_once
        """Does something at a time when the fields can be read, and then draws."""
        self.on_restyled: Callable[[], None] = lambda: None
        """The newest frame now looks different, and so should the picture for a saved notebook."""
        self.error = ""
        self._lock = threading.RLock()
        self._is_updating = False
        self._cut = Cut()
        self.board = Board()
        self.warning = ipywidgets.HTML().add_class("stencil-warning")
        self.scrubber = ipywidgets.IntSlider(MAX_FRAMES, max=MAX_FRAMES, readout=False, description="History")
        self.moment = ipywidgets.Label().add_class("stencil-moment")
        # It starts where the scrubber does, because the browser copies its value there when it links them.
        self._replay = replay = ipywidgets.Play(
            value=MAX_FRAMES, max=MAX_FRAMES, interval=100, show_repeat=False
        ).add_class("stencil-replay")
        replay.tooltip = "Replay"  # ipywidgets 7 takes no such keyword.
        given = tuple(painter.colour_maps)
        maps = {", ".join(given): given} | {name: (name,) for name in COLOUR_MAPS}
        self.colours = ipywidgets.Dropdown(description="Colours", options=list(maps.items()), value=given)
        self.fixed = ipywidgets.Checkbox(description="Fix range", indent=False)
        self.stretch = ipywidgets.Checkbox(description="Stretch", indent=False)
        self.gif = ipywidgets.Button(description="GIF", icon="download", tooltip="Save the history as a GIF")
        names = [axis.name for axis in recording.view.axes[-3:]] if len(recording.view.axes) > 2 else "012"
        self.axis = ipywidgets.Dropdown(
            description="Slice", options=[(name, n) for n, name in enumerate(names)]
        )
        self.slice = ipywidgets.IntSlider().add_class("stencil-slice")
        self._cutting = row(self.axis.add_class("stencil-axis"), self.slice)
        _show_if(False, self._cutting)
        self.links = [ipywidgets.jsdlink((replay, "value"), (self.scrubber, "value"))]
        history = row(replay, self.scrubber.add_class("stencil-scrubber"), self.moment).add_class(
            "stencil-history"
        )
        looks = row(self.colours.add_class("stencil-colours"), self.fixed, self.stretch, self.gif)
        super().__init__([row(history, self._cutting, looks), self.warning, self.board])
        self.add_class("stencil-viewer")
        replay.observe(self._on_replay, ["playing", "_playing"])  # The second is its name in ipywidgets 7.
        self.scrubber.observe(self._on_scrubbed, "value")
        self.colours.observe(self._on_colours, "value")
        self.fixed.observe(self._on_fixed, "value")
        self.stretch.observe(lambda change: setattr(self.board, "stretches", change.new), "value")
        self.axis.observe(self._on_cut, "value")
        self.slice.observe(self._on_cut, "value")
        self.gif.on_click(lambda _: self.board.save("stencil.gif", self.as_gif()))

    def _at_once(self, action: Callable[[], None]) -> None:
        action()
        self.draw()
        self.on_restyled()

    def show_warnings(self) -> None:
        self.warning.value = html.escape("\n".join(filter(None, [self.error, *self.recording.warnings])))

    def draw(self) -> None:
        """Show the newest moment."""
        with self._lock:
            self.show_warnings()
            self._is_updating = True
            self.scrubber.value = MAX_FRAMES
            self._offer_controls()
            self._is_updating = False
            self._show()

    def _offer_controls(self) -> None:
        """Those that apply to these fields."""
        fields = self.recording.fields
        _show_if(any(isinstance(field.latest, Image) for field in fields), self.colours, self.stretch)
        shapes = (tuple(length for length in field.shape if length > 1) for field in fields)
        if solid := next((shape[-3:] for shape in shapes if len(shape) > 2), None):
            cut = self._cut
            _show_if(True, self._cutting)
            self.slice.max = solid[cut.axis] - 1
            self.slice.value = solid[cut.axis] // 2 if cut.index is None else cut.index

    def _show(self) -> None:
        if moments := self.recording.history.moments:
            moment = moments[round(self.scrubber.value / MAX_FRAMES * (len(moments) - 1))]
            self.moment.value = f"step {moment.step:,}"
            frames = map(field_frame, self._painter.paint(moment))
            self.board.draw([*frames, throughput_frame(self.recording.throughput)])

    def _on_scrubbed(self, change: Any) -> None:
        with self._lock:
            if not self._is_updating:
                self._show()

    def _on_replay(self, change: Any) -> None:
        """Go on from the scrubber, a frame at a time, or from the start if that is at the end."""
        replay = self._replay
        if change.new:
            replay.step = max(MAX_FRAMES // max(len(self.recording.history.moments), 1), 1)
            place = self.scrubber.value
            replay.value = place if place + replay.step <= MAX_FRAMES else 0
        elif replay.value + replay.step > MAX_FRAMES:
            # The browser stops where a whole stride no longer fits, which can be a frame early.
            replay.value = MAX_FRAMES

    def _on_colours(self, change: Any) -> None:
        with self._lock:
            self._painter.colour_maps = change.new
            self._show()
        self.on_restyled()

    def _on_fixed(self, change: Any) -> None:
        with self._lock:
            self._painter.fix(change.new)
            self._show()

    def _on_cut(self, change: Any) -> None:
        with self._lock:
            if self._is_updating:
                return
            cut = self._cut = Cut(self.axis.value, self.slice.value if change.owner is self.slice else None)
        self.when_still(lambda: self.recording.cut_again(cut))

    def as_gif(self) -> bytes:
        with self._lock:
            frames = [(self._painter.paint(moment), moment.step) for moment in self.recording.history.moments]
        return stills.movie(frames)
