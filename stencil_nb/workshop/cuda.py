"""Look into the CUDA back end: one kernel's source, the bytes that it moves, and the card's bandwidth."""

import math
from typing import Any, cast

from stencil_nb.compile.backends.cuda.availability import EMULATED, hardware, obstacle
from stencil_nb.compile.backends.cuda.devices.emulator import Emulator
from stencil_nb.runtime.api import run
from stencil_nb.runtime.session.report import Report, peak_bandwidth
from stencil_nb.widgets.listing import Listing


def cuda_kernel(report: Report, line: int) -> Listing:
    """The first CUDA function that was made from this line of the cell, whatever target the cell ran on."""
    for piece in report.source("cupy").split("\n}\n"):
        if f"// line {line}:" in piece:
            start = piece.rfind("\n\n", 0, piece.rindex("\n{\n"))
            return Listing(f"{piece[start + 1 :].lstrip()}\n}}", "cupy")
    raise ValueError(f"no CUDA function was made from line {line}. The magic counts as line 1.")


def bytes_moved(source: str, namespace: dict[str, Any], schedule: str = "depth=1") -> float:
    """Run code in the emulator, and count its traffic to a card's memory. NaN if there is no emulator.

    Each launch counts a sector once for reading and once for writing, as with a perfect L2 cache.
    """
    if reason := obstacle(EMULATED):
        print(f"No bytes can be counted: {reason}.")
        return math.nan
    with cast(Emulator, hardware(EMULATED)).counting() as traffic:
        run(source, namespace, "cupy:emulated", strict=True, schedule=schedule)
    return traffic.read + traffic.written


def copy_bandwidth(report: Report) -> float:
    """GB/s of a large copy on the hardware of this run. NaN in emulation."""
    return peak_bandwidth(report) or math.nan
