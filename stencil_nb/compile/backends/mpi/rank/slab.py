"""One rank's part of an array, as it is kept between launches."""

from __future__ import annotations

import numpy as np

from stencil_nb.compile.distribute.local_layout import LocalLayout
from stencil_nb.compile.ir import nodes as ir

_MARGIN = 72
"""Planes reserved on each side of a slab, for halos. The planes take no memory until they are written."""


def stored_axis(buffer: ir.Buffer, axis: int | None) -> int | None:
    """Where a buffer's axis comes in its memory."""
    return None if axis is None else ir.memory_order(buffer).index(axis)


class Slab:
    """The axes are in the memory order of the whole array. With no `axis`, the array is replicated."""

    def __init__(self, memory: np.ndarray, axis: int | None, owned: range = range(0)) -> None:
        """`memory` has the split axis first, and `owned` counts along that axis of `memory`."""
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
    def of_result(array: np.ndarray, buffer: ir.Buffer, axis: int | None, layout: LocalLayout | None) -> Slab:
        stored, position = array.transpose(ir.memory_order(buffer)), stored_axis(buffer, axis)
        if layout is None or position is None:
            return Slab(stored, None)
        return Slab(np.moveaxis(stored, position, 0), position, layout.local_slab)

    @property
    def values(self) -> np.ndarray:
        """A view of the planes that the rank owns."""
        if self.axis is None:
            return self._memory
        return np.moveaxis(self._memory[self._owned.start : self._owned.stop], 0, self.axis)

    def with_halos(self, layout: LocalLayout | None) -> np.ndarray:
        """Memory in a local layout. The slab is copied only if the halos do not fit its margins."""
        if layout is None:
            return self._memory
        local = layout.local_slab
        first = self._owned.start - local.start
        if first < 0 or first + layout.size > len(self._memory):
            memory = np.zeros((layout.size, *self._memory.shape[1:]), self._memory.dtype)
            memory[local.start : local.stop] = self._memory[self._owned.start : self._owned.stop]
            self._memory, self._owned, first = memory, local, 0
        return self._memory[first : first + layout.size]
