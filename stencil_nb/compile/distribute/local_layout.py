"""Where the planes that a rank holds lie in its own memory."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stencil_nb.compile.distribute.intervals import Planes


@dataclass(frozen=True)
class Room:
    """The runs follow each other as they do round a circle, so a periodic halo lies beside its slab."""

    length: int
    held: Planes
    owned: range
    has_bin: bool
    """Its first plane takes what is written to planes that it does not hold."""

    @cached_property
    def _starts(self) -> dict[range, int]:
        runs = self.held.runs
        gaps = [(run.start - runs[k - 1].stop) % self.length for k, run in enumerate(runs)]
        first = gaps.index(max(gaps)) if runs else 0
        ordered = runs[first:] + runs[:first]
        return {run: self.has_bin + sum(map(len, ordered[:k])) for k, run in enumerate(ordered)}

    @property
    def size(self) -> int:
        """Even an empty room has an address of its own."""
        return max(self.has_bin + len(self.held), 1)

    def shift(self, planes: range) -> int:
        """The place of planes that it holds, minus their number."""
        return next(start - run.start for run, start in self._starts.items() if planes.start in run)

    def place(self, planes: range) -> range:
        shift = self.shift(planes) if planes else -planes.start
        return range(planes.start + shift, planes.stop + shift)

    def table(self) -> np.ndarray:
        """The place of every plane. Its pages of zeros take no memory."""
        table = np.zeros(self.length, np.int64)
        for run, start in self._starts.items():
            table[run.start : run.stop] = np.arange(start, start + len(run))
        return table
