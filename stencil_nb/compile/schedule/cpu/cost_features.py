"""What one iteration of a wave asks of a machine."""

import math
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.stages import MARCH, grid_axes, plane_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave


@dataclass(frozen=True)
class Demand:
    arithmetic: int
    """Operations, each times the bytes of its result."""
    rows: int
    streams: int
    """Stages times the planes that each touches."""
    arrays: int
    """Those of about the grid's size."""
    held: int
    """The bytes of the arrays that it touches."""
    moved: int
    """Those, and again the ones that it writes."""
    streamed: int
    """The same, if nothing were kept from one stage or plane to the next."""
    folded: int
    """The bytes that its folded temporaries would have if whole."""
    span: float
    """The planes that each of those needs beyond a chunk, on average."""
    pitch: int
    """Bytes from one plane of the largest array to the next."""
    is_row_across: bool


def demand_of(wave: Wave) -> Demand:
    stages, streams = wave.usual, []
    touched: dict[ir.Buffer, int] = {}
    for stage in stages:
        covered = math.prod(stage.statement.shape) * math.prod(track.pace for track in stage.tracks)
        for buffer, _ in dict.fromkeys(map(plane_of, stage.accesses)):
            streams.append(min(covered, buffer.size) * buffer.dtype.itemsize)
            touched[buffer] = max(touched.get(buffer, 0), streams[-1])
    folded = {buffer: touched.pop(buffer) for buffer in wave.folded if buffer in touched}
    written = sum(
        touched.get(buffer, 0) for buffer in {stage.target.buffer for stage in stages if stage.target}
    )
    largest = max(touched, key=touched.__getitem__, default=None)
    strides = (
        [abs(largest.strides[k]) * largest.dtype.itemsize for k in grid_axes(largest)] if largest else []
    )
    return Demand(
        arithmetic=sum(work(stage.statement) * stage.statement.value.dtype.itemsize for stage in stages),
        rows=sum(math.prod(stage.statement.shape[:-1]) for stage in stages),
        streams=len(streams),
        arrays=sum(2 * amount > max(touched.values()) for amount in touched.values()),
        held=sum(touched.values()),
        moved=sum(touched.values()) + written,
        streamed=sum(streams) + written,
        folded=sum(folded.values()),
        span=np.average([_span(wave, b) for b in folded], weights=[*folded.values()]) if folded else 0,
        pitch=max(strides, default=1),
        is_row_across=len(strides) == 2,
    )


def _span(wave: Wave, buffer: ir.Buffer) -> int:
    line = wave.lines[MARCH]
    lags = line.delays(1)[0, :, 0]
    return int(np.ptp([lags[use.stage] - use.shift for use in line.uses(wave.stages, buffer) or ()]))
