"""The panel of `--panel`: buttons and sliders for a run in the background."""

import dataclasses
import html
import math
import numbers
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from stencil_nb.runtime.background import sliders
from stencil_nb.runtime.background.player import FRAME_SECONDS, Player
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import PrivateCopy
from stencil_nb.widgets.drawing.still import Still
from stencil_nb.widgets.panel.live import Feed
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.progress import progress_html

_FRAMES = 150
"""Unless the user chooses a speed, a loop of known length lasts at least this many."""


def _speeds(steps_per_frame: int | None) -> list[tuple[str, int | None]]:
    counts = sorted({1, 10, 100, 1000, steps_per_frame or 1})
    return [("auto", 0), *((f"{count:,} a frame", count) for count in counts), ("full", None)]


class Slider(ipywidgets.HBox):
    """It learns its variable's value and type when a loop starts."""

    def __init__(self, name: str, low: float, high: float, player: Player) -> None:
        self._name, self._player = name, player
        self.control = ipywidgets.FloatSlider(
            description=name,
            min=low,
            max=high,
            step=10.0 ** math.floor(math.log10((high - low) / 100)),
            readout_format=".3g",
            disabled=True,
        )
        self.refusal = ipywidgets.HTML().add_class("stencil-refusal")
        self._has_whole_bounds = isinstance(low, int) and isinstance(high, int)
        self._kind: Any = float
        self._is_moved = self._is_following = False
        super().__init__([self.control, self.refusal])
        self.control.observe(self._on_moved, "value")

    def attach(self, progress: Progress) -> None:
        reason = sliders.obstacle(self._name, progress)
        self.refusal.value = html.escape(reason and f"No slider for {self._name}: {reason}.")
        self.control.disabled = bool(reason)
        if reason:
            return
        value = progress.lookup(self._name)
        is_whole = isinstance(value, numbers.Integral)
        self._kind = float if is_whole and not self._has_whole_bounds else type(value)
        if not self._is_moved:
            self._is_following = True
            self.control.min, self.control.max = min(self.control.min, value), max(self.control.max, value)
            if is_whole and self._kind is not float:
                self.control.step = 1
            self.control.value = value
            self._is_following = False
        if self._is_moved:
            self._apply(progress)
        else:
            progress.assign(self._name, self._kind(value))

    def _on_moved(self, change: Any) -> None:
        # The browser moves a value that lies between two steps to the nearer.
        if not self._is_following and abs(change.new - change.old) > 0.51 * self.control.step:
            self._is_moved = True
            self._player.between_steps(self._apply)

    def _apply(self, progress: Progress | None) -> None:
        if progress and not self.control.disabled:
            progress.assign(self._name, self._kind(self.control.value))


class BackgroundRun(Feed):
    def __init__(
        self,
        panel: Panel,
        cell: tuple[str, str, int],
        state: PrivateCopy,
        options: Options,
        ranges: Mapping[str, tuple[float, float]],
        steps_per_frame: int | None,
    ) -> None:
        """`cell` is its text, its file name and its `__future__` flags."""
        super().__init__(panel, state.namespace)
        self.player = player = Player(*cell, state, options, self)
        self.play = self._button("Play", "play", self._on_play)
        self.step = self._button("Step", "step-forward", player.step)
        self.reset = self._button("Reset", "undo", self._on_reset)
        self.write = self._button("Write back", "sign-out", lambda: player.between_steps(self._write_back))
        self.write.tooltip = "Give the notebook's variables this state"
        self.speed = ipywidgets.Dropdown(
            description="Steps", options=_speeds(steps_per_frame), value=steps_per_frame or 0
        )
        self.speed.add_class("stencil-speed")
        self.sliders = [Slider(name, bounds[0], bounds[1], player) for name, bounds in ranges.items()]
        self.still: Still | None = None
        self._total: int | None = None
        self._is_starting = True
        self.speed.observe(lambda change: self._set_speed(), "value")
        self._viewer.board.answers = True
        self._viewer.when_still = lambda action: player.between_steps(lambda progress: action())
        buttons = [self.play, self.step, self.reset, self.write, self.speed]
        panel.attach_run(buttons, self.sliders, self._on_options, player.close)
        panel.status.value = "Starting…"

    @staticmethod
    def _button(text: str, icon: str, action: Callable[[], None]) -> ipywidgets.Button:
        button = ipywidgets.Button(description=text, icon=icon)
        button.on_click(lambda _: action())
        return button

    def _show_playing(self, is_playing: bool) -> None:
        self.play.description, self.play.icon = ("Pause", "pause") if is_playing else ("Play", "play")

    def _on_play(self) -> None:
        (self.player.pause if self.player.is_playing else self.player.play)()
        self._show_playing(self.player.is_playing)

    def _on_reset(self) -> None:
        self._is_starting = True
        self.player.reset()

    def _on_options(self, **changes: Any) -> None:
        self.player.options = dataclasses.replace(self.player.options, **changes)
        self.player.between_steps(lambda progress: None)

    def _set_speed(self) -> None:
        automatic = max(self._total // _FRAMES, 1) if self._total else None
        self.player.steps_per_frame = automatic if self.speed.value == 0 else self.speed.value

    def _write_back(self, progress: Progress | None) -> None:
        self.player.state.write_back()
        where = f"step {progress.report.steps:,}" if progress else "the final state"
        note = f"The notebook's variables now hold the run's changes up to {where}."
        if progress and progress.in_a_function:
            note += " A function's own variables stay inside it until it returns."
        if self.player.state.has_mapped_arrays:
            note += " Reset undoes nothing in a mapped file."
        self._panel.note.value = note

    def on_progress(self, progress: Progress) -> None:
        if progress.step == 0:
            if self._is_starting:
                self._is_starting = self.play.disabled = self.step.disabled = False
                self._viewer.clear()
            for slider in self.sliders:
                slider.attach(progress)
            self._total = progress.total
            self._set_speed()
        if self.sample(progress):
            self.player.pause()
        self.interval = max(self.interval / 2, FRAME_SECONDS)
        self.show_code(progress.report)
        self._viewer.draw(urgent=False)
        self._panel.status.value = progress_html(progress)

    def on_error(self, error: BaseException) -> None:
        self._viewer.warning.value = html.escape(_described(error, self.player.filename))

    def on_stop(self, report: Report, has_ended: bool, error: BaseException | None) -> None:
        self._show_playing(False)
        self.play.disabled = self.step.disabled = has_ended
        if has_ended:
            self.finish(report, error)
            if error:
                self.on_error(error)
        else:
            self._viewer.draw()
            self._panel.status.value = f"Paused at step {report.steps:,}"
        if self.still:
            self.still.show(self._viewer.as_png(), report)


def _described(error: BaseException, filename: str) -> str:
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == filename]
    return f"{type(error).__name__}{f' on line {lines[-1]}' if lines else ''}: {error}"
