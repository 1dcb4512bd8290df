"""Fill in a run's `Report`, with one entry for each kernel and each fallback however often it runs."""

from collections.abc import Hashable, Iterable

from stencil_nb.compile.errors import Span
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.report import Fallback, Kernel, Report, record_of


class Recorder:
    def __init__(self, report: Report) -> None:
        self._report, self.record = report, record_of(report)
        self.array_work = 0
        """Grows with each launch and fallback, so that a loop can tell whether it was a time loop."""
        self.launches = 0
        self.replaced_seconds = 0.0
        """About the least that NumPy would have needed for the compiled code that has run."""
        self._races: dict[Span, Race] = {}
        self._listed: set[Hashable] = set()
        self._entries: dict[tuple[int, str, int, str], Fallback] = {}

    def start_over(self, target: str) -> None:
        """Forget what ran where, and keep the times and the steps."""
        report = self._report
        report.target, report.threads, self.record.device = target, 1, None
        report.kernels, report.fallbacks, report.blas_calls, report.split_loops = [], [], [], []
        self._listed, self._entries = set(), {}

    def is_new(self, thing: Hashable) -> bool:
        """True on the first call for each thing, which is when the report should mention the thing."""
        is_new = thing not in self._listed
        self._listed.add(thing)
        return is_new

    def list_kernels(self, kernels: Iterable[Kernel], are_in_a_loop: bool) -> None:
        listed = self._report.kernels
        for kernel in kernels:
            if self.is_new(kernel):
                listed.append(kernel)
            elif are_in_a_loop:  # The listed schedule is untuned, or is that of a single iteration.
                listed[listed.index(kernel)] = kernel

    def leave_to_numpy(self, span: Span, race: Race, seconds: float) -> None:
        entry = self.note(self._report.left_to_numpy, "", span)
        entry.reason, entry.seconds, self._races[entry._span] = race.verdict, entry.seconds + seconds, race

    def word_verdicts(self) -> None:
        """As they stand at the end. A turn of NumPy's that compiled code has since won is of no interest."""
        report = self._report
        for entry in list(report.left_to_numpy):
            race = self._races[entry._span]
            entry.reason = race.verdict
            if report.kernels and not race.has_lost:
                report.left_to_numpy.remove(entry)

    def note(self, entries: list[Fallback], reason: str, span: Span) -> Fallback:
        """The `entry` for array work that has just been done."""
        self.array_work += 1
        return self.entry(entries, reason, span)

    def entry(self, entries: list[Fallback], reason: str, span: Span) -> Fallback:
        """For a line and a reason, in one of the report's lists. It is added if it is missing."""
        key = id(entries), span.filename, span.line, reason
        if key not in self._entries:
            self._entries[key] = Fallback(span.line, reason, 0.0, span)
            entries.append(self._entries[key])
        return self._entries[key]
