"""A staggered grid: where its fields lie, and their shapes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stencil_nb.fd.axes import NAMES

Values = ArrayLike | Callable[..., ArrayLike]
"""A number, an array, or a function of the coordinates."""


class Grid:
    """A box of equal cells in 1, 2 or 3 dimensions. `lengths` and `origin` may be one number for all axes.

    A field lies at `"centre"`, at `"vertex"`, on the faces across an axis (`"x"`, `"y"`, `"z"`), or on the
    edges where two kinds of face meet (`"xy"`, `"xz"`, `"yz"`). `ghosts` adds that many cells at each end.
    """

    def __init__(
        self,
        cells: Sequence[int],
        lengths: float | Sequence[float] = 1.0,
        origin: float | Sequence[float] = 0.0,
        dtype: DTypeLike = np.float64,
    ) -> None:
        if np.ndim(cells) != 1 or not 1 <= len(cells) <= 3 or not all(_is_count(n, 1) for n in cells):
            raise ValueError(f"cells must be 1, 2 or 3 positive integers, such as (64, 32), not {cells!r}")
        self.cells = tuple(map(int, cells))
        self.ndim = len(self.cells)
        self.lengths = self._for_each_axis("lengths", lengths)
        self.origin = self._for_each_axis("origin", origin)
        if min(self.lengths) <= 0:
            raise ValueError(f"lengths must be positive, not {lengths!r}")
        self.spacing = tuple(length / n for length, n in zip(self.lengths, self.cells, strict=True))
        self.dtype: np.dtype = np.dtype(dtype)
        if self.dtype.kind not in "fc":
            raise ValueError(f"dtype must be floating or complex, not {self.dtype}")

    def __repr__(self) -> str:
        return f"Grid({self.cells}, lengths={self.lengths}, origin={self.origin}, dtype='{self.dtype}')"

    def shape(self, at: str = "centre", *, ghosts: int = 0) -> tuple[int, ...]:
        """The shape of a field."""
        if not _is_count(ghosts, 0):
            raise ValueError(f"ghosts must be a whole number of cells, not {ghosts!r}")
        return tuple(n + 2 * ghosts + face for n, face in zip(self.cells, self._on_faces(at), strict=True))

    def coordinates(self, at: str = "centre", *, ghosts: int = 0) -> tuple[np.ndarray, ...]:
        """An array for each axis, which broadcasts against the field."""
        axes = zip(self.shape(at, ghosts=ghosts), self._on_faces(at), self.origin, self.spacing, strict=True)
        lines = [start + h * (np.arange(n) - ghosts + (0 if face else 0.5)) for n, face, start, h in axes]
        real = np.finfo(self.dtype).dtype
        return tuple(np.meshgrid(*(line.astype(real) for line in lines), indexing="ij", sparse=True))

    def field(self, at: str = "centre", values: Values = 0.0, *, ghosts: int = 0) -> np.ndarray:
        """A new field, filled from a number, an array or a function of the coordinates."""
        shape = self.shape(at, ghosts=ghosts)
        given = np.asarray(values(*self.coordinates(at, ghosts=ghosts)) if callable(values) else values)
        if not np.can_cast(given.dtype, self.dtype, "same_kind"):
            raise TypeError(f"a field of {self.dtype} cannot hold values of type {given.dtype}")
        try:
            return np.broadcast_to(given, shape).astype(self.dtype, order="C")
        except ValueError:
            raise ValueError(f"values of shape {given.shape} do not fit a field at {at!r}: {shape}") from None

    def _on_faces(self, at: str) -> list[bool]:
        """For each axis, whether the field lies on the cells' ends and not in their middles."""
        names = NAMES[: self.ndim]
        places = {"centre": "", "vertex": names}
        places |= {place: place for place in ("x", "y", "z", "xy", "xz", "yz") if set(place) <= set(names)}
        if not isinstance(at, str) or at not in places:
            raise ValueError(f"a field of a {self.ndim}-D grid lies at one of {list(places)}, not at {at!r}")
        return [name in places[at] for name in names]

    def _for_each_axis(self, name: str, value: float | Sequence[float]) -> tuple[float, ...]:
        if np.shape(value) in ((), (self.ndim,)):
            numbers = tuple(map(float, np.broadcast_to(value, self.ndim)))
            if all(map(math.isfinite, numbers)):
                return numbers
        raise ValueError(f"{name} must be one finite number, or {self.ndim} of them, not {value!r}")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= least
