"""Overlap communication with computation: find the *interior* of a rank's block.

The interior is a range of positions along each dimension of the schedule, such that no stage touches a halo
where it is in all of those ranges. Split tiling gives the threads their first trapezoids there, so those run
while the halo messages travel. Along one dimension:

    planes      h h . . . . . . . . . . h h         h: halo
    a stage       x x i i i i i i i i x x           x: reads or writes a halo, i: interior

A cut across the rows is different in its cost. The ends of every row are left for later, and to come back to
a row takes longer than to send those few elements. So such a block has an interior only where its rows are
very long, or on request. A solid's schedule has no dimension along the rows, so there it has none.

Needs: wherever a stage touches a halo, a dimension that is not periodic, and no reduction that it would cut.

Right because the first phase of a sweep touches only owned elements, and the next waits for the messages.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.cpu.skewing import Dimension
from stencil_nb.compile.schedule.cpu.stages import TILED, AffineMap, CpuStage, grid_axes
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WIDTHS_WORTH_A_BOUNDARY = 8, 64
"""By direction. A sweep fetches a boundary twice, and a strip of every plane is slow to fetch."""
_ROW_WORTH_CUTTING = 16384
"""In elements."""


@dataclass(frozen=True)
class Interior:
    """Along one dimension."""

    positions: range
    least_widths: int
    """How wide each trapezoid has to be, in multiples of the narrowest that is possible."""

    def boundaries(self, circle: int, narrowest: int, parts: int) -> list[int]:
        """For `parts` trapezoids in the interior and one over the rest of the circle. Empty if too narrow."""
        length = min(len(self.positions), circle - narrowest)
        if length < parts * narrowest * self.least_widths:
            return []
        return [self.positions.start + number * length // parts for number in range(parts + 1)]


def interior_of(
    stages: Sequence[CpuStage],
    dimensions: Sequence[Dimension],
    owned: Mapping[ir.Buffer, ir.Owned],
    settings: ScheduleSettings,
) -> dict[int, Interior] | None:
    """By direction, for those dimensions along which any stage touches a halo."""
    near_halos: dict[int, list[range]] = {}
    for number, stage in enumerate(stages):
        for direction, run in _at_halos(stage, [dimension.maps[number] for dimension in dimensions], owned):
            if run:
                near_halos.setdefault(direction, []).append(run)
    found = {}
    for direction, runs in near_halos.items():
        dimension = dimensions[direction]
        if dimension.period or stages[-1].is_1d_reduction:
            return None
        if direction == TILED and not _may_cut_tiles(stages, dimension, settings):
            return None
        gaps, start = [], dimension.first
        for run in sorted(runs, key=lambda run: run.start):
            gaps.append(range(start, run.start))
            start = max(start, run.stop)
        widest = max([*gaps, range(start, dimension.first + dimension.extent)], key=len)
        found[direction] = Interior(widest, 1 if settings.overlap else _WIDTHS_WORTH_A_BOUNDARY[direction])
    return found


def _may_cut_tiles(stages: Sequence[CpuStage], tiled: Dimension, settings: ScheduleSettings) -> bool:
    if any(stage.is_by_planes for stage in stages):  # The tiles of a plane are reduced in order.
        return False
    cuts_rows = all(len(grid_axes(access.buffer)) < 3 for stage in stages for access in stage.accesses)
    return bool(settings.overlap) or not cuts_rows or tiled.extent >= _ROW_WORTH_CUTTING


def _at_halos(
    stage: CpuStage, maps: Sequence[AffineMap], owned: Mapping[ir.Buffer, ir.Owned]
) -> Iterator[tuple[int, range]]:
    """Directions, each with a range of positions. A stage touches a halo only where it is in one of them."""
    for access in stage.accesses:
        part = owned.get(access.buffer.front or access.buffer)
        for axis, side in enumerate(part.box if part else ()):
            if len(side) == access.buffer.shape[axis]:
                continue
            index, directions = access.indices[axis], range(len(maps))
            if axis not in grid_axes(access.buffer)[:1]:
                directions = directions[::-1]
            for direction in directions:
                affine = maps[direction]
                shift, period = affine.shift(index) or (None, None)
                if shift is not None and not period:
                    yield direction, range(affine.origin, min(side.start - shift, affine.end))
                    yield direction, range(max(side.stop - shift, affine.origin), affine.end)
                    break
            else:
                planes, affine = reach(index, stage.statement.shape), maps[directions[0]]
                if not planes or planes[0] not in side or planes[-1] not in side:
                    yield directions[0], range(affine.origin, affine.end)
