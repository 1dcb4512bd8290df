"""All that is kept of a run for its pictures: the fields at each frame, and the throughput."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report
from stencil_nb.widgets.sampling.arrows import arrows_on
from stencil_nb.widgets.sampling.fields import Cut, Image
from stencil_nb.widgets.sampling.history import History, Moment, Plot
from stencil_nb.widgets.sampling.origin import Origin, Unplaceable
from stencil_nb.widgets.sampling.placement import Coordinates, place
from stencil_nb.widgets.sampling.throughput import ThroughputHistory
from stencil_nb.widgets.sampling.watch import Watch
from stencil_nb.widgets.view import View


class Recording:
    """The run's thread writes it. Another thread may read `history`, `throughput` and `warnings`."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.fields = [Watch(text) for text in view.fields]
        self._components = [Watch(text, "--arrows") for text in view.arrows]
        self._watches = [*self.fields, *self._components]
        self._axis_names = [
            name for axis in view.axes for text in axis.expressions for name in Watch(text).names
        ]
        self.clear()

    @property
    def names(self) -> list[str]:
        """Those that the view's expressions hold."""
        return [*(name for watch in self._watches for name in watch.names), *self._axis_names]

    @property
    def names_read(self) -> set[str] | None:
        """The variables that every frame reads, unless a function may read any."""
        texts = {watch.text for watch in self._watches}
        return texts if all(map(str.isidentifier, texts)) else None

    def clear(self) -> None:
        self.history, self.throughput = History(), ThroughputHistory()
        self._finite_at: list[int | None] = [None] * len(self.fields)
        self._coordinates: list[Coordinates] = []
        self._coordinates_fault = self._blow_up = ""
        self._faults: list[str] = []

    @property
    def warnings(self) -> list[str]:
        return [
            text for text in dict.fromkeys([self._blow_up, self._coordinates_fault, *self._faults]) if text
        ]

    @property
    def all_warnings(self) -> list[str]:
        """With the reasons that fields are missing, which a panel shows in their places."""
        plots = self.history.moments[-1].plots if self.history.moments else []
        return [*(plot for plot in plots if isinstance(plot, str)), *self.warnings]

    def during_run(self, progress: Progress, namespace: Mapping[str, Any]) -> bool:
        """Returns whether a field has just turned NaN."""
        for watch in self._watches:
            watch.during_run(progress, namespace)
        if self.view.axes and (progress.step == 0 or not self._coordinates):
            progress.fetch()
            self._find_coordinates(progress.lookup)
        return self._record(progress.report)

    def after_run(self, report: Report, namespace: Mapping[str, Any]) -> None:
        for watch in self._watches:
            watch.after_run(namespace)
        if not self._coordinates:
            self._find_coordinates(namespace.__getitem__)
        self._record(report)

    def cut_again(self, cut: Cut) -> None:
        """Take other slices of the newest moment. Only while the fields keep still."""
        for watch in self._watches:
            watch.cut = cut
            watch.again()
        if self.history.moments:
            self._keep(self.history.moments[-1].step)

    def _find_coordinates(self, lookup: Callable[[str], Any]) -> None:
        variables = {}
        for name in self._axis_names:
            with contextlib.suppress(KeyError):
                variables[name] = lookup(name)
        try:
            self._coordinates = [Coordinates(axis, variables) for axis in self.view.axes]
            self._coordinates_fault = ""
        except Unplaceable as reason:
            self._coordinates_fault = "" if self._coordinates else f"--axes: {reason}"

    def _record(self, report: Report) -> bool:
        self.throughput.record(report)
        self._keep(report.steps)
        return sum(self._has_blown_up(number, report.steps) for number in range(len(self.fields))) > 0

    def _keep(self, step: int) -> None:
        faults: list[str] = []
        drawn = [watch for watch in self.fields if not isinstance(watch.latest, str)]
        with_arrows = next((watch for watch in drawn if isinstance(watch.latest, Image)), None)
        plots = [self._plot(watch, watch is with_arrows, faults) for watch in self.fields]
        if drawn and self._components and not with_arrows:
            faults.append("--arrows: there is no image to draw them on.")
        is_placed = any(plot.placement.across.axis for plot in plots if isinstance(plot, Plot))
        has_axes_fault = any(fault.startswith("--axes") for fault in faults)
        if (count := len(self._coordinates)) and drawn and not (is_placed or has_axes_fault):
            faults.append(f"--axes names {count}, and {drawn[0].text} has shape {drawn[0].shape}.")
        self._faults = faults
        self.history.record(Moment(step, plots))

    def _plot(self, watch: Watch, has_arrows: bool, faults: list[str]) -> Plot | str:
        if isinstance(watch.latest, str):
            return watch.latest
        try:
            origin = watch.origin() if self._coordinates else Origin.whole(watch.shape)
            placement = place(watch, origin, self._coordinates)
        except Unplaceable as reason:
            faults.append(f"--axes: {reason}")
            placement = place(watch, Origin.whole(watch.shape), [])
        try:
            arrows = (
                arrows_on(watch, placement, self._components, self.view.axes)
                if has_arrows and self._components
                else None
            )
        except Unplaceable as reason:
            faults.append(f"--arrows: {reason}")
            arrows = None
        return Plot(watch.latest, placement, arrows)

    def _has_blown_up(self, number: int, step: int) -> bool:
        sample, last = self.fields[number].latest, self._finite_at[number]
        if isinstance(sample, str):
            return False
        self._finite_at[number] = step if sample.is_finite else None
        if sample.is_finite or last is None:
            return False
        when = f"at step {step:,}" if step <= last + 1 else f"between steps {last:,} and {step:,}"
        self._blow_up = (
            f"{self.fields[number].text} turned NaN or infinite {when}. An explicit scheme does that "
            "when its time step is past the stability limit: try a smaller one."
        )
        return True
