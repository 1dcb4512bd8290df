"""One rank's part of an array, as it is kept between launches."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import residence
from stencil_nb.compile.backends.mpi.rank.transfers import swap
from stencil_nb.compile.backends.remote_field import Picks
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.distribute.local_layout import LocalLayout
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape

_MARGIN = 72
"""Planes reserved on each side of a slab, for halos. The planes take no memory until they are written."""


class LocalArray:
    """Its axes are in the memory order of the whole array, and so are those of all that describes it."""

    def __init__(
        self, shape: Shape, distribution: Distribution, rank: int, memory: np.ndarray, place: Box
    ) -> None:
        """`shape` is the whole array's, and `place` is where the rank's block lies in `memory`."""
        self.shape, self.distribution, self._rank = shape, distribution, rank
        self._memory, self._place = memory, place
        self._loan: weakref.ref[np.ndarray] | None = None

    @staticmethod
    def of_zeros(shape: Shape, dtype: np.dtype, distribution: Distribution, rank: int) -> LocalArray:
        lengths = tuple(map(len, distribution.box(shape, rank)))
        margins = [min(_MARGIN, n + 2) * (k == 0 and distribution.axes == [0]) for k, n in enumerate(lengths)]
        place = tuple(range(margin, margin + n) for margin, n in zip(margins, lengths, strict=True))
        memory = np.zeros([side.start + side.stop for side in place], dtype)
        return LocalArray(shape, distribution, rank, memory, place)

    @property
    def box(self) -> Box:
        """Where the rank's block lies in the whole array."""
        return self.distribution.box(self.shape, self._rank)

    @property
    def values(self) -> np.ndarray:
        """A view of the rank's block."""
        residence.fetch(self._memory)
        return self._memory[boxes.key(self._place)]

    def at(self, picks: Picks) -> np.ndarray:
        """The indices count in the whole array."""
        sides = zip(picks, self.box, self._place, strict=True)
        return residence.picked(self._memory, [each - side.start + own.start for each, side, own in sides])

    def lend(self) -> np.ndarray:
        """A view of the block for the script to keep. It is the `base` of all views that are taken of it."""
        view = self._loan() if self._loan else None
        if view is None:
            view = np.lib.stride_tricks.as_strided(self.values)
            self._loan = weakref.ref(view)
        return view

    @property
    def is_lent(self) -> bool:
        return self._loan is not None and self._loan() is not None

    def view(self, box: Box) -> np.ndarray:
        """Of a box of the whole array that lies in the rank's block."""
        sides = zip(box, self.box, strict=True)
        return self.values[boxes.key(tuple(range(a.start - b.start, a.stop - b.start) for a, b in sides))]

    def with_halos(self, layout: LocalLayout | None, order: list[int]) -> np.ndarray:
        """Memory in a local layout, whose axes lie in `order`. The block is copied only if it has to be."""
        if layout is None:
            return self._memory
        shape, place = tuple(layout.shape[k] for k in order), tuple(layout.local_block[k] for k in order)
        first = self._place[0].start - place[0].start
        has_same_planes = (shape[1:], place[1:]) == (self._memory.shape[1:], self._place[1:])
        if not (has_same_planes and 0 <= first <= len(self._memory) - shape[0]):
            memory = np.zeros(shape, self._memory.dtype)
            memory[boxes.key(place)] = self.values
            self._memory, self._place, first = memory, place, 0
        return self._memory[first : first + shape[0]]

    def redistribute(self, communicator: Any, wanted: Distribution) -> None:
        """Move to other blocks. All ranks have to call, and each box of the array has to have one owner."""
        if wanted != self.distribution:
            new = LocalArray.of_zeros(self.shape, self._memory.dtype, wanted, self._rank)
            self.copy_to(communicator, new)
            self.distribution, self._memory, self._place = wanted, new._memory, new._place

    def copy_to(self, communicator: Any, other: LocalArray) -> None:
        """If the other has other blocks, all ranks have to call."""
        if other.distribution != self.distribution:
            targets = other.distribution.owners(self.shape, self.box, self._rank)
            sources = self.distribution.owners(self.shape, other.box, self._rank)
            sends = [(peer, self.view(box)) for peer, box in targets]
            swap(communicator, sends, [(peer, other.view(box)) for peer, box in sources])
        elif other._memory is not self._memory:
            other.values[...] = self.values
