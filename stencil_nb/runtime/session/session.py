"""One run of a cell or a function: its options, its clock and its report."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mirrors import Mirrors
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.errors import CompileError, Decline, Span
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.runtime.session.auto_policy import CallHistory, TierUpPolicy
from stencil_nb.runtime.session.check_state import Findings
from stencil_nb.runtime.session.concurrency import ConcurrencyProbe, ConcurrentCode
from stencil_nb.runtime.session.float_warnings import PendingWarnings, ReplayLedger
from stencil_nb.runtime.session.interrupts import Interrupts, protected
from stencil_nb.runtime.session.observer import Observer, Progress
from stencil_nb.runtime.session.report import Fallback, Kernel, Report
from stencil_nb.runtime.session.targets import Options, target_named
from stencil_nb.system.machine import usable_cores

if TYPE_CHECKING:
    from stencil_nb.runtime.dispatch.lowering import Lowered
    from stencil_nb.runtime.host.loop import RunningLoop


class Session:
    def __init__(
        self,
        options: Options,
        observer: Observer | None = None,
        history: CallHistory | None = None,
        is_interactive: bool = False,
    ) -> None:
        self.options = options
        self.target = target_named(options.target)
        self.observer = observer
        self.report = Report(options.target)
        self.threads = options.threads or usable_cores()
        self.is_interactive = is_interactive
        """The observer may change variables or `switch`, so a compiled loop starts afresh after each look."""
        self.most_iterations: int | None = None
        """Between two calls of the observer."""
        self.watched: set[str] | None = None
        """The only names that the observer reads, where that is known."""
        self.compiles = options.target != "numpy" or is_interactive
        self.syncs = self.target.copies_arrays or is_interactive
        self.interrupts = Interrupts()
        self.tier_up = (
            TierUpPolicy(history or CallHistory()) if options.automatic and not Sharded.is_in_use else None
        )
        self.idle = options.target == "numpy" or bool(self.tier_up and not self.tier_up.is_promising)
        """Nothing is being offered to the compiler just now."""
        self.checker = Findings()
        self.pending_warnings = PendingWarnings()
        self._accounts: dict[Lowered, ReplayLedger] | None = None if history else defaultdict(ReplayLedger)
        self._probe = ConcurrencyProbe()
        self.mirrors = Mirrors(self._transferring)
        self.outermost: RunningLoop | None = None
        self.report.target = "numpy" if self.tier_up else options.target
        self.array_work = 0
        """Grows with each launch and fallback, so that a loop can tell whether it was a time loop."""
        self.launches = 0
        self.captures: Counter[Hashable] = Counter()
        self.faults: dict[Hashable, Decline] = {}
        self._listed: set[Hashable] = set()
        self._fallbacks: dict[tuple[int, str, int, str], Fallback] = {}
        self._start = self._next_look = self._set_aside = 0.0

    @protected
    def __enter__(self) -> Session:
        self.interrupts.install()
        self._start = time.perf_counter()
        return self

    @protected
    def __exit__(self, *exception: object) -> None:
        try:
            self.mirrors.release()
        finally:
            self.interrupts.uninstall()
        self._update_clock()
        self.idle = True  # A generator made in the run may outlive it.
        if self.tier_up:
            self.tier_up.history.seconds += 0 if self.report.kernels else self.report.run_seconds
            self.report.choice = self.tier_up.explain(bool(self.report.kernels))
        if exception[0] is None:
            self.interrupts.deliver()  # One that came while the arrays were fetched.

    def clock(self) -> float:
        """Seconds of running so far."""
        return time.perf_counter() - self._start - self._set_aside

    def _update_clock(self) -> None:
        self.report.run_seconds = self.clock()

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        stopped_at = self.clock()
        try:
            yield
        finally:
            self._set_aside += self.clock() - stopped_at

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        before = self._set_aside
        with self.off_the_clock():
            yield
        self.report.transfer_seconds += self._set_aside - before

    @contextlib.contextmanager
    def analysing(self) -> Iterator[None]:
        """Counts as capture, apart from what is meanwhile reported as compiling."""
        before = self._set_aside - self.report.compile_seconds
        with self.off_the_clock():
            yield
        self.report.capture_seconds += self._set_aside - self.report.compile_seconds - before

    def observer_is_due(self) -> bool:
        return self.observer is not None and time.perf_counter() >= self._next_look

    def look_now(self) -> None:
        """From any thread: call the observer after the step that is running."""
        self._next_look = 0.0

    def notify(self, progress: Progress) -> None:
        if self.observer is not None:
            self._update_clock()
            with self.off_the_clock():
                self.observer(progress)
            self._next_look = time.perf_counter() + self.observer.interval

    def switch(self, options: Options) -> None:
        """Go on under other options. Only between two steps of a steered run."""
        if options != self.options:
            self.mirrors.release()
            self.options, self.idle = options, options.target == "numpy"
            self.target, self.threads = target_named(options.target), options.threads or usable_cores()
            report = self.report
            report.target, report.threads, report._device = options.target, 1, None
            report.kernels, report.fallbacks, report.blas_calls, report.split_loops = [], [], [], []
            self._listed, self._fallbacks, self.faults = set(), {}, {}

    def ledger_of(self, lowered: Lowered) -> ReplayLedger:
        """A function may be called for every step, so its calls share one."""
        return lowered.ledger if self._accounts is None else self._accounts[lowered]

    def concurrent(self, program: Program) -> ConcurrentCode:
        """None can reach the panel's private copy, and a script's ranks cannot stop for one each."""
        return (
            ConcurrentCode()
            if self.is_interactive or program.sharded
            else self._probe.look(afresh=program.resumable)
        )

    def is_new(self, thing: Hashable) -> bool:
        """Whether the report has yet to mention it."""
        new = thing not in self._listed
        self._listed.add(thing)
        return new

    def list_kernel(self, summary: KernelSummary, in_a_loop: bool) -> None:
        lines = dict(sorted({(span.filename, span.line): span.text for span in summary.spans}.items()))
        kernel = Kernel(
            summary.name,
            tuple(line for _, line in lines),
            tuple(lines.values()),
            summary.reason,
            tuple(span.line for span in summary.serial),
            summary.schedule,
            summary.distribution,
            summary.undistributed,
            summary.iterations_in_a_pass,
        )
        self.report.target = self.options.target
        if self.is_new(kernel):
            self.report.kernels.append(kernel)
        elif (
            in_a_loop
        ):  # Its schedule has been tuned, or the one that is listed is that of a single iteration.
            self.report.kernels = [kernel if listed == kernel else listed for listed in self.report.kernels]

    def fall_back(self, reason: str, span: Span) -> Fallback:
        """Note that array work runs in NumPy."""
        if self.options.strict:
            raise CompileError(reason, span)
        return self._entry(self.report.fallbacks, reason, span)

    def note_fault(self, reason: str, span: Span) -> None:
        """Of an analysis that the run can do without, even under `strict`."""
        self._entry(self.report.fallbacks, reason, span)

    def note_split(self, reason: str, span: Span) -> Fallback:
        """Note that Python runs a loop, with compiled pieces in it."""
        return self._entry(self.report.split_loops, reason, span)

    def call_blas(self, reason: str, span: Span) -> Fallback:
        """Note that a product runs in BLAS, as it should even under `strict`."""
        return self._entry(self.report.blas_calls, reason, span)

    def _entry(self, listed: list[Fallback], reason: str, span: Span) -> Fallback:
        self.array_work += 1
        key = id(listed), span.filename, span.line, reason
        if key not in self._fallbacks:
            self._fallbacks[key] = Fallback(span.line, reason, 0.0, span)
            listed.append(self._fallbacks[key])
        return self._fallbacks[key]
