"""Where a sample's elements lie: at their indices, or at the coordinates that `--axes` gives."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.widgets.sampling.fields import Curve, Image
from stencil_nb.widgets.sampling.watch import Watch
from stencil_nb.widgets.view import Axis

_TALLEST, _WIDEST = 1 / 6, 12
"""Beyond these proportions, a side would all but vanish."""
_MOST_GHOSTS = 4
"""A field with so many more elements than its coordinates, or fewer, is centred on them."""


class Unplaceable(Exception):
    """The message tells the user why."""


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
    directions: tuple[int, int] = (0, 1)
    """Which of x, y and z run across and up."""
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

    def ruler(self, length: int, may_be_uneven: bool) -> Ruler:
        axis, places = self.axis, self._places
        first, count = float(places[0]), max(length, 2) if self._are_ends else len(places)
        spacing = float(places[-1] - first) / (count - 1)
        if abs(length - count) > _MOST_GHOSTS * self._is_even:
            raise Unplaceable(
                f"{axis.name} has {count:,} coordinates, where the field has {length:,} elements. "
                "List the axes in the array's order."
            )
        if self._is_even:
            return Ruler(axis.label, length, first - spacing * (length - count) / 2, spacing, axis)
        if not may_be_uneven:
            raise Unplaceable(f"{axis.name} is not evenly spaced, as an image's coordinates have to be.")
        return Ruler(axis.label, length, first, spacing, axis, places)


def _line_through(coordinates: np.ndarray) -> np.ndarray:
    """The values along the one axis on which they vary, as those of `np.meshgrid` do."""
    axes = range(coordinates.ndim)
    lines = [coordinates[tuple(slice(None) if each == axis else 0 for each in axes)] for axis in axes]
    varying = [line for line in lines if np.ptp(line)] if coordinates.size else []
    return varying[0] if len(varying) == 1 else coordinates.ravel()[:1]


def axes_of(watch: Watch, count: int) -> list[int] | None:
    """Which of so many axes the field has. Of three, `T[:, 5]` has the first and the last."""
    if len(watch.shape) == count:
        return list(range(count))
    if not isinstance(node := ast.parse(watch.text, mode="eval").body, ast.Subscript):
        return None
    indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    spelled = [ast.unparse(index) for index in indices]
    rest = spelled.index("...") if "..." in spelled else len(spelled)
    before, after = spelled[:rest], spelled[rest + 1 :]
    whole = [*before, *[":"] * (count - len(before) - len(after)), *after]
    kept = [axis for axis, index in enumerate(whole) if index == ":"]
    return kept if len(whole) == count and len(kept) == len(watch.shape) else None


def place(watch: Watch, coordinates: Sequence[Coordinates]) -> Placement:
    """Of the watch's latest sample. `coordinates` has an entry for each of the field's axes, or none."""
    sample, shape = watch.latest, watch.shape
    assert isinstance(sample, Curve | Image)
    if isinstance(sample, Curve):
        along = shape.index(sample.length)
        return Placement(
            coordinates[along].ruler(sample.length, True) if coordinates else Ruler("index", sample.length)
        )

    def ruler(axis: int) -> Ruler:
        if coordinates:
            return coordinates[axis].ruler(shape[axis], axis not in sample.axes)
        return Ruler(f"axis {axis}", shape[axis])

    # As in NumPy's images, x is the last axis unless the names say otherwise.
    solid = [axis for axis, length in enumerate(shape) if length > 1][-3:]
    names = {axis: coordinates[axis].axis.name.lower() if coordinates else "" for axis in solid}
    in_order = sorted(solid, key=lambda axis: ({"x": -1, "z": 1}.get(names[axis], 0), -axis))
    across, up = (axis for axis in in_order if axis in sample.axes)
    where = ""
    for axis in set(solid) - set(sample.axes) if coordinates else ():
        index = shape[axis] // 2 if watch.cut.index is None else min(watch.cut.index, shape[axis] - 1)
        cutting, named = ruler(axis), coordinates[axis].axis
        digits = 2 - math.floor(math.log10(abs(cutting.spacing)))
        where = f"{named.name} = {round(float(cutting.at(index)), digits) + 0:.12g} {named.unit}".strip()
    return Placement(
        ruler(across), ruler(up), across < up, (in_order.index(across), in_order.index(up)), where
    )
