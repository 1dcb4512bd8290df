"""The operators for any axes. Each acts on all axes if it is given none.

With `trim`, the axes that it does not act on lose their first and last elements.
"""

from collections.abc import Callable, Sequence

import numpy as np

from stencil_nb.fd.axes import ALL, INNER, LOWER, UPPER, along, chosen, trimmed


def inner(A: np.ndarray, *axes: int) -> np.ndarray:
    """A view without the first and last elements along `axes`."""
    axes = chosen(A, axes)
    return A[tuple(INNER if k in axes else ALL for k in range(A.ndim))]


def difference(A: np.ndarray, *axes: int, trim: bool = False) -> np.ndarray:
    """`A[i + 1] - A[i]` along each of `axes` in turn. `trim` cuts the other axes to `1:-1`."""
    return _of_pairs(np.subtract, A, chosen(A, axes), trim)


def second_difference(A: np.ndarray, *axes: int, trim: bool = False) -> np.ndarray:
    """The difference of differences along each of `axes` in turn. `trim` cuts the other axes to `1:-1`."""
    return _of_pairs(np.subtract, A, chosen(A, axes) * 2, trim)


def mean(A: np.ndarray, *axes: int, trim: bool = False) -> np.ndarray:
    """The mean of the 2, 4 or 8 neighbours along `axes`. `trim` cuts the other axes to `1:-1`."""
    axes = chosen(A, axes)
    # Booleans would not add up, and small integers would overflow.
    return _of_pairs(np.add, A if A.dtype.kind in "fc" else A * 1.0, axes, trim) * 0.5 ** len(axes)


def harmonic_mean(A: np.ndarray, *axes: int, trim: bool = False) -> np.ndarray:
    """The harmonic mean of the 2, 4 or 8 neighbours along `axes`. `trim` cuts the other axes to `1:-1`."""
    axes = chosen(A, axes)
    return 2 ** len(axes) / _of_pairs(np.add, 1 / (trimmed(A, axes) if trim else A), axes, False)


def maxloc(A: np.ndarray) -> np.ndarray:
    """For each inner element, the largest of it and its two neighbours along each axis."""
    return _of_neighbours(np.maximum, A)


def minloc(A: np.ndarray) -> np.ndarray:
    """For each inner element, the smallest of it and its two neighbours along each axis."""
    return _of_neighbours(np.minimum, A)


def laplacian(A: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The second-order Laplacian at the inner elements. `spacing` has an item for each axis."""
    axes = chosen(A, ())
    if isinstance(spacing, (int, float, np.number)) or len(spacing) != len(axes):
        raise ValueError(f"a {A.ndim}-D array needs a spacing for each axis, not {spacing}")
    first, *rest = [_of_pairs(np.subtract, A, (k, k), True) * (1 / spacing[k] ** 2) for k in axes]
    return sum(rest, first)


def _of_pairs(
    combine: Callable[..., np.ndarray], A: np.ndarray, axes: tuple[int, ...], trim: bool
) -> np.ndarray:
    result = trimmed(A, axes) if trim else A
    for axis in axes:
        result = combine(result[along(axis, UPPER)], result[along(axis, LOWER)])
    return result


def _of_neighbours(combine: Callable[..., np.ndarray], A: np.ndarray) -> np.ndarray:
    result = inner(A)
    for axis in chosen(A, ()):
        lines = trimmed(A, (axis,))
        sides = combine(lines[along(axis, slice(None, -2))], lines[along(axis, slice(2, None))])
        result = combine(result, sides)
    return result
