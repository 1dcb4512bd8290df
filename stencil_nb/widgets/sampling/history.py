"""The frames that the scrubber goes back through."""

from collections.abc import Sequence
from dataclasses import dataclass

from stencil_nb.widgets.sampling.arrows import Arrows
from stencil_nb.widgets.sampling.fields import Curve, Image
from stencil_nb.widgets.sampling.placement import Placement

MAX_FRAMES = 200
MAX_BYTES = 1 << 26


@dataclass(frozen=True)
class Plot:
    sample: Curve | Image
    placement: Placement
    arrows: Arrows | None = None


@dataclass(frozen=True)
class Moment:
    step: int
    plots: Sequence[Plot | str]
    """For each field, its plot or the reason that there is none."""

    @property
    def size(self) -> int:
        return sum(plot.sample.values.nbytes for plot in self.plots if not isinstance(plot, str))


class History:
    """When it is full, every second frame goes, so that it always spans the run and ends with the newest."""

    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._keep_every, self._since_kept = 1, 0

    def record(self, moment: Moment) -> None:
        moments = self.moments
        is_same_step = bool(moments) and moments[-1].step == moment.step
        if is_same_step or self._since_kept:
            moments = moments[:-1]
        if moments and not is_same_step:
            self._since_kept = (self._since_kept + 1) % self._keep_every
        moments = [*moments, moment]
        if len(moments) > 2 and (len(moments) > MAX_FRAMES or sum(each.size for each in moments) > MAX_BYTES):
            moments, self._keep_every = [*moments[:-1:2], moment], 2 * self._keep_every
        self.moments = moments
