"""The stretch of a rank's march in which no stage touches a halo, and so need not wait for a message."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.skewing import Line
from stencil_nb.compile.schedule.cpu.stages import Stage, Track
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WIDTHS_WORTH_A_SEAM = 8
"""A seam makes a sweep fetch its planes twice. That has to be a small share of a thread's planes."""


@dataclass(frozen=True)
class Calm:
    positions: range
    is_everywhere: bool
    least_widths: int

    def seams(self, circle: int, narrowest: int, parts: int) -> list[int]:
        """For that many trapezoids within it, and one round the rest of the circle, if they fit."""
        length = min(len(self.positions), circle - narrowest)
        if self.is_everywhere or length < parts * narrowest * self.least_widths:
            return []
        return [self.positions.start + number * length // parts for number in range(parts + 1)]


def calm_of(
    stages: Sequence[Stage], line: Line, owned: Mapping[ir.Buffer, ir.Owned], settings: ScheduleSettings
) -> Calm | None:
    found = (
        run
        for stage, track in zip(stages, line.tracks, strict=True)
        for run in _at_halos(stage, track, owned)
    )
    rough = sorted(filter(None, found), key=lambda run: run.start)
    if rough and (line.period or stages[0].is_blocked):
        return None
    gaps, start = [], line.first
    for run in rough:
        gaps.append(range(start, run.start))
        start = max(start, run.stop)
    widest = max([*gaps, range(start, line.first + line.extent)], key=len)
    return Calm(widest, not rough, 1 if settings.overlap else _WIDTHS_WORTH_A_SEAM)


def _at_halos(stage: Stage, track: Track, owned: Mapping[ir.Buffer, ir.Owned]) -> Iterator[range]:
    for access in stage.accesses:
        if part := owned.get(access.buffer.front or access.buffer):
            index = access.indices[part.axis]
            shift, period = track.shift(index) or (None, None)
            planes = reach(index, stage.statement.shape)
            if shift is not None and not period:
                yield range(track.origin, min(part.planes.start - shift, track.end))
                yield range(max(part.planes.stop - shift, track.origin), track.end)
            elif not planes or planes[0] not in part.planes or planes[-1] not in part.planes:
                yield range(track.origin, track.end)
