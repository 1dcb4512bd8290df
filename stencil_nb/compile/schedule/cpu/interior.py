"""Overlap communication with computation: find the *interior* of a rank's block.

The interior is the longest range of streaming positions at which no stage touches a halo. Split tiling gives
the threads their first trapezoids there, so those run while the halo messages travel:

    planes      h h . . . . . . . . . . h h         h: halo
    a stage       x x i i i i i i i i x x           x: reads or writes a halo, i: interior

A block that is cut along a faster axis too has halos at every position, and so has no interior.

Needs: if any stage touches a halo, a dimension that is not periodic, and no 1-D reduction.

Right because the first phase of a sweep touches only owned planes, and the next waits for the messages.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.skewing import Dimension
from stencil_nb.compile.schedule.cpu.stages import AffineMap, CpuStage
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WIDTHS_WORTH_A_BOUNDARY = 8
"""A sweep fetches the planes at a boundary twice. Those have to be a small share of a thread's planes."""


@dataclass(frozen=True)
class Interior:
    positions: range
    is_everywhere: bool
    """No stage touches a halo at all."""
    least_widths: int
    """How wide each trapezoid has to be, in multiples of the narrowest that is possible."""

    def boundaries(self, circle: int, narrowest: int, parts: int) -> list[int]:
        """For `parts` trapezoids in the interior and one over the rest of the circle. Empty if too narrow."""
        length = min(len(self.positions), circle - narrowest)
        if self.is_everywhere or length < parts * narrowest * self.least_widths:
            return []
        return [self.positions.start + number * length // parts for number in range(parts + 1)]


def interior_of(
    stages: Sequence[CpuStage],
    dimension: Dimension,
    owned: Mapping[ir.Buffer, ir.Owned],
    settings: ScheduleSettings,
) -> Interior | None:
    found = (
        run
        for stage, affine in zip(stages, dimension.maps, strict=True)
        for run in _at_halos(stage, affine, owned)
    )
    near_halos = sorted(filter(None, found), key=lambda run: run.start)
    if near_halos and (dimension.period or stages[-1].is_1d_reduction):
        return None
    gaps, start = [], dimension.first
    for run in near_halos:
        gaps.append(range(start, run.start))
        start = max(start, run.stop)
    widest = max([*gaps, range(start, dimension.first + dimension.extent)], key=len)
    return Interior(widest, not near_halos, 1 if settings.overlap else _WIDTHS_WORTH_A_BOUNDARY)


def _at_halos(stage: CpuStage, affine: AffineMap, owned: Mapping[ir.Buffer, ir.Owned]) -> Iterator[range]:
    """The ranges of positions at which a stage may touch a halo."""
    for access in stage.accesses:
        part = owned.get(access.buffer.front or access.buffer)
        for index, side, length in (
            zip(access.indices, part.box, part.buffer.shape, strict=True) if part else ()
        ):
            if len(side) == length:
                continue
            shift, period = affine.shift(index) or (None, None)
            planes = reach(index, stage.statement.shape)
            if shift is not None and not period:
                yield range(affine.origin, min(side.start - shift, affine.end))
                yield range(max(side.stop - shift, affine.origin), affine.end)
            elif not planes or planes[0] not in side or planes[-1] not in side:
                yield range(affine.origin, affine.end)
