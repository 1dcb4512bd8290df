"""One rank's part of an array."""

from __future__ import annotations

import numpy as np

from stencil_nb.compile.distribute.local_layout import Room
from stencil_nb.compile.ir import nodes as ir

_MARGIN = 72
"""Planes to spare on each side, for halos. They take no memory until they are written."""


def stored_axis(buffer: ir.Buffer, axis: int | None) -> int | None:
    """Where a buffer's axis comes in its memory."""
    return None if axis is None else ir.memory_order(buffer).index(axis)


class Slab:
    """Its axes are in the order of the whole array's memory. If none is split, it is all of that."""

    def __init__(self, memory: np.ndarray, axis: int | None, owned: range = range(0)) -> None:
        """`memory` has the planes first, and `owned` are places in it."""
        self._memory, self.axis, self._owned = memory, axis, owned

    @staticmethod
    def of_zeros(shape: ir.Shape, dtype: np.dtype, axis: int | None) -> Slab:
        """`shape` is that of the planes which the rank owns."""
        if axis is None:
            return Slab(np.zeros(shape, dtype), None)
        count, margin = shape[axis], min(_MARGIN, shape[axis] + 2)
        memory = np.zeros((count + 2 * margin, *shape[:axis], *shape[axis + 1 :]), dtype)
        return Slab(memory, axis, range(margin, margin + count))

    @staticmethod
    def of_result(array: np.ndarray, buffer: ir.Buffer, axis: int | None, room: Room | None) -> Slab:
        stored, position = array.transpose(ir.memory_order(buffer)), stored_axis(buffer, axis)
        if room is None or position is None:
            return Slab(stored, None)
        return Slab(np.moveaxis(stored, position, 0), position, room.place(room.owned))

    @property
    def values(self) -> np.ndarray:
        """A view of the planes that the rank owns."""
        if self.axis is None:
            return self._memory
        return np.moveaxis(self._memory[self._owned.start : self._owned.stop], 0, self.axis)

    def with_halos(self, room: Room | None) -> np.ndarray:
        """Memory for all that a room holds, with the owned planes in their places."""
        if room is None:
            return self._memory
        places = room.place(room.owned)
        first = self._owned.start - places.start
        if first < 0 or first + room.size > len(self._memory):
            memory = np.zeros((room.size, *self._memory.shape[1:]), self._memory.dtype)
            memory[places.start : places.stop] = self._memory[self._owned.start : self._owned.stop]
            self._memory, self._owned, first = memory, places, 0
        return self._memory[first : first + room.size]
