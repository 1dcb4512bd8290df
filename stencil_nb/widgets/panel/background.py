"""The panel of `--panel`: buttons and sliders for a run in the background.

The `on_` methods are called on the run's thread. They touch no widget, and post to the mailbox instead.
"""

import dataclasses
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from stencil_nb.runtime.background.player import FRAME_SECONDS, Player
from stencil_nb.runtime.background.slider_values import Range
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import PrivateCopy
from stencil_nb.widgets.drawing.colours import Painter
from stencil_nb.widgets.drawing.saved_output import SavedOutput, last_picture
from stencil_nb.widgets.panel.live import frame_interval, outcome
from stencil_nb.widgets.panel.mailbox import Mailbox
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.panel.slider import Slider
from stencil_nb.widgets.progress import progress_html

_FRAMES = 150
"""Unless the user chooses a speed, a loop of known length lasts at least this many."""
_FIRST_FRAME_SECONDS = 2.0
"""The cell waits so long for it, since the browser gets no answer while later cells run."""
_SAVING_SECONDS = 5.0
"""Between two pictures for the saved notebook, while the run plays."""


def _speeds(steps_per_frame: int | None) -> list[tuple[str, int | None]]:
    counts = sorted({1, 10, 100, 1000, steps_per_frame or 1})
    return [("auto", 0), *((f"{count:,} a frame", count) for count in counts), ("full", None)]


class BackgroundRun:
    def __init__(
        self,
        panel: Panel,
        painter: Painter,
        cell: tuple[str, str, int],
        state: PrivateCopy,
        options: Options,
        ranges: Mapping[str, Range],
        steps_per_frame: int | None,
    ) -> None:
        """`cell` is its text, its file name and its `__future__` flags."""
        assert panel.viewer is not None
        self._panel, self._viewer, self._recording = panel, panel.viewer, panel.viewer.recording
        self._painter, self._namespace = painter, state.namespace
        self.interval = FRAME_SECONDS
        self.player = player = Player(*cell, state, options, self)
        self.mailbox = Mailbox(lambda: player.is_at_rest, self._show_error)
        self.play = self._button("Play", "play", self._on_play)
        self.step = self._button("Step", "step-forward", player.step)
        self.reset = self._button("Reset", "undo", self._on_reset)
        self.write = self._button("Write back", "sign-out", lambda: player.between_steps(self._write_back))
        self.write.tooltip = "Give the notebook's variables this state"
        self.speed = ipywidgets.Dropdown(
            description="Steps", options=_speeds(steps_per_frame), value=steps_per_frame or 0
        )
        self.speed.add_class("stencil-speed")
        self.sliders = [
            Slider(name, ends, cell[0], self._between_steps, self.mailbox) for name, ends in ranges.items()
        ]
        self._total: int | None = None
        self._is_starting, self._has_ended = True, False
        self._status = panel.status.value
        self._saving_due = 0.0
        self.speed.observe(lambda change: self._set_speed(), "value")
        self._viewer.when_still = self._when_still
        self._viewer.on_restyled = lambda: self._between_steps(lambda progress: self._save_picture())
        buttons = [self.play.add_class("stencil-play"), self.step, self.reset, self.write, self.speed]
        panel.attach_run(buttons, self.sliders, self.mailbox, self._on_options, player.close)

    def start(self) -> None:
        """Display the panel, and run as far as the first step."""
        self._saved = SavedOutput(self._panel, has_a_report=True)
        self.player.start(_FIRST_FRAME_SECONDS)
        self.mailbox.deliver()

    def _button(self, text: str, icon: str, action: Callable[[], None]) -> ipywidgets.Button:
        def on_click(button: object) -> None:
            action()
            self.mailbox.expect()

        button = ipywidgets.Button(description=text, icon=icon)
        button.on_click(on_click)
        return button

    def _between_steps(self, action: Callable[[Progress | None], None]) -> None:
        self.player.between_steps(action)
        self.mailbox.expect()

    def _when_still(self, action: Callable[[], None]) -> None:
        def act(progress: Progress | None) -> None:
            action()
            self.mailbox.post("run", self._show)
            self._save_picture()

        self._between_steps(act)

    def _on_play(self) -> None:
        (self.player.pause if self.player.is_playing else self.player.play)()
        self._show_buttons()

    def _on_reset(self) -> None:
        self._is_starting = True
        self.player.reset()

    def _on_options(self, **changes: Any) -> None:
        self.player.options = dataclasses.replace(self.player.options, **changes)
        self._between_steps(lambda progress: None)

    def _set_speed(self) -> None:
        automatic = max(self._total // _FRAMES, 1) if self._total else None
        self.player.steps_per_frame = automatic if self.speed.value == 0 else self.speed.value

    def _show_buttons(self) -> None:
        self.play.description, self.play.icon = (
            ("Pause", "pause") if self.player.is_playing else ("Play", "play")
        )
        self.play.disabled = self.step.disabled = self._has_ended

    def _show(self) -> None:
        status = self._status  # Read first, so that the picture is no older than it says.
        self._show_buttons()
        self._panel.show_run(status)

    def _show_code(self, report: Report) -> None:
        self._panel.is_before_a_step = not (report.steps or self._has_ended)
        self._panel.update_code(report)

    def _show_error(self, error: BaseException) -> None:
        self._viewer.error = _described(error, self.player.filename)
        self._viewer.show_warnings()

    def _write_back(self, progress: Progress | None) -> None:
        self.player.state.write_back()
        where = f"step {progress.report.steps:,}" if progress else "the final state"
        note = f"The notebook's variables now hold the run's changes up to {where}."
        if progress and progress.in_a_function:
            note += " A function's own variables stay inside it until it returns."
        if self.player.state.has_mapped_arrays:
            note += " Reset undoes nothing in a mapped file."
        self.mailbox.post("note", lambda: setattr(self._panel.note, "value", note))

    def _post(self, report: Report, status: str) -> None:
        self._status = status
        self.mailbox.post("code", lambda: self._show_code(report))
        self.mailbox.post("run", self._show)

    def _save_picture(self) -> None:
        if self._recording.history.moments:
            warnings = list(filter(None, [self._viewer.error, *self._recording.all_warnings]))
            picture = last_picture(self._recording, self._painter, warnings)
            self.mailbox.post("picture", lambda: self._saved.show_picture(picture))

    def _save(self, report: Report) -> None:
        self._save_picture()
        has_run = report.steps or self._has_ended
        words = {"text/html": report._repr_html_(), "text/plain": repr(report)} if has_run else None
        self.mailbox.post("report", lambda: self._saved.show_report(words))
        self._saving_due = time.monotonic() + _SAVING_SECONDS

    def on_start(self) -> None:
        for slider in self.sliders:
            slider.start(self._namespace)

    def on_progress(self, progress: Progress) -> None:
        if progress.step == 0:
            if self._is_starting:
                self._is_starting = self._has_ended = False
                self._viewer.error = ""
                self._recording.clear()
                self._painter.forget()
            self._total = progress.total
            self._set_speed()
        for slider in self.sliders:
            slider.follow(progress)
        start = time.perf_counter()
        if self._recording.during_run(progress, self._namespace):
            self.player.pause()
        self.interval = max(frame_interval(progress.report, time.perf_counter() - start) / 2, FRAME_SECONDS)
        self._post(progress.report, progress_html(progress))
        if self.player.is_playing and time.monotonic() > self._saving_due:
            self._save(progress.report)

    def on_error(self, error: BaseException) -> None:
        self.mailbox.post("error", lambda: self._show_error(error))

    def on_stop(self, report: Report, has_ended: bool, error: BaseException | None) -> None:
        self._has_ended = has_ended
        if has_ended:
            self._recording.after_run(report, self._namespace)
            self._viewer.error = _described(error, self.player.filename) if error else self._viewer.error
        self._save(report)
        self._post(report, outcome(report, error) if has_ended else f"Paused at step {report.steps:,}")


def _described(error: BaseException, filename: str) -> str:
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == filename]
    return f"{type(error).__name__}{f' on line {lines[-1]}' if lines else ''}: {error}"
