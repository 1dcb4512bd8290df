"""A_eff, the least memory traffic, for the steps that Python runs, whole or in compiled pieces.

Adding up the pieces would count temporaries, and some arrays twice. So the loop is analysed once as a whole,
leaving out what has no compiled form, and the iterations are counted. The figure is the same on every target.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence

from stencil_nb.compile.errors import Span
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Analysis
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.session.report import Fallback
from stencil_nb.runtime.session.session import OutermostLoop, Session


class TrafficMeter:
    def __init__(self, session: Session, site: Site, counts: OutermostLoop) -> None:
        self._session, self._site, self._counts = session, site, counts
        self.analysis: Analysis | None = None

    def add_to_report(self, roots: Sequence[object], is_over_a_range: bool) -> None:
        session, report, recorder = self._session, self._session.report, self._session.recorder
        iterations, compiled = self._counts.iterations, self._counts.compiled_bytes
        if not (iterations[self._site.span] and session.is_countable):
            return
        with session.tier_up.for_figures() if session.tier_up else contextlib.nullcontext():
            self.analysis = self.analysis or self._site.estimator(is_over_a_range).analyse(session, roots)
        if isinstance(self.analysis, Lowered):
            worth = self.analysis.traffic.per_iteration
            session.is_countable &= not (self._counts.has_unseen_work and len(worth) > 1)
            report.effective_bytes += sum(count * worth.get(span, 0) for span, count in iterations.items())
            report.effective_bytes += sum(moved for span, moved in compiled.items() if span in worth)
            recorder.record.traffic = self.analysis.traffic.description
            if not report.kernels and recorder.is_new(self.analysis):
                recorder.record.listers.append(self.analysis.lister(session.options.settings))
        else:
            report.effective_bytes += sum(compiled.values())
        iterations.clear()
        compiled.clear()


class Sample:
    """What two hooked iterations of a loop have counted, from which the counts of its plain laps follow."""

    def __init__(self, session: Session, counts: OutermostLoop) -> None:
        self._session, self._report, self._counts = session, session.report, counts
        self._taken: list[tuple[Counter[Span], Counter[Span | None]]] = []
        self._shares: list[tuple[Fallback, float]] = []
        """Of the iteration's time."""
        self.is_complete = self.is_regular = False

    def _entries(self) -> list[Fallback]:
        return [*self._report.fallbacks, *self._report.blas_calls]

    def begin(self) -> None:
        self._before = Counter(self._counts.iterations), Counter(self._counts.compiled_bytes)
        self._seconds = {id(entry): entry.seconds for entry in self._entries()}

    def end(self, seconds: float) -> None:
        counts, (iterations, moved) = self._counts, self._before
        taken = Counter(counts.iterations) - iterations, Counter(counts.compiled_bytes) - moved
        self._taken = [*self._taken[-1:], taken]
        self.is_complete, self.is_regular = len(self._taken) == 2, self._taken[0][0] == taken[0]
        spent = ((entry, entry.seconds - self._seconds.get(id(entry), 0.0)) for entry in self._entries())
        self._shares = [(entry, min(own / seconds, 1.0)) for entry, own in spent if own > 0 and seconds > 0]

    def extrapolate(self, iterations: int, seconds: float) -> None:
        counts, (inner, moved) = self._counts, self._taken[-1]
        self._session.is_countable &= self.is_regular
        for span, count in inner.items():
            counts.iterations[span] += iterations * count
        for place, count in moved.items():
            counts.compiled_bytes[place] += iterations * count
        for entry, share in self._shares:
            entry.seconds += share * seconds
