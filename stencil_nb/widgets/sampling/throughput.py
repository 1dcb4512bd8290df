"""T_eff between consecutive frames, from a report's running totals."""

import itertools
from typing import NamedTuple

import numpy as np

from stencil_nb.runtime.session.report import Report, peak_bandwidth
from stencil_nb.runtime.session.targets import target_named

MAX_POINTS = 400


class _Span(NamedTuple):
    """What has happened since the point before."""

    last_step: int
    target: str
    moved: int
    seconds: float


class ThroughputHistory:
    """About MAX_POINTS points at most: a long run's neighbouring points on one target are merged."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._bytes = 0
        self._seconds = 0.0
        self._shortest_span = 0.0
        self.peaks: dict[str, float | None] = {}
        """The copy bandwidth of each target that has run."""

    def record(self, report: Report) -> None:
        moved, elapsed = report.effective_bytes - self._bytes, report.run_seconds - self._seconds
        is_same_target = not self._spans or self._spans[-1].target == report.target
        if moved > 0 and elapsed <= self._shortest_span * is_same_target:
            return
        # Time in which nothing moved, such as set-up before the loop, is charged to no point.
        self._bytes, self._seconds = report.effective_bytes, report.run_seconds
        if moved > 0:
            # Both are replaced whole, since another thread may be drawing them.
            self._spans = [*self._spans, _Span(report.steps, report.target, moved, elapsed)]
            self.peaks = self.peaks | {report.target: peak_bandwidth(report)}
        if len(self._spans) >= MAX_POINTS:
            runs = (list(run) for _, run in itertools.groupby(self._spans, lambda span: span.target))
            pairs = [run[k : k + 2] for run in runs for k in range(0, len(run), 2)]
            self._spans = [
                pair[-1]._replace(moved=sum(s.moved for s in pair), seconds=sum(s.seconds for s in pair))
                for pair in pairs
            ]
            self._shortest_span = report.run_seconds / MAX_POINTS

    def points(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Each point's step, its GB/s and its target."""
        spans = self._spans
        steps = np.array([span.last_step for span in spans], np.float64)
        rates = np.array([span.moved / span.seconds / 1e9 for span in spans], np.float64)
        return steps, rates, [span.target for span in spans]

    def mean(self) -> float:
        spans = self._spans
        return sum(span.moved for span in spans) / sum(span.seconds for span in spans) / 1e9

    def limits(self) -> tuple[float, float]:
        """The greatest step and rate that a plot needs room for."""
        steps, rates, _ = self.points()
        highest = max(filter(None, self.peaks.values()), default=1e-3)
        return 1.02 * float(steps.max(initial=1)), 1.1 * float(rates.max(initial=highest))

    def keys(self) -> dict[str, str]:
        """What a plot says of each target."""
        return {target: _key(target, peak) for target, peak in self.peaks.items()}


def _key(target: str, peak: float | None) -> str:
    if peak:
        return f"- - {target}: copy {peak:.3g} GB/s"
    return f"{target}: not a GPU's speed" if target_named(target).is_emulated else target
