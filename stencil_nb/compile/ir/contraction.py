"""The meaning of a product that ranks compute together: labels for the axes, as in `np.einsum`.

Unlike a `Product`, it says nothing of how the arrays lie in memory, and so holds for any blocks of them too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Labels = tuple[int, ...]


class Window(NamedTuple):
    """The part of an array that a contraction sees. So slices and transposes need no copy."""

    planes: tuple[range, ...]
    """Along each axis of the array."""
    axes: tuple[int, ...]
    """Those that have a label, best in their order in memory. The others have one plane."""
    labels: Labels
    """Of those axes. No label comes twice."""

    def of(self, array: Any) -> Any:
        """A view, with an axis for each label."""
        others = [axis for axis in range(array.ndim) if axis not in self.axes]
        key = tuple(
            slice(side.start, side.stop if side.stop >= 0 else None, side.step) for side in self.planes
        )
        return array[key].transpose(*others, *self.axes)[(0,) * len(others)]


@dataclass(frozen=True)
class Contraction:
    """The product of two arrays, summed over the labels that the result lacks. Both arrays have those."""

    result: Window
    left: Window
    right: Window

    @functools.cached_property
    def _roles(self) -> tuple[Labels, Labels, Labels, Labels]:
        """The labels of a stack of matrices, and of its rows, the terms of its sums, and its columns."""
        result, left, right = self.result.labels, self.left.labels, self.right.labels
        return (
            tuple(label for label in result if label in left and label in right),
            tuple(label for label in left if label not in right),
            tuple(label for label in left if label not in result),
            tuple(label for label in right if label not in left),
        )

    def matrices(self, side: int, view: Any, dtype: np.dtype) -> Any:
        """Any box of the left (0) or the right (1) window, as a stack of matrices that BLAS can take."""
        stack, *sides = self._roles
        labels, down, across = (self.left, self.right)[side].labels, sides[side], sides[side + 1]
        view = _arranged(view, labels, stack + down + across)
        ends = len(stack), len(stack) + len(down)
        view = view.reshape(*view.shape[: ends[0]], math.prod(view.shape[ends[0] : ends[1]]), -1)
        is_plain = min(view.strides[-2:]) == view.itemsize or 1 in view.shape[-2:]
        return view.astype(dtype, copy=not is_plain)

    def multiply(self, xp: Any, left: Any, right: Any, out: Any, adds: bool, spare_bytes: int) -> None:
        """Store or add the product of two `matrices` in a box of the result's window."""
        stack, rows, _, columns = self._roles
        out = _arranged(out, self.result.labels, stack + rows + columns)
        out = out if rows else out[(slice(None),) * len(stack) + (None,)]
        out = out if columns else out[..., None]
        if out.ndim == left.ndim and not adds:
            xp.matmul(left, right, out=out)
            return
        count, merged = max(spare_bytes * len(out) // out.nbytes, 1), len(left) // len(out)
        for first in range(0, len(out), count):
            band = out[first : first + count]
            factors = left[first * merged :][: count * merged], right[first:][:count] if stack else right
            if adds:
                band += xp.matmul(*factors).reshape(band.shape)
            else:
                band[...] = xp.matmul(*factors).reshape(band.shape)

    def bound(self, xp: Any, left: Any, right: Any, out: Any) -> Callable[[], object]:
        """The call on whole arrays, in NumPy or CuPy."""

        def call() -> None:
            views = self.left.of(left), self.right.of(right)
            first, second = (self.matrices(side, view, out.dtype) for side, view in enumerate(views))
            self.multiply(xp, first, second, self.result.of(out), False, out.nbytes)

        return call


def _arranged(view: Any, labels: Labels, wanted: Sequence[int]) -> Any:
    return view.transpose([labels.index(label) for label in wanted])
