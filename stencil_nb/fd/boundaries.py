"""Boundary conditions, which set an array's outermost layers in place.

With no `axis` they go through all the axes in order, so the last one decides the corners.
"""

from typing import Any

import numpy as np

from stencil_nb.fd.axes import along, chosen

Side = complex | np.ndarray | list[Any] | tuple[Any, ...] | None
"""A number, an array or a list that broadcasts to the layer, or None to leave that side alone."""


def dirichlet(A: np.ndarray, low: Side, high: Side, *, axis: int | None = None, ghost: bool = False) -> None:
    """Give `A` the values `low` and `high` at the two ends of an axis. None leaves an end alone.

    The boundary is the outermost layer, or with `ghost` lies half way between that and the next.
    """
    for k in _axes(A, axis, 3 if ghost else 2):
        if low is not None:
            A[along(k, 0)] = _times(2, low) - A[along(k, 1)] if ghost else low
        if high is not None:
            A[along(k, -1)] = _times(2, high) - A[along(k, -2)] if ghost else high


def neumann(
    A: np.ndarray, low: Side = 0, high: Side = 0, *, axis: int | None = None, spacing: float = 1
) -> None:
    """Give `A` the slopes `low` and `high` at the two ends of an axis. None leaves an end alone.

    The outermost layer is a ghost, and the boundary lies half way to the next. Both slopes are along the
    axis, not along the outward normal.
    """
    for k in _axes(A, axis, 3):
        if low is not None:
            A[along(k, 0)] = A[along(k, 1)] - _times(spacing, low)
        if high is not None:
            A[along(k, -1)] = A[along(k, -2)] + _times(spacing, high)


def periodic(A: np.ndarray, *, axis: int | None = None, faces: bool = False) -> None:
    """Fill the ghost layer at each end of an axis from the other end.

    `faces` is for a field that lies on the cells' faces along the axis. Its first and last inner layers are
    then the same place, and the first is copied to the last.
    """
    for k in _axes(A, axis, 4 if faces else 3):
        if faces:
            A[along(k, -2)] = A[along(k, 1)]
        A[along(k, 0)] = A[along(k, -3 if faces else -2)]
        A[along(k, -1)] = A[along(k, 2 if faces else 1)]


def _times(factor: float, side: Any) -> Any:
    """`*` would repeat a list."""
    return factor * (np.array(side) if isinstance(side, (list, tuple)) else side)


def _axes(A: np.ndarray, axis: int | None, layers: int) -> tuple[int, ...]:
    axes = chosen(A, () if axis is None else (axis,))
    for k in axes:
        if A.shape[k] < layers:
            raise ValueError(
                f"this boundary needs {layers} layers along axis {k}, but the shape is {A.shape}"
            )
    return axes
