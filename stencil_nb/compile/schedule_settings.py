"""What a user asks of the schedule, as in `depth=8,tile=32,fold=off`.

On CPU threads, `depth`, `tile`, `chunk`, `split` and `tune` change only tables, and so compile nothing,
except that `depth=1` turns `pair` off. `simd=off` leaves reductions vectorised.
"""

import re
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 64
_LARGEST = {"depth": MAX_DEPTH, "tile": 10**9, "chunk": 10**9, "halo": MAX_DEPTH}
_LARGEST |= {"warps": 32, "prefetch": 4, "loaders": 4}
_WHEN_OFF = {"depth": 1, "tile": 0, "chunk": 0, "halo": 1, "warps": 1, "prefetch": 1, "loaders": 0}
_SWITCHES = ("fuse", "fold", "spare", "pair", "simd", "tune", "overlap", "resident", "staging")
_PAIRS = ("split", "cells")


@dataclass(frozen=True)
class ScheduleSettings:
    """None leaves the choice to the cost model. No setting changes a result."""

    depth: int | None = None
    """Temporal blocking: the iterations in one pass over memory."""
    tile: int | None = None
    """Zero is the whole width."""
    chunk: int | None = None
    """Zero is the whole length."""
    split: tuple[int, int] | None = None
    fuse: bool = True
    fold: bool = True
    """Storage folding."""
    spare: bool | None = None
    """Double buffering."""
    pair: bool | None = None
    """Unrolling by two."""
    simd: bool = True
    tune: bool = True
    halo: int | None = None
    """On ranks: the iterations between two halo exchanges."""
    overlap: bool | None = None
    resident: bool | None = None
    """On a GPU: the whole loop runs in one launch."""
    cells: tuple[int, int] | None = None
    """On a GPU, as those below are: the rows and columns of a tile that one thread computes."""
    warps: int | None = None
    prefetch: int | None = None
    """The planes that are on their way from memory."""
    staging: bool | None = None
    """They go to shared memory first."""
    loaders: int | None = None
    """The warps that only load."""
    has_other_writers: bool = False
    """Not a setting: another thread or process may write to the arrays meanwhile."""
    has_fixed_threads: bool = False
    """Nor is this: the user has said how many threads."""

    @property
    def tiling(self) -> tuple[object, ...]:
        """The settings that shape one on the CPU."""
        return self.depth, self.tile, self.chunk, self.split

    @property
    def asks_for_tiles(self) -> bool:
        """On a GPU, whether it wants them whatever their speed."""
        shapes = self.cells, self.warps, self.prefetch, self.staging, self.loaders
        return self.fuse and ((self.depth or 1) > 1 or any(shape is not None for shape in shapes))


def parse_settings(text: str) -> ScheduleSettings:
    """Raise ValueError for what is not a list of settings."""
    if not isinstance(text, str):
        raise ValueError(f"a schedule is text such as 'depth=8,tile=32', not {text!r}")
    settings: dict[str, Any] = {}
    for item in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split():
        name, _, value = item.partition("=")
        if name not in (*_LARGEST, *_PAIRS, *_SWITCHES):
            known = ", ".join([*_LARGEST, *_PAIRS, *_SWITCHES])
            raise ValueError(f"unknown schedule setting {name!r}. The settings are {known}.")
        if value != "auto":
            settings[name] = _setting(name, value)
    return ScheduleSettings(**settings)


def _setting(name: str, value: str) -> Any:
    if name in _SWITCHES:
        if value not in ("on", "off"):
            raise ValueError(f"the schedule's {name} is on or off, not {value!r}")
        return value == "on"
    if name == "split":
        if not (parts := re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", value)):
            raise ValueError(f"the schedule's split is threads along two axes, such as 4x2, not {value!r}")
        return int(parts[1]), int(parts[2])
    if name == "cells":
        if not (parts := re.fullmatch(r"(?:([1-8])x)?([1-8])", value)):
            raise ValueError(
                f"the schedule's cells is from 1 to 8, or rows by columns as in 4x2, not {value!r}"
            )
        return int(parts[1] or 1), int(parts[2])
    if value == "off":
        return _WHEN_OFF[name]
    if not re.fullmatch("[1-9][0-9]{0,9}", value) or int(value) > _LARGEST[name]:
        raise ValueError(f"the schedule's {name} is off or from 1 to {_LARGEST[name]:,}, not {value!r}")
    return int(value)
