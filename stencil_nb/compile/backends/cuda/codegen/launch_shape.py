"""The shape of a launch, from the box that it covers and the device that runs it."""

import math
from dataclasses import dataclass

from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Properties
from stencil_nb.compile.ir.nodes import Shape

_WAVES = 8
"""Enough rounds of blocks that the last, which leaves the device partly idle, hardly counts."""
_MOST_COARSENING = 64


@dataclass(frozen=True)
class LaunchShape:
    blocks: int
    blocks_per_row: int
    log_width: int
    coarsening: int
    """Thread coarsening: how many elements each thread takes in turn."""


def launch_shape(shape: Shape, device: Properties, least_coarsening: int = 1) -> LaunchShape:
    """A block's lanes lie along the last axis and its rows over the middle axes. The first is coarsened."""
    wanted = _WAVES * device.multiprocessors * max(device.threads_per_multiprocessor // THREADS, 1)

    def coarsening_for(blocks: float) -> int:
        return max(int(min(blocks / wanted, _MOST_COARSENING)), least_coarsening)

    if len(shape) < 2:
        coarsening = coarsening_for(math.prod(shape) / THREADS)
        blocks = -(-math.prod(shape) // (THREADS * coarsening))
        return LaunchShape(blocks, 1, THREADS.bit_length() - 1, coarsening)
    planes, *middle, length = shape
    # The rows of a block share their neighbours in the cache, so a stencil in three dimensions gets several.
    widths = [1 << power for power in range(THREADS.bit_length() - bool(middle))]
    widths = [width for width in widths if width >= min(device.warp, length)]
    width = min(widths, key=lambda width: (-(-length // width) * width // max(length // 16, 1), -width))
    blocks_per_row, rows_per_block = -(-length // width), THREADS // width
    coarsening = min(coarsening_for(blocks_per_row * planes * math.prod(middle) / rows_per_block), planes)
    rows = math.prod(middle) * -(-planes // coarsening)
    blocks = blocks_per_row * -(-rows // rows_per_block)
    return LaunchShape(blocks, blocks_per_row, width.bit_length() - 1, coarsening)
