"""Which values the ends of a plot's colour map stand for."""

from dataclasses import dataclass

from bokeh.palettes import RdBu11, inferno, interp_palette

from stencil_nb.widgets.sampling.fields import Sample

LEVELS = 255
PALETTES = {False: inferno(LEVELS), True: interp_palette(RdBu11, LEVELS)}
"""By whether the field is signed."""
MISSING = "#858585"
_LEAST_SHARE = 0.05
"""A field counts as signed once its weaker sign reaches this share of the stronger."""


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
