"""Where a sample's elements lie: at their indices, or at the coordinates that `--axes` gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.widgets.sampling.fields import Curve, Image
from stencil_nb.widgets.sampling.origin import MOST_GHOSTS, Origin, Track, Unplaceable
from stencil_nb.widgets.sampling.watch import Watch
from stencil_nb.widgets.view import Axis

_TALLEST, _WIDEST = 1 / 6, 12
"""Beyond these proportions, a side would all but vanish."""
_DIRECTIONS = {"x": 0, "lon": 0, "longitude": 0, "y": 1, "lat": 1, "latitude": 1, "z": 2}


@dataclass(frozen=True)
class Ruler:
    """The places of the elements along one axis."""

    label: str
    length: int
    first: float = 0.0
    spacing: float = 1.0
    axis: Axis | None = None
    """Without it, the places are indices."""
    uneven: np.ndarray | None = None
    """Every place, if they are not evenly spaced."""

    def at(self, indices: Any) -> Any:
        if self.uneven is None:
            return self.first + self.spacing * indices
        return self.uneven[np.asarray(indices, int)]

    @property
    def unit(self) -> str | None:
        return self.axis.unit if self.axis else None

    @property
    def points(self) -> tuple[float, float]:
        """The lowest place and the highest."""
        if self.uneven is not None:
            return float(self.uneven.min()), float(self.uneven.max())
        low, high = sorted([self.first, self.at(max(self.length - 1, 1))])
        return low, high

    @property
    def edges(self) -> tuple[float, float]:
        """The outer edges of the cells around the places."""
        low, high = self.points
        return low - abs(self.spacing) / 2, high + abs(self.spacing) / 2

    @property
    def extent(self) -> float:
        return abs(self.spacing) * self.length


@dataclass(frozen=True)
class Placement:
    across: Ruler
    up: Ruler | None = None
    """A curve has its values there."""
    is_transposed: bool = False
    """The earlier of the array's two axes runs across."""
    where: str = ""
    """The coordinates of a slice."""

    @property
    def aspect(self) -> float:
        """An image's width over its height. Cells are square unless both sides have one unit."""
        assert self.up is not None
        across, up = self.across, self.up
        aspect = across.extent / up.extent if across.unit == up.unit else across.length / up.length
        return min(max(aspect, _TALLEST), _WIDEST)

    def upright(self, values: np.ndarray) -> np.ndarray:
        """An image's rows and columns, such that the coordinates grow along both."""
        assert self.up is not None
        rows, columns = (1 if ruler.spacing > 0 else -1 for ruler in (self.up, self.across))
        return (values.T if self.is_transposed else values)[::rows, ::columns]


class Coordinates:
    """The values of one entry of `--axes`."""

    def __init__(self, axis: Axis, variables: Mapping[str, Any]) -> None:
        self.axis = axis
        try:
            values = [np.asarray(eval(text, dict(variables))) for text in axis.expressions]
        except Exception as error:
            raise Unplaceable(
                f"{':'.join(axis.expressions)} raises {type(error).__name__}: {error}"
            ) from None
        for text, value in zip(axis.expressions, values, strict=True):
            if value.dtype.kind not in "iuf" or not np.isfinite(value).all():
                raise Unplaceable(f"{text} has to be real and finite.")
            if len(values) == 2 and value.size != 1:
                raise Unplaceable(f"{text} has to be one number, and has shape {value.shape}.")
        self._are_ends = len(values) == 2
        self._places = np.concatenate([_line_through(value) for value in values]).astype(np.float64)
        if self._places.size < 2 or self._places[0] == self._places[-1]:
            raise Unplaceable(f"{axis.name} needs coordinates that differ, along one axis.")
        even, spacing = np.linspace(self._places[0], self._places[-1], self._places.size, retstep=True)
        self._is_even = bool(np.abs(self._places - even).max() <= 0.05 * abs(spacing))

    def ruler(self, length: int, track: Track, may_be_uneven: bool) -> Ruler:
        """The coordinates are those of the whole array, unless there is just one for each of the field's."""
        axis, places = self.axis, self._places
        count = track.array_length if self._are_ends else len(places)
        if count != track.array_length and count == length:
            track = Track(track.axis, length)
        if abs(track.array_length - count) > MOST_GHOSTS * self._is_even:
            raise Unplaceable(
                f"{axis.name} has {count:,} coordinates, where the field has {track.array_length:,} "
                "elements. List the axes in the array's order."
            )
        spacing = float(places[-1] - places[0]) / (count - 1)
        if self._is_even:
            first = float(places[0]) + spacing * (track.from_the_middle(0) + (count - 1) / 2)
            return Ruler(axis.label, length, first, spacing * track.step, axis)
        if not may_be_uneven:
            raise Unplaceable(f"{axis.name} is not evenly spaced, as an image's coordinates have to be.")
        places = np.interp(track.first + track.step * np.arange(length), np.arange(count), places)
        return Ruler(axis.label, length, float(places[0]), spacing * track.step, axis, places)


def _line_through(coordinates: np.ndarray) -> np.ndarray:
    """The values along the one axis on which they vary, as those of `np.meshgrid` do."""
    axes = range(coordinates.ndim)
    lines = [coordinates[tuple(slice(None) if each == axis else 0 for each in axes)] for axis in axes]
    varying = [line for line in lines if np.ptp(line)] if coordinates.size else []
    return varying[0] if len(varying) == 1 else coordinates.ravel()[:1]


def direction_named(axis: Axis) -> int | None:
    """0 for x, 1 for y and 2 for z."""
    return _DIRECTIONS.get(axis.name.lower())


def place(watch: Watch, origin: Origin, coordinates: Sequence[Coordinates]) -> Placement:
    """Of the watch's latest sample. It lies at its indices unless the coordinates suit it in number."""
    sample, shape = watch.latest, watch.shape
    assert isinstance(sample, Curve | Image)
    entries = {axis: coordinates[entry] for axis, entry in (origin.among(len(coordinates)) or {}).items()}

    def ruler(axis: int, label: str, may_be_uneven: bool) -> Ruler:
        if entries:
            return entries[axis].ruler(shape[axis], origin.tracks[axis], may_be_uneven)
        return Ruler(label, shape[axis])

    if isinstance(sample, Curve):
        return Placement(ruler(shape.index(sample.length), "index", True))
    # As in NumPy's images, the later axis runs across unless the names say otherwise.
    named = {axis: direction_named(entry.axis) for axis, entry in entries.items()}
    across, up = sorted(sample.axes, key=lambda axis: (1 if named.get(axis) is None else named[axis], -axis))
    where = ""
    for axis in set(sorted(entries)[-3:]) - set(sample.axes):
        cutting, name, unit = ruler(axis, "", True), entries[axis].axis.name, entries[axis].axis.unit
        digits = 2 - math.floor(math.log10(abs(cutting.spacing)))
        coordinate = round(float(cutting.at(watch.index_of_the_cut(axis))), digits) + 0
        where = f"{name} = {coordinate:.12g} {unit}".strip()
    return Placement(
        ruler(across, f"axis {across}", False), ruler(up, f"axis {up}", False), across < up, where
    )
