"""A_eff for the steps that Python runs, whole or in compiled pieces.

Adding up the pieces would count temporaries, and some arrays twice. So the loop is analysed once as a
whole, leaving out what has no compiled form, and the iterations are counted. That is the same on every
target.
"""

from collections import Counter
from collections.abc import Sequence

from stencil_nb.compile.errors import Span
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.sites import Outcome, Site
from stencil_nb.runtime.session.session import Session

_WORTH_ANALYSING = 0.25
"""`auto` leaves a shorter run in NumPy without figures, because the analysis would be much of its time."""


class TrafficMeter:
    def __init__(self, session: Session, site: Site) -> None:
        self._session, self._site = session, site
        self.iterations: Counter[Span] = Counter()
        """For this loop and those inside: the iterations run in Python that are not yet in the report."""
        self.compiled: Counter[Span | None] = Counter()
        """The bytes that compiled regions inside those iterations have counted for themselves."""
        self.outcome: Outcome | None = None

    def settle(self, roots: Sequence[object], counted: bool, wanted: bool) -> None:
        session, report = self._session, self._session.report
        is_cheap = session.tier_up and not report.kernels and session.clock() < _WORTH_ANALYSING
        if not self.iterations[self._site.span] or (is_cheap and not wanted):
            return
        self.outcome = self.outcome or self._site.estimator(counted).analyse(session, roots)
        if isinstance(self.outcome, Lowered):
            worth = self.outcome.traffic.per_iteration
            report.effective_bytes += sum(
                iterations * worth.get(span, 0) for span, iterations in self.iterations.items()
            )
            report.effective_bytes += sum(count for span, count in self.compiled.items() if span in worth)
            report._traffic = self.outcome.traffic.description
            if not report.kernels and session.is_new(self.outcome):
                report._sources.append(self.outcome.lister(session.options.settings))
        else:
            report.effective_bytes += self.compiled.total()
        self.iterations.clear()
        self.compiled.clear()
