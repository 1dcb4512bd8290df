"""A wave's schedule in words, with the settings that would give it."""

from collections.abc import Iterable, Sequence

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling, cuts_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave


def describe(wave: Wave, tiling: Tiling, basis: str, with_spares: Sequence[ir.Buffer]) -> str:
    iterations, (rows, columns) = tiling.depth * wave.span, tiling.split
    settings = (
        f"depth={iterations},tile={tiling.tile or 'off'},chunk={tiling.chunk or 'off'},split={rows}x{columns}"
    )
    passes = (
        f"{iterations} trips in each pass over memory"
        if iterations > 1
        else "one trip in each pass over memory"
    )
    why = f", because {wave.obstacle}" if wave.obstacle else ", taken in pairs" * (wave.span > 1)
    if wave.calm and cuts_of(wave, tiling)[0].has_rim:
        why += ". The interior runs while the halos are on their way"
    touched = {access.buffer for stage in wave.stages for access in stage.accesses}
    spared = _listed("Updated by way of a spare", (buffer for buffer in with_spares if buffer in touched))
    return f"{settings}, by {basis}: {passes}{why}.{_listed('Folded to a few planes', wave.folded)}{spared}"


def _listed(title: str, buffers: Iterable[ir.Buffer]) -> str:
    names = ", ".join(dict.fromkeys(buffer.name for buffer in buffers))
    return f" {title}: {names}." if names else ""
