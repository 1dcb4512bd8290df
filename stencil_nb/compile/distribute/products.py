"""The axes along which the arrays of dense products are best cut: those that need no large messages.

    C[b] = A[b] @ B[b]          along b, which all three have
    v = np.tensordot(M, u, 1)   along the axes of u that are not summed, since M is small

A matrix times a matrix has no such axis. Its blocks of least surface are those that SUMMA wants.
"""

import math
from collections.abc import Iterable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.contraction import Contraction

_SMALL_SHARE = 4
"""An array is small if another of its product is this much larger."""
_PLANES_FOR_BALANCE = 8
"""With so many planes for each rank, one more or less does not matter."""


def quiet_axes(calls: Iterable[ir.Call], names: set[ir.Buffer], axes: list[int], ranks: int) -> list[int]:
    """Those among `axes` of the array with these names, if they are long enough to share out. Else all."""
    quiet, shape = set(axes), next(iter(names)).shape
    for call in calls:
        if isinstance(meaning := call.routine.meaning, Contraction):
            windows = meaning.result, meaning.left, meaning.right
            sizes = [math.prod(map(len, window.planes)) for window in windows]
            large = [k for k, size in enumerate(sizes) if size * _SMALL_SHARE > max(sizes)]
            shared = set.intersection(*(set(windows[k].labels) for k in large))
            for window in (windows[k] for k in large if call.buffers[k] in names):
                quiet &= {
                    axis for axis, label in zip(window.axes, window.labels, strict=True) if label in shared
                }
    planes = math.prod(shape[axis] for axis in quiet)
    is_even = planes % ranks == 0 or planes >= _PLANES_FOR_BALANCE * ranks
    return [axis for axis in axes if axis in quiet] if quiet and is_even else axes
