"""Choosing axes, and slicing along them."""

import numpy as np

ALL, INNER, LOWER, UPPER = slice(None), slice(1, -1), slice(None, -1), slice(1, None)
NAMES = "xyz"


def chosen(A: np.ndarray, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The axes in rising order, counted from the front. None at all stands for every axis."""
    if isinstance(A, (int, float, complex, list, tuple)):
        raise TypeError(f"expected an array, not {type(A).__name__}")
    found = tuple(k for k in range(A.ndim) if not axes or k in axes or k - A.ndim in axes)
    if not found or len(found) < len(axes):
        raise ValueError(_fault(A.shape, axes))
    return found


def _fault(shape: tuple[int, ...], axes: tuple[int, ...]) -> str:
    for axis in axes or (0,):
        if not isinstance(axis, int | np.integer):
            return f"an axis is an integer, not {axis!r}"
        if not -len(shape) <= axis < len(shape):
            name = f" ({NAMES[axis]})" if 0 <= axis < len(NAMES) else ""
            return f"a {len(shape)}-D array, of shape {shape}, has no axis {axis}{name}"
    return f"an axis is repeated in {axes}"


def along(axis: int, key: slice | int) -> tuple[slice | int, ...]:
    """The index that applies `key` to one axis."""
    return (ALL,) * axis + (key,)


def trimmed(A: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Without the ends of all the other axes."""
    return A[tuple(ALL if k in axes else INNER for k in range(A.ndim))]
