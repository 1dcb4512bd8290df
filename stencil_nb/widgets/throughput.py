"""T_eff between consecutive frames, from a report's running totals."""

import numpy as np

from stencil_nb.runtime.report import Report

MAX_POINTS = 400


class ThroughputHistory:
    """At most MAX_POINTS points: a long run's neighbouring points are merged."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, float]] = []
        """For each point: its last step, and the bytes and seconds since the point before."""
        self._bytes = 0
        self._seconds = 0.0
        self._shortest_span = 0.0

    def record(self, report: Report) -> None:
        moved, elapsed = report.effective_bytes - self._bytes, report.run_seconds - self._seconds
        if moved > 0 and elapsed <= self._shortest_span:
            return
        # Time in which nothing moved, such as set-up before the loop, is charged to no point.
        self._bytes, self._seconds = report.effective_bytes, report.run_seconds
        if moved > 0:
            self._spans.append((report.steps, moved, elapsed))
        if len(self._spans) >= MAX_POINTS:
            pairs = zip(self._spans[::2], self._spans[1::2], strict=True)
            self._spans = [(late[0], early[1] + late[1], early[2] + late[2]) for early, late in pairs]
            self._shortest_span = report.run_seconds / MAX_POINTS

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Each point's step and its GB/s."""
        steps, moved, elapsed = np.array(self._spans, dtype=np.float64).reshape(-1, 3).T
        return steps, moved / elapsed / 1e9
