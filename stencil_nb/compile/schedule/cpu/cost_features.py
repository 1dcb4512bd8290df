"""The inputs of the cost model: the arithmetic and the memory traffic of one iteration of a fusion group."""

import math
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.stages import STREAMING, grid_axes, plane_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup


@dataclass(frozen=True)
class CostFeatures:
    arithmetic: int
    """Operations, each times the bytes of its result."""
    rows: int
    """The innermost loops that are started."""
    streams: int
    """Stages times the planes that each touches."""
    arrays: int
    """How many arrays are of about the grid's size."""
    held: int
    """The bytes of the arrays that an iteration touches."""
    moved: int
    """The bytes that are held, and again those that are written."""
    streamed: int
    """The bytes that would be moved if no cache kept anything from one stage or plane to the next."""
    folded: int
    """The bytes that the folded temporaries would have if whole."""
    extra_planes: float
    """The planes that a ring needs beyond a chunk, on average."""
    pitch: int
    """Bytes from one plane of the largest array to the next."""
    tiles_rows: bool
    """The tiled dimension is the innermost axis, so tiles make rows shorter."""


def cost_features(group: FusionGroup) -> CostFeatures:
    stages, streams = group.usual, []
    touched: dict[ir.Buffer, int] = {}
    for stage in stages:
        covered = math.prod(stage.statement.shape) * math.prod(affine.slope for affine in stage.maps)
        for buffer, _ in dict.fromkeys(map(plane_of, stage.accesses)):
            streams.append(min(covered, buffer.size) * buffer.dtype.itemsize)
            touched[buffer] = max(touched.get(buffer, 0), streams[-1])
    folded = {buffer: touched.pop(buffer) for buffer in group.folded if buffer in touched}
    targets = {stage.target.buffer for stage in stages if stage.target}
    written = sum(touched.get(buffer, 0) for buffer in targets)
    largest = max(touched, key=touched.__getitem__, default=None)
    strides = (
        [abs(largest.strides[k]) * largest.dtype.itemsize for k in grid_axes(largest)] if largest else []
    )
    extra_planes = [_extra_planes(group, buffer) for buffer in folded]
    return CostFeatures(
        arithmetic=sum(work(stage.statement) * stage.statement.value.dtype.itemsize for stage in stages),
        rows=sum(math.prod(stage.statement.shape[:-1]) for stage in stages),
        streams=len(streams),
        arrays=sum(2 * amount > max(touched.values()) for amount in touched.values()),
        held=sum(touched.values()),
        moved=sum(touched.values()) + written,
        streamed=sum(streams) + written,
        folded=sum(folded.values()),
        extra_planes=np.average(extra_planes, weights=[*folded.values()]) if folded else 0,
        pitch=max(strides, default=1),
        tiles_rows=len(strides) == 2,
    )


def _extra_planes(group: FusionGroup, buffer: ir.Buffer) -> int:
    dimension = group.dimensions[STREAMING]
    ((skews, _),) = dimension.skews(1)
    waits = [skews[use.stage] - use.shift for use in dimension.uses(group.stages, buffer) or ()]
    return max(waits) - min(waits)
