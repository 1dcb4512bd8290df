"""A wave's schedule in words, with the settings that would give it."""

from stencil_nb.compile.schedule.waves import Wave
from stencil_nb.compile.schedule.zones import Tiling


def describe(wave: Wave, tiling: Tiling, basis: str) -> str:
    settings = f"depth={tiling.depth},tile={tiling.tile or 'off'},chunk={tiling.chunk or 'off'}"
    settings += ",split={}x{}".format(*tiling.split)
    passes = f"{tiling.depth} trips in each pass over memory" if tiling.depth > 1 else "one trip in each pass"
    why = f", because {wave.obstacle}" if wave.obstacle else ""
    folded = ", ".join(dict.fromkeys(buffer.name for buffer in wave.folded))
    return f"{settings}, by {basis}: {passes}{why}." + (
        f" Folded to a few planes: {folded}." if folded else ""
    )
