"""The shape of a launch, from the box that it covers and the device that runs it."""

import math
from dataclasses import dataclass

from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Properties
from stencil_nb.compile.ir.nodes import Shape

_WAVES = 8
"""Enough rounds of blocks that the last, which leaves the device partly idle, hardly counts."""
_LONGEST_MARCH = 64


@dataclass(frozen=True)
class Tiling:
    blocks: int
    across: int
    log_width: int
    march: int
    """How many places each thread takes in turn."""


def tile(shape: Shape, device: Properties) -> Tiling:
    """Lanes run along the last axis, rows over the middle ones, and each thread marches along the first."""
    wanted = _WAVES * device.multiprocessors * max(device.threads_per_multiprocessor // THREADS, 1)

    def march_for(blocks: float) -> int:
        return int(min(max(blocks / wanted, 1), _LONGEST_MARCH))

    if len(shape) < 2:
        march = march_for(math.prod(shape) / THREADS)
        return Tiling(-(-math.prod(shape) // (THREADS * march)), 1, THREADS.bit_length() - 1, march)
    planes, *middle, length = shape
    # The rows of a block share their neighbours in the cache, so a stencil in three dimensions gets several.
    widths = [1 << power for power in range(THREADS.bit_length() - bool(middle))]
    widths = [width for width in widths if width >= min(device.warp, length)]
    width = min(widths, key=lambda width: (-(-length // width) * width // max(length // 16, 1), -width))
    across, rows_per_block = -(-length // width), THREADS // width
    march = min(march_for(across * planes * math.prod(middle) / rows_per_block), planes)
    rows = math.prod(middle) * -(-planes // march)
    return Tiling(across * -(-rows // rows_per_block), across, width.bit_length() - 1, march)
