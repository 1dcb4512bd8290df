"""A slider for one of a background run's variables. Its other half is slider.js."""

import bisect
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from stencil_nb.runtime.background.slider_values import Range, parsed, spelled
from stencil_nb.runtime.background.sliders import is_assigned_before, may_be_read_before, obstacle
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.widgets.panel.mailbox import Mailbox

BetweenSteps = Callable[[Callable[[Progress | None], None]], None]


class Slider(anywidget.AnyWidget):
    """It learns its variable's value and type when a loop starts, and sets it only once it is used."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    variable = traitlets.Unicode().tag(sync=True)
    text = traitlets.Unicode().tag(sync=True)
    """The value that the next step will use."""
    stops: "traitlets.List[str]" = traitlets.List().tag(sync=True)
    """The texts that dragging goes through, `text` among them. With none, the slider is disabled."""
    is_logarithmic = traitlets.Bool().tag(sync=True)
    can_be_logarithmic = traitlets.Bool().tag(sync=True)
    refusal = traitlets.Unicode().tag(sync=True)
    note = traitlets.Unicode().tag(sync=True)
    """That the value is only partly in use."""
    answered = traitlets.Unicode().tag(sync=True)
    """The browser's token for the last request that has been dealt with."""

    def __init__(
        self, name: str, ends: Range, cell: str, between_steps: BetweenSteps, mailbox: Mailbox
    ) -> None:
        super().__init__(
            variable=name, is_logarithmic=ends.is_logarithmic, can_be_logarithmic=ends.excludes_zero
        )
        self._ends, self._between_steps, self._mailbox = ends, between_steps, mailbox
        self._obstacle = self._typing_fault = ""
        self._kind: type | None = None
        self._round_values: dict[tuple[Range, type], list[Any]] = {}
        self._first: Any = None
        self._in_use: Any = None
        self._chosen: Any = None
        """The user's last choice, which also holds for later loops and after Reset."""
        self._is_waiting = False
        self._cell = cell
        self._given: Any = None
        """What the cell's first line saw."""
        self._is_given: bool | None = None
        """Whether that value reaches the first loop, or the cell has its own. None until that loop."""
        self._used_earlier: list[Any] = []
        """The values that the lines before this run's loops have seen."""
        self.on_msg(lambda _, request, buffers: self._on_request(request))

    def start(self, namespace: dict[str, Any]) -> None:
        """On the run's thread, before the cell's first line."""
        if self._is_given and self._chosen is not None:
            namespace[self.variable] = self._chosen
        self._given, self._used_earlier = namespace.get(self.variable), []

    def follow(self, progress: Progress) -> None:
        """On the run's thread, at each frame."""
        if progress.step == 0:
            self._obstacle = obstacle(self.variable, progress)
            if not self._obstacle:
                self._meet(progress.lookup(self.variable), progress)
                self._apply(progress)
        if not self._obstacle:
            self._in_use = progress.lookup(self.variable)
        self._mailbox.post(self, self._show)

    def _meet(self, value: Any, progress: Progress) -> None:
        """The variable has this value as a loop starts."""
        if self._is_given is None:
            is_unchanged = type(value) is type(self._given) and value == self._given
            self._is_given = is_unchanged and not is_assigned_before(self.variable, self._cell, progress)
        if value is not self._chosen:
            self._first = value
        self._kind = self._ends.kind_for(value)
        if value not in self._used_earlier and may_be_read_before(self.variable, self._cell, progress):
            self._used_earlier = [*self._used_earlier, value]

    def _apply(self, progress: Progress | None) -> None:
        if progress and not self._obstacle and (chosen := self._chosen) is not None:
            progress.assign(self.variable, chosen)
            self._in_use, self._is_waiting = chosen, self._chosen is not chosen

    def choose(self, text: str) -> None:
        """A value outside the range is as good as any."""
        if self._kind and not self._obstacle:
            try:
                self._chosen = parsed(text, self._kind)
            except ValueError as reason:
                self._typing_fault = f"{self.variable} is unchanged: {reason}."
            else:
                self._typing_fault, self._is_waiting = "", True
                self._between_steps(self._apply)
        self._show()

    def _on_request(self, request: dict[str, Any]) -> None:
        with self.hold_sync():
            if "text" in request:
                self.choose(request["text"])
            else:
                self.is_logarithmic = request["is_logarithmic"] and self.can_be_logarithmic
                self._ends = dataclasses.replace(self._ends, is_logarithmic=self.is_logarithmic)
                self._show()
            self.answered = request["token"]

    def _show(self) -> None:
        value = self._chosen if self._is_waiting else self._in_use
        with self.hold_sync():
            self.refusal = (
                f"No slider for {self.variable}: {self._obstacle}." if self._obstacle else self._typing_fault
            )
            self.note = "" if self._obstacle or self._chosen is None else self._note_on(value)
            if self._obstacle or value is None:
                self.text, self.stops = "", []
            elif (self._ends, self._kind) not in self._round_values or spelled(value) not in self.stops:
                self.text, self.stops = spelled(value), self._stops_with(value)
            else:
                self.text = spelled(value)

    def _note_on(self, value: Any) -> str:
        earlier = next((each for each in self._used_earlier if each != value), None)
        if earlier is None:
            return ""
        remedy = (
            "Reset runs them with the new value"
            if self._is_given
            else "The cell sets that, so Reset keeps it"
        )
        return f"The lines before the loop ran with {self.variable} = {spelled(earlier)}. {remedy}."

    def _stops_with(self, value: Any) -> list[str]:
        """The value that the cell gave is one of them, so that the user can go back to it."""
        assert self._kind is not None
        if (key := (self._ends, self._kind)) not in self._round_values:
            self._round_values = {key: self._ends.stops(self._kind)}
        values = list(self._round_values[key])
        for extra in self._first, value:
            place = bisect.bisect_left(values, extra)
            is_there = place < len(values) and values[place] == extra
            values[place : place + is_there] = [extra]
        return list(map(spelled, values))
