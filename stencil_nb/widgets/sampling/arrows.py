"""A velocity at a few hundred places of an image, and the outlines of its arrows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stencil_nb.widgets.sampling.fields import Image
from stencil_nb.widgets.sampling.origin import MOST_GHOSTS, Origin, Track, Unplaceable, are_alike
from stencil_nb.widgets.sampling.placement import Placement, Ruler, direction_named
from stencil_nb.widgets.sampling.watch import Watch
from stencil_nb.widgets.view import Axis

_ARROWS = 260
_BARB = 0.38 * np.exp(0.45j)
"""From an arrow's tip back along a side of its head, in lengths of the arrow."""
_SHORTEST = 0.04
"""As a share of the longest. A shorter arrow would be a speck."""


@dataclass(frozen=True)
class Arrows:
    velocities: np.ndarray
    """Rows and columns as they are drawn. The real part points across, and the imaginary part up."""
    names: tuple[str, str]
    """Of the components that point across and up."""

    @property
    def fastest(self) -> float:
        return float(np.nan_to_num(np.abs(self.velocities)).max())

    def outlines(self, placement: Placement, fastest: float) -> np.ndarray:
        """Each arrow's tail, tip and two barbs: complex, from 0 to 1 across and up the image."""
        assert placement.up is not None
        (rows, columns), aspect = self.velocities.shape, placement.aspect
        middles = aspect * _middles(columns) + 1j * _middles(rows)[:, None]
        with np.errstate(all="ignore"):
            shares = self.velocities / fastest
            is_drawn = np.isfinite(shares) & (np.abs(shares) > _SHORTEST)
        shares, middles = shares[is_drawn], middles[is_drawn]
        # Where the picture is squeezed, so are the directions: they stay tangent to the flow.
        has_one_unit = placement.across.unit == placement.up.unit
        squeeze = aspect * placement.up.extent / placement.across.extent if has_one_unit else 1
        directions = np.exp(1j * np.arctan2(shares.imag, squeeze * shares.real))
        shafts = directions * np.abs(shares).clip(max=2) * 1.1 * min(aspect / columns, 1 / rows)
        tips = middles + shafts / 2
        points = np.stack([tips - shafts, tips, tips - shafts * _BARB, tips - shafts * _BARB.conjugate()], 1)
        return points.real / aspect + 1j * points.imag


def _middles(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def arrows_on(
    field: Watch, placement: Placement, components: Sequence[Watch], axes: Sequence[Axis]
) -> Arrows:
    assert placement.up is not None and isinstance(field.latest, Image)
    origin = field.origin()
    up, across = field.latest.axes[::-1] if placement.is_transposed else field.latest.axes
    directions = _directions(origin, axes if placement.across.axis else (), len(components))
    if across not in directions or up not in directions:
        raise Unplaceable(
            f"it is not clear which way {field.text} faces. Give the two components in its plane."
        )
    if max(directions[across], directions[up]) >= len(components):
        raise Unplaceable("this slice needs a third component.")
    indices = {
        up: _spread(placement.up, math.sqrt(_ARROWS / placement.aspect))[:, None],
        across: _spread(placement.across, math.sqrt(_ARROWS * placement.aspect))[None, :],
    }
    first, second = (components[directions[axis]] for axis in (across, up))
    parts = [_values_at(indices, field, origin, component) for component in (first, second)]
    return Arrows(parts[0] + 1j * parts[1], (first.text, second.text))


def _directions(origin: Origin, axes: Sequence[Axis], count: int) -> dict[int, int]:
    """For the field's axes, which of so many components lies along each. It is empty if that is unknown."""
    solid = list(origin.tracks)[-3:]
    if not axes:
        if count == 2 or len(solid) == 3:
            return {axis: direction for direction, axis in enumerate(reversed(solid))}
        last = len(origin.array_shape) - 1
        return {axis: last - origin.tracks[axis].axis for axis in solid} if last >= 2 else {}
    entries = origin.among(len(axes))
    assert entries is not None
    # Only the last three axes are space, unless the field runs along an earlier one.
    others = [entry for entry in range(len(axes)) if entry not in map(entries.get, solid)]
    space = sorted([*(entries[axis] for axis in solid), *others[::-1]][:3])
    named = {entry: way for entry in space if (way := direction_named(axes[entry])) is not None}
    if count == 3 and len(space) == 2 and len(named) < 2:
        return {}
    free = (way for way in range(3) if way not in named.values())
    ways = {entry: named[entry] if entry in named else next(free) for entry in space}
    if count == len(solid):
        in_order = sorted(solid, key=lambda axis: ways[entries[axis]])
        return {axis: direction for direction, axis in enumerate(in_order)}
    return {axis: ways[entries[axis]] for axis in solid}


def _spread(ruler: Ruler, most: float) -> np.ndarray:
    """The field's indices under a row of arrows, in the order in which they are drawn."""
    indices = _middles(min(round(most), ruler.length)) * ruler.length - 0.5
    return indices if ruler.spacing > 0 else indices[::-1]


def _values_at(indices: dict[int, np.ndarray], field: Watch, origin: Origin, component: Watch) -> np.ndarray:
    """NaN beyond the component's ends. It may be staggered, and sliced otherwise than the field."""
    if isinstance(sample := component.latest, str):
        raise Unplaceable(sample.removeprefix("--arrows: "))
    own = component.origin()
    lengths = ([track.array_length for _, track in _in_order(each)] for each in (origin, own))
    # One that is transposed or flipped, or is from another grid, has been made to match the field as shown.
    is_turned = _in_order(own) != list(own.tracks.items()) or any(t.step < 0 for t in own.tracks.values())
    if is_turned or not are_alike(*lengths):
        if len(own.tracks) != len(origin.tracks) or not are_alike(component.shape, field.shape):
            raise Unplaceable(
                f"{component.text} has shape {component.shape}, and {field.text} has {field.shape}."
            )
        origin, own = Origin.whole(field.shape), Origin.whole(component.shape)
    assert isinstance(sample, Image)
    picks, is_inside = {}, np.array(True)
    for (axis, track), (own_axis, own_track) in list(zip(_in_order(origin), _in_order(own), strict=True))[
        -3:
    ]:
        place = track.from_the_middle(indices[axis] if axis in indices else field.index_of_the_cut(axis))
        index, length = (place - own_track.from_the_middle(0)) / own_track.step, component.shape[own_axis]
        if (
            (axis in indices) != (own_axis in sample.axes)
            or (len(origin.array_shape) == len(own.array_shape) and track.axis != own_track.axis)
            or (axis not in indices and abs(index - component.index_of_the_cut(own_axis)) > MOST_GHOSTS / 2)
        ):
            raise Unplaceable(f"{component.text} and {field.text} lie in different planes. Slice them alike.")
        if axis in indices:
            kept = sample.values.shape[sample.axes.index(own_axis)]
            picks[own_axis] = np.rint(index.clip(0, length - 1) * (kept - 1) / (length - 1)).astype(int)
            is_inside = is_inside & (index >= -1) & (index <= length)
    shares = sample.values[tuple(picks[axis] for axis in sample.axes)].astype(np.float64)
    return np.where(is_inside, sample.low + shares * (sample.high - sample.low), np.nan)


def _in_order(origin: Origin) -> list[tuple[int, Track]]:
    """The field's axes with their tracks, in the array's order."""
    return sorted(origin.tracks.items(), key=lambda item: item[1].axis)
