"""Where a run's time went, in parts that add up to the user's wait."""

import enum
from collections import defaultdict
from typing import NamedTuple

from stencil_nb.runtime.session.report import Report, duration, record_of

_MOST_LINES = 3
"""That are named. The others count with the rest."""


class Use(enum.Enum):
    COMPILED = "in compiled code"
    COMPILING = "compiling"
    TRANSFERS = "moving arrays"
    BEFORE_SWITCH = "in NumPy until the code was ready"
    LINE = "on one line"
    LEFT = "in NumPy where that was faster"
    REST = "in NumPy and Python"


class Part(NamedTuple):
    use: Use
    seconds: float
    words: str


class TimeSpent:
    def __init__(self, report: Report) -> None:
        record = record_of(report)
        compiling = report.capture_seconds + (
            record.waited_seconds if report.choice else report.compile_seconds
        )
        self.total = report.run_seconds + compiling + report.transfer_seconds
        self.parts: list[Part] = []
        """The largest first."""
        self._add(Use.COMPILING, compiling, "" if report.kernels else "analysing")
        self._add(Use.TRANSFERS, report.transfer_seconds)
        self._add(Use.COMPILED, record.compiled_seconds)
        self._add(Use.BEFORE_SWITCH, record.seconds_before_switch)
        lines: defaultdict[str, float] = defaultdict(float)
        for place, entries in ("NumPy", report.fallbacks), ("BLAS", report.blas_calls):
            for entry in entries:
                lines[f"in {place} on line {entry.line}"] += entry.seconds
        for words in sorted(lines, key=lines.__getitem__, reverse=True)[:_MOST_LINES]:
            self._add(Use.LINE, lines[words], words)
        self._add(Use.LEFT, sum(entry.seconds for entry in report.left_to_numpy))
        self._add(Use.REST, self.total, "in other NumPy and Python" if lines else "")
        self.parts.sort(key=lambda part: -part.seconds)

    def _add(self, use: Use, seconds: float, words: str = "") -> None:
        """Some times are estimates, and some overlap, so no part gets more than is left."""
        if (seconds := min(seconds, self.total - sum(part.seconds for part in self.parts))) > 0:
            self.parts.append(Part(use, seconds, words or use.value))

    def on(self, *uses: Use) -> float:
        return sum(part.seconds for part in self.parts if part.use in uses)

    def share(self, seconds: float) -> str:
        fraction = min(seconds / (self.total or 1), 1)
        return f"{fraction:.0%}" if fraction >= 0.005 else "under 1%"

    @property
    def worth_naming(self) -> list[Part]:
        return [part for part in self.parts if part.use is Use.LINE or part.seconds >= 0.02 * self.total]

    def __str__(self) -> str:
        parts = ", ".join(f"{self.share(part.seconds)} {part.words}" for part in self.worth_naming)
        return f"Took {duration(self.total)}" + (f": {parts}." if parts else ".")
