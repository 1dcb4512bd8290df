"""The observer that feeds a panel from a run that blocks: `--live`."""

import html
import time
from collections.abc import Mapping
from typing import Any

from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.progress import progress_html
from stencil_nb.widgets.sampling.recording import Recording

_FRAME_SECONDS = 0.2
_DRAWING_SHARE = 0.03
"""Frames come further apart where they would take more of the time than this."""
_STEPS_LOST = 4
"""To a frame, where steps share passes over memory: it cuts one short, and its own step has another."""
_LONGEST_WAIT_FOR_STEPS = 2.0
_FEWEST_FRAMES = 25
"""Of a loop that is over in a moment, to replay."""


def outcome(report: Report, error: BaseException | None) -> str:
    steps = f" at step {report.steps:,}" if report.steps else ""
    if error is None or isinstance(error, KeyboardInterrupt):
        return ("Interrupted" if error else "Finished") + steps
    return html.escape(f"Stopped by {type(error).__name__}{steps}")


def frame_interval(report: Report, seconds: float) -> float:
    """The time to leave between frames that take so long to make."""
    shares_passes = any(kernel._iterations_in_a_pass > 1 for kernel in report.kernels)
    lost = _STEPS_LOST * report.run_seconds / report.steps if shares_passes and report.steps else 0
    return max(_FRAME_SECONDS, seconds / _DRAWING_SHARE + min(lost / _DRAWING_SHARE, _LONGEST_WAIT_FOR_STEPS))


class LiveFeed:
    """Where nobody is watching there is no panel, and it only records."""

    reads_variables = True

    def __init__(self, recording: Recording, panel: Panel | None, namespace: Mapping[str, Any]) -> None:
        self._recording, self._panel, self._namespace = recording, panel, namespace
        self.session: Session | None = None
        self.interval = _FRAME_SECONDS
        self._due = self._spent = 0.0
        """When the next frame is drawn, and the time that has gone into frames that are only for replay."""

    def __call__(self, progress: Progress) -> None:
        assert self.session is not None
        start, report = time.monotonic(), progress.report
        # A cell of many short loops calls far more often than `interval`.
        can_spare = self._spent < _FRAME_SECONDS / 4 and report.run_seconds < _FRAME_SECONDS
        self.session.most_iterations = (
            -(-progress.total // _FEWEST_FRAMES) if progress.total and can_spare else None
        )
        if start >= self._due or can_spare or progress.is_last:
            self._recording.during_run(progress, self._namespace)
        if start < self._due:
            self._spent += time.monotonic() - start
            return
        if self._panel:
            self._panel.show_run(progress_html(progress))
        self.interval = frame_interval(report, time.monotonic() - start)
        if self._panel and progress.step:  # A loop is compiled after its step 0 is reported.
            self._panel.update_code(report)
        self._due = time.monotonic() + self.interval * 0.9

    def finish(self, report: Report, error: BaseException | None) -> None:
        self._recording.after_run(report, self._namespace)
        if self._panel:
            self._panel.update_code(report)
            self._panel.show_run(outcome(report, error))
