"""The colour maps, and which values the ends of each plot's map stand for."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from bokeh.palettes import all_palettes, interp_palette

from stencil_nb.runtime.session.targets import target_named
from stencil_nb.widgets.sampling.fields import Curve, Sample
from stencil_nb.widgets.sampling.history import Moment, Plot
from stencil_nb.widgets.view import DIVERGING_MAPS

LEVELS = 255
MISSING = "#858585"
CURVE = "#2f8be6"
_TARGETS = {"numpy": "#8c8c8c", "numba": CURVE, "jax": "#e0700f", "cupy": "#3fa34d", "mpi": "#a35fd6"}
_LEAST_SHARE = 0.05
"""A field counts as signed once its weaker sign reaches this share of the stronger."""
_ANCHORS = {
    "gray": ("#000000", "#ffffff"),
    "coolwarm": ("#3b4cc0", "#8db0fe", "#dddddd", "#f4987a", "#b40426"),
}


def target_colour(target: str) -> str:
    return _TARGETS.get(target_named(target).family, CURVE)


@functools.cache
def palette(name: str) -> list[str]:
    if name.endswith("_r"):
        return palette(name.removesuffix("_r"))[::-1]
    if name in _ANCHORS:
        anchors = _ANCHORS[name]
    elif name in DIVERGING_MAPS:
        anchors = all_palettes[name][11][::-1]  # Bokeh's run the other way from Matplotlib's.
    else:
        anchors = all_palettes[name.capitalize()][256]
    return [colour[:7] for colour in interp_palette(anchors, LEVELS)]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_signed: bool = False

    @staticmethod
    def of(sample: Sample, was_signed: bool = False) -> "Scale":
        """A field that has been signed stays so, or its colours would flicker."""
        reach = max(-sample.low, sample.high)
        if was_signed or (sample.varies and min(-sample.low, sample.high) > _LEAST_SHARE * reach):
            return Scale(-reach, reach, True)
        return Scale(sample.low, sample.high)


@dataclass(frozen=True)
class Painted:
    """A plot, with all that is needed to draw it."""

    plot: Plot
    scale: Scale
    colour_map: str
    fastest: float
    """The speed of an arrow of full length."""

    @property
    def caption(self) -> str:
        drawn = self.plot.arrows
        arrows = f"arrows up to {drawn.fastest:.3g}: → {drawn.names[0]} ↑ {drawn.names[1]}" if drawn else ""
        return " · ".join(filter(None, [self.plot.sample.caption, self.plot.placement.where, arrows]))

    @property
    def value_range(self) -> tuple[float, float]:
        """Of a curve's upright axis."""
        margin = 0.05 * (self.scale.high - self.scale.low)
        return self.scale.low - margin, self.scale.high + margin


class Painter:
    """Gives each field its colours, and remembers what should not change from frame to frame."""

    def __init__(self, colour_maps: Sequence[str]) -> None:
        self.colour_maps = colour_maps or ["auto"]
        """One for each field. The last serves for the rest."""
        self._is_fixed = False
        self.forget()

    def forget(self) -> None:
        self._signed: set[int] = set()
        self._fixed: dict[int, tuple[Scale, Scale, float]] = {}

    def fix(self, is_fixed: bool) -> None:
        """Keep the ranges of the next moment that is painted."""
        self._is_fixed, self._fixed = is_fixed, {}

    def paint(self, moment: Moment) -> list[Painted | str]:
        return [
            plot if isinstance(plot, str) else self._paint(n, plot) for n, plot in enumerate(moment.plots)
        ]

    def _paint(self, number: int, plot: Plot) -> Painted:
        sample, name = plot.sample, self.colour_maps[min(number, len(self.colour_maps) - 1)]
        fastest = plot.arrows.fastest if plot.arrows else 0.0
        ranges = Scale.of(sample, number in self._signed), Scale(sample.low, sample.high), fastest
        about_zero, tight, fixed_speed = self._fixed.setdefault(number, ranges) if self._is_fixed else ranges
        if about_zero.is_signed:
            self._signed.add(number)
        if name == "auto":
            name = "RdBu_r" if about_zero.is_signed else "inferno"
        has_a_middle = name.removesuffix("_r") in DIVERGING_MAPS or isinstance(sample, Curve)
        return Painted(plot, about_zero if has_a_middle else tight, name, fixed_speed or fastest)
