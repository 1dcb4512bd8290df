"""The observer that feeds a panel from a run that blocks: `--live`."""

import html
import time
from collections.abc import Mapping
from typing import Any

from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report, record_of
from stencil_nb.runtime.session.session import Session
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.progress import progress_html

_FRAME_SECONDS = 0.2
_DRAWING_SHARE = 0.04
"""Frames come further apart where they would take more of the time than this."""
_FEWEST_FRAMES = 25
"""Of a loop that is over in a moment, to replay."""


def outcome(report: Report, error: BaseException | None) -> str:
    steps = f" at step {report.steps:,}" if report.steps else ""
    if error is None or isinstance(error, KeyboardInterrupt):
        return ("Interrupted" if error else "Finished") + steps
    return html.escape(f"Stopped by {type(error).__name__}{steps}")


class Feed:
    """Samples the fields, and keeps the panel's plots and code up to date."""

    def __init__(self, panel: Panel, namespace: Mapping[str, Any]) -> None:
        assert panel.viewer is not None
        self._panel, self._viewer, self._namespace = panel, panel.viewer, namespace
        self.interval = _FRAME_SECONDS
        self._code_shown: object = None

    def sample(self, progress: Progress) -> bool:
        """Returns whether a field has just turned NaN."""
        start = time.perf_counter()
        for watch in self._viewer.watches:
            watch.during_run(progress, self._namespace)
        self.interval = max(_FRAME_SECONDS, (time.perf_counter() - start) / _DRAWING_SHARE)
        return self._viewer.record(progress.report)

    def show_code(self, report: Report) -> None:
        state = (
            id(report),
            report.target,
            [kernel.schedule for kernel in report.kernels],
            len(report.fallbacks + report.blas_calls),
            len(record_of(report).listers),
        )
        if state != self._code_shown:
            self._code_shown = state
            self._panel.show_code(report)

    def finish(self, report: Report, error: BaseException | None) -> None:
        for watch in self._viewer.watches:
            watch.after_run(self._namespace)
        self._viewer.record(report)
        self.show_code(report)
        self._viewer.draw()
        self._panel.status.value = outcome(report, error)


class LiveFeed(Feed):
    reads_variables = True

    def __init__(self, panel: Panel, namespace: Mapping[str, Any]) -> None:
        super().__init__(panel, namespace)
        self.session: Session | None = None
        self._due = self._spent = 0.0
        """When the next frame is drawn, and the time that has gone into frames that are only for replay."""
        panel.status.value = "Starting…"

    def __call__(self, progress: Progress) -> None:
        assert self.session is not None
        start = time.monotonic()
        # A cell of many short loops calls far more often than `interval`.
        can_spare = self._spent < _FRAME_SECONDS / 4 and progress.report.run_seconds < _FRAME_SECONDS
        self.session.most_iterations = (
            -(-progress.total // _FEWEST_FRAMES) if progress.total and can_spare else None
        )
        if start >= self._due or can_spare or progress.is_last:
            self.sample(progress)
        if start < self._due:
            self._spent += time.monotonic() - start
        else:
            if progress.step:  # A loop is compiled after its step 0 is reported.
                self.show_code(progress.report)
            self._viewer.draw()
            self._panel.status.value = progress_html(progress)
            self._due = time.monotonic() + self.interval * 0.9
