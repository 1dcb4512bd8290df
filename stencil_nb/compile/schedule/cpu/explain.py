"""A fusion group's tiling in words, with the settings that would give it."""

from collections.abc import Iterable, Sequence

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling, cuts_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup


def describe(group: FusionGroup, tiling: Tiling, basis: str, double_buffered: Sequence[ir.Buffer]) -> str:
    """`basis` says who chose the tiling, as in "the model"."""
    iterations, (rows, columns) = tiling.depth * group.unroll_factor, tiling.split
    tile, chunk = tiling.tile or "off", tiling.chunk or "off"
    settings = f"depth={iterations},tile={tile},chunk={chunk},split={rows}x{columns}"
    count = f"{iterations} trips" if iterations > 1 else "one trip"
    passes = f"{count} in each pass over memory"
    why = f", because {group.obstacle}" if group.obstacle else ", taken in pairs" * (group.unroll_factor > 1)
    if group.ahead:
        why += ". It runs ahead of its reductions" + ", and goes back if a test ends it" * bool(
            group.ahead.save
        )
    if group.interior and any(cut.has_halo_region for cut in cuts_of(group, tiling)):
        why += ". The interior runs while the halos are on their way"
    touched = {access.buffer for stage in group.stages for access in stage.accesses}
    swapped = _listed("Double-buffered", (buffer for buffer in double_buffered if buffer in touched))
    return f"{settings}, by {basis}: {passes}{why}.{_listed('Folded to a few planes', group.folded)}{swapped}"


def _listed(title: str, buffers: Iterable[ir.Buffer]) -> str:
    names = ", ".join(dict.fromkeys(buffer.name for buffer in buffers))
    return f" {title}: {names}." if names else ""
