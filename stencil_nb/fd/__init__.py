"""Finite differences on staggered grids, as plain NumPy functions with ParallelStencil's names.

x, y and z are axes 0, 1 and 2. The suffix `a` keeps the other axes whole, and `i` cuts them to `1:-1`. A bare
name acts on all axes. The names are written out so that editors and type checkers see them.
"""

import numpy as np

from stencil_nb.fd.boundaries import dirichlet, neumann, periodic
from stencil_nb.fd.grid import Grid
from stencil_nb.fd.operators import (
    difference,
    harmonic_mean,
    inner,
    laplacian,
    maxloc,
    mean,
    minloc,
    second_difference,
)

__all__ = [  # noqa: RUF022
    "Grid", "dirichlet", "neumann", "periodic",
    "inner", "difference", "second_difference", "mean", "harmonic_mean", "maxloc", "minloc", "laplacian",
    "inn", "inn_x", "inn_y", "inn_z", "inn_xy", "inn_xz", "inn_yz",
    "d", "d_xa", "d_ya", "d_za", "d_xi", "d_yi", "d_zi",
    "d2", "d2_xa", "d2_ya", "d2_za", "d2_xi", "d2_yi", "d2_zi",
    "av", "av_xa", "av_ya", "av_za", "av_xya", "av_xza", "av_yza",
    "av_xi", "av_yi", "av_zi", "av_xyi", "av_xzi", "av_yzi",
    "harm", "harm_xa", "harm_ya", "harm_za", "harm_xya", "harm_xza", "harm_yza",
    "harm_xi", "harm_yi", "harm_zi", "harm_xyi", "harm_xzi", "harm_yzi",
]  # fmt: skip


def inn(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements of every axis."""
    return inner(A)


def inn_x(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along x."""
    return inner(A, 0)


def inn_y(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along y."""
    return inner(A, 1)


def inn_z(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along z."""
    return inner(A, 2)


def inn_xy(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along x and y."""
    return inner(A, 0, 1)


def inn_xz(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along x and z."""
    return inner(A, 0, 2)


def inn_yz(A: np.ndarray) -> np.ndarray:
    """A view without the first and last elements along y and z."""
    return inner(A, 1, 2)


def d(A: np.ndarray) -> np.ndarray:
    """Differences along every axis in turn. Beyond 1-D that is the mixed difference."""
    return difference(A)


def d_xa(A: np.ndarray) -> np.ndarray:
    """Differences along x, with the other axes whole."""
    return difference(A, 0)


def d_ya(A: np.ndarray) -> np.ndarray:
    """Differences along y, with the other axes whole."""
    return difference(A, 1)


def d_za(A: np.ndarray) -> np.ndarray:
    """Differences along z, with the other axes whole."""
    return difference(A, 2)


def d_xi(A: np.ndarray) -> np.ndarray:
    """Differences along x, with the other axes cut to `1:-1`."""
    return difference(A, 0, trim=True)


def d_yi(A: np.ndarray) -> np.ndarray:
    """Differences along y, with the other axes cut to `1:-1`."""
    return difference(A, 1, trim=True)


def d_zi(A: np.ndarray) -> np.ndarray:
    """Differences along z, with the other axes cut to `1:-1`."""
    return difference(A, 2, trim=True)


def d2(A: np.ndarray) -> np.ndarray:
    """Second differences along every axis in turn. Beyond 1-D that is not the `laplacian`."""
    return second_difference(A)


def d2_xa(A: np.ndarray) -> np.ndarray:
    """Second differences along x, with the other axes whole."""
    return second_difference(A, 0)


def d2_ya(A: np.ndarray) -> np.ndarray:
    """Second differences along y, with the other axes whole."""
    return second_difference(A, 1)


def d2_za(A: np.ndarray) -> np.ndarray:
    """Second differences along z, with the other axes whole."""
    return second_difference(A, 2)


def d2_xi(A: np.ndarray) -> np.ndarray:
    """Second differences along x, with the other axes cut to `1:-1`."""
    return second_difference(A, 0, trim=True)


def d2_yi(A: np.ndarray) -> np.ndarray:
    """Second differences along y, with the other axes cut to `1:-1`."""
    return second_difference(A, 1, trim=True)


def d2_zi(A: np.ndarray) -> np.ndarray:
    """Second differences along z, with the other axes cut to `1:-1`."""
    return second_difference(A, 2, trim=True)


def av(A: np.ndarray) -> np.ndarray:
    """Means of the 2, 4 or 8 neighbours along all axes."""
    return mean(A)


def av_xa(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along x, with the other axes whole."""
    return mean(A, 0)


def av_ya(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along y, with the other axes whole."""
    return mean(A, 1)


def av_za(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along z, with the other axes whole."""
    return mean(A, 2)


def av_xya(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along x and y, with the other axes whole."""
    return mean(A, 0, 1)


def av_xza(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along x and z, with the other axes whole."""
    return mean(A, 0, 2)


def av_yza(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along y and z, with the other axes whole."""
    return mean(A, 1, 2)


def av_xi(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along x, with the other axes cut to `1:-1`."""
    return mean(A, 0, trim=True)


def av_yi(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along y, with the other axes cut to `1:-1`."""
    return mean(A, 1, trim=True)


def av_zi(A: np.ndarray) -> np.ndarray:
    """Means of 2 neighbours along z, with the other axes cut to `1:-1`."""
    return mean(A, 2, trim=True)


def av_xyi(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along x and y, with the other axes cut to `1:-1`."""
    return mean(A, 0, 1, trim=True)


def av_xzi(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along x and z, with the other axes cut to `1:-1`."""
    return mean(A, 0, 2, trim=True)


def av_yzi(A: np.ndarray) -> np.ndarray:
    """Means of 4 neighbours along y and z, with the other axes cut to `1:-1`."""
    return mean(A, 1, 2, trim=True)


def harm(A: np.ndarray) -> np.ndarray:
    """Harmonic means of the 2, 4 or 8 neighbours along all axes."""
    return harmonic_mean(A)


def harm_xa(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along x, with the other axes whole."""
    return harmonic_mean(A, 0)


def harm_ya(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along y, with the other axes whole."""
    return harmonic_mean(A, 1)


def harm_za(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along z, with the other axes whole."""
    return harmonic_mean(A, 2)


def harm_xya(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along x and y, with the other axes whole."""
    return harmonic_mean(A, 0, 1)


def harm_xza(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along x and z, with the other axes whole."""
    return harmonic_mean(A, 0, 2)


def harm_yza(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along y and z, with the other axes whole."""
    return harmonic_mean(A, 1, 2)


def harm_xi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along x, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 0, trim=True)


def harm_yi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along y, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 1, trim=True)


def harm_zi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 2 neighbours along z, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 2, trim=True)


def harm_xyi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along x and y, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 0, 1, trim=True)


def harm_xzi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along x and z, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 0, 2, trim=True)


def harm_yzi(A: np.ndarray) -> np.ndarray:
    """Harmonic means of 4 neighbours along y and z, with the other axes cut to `1:-1`."""
    return harmonic_mean(A, 1, 2, trim=True)
