"""Checks of what the apps are given, and of their convergence."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from stencil_nb.fd import Grid


def grid_of(grid: Grid, *ranks: int, least: int = 1) -> Grid:
    """The grid, if it is real, has one of these ranks, and has at least so many cells along each axis."""
    if not isinstance(grid, Grid):
        raise TypeError(f"expected a grid, such as fd.Grid((32, 32, 32)), not {type(grid).__name__}")
    if grid.ndim not in ranks:
        raise ValueError(f"the grid must be {' or '.join(f'{rank}-D' for rank in ranks)}, not {grid.ndim}-D")
    if min(grid.cells) < least:
        raise ValueError(f"the grid needs {least} cells or more along each axis, not {grid.cells}")
    if grid.dtype.kind != "f":
        raise ValueError(f"the grid's fields must be real, not {grid.dtype}")
    return grid


def positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if callable(number) or np.ndim(number):
            raise TypeError(f"{name} must be one number, not a field")
    positive_field(**numbers)


def positive_field(**fields: ArrayLike) -> None:
    for name, field in fields.items():
        if not np.all(np.isfinite(field) & np.greater(field, 0)):
            raise ValueError(f"{name} must be positive and finite")


def rounds(check_every: int, max_iterations: int) -> int:
    """How many times an iteration may look at its residual."""
    if not (_is_count(check_every) and _is_count(max_iterations)):
        raise ValueError("check_every and max_iterations must be positive integers")
    return -(-max_iterations // check_every)


def _is_count(value: int) -> bool:
    return isinstance(value, (int, np.integer)) and value > 0


def components(name: str, vector: Sequence[object], grid: Grid) -> None:
    if not isinstance(vector, Sequence) or len(vector) != grid.ndim:
        raise ValueError(f"{name} must be a tuple of {grid.ndim} components")


def converged(what: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        advice = (
            "Raise max_iterations or the tolerance." if np.isfinite(error) else "The solution is not finite."
        )
        raise RuntimeError(f"{what} is {error:.3g}, over the tolerance of {tolerance:.3g}. {advice}")
