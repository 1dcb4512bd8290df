"""What a running loop tells the report and the observer: its steps, its traffic, and why it was split."""

import time
from collections.abc import Sequence
from functools import cached_property

from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Skip
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.host.frame_state import FrameState
from stencil_nb.runtime.host.traffic_meter import TrafficMeter
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Fallback
from stencil_nb.runtime.session.session import OutermostLoop

_NOT_A_RANGE = Reason(
    "only a loop over a range or an array compiles whole",
    "Loop over a range, or make the items an array with np.array(...).",
)


class LoopReport:
    def __init__(self, frame: FrameState, site: Site, counts: OutermostLoop) -> None:
        self._frame, self._session, self._site, self._counts = frame, frame.session, site, counts
        self.decline: Decline | None = None
        """Of the last offer."""
        self.iterations_in_pieces = 0
        self._start = time.perf_counter()
        self._work_before, self._steps_before = frame.session.recorder.array_work, frame.session.report.steps

    def count_steps(self, done: int) -> None:
        """Of the outermost loop."""
        session = self._session
        if session.tier_up or session.suspended or session.recorder.array_work > self._work_before:
            session.report.steps = self._steps_before + done

    @cached_property
    def _meter(self) -> TrafficMeter:
        return TrafficMeter(self._session, self._site, self._counts)

    def add_traffic(self, roots: Sequence[object], is_over_a_range: bool, lowered: Lowered | None) -> None:
        session = self._session
        if session.tier_up and lowered:
            self._meter.analysis = lowered
        self._meter.add_to_report(roots, is_over_a_range)
        if isinstance(self._meter.analysis, Skip) and session.recorder.array_work == self._work_before:
            session.report.steps = self._steps_before  # It was no time loop after all.

    def notify(self, done: int, total: int | None, is_last: bool) -> None:
        session, frame, site = self._session, self._frame, self._site
        mirrors, in_a_function = session.mirrors, site.region.cell_names is not None
        access = frame.lookup, mirrors.inspect, mirrors.download_all, frame.assign, frame.is_local
        session.notify(Progress(done, total, session.report, *access, site.loop, in_a_function, is_last))

    def end(self, done: int, is_over_items: bool, is_outermost: bool, awaits_code: bool) -> None:
        """Say why Python ran the loop, if it did."""
        session = self._session
        if self.iterations_in_pieces <= max(done // 2, 1):
            if self.decline and session.tier_up:
                self._note_decline(session.recorder.record.declined_loops, self.decline)
        elif self.decline:
            self._note_decline(session.report.split_loops, self.decline)
        elif is_over_items:
            if is_outermost:
                self._note_decline(session.report.split_loops, Decline(_NOT_A_RANGE))
        elif awaits_code:
            self._note(session.report.split_loops, "the code for the whole loop was not ready")
        else:
            self._note(session.report.split_loops, "most of its steps take a path that has no compiled form")

    def _note_decline(self, entries: list[Fallback], decline: Decline) -> None:
        span = decline.span or self._site.span
        place = f"on line {span.line}, " * (span.line != self._site.span.line)
        self._note(entries, place + decline.reason)._cause = decline.reason, span

    def _note(self, entries: list[Fallback], reason: str) -> Fallback:
        entry = self._session.recorder.entry(entries, reason, self._site.span)
        entry.seconds += time.perf_counter() - self._start
        return entry
