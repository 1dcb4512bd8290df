"""A_eff, the least memory traffic, for the steps that Python runs, whole or in compiled pieces.

Adding up the pieces would count temporaries, and some arrays twice. So the loop is analysed once as a whole,
leaving out what has no compiled form, and the iterations are counted. The figure is the same on every target.
"""

from collections.abc import Sequence

from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Analysis
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.session.session import OutermostLoop, Session

_WORTH_ANALYSING = 0.25
"""`auto` leaves a shorter run in NumPy without figures, because the analysis would be much of its time."""


class TrafficMeter:
    def __init__(self, session: Session, site: Site, counts: OutermostLoop) -> None:
        self._session, self._site, self._counts = session, site, counts
        self.analysis: Analysis | None = None

    def add_to_report(self, roots: Sequence[object], is_over_a_range: bool, is_plotted: bool) -> None:
        session, report, recorder = self._session, self._session.report, self._session.recorder
        iterations, compiled = self._counts.iterations, self._counts.compiled_bytes
        is_short = session.tier_up and not report.kernels and session.clock.seconds() < _WORTH_ANALYSING
        if not iterations[self._site.span] or (is_short and not is_plotted):
            return
        self.analysis = self.analysis or self._site.estimator(is_over_a_range).analyse(session, roots)
        if isinstance(self.analysis, Lowered):
            worth = self.analysis.traffic.per_iteration
            report.effective_bytes += sum(count * worth.get(span, 0) for span, count in iterations.items())
            report.effective_bytes += sum(moved for span, moved in compiled.items() if span in worth)
            recorder.record.traffic = self.analysis.traffic.description
            if not report.kernels and recorder.is_new(self.analysis):
                recorder.record.listers.append(self.analysis.lister(session.options.settings))
        else:
            report.effective_bytes += sum(compiled.values())
        iterations.clear()
        compiled.clear()
