"""The observer that feeds a panel from a run."""

import html
import time
from collections.abc import Mapping, Sequence
from typing import Any

from stencil_nb.compile.machine import copy_bandwidth, usable_cores
from stencil_nb.runtime.observer import Progress
from stencil_nb.runtime.report import Report
from stencil_nb.runtime.targets import Options
from stencil_nb.widgets.panel import Panel
from stencil_nb.widgets.plots import Frame, field_frame, throughput_frame
from stencil_nb.widgets.progress import progress_html
from stencil_nb.widgets.throughput import ThroughputHistory
from stencil_nb.widgets.watch import Watch


class LiveFeed:
    """Make it before the panel is displayed: a busy browser would lower the bandwidth that it measures."""

    interval = 0.2
    reads_variables = True

    def __init__(
        self, panel: Panel, names: Sequence[str], namespace: Mapping[str, Any], options: Options
    ) -> None:
        self._panel = panel
        self._watches = [Watch(name) for name in dict.fromkeys(names)]
        self._namespace = namespace
        self._history = ThroughputHistory()
        self._bandwidth = copy_bandwidth(
            1 if options.target == "numpy" else options.threads or usable_cores()
        )
        self._kernels_shown = -1
        self._due = 0.0
        panel.status.value = "Starting…"

    def __call__(self, progress: Progress) -> None:
        for watch in self._watches:
            watch.during_run(progress, self._namespace)
        # A cell of many short loops calls far more often than `interval`.
        if time.monotonic() < self._due:
            return
        # A loop is compiled after its step 0 is reported.
        if progress.step and len(progress.report.kernels) != self._kernels_shown:
            self._kernels_shown = len(progress.report.kernels)
            self._panel.show_code(progress.report)
        self._draw(progress.report, progress_html(progress))
        self._due = time.monotonic() + self.interval / 2

    def finish(self, report: Report, error: BaseException | None) -> None:
        for watch in self._watches:
            watch.after_run(self._namespace)
        match error:
            case None:
                outcome = "Finished"
            case KeyboardInterrupt():
                outcome = "Interrupted"
            case _:
                outcome = f"Stopped by {type(error).__name__}"
        steps = f" at step {report.steps:,}" if report.steps else ""
        self._panel.show_code(report)
        self._draw(report, html.escape(outcome + steps))

    def _draw(self, report: Report, status: str) -> None:
        self._history.record(report)
        if report.effective_bytes:
            # A small grid runs on fewer threads than it was offered, and a device has its own memory.
            self._bandwidth = report._copy_bandwidth() or self._bandwidth
        samples = [watch.latest for watch in self._watches]
        frames = [Frame(sample) if isinstance(sample, str) else field_frame(sample) for sample in samples]
        self._panel.board.draw(
            [
                *frames,
                throughput_frame(self._history, report.throughput, self._bandwidth, report._is_emulated),
            ]
        )
        self._panel.status.value = status
