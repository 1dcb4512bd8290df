"""A velocity at a few hundred places of an image, and the outlines of its arrows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stencil_nb.widgets.sampling.fields import Image
from stencil_nb.widgets.sampling.placement import Placement, Unplaceable
from stencil_nb.widgets.sampling.watch import Watch

_ARROWS = 260
_BARB = 0.38 * np.exp(0.45j)
"""From an arrow's tip back along a side of its head, in lengths of the arrow."""
_SHORTEST = 0.04
"""As a share of the longest. A shorter arrow would be a speck."""


@dataclass(frozen=True)
class Arrows:
    velocities: np.ndarray
    """Rows and columns as they are drawn. The real part points across, and the imaginary part up."""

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


def arrows_on(field: Watch, placement: Placement, components: Sequence[Watch]) -> Arrows:
    """The components may differ a little from the field in shape, as on a staggered grid."""
    assert placement.up is not None and isinstance(field.latest, Image)
    if max(placement.directions) >= len(components):
        raise Unplaceable("--arrows: this slice needs a third component, along z.")
    rows = min(round(math.sqrt(_ARROWS / placement.aspect)), placement.up.length)
    columns = min(round(math.sqrt(_ARROWS * placement.aspect)), placement.across.length)
    parts = []
    for component in (components[direction] for direction in placement.directions):
        if isinstance(sample := component.latest, str):
            raise Unplaceable(sample)
        if not isinstance(sample, Image) or not _are_alike(component.shape, field.shape):
            raise Unplaceable(
                f"--arrows: {component.text} has shape {component.shape}, and {field.text} has {field.shape}."
            )
        shares = placement.upright(sample.values)
        picks = (
            (_middles(n) * most).astype(int) for n, most in zip((rows, columns), shares.shape, strict=True)
        )
        parts.append(sample.low + shares[np.ix_(*picks)].astype(np.float64) * (sample.high - sample.low))
    return Arrows(parts[0] + 1j * parts[1])


def _are_alike(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(shape) == len(other) and all(abs(a - b) <= 4 for a, b in zip(shape, other, strict=True))
