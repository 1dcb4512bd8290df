"""One run of a cell or a function."""

import enum
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from types import CodeType
from typing import Any, Self

from stencil_nb.compile.backends.mirrors import Mirrors
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.errors import CompileError, Decline, Span
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.runtime.session.clock import Clock
from stencil_nb.runtime.session.concurrency import ConcurrencyProbe, ConcurrentCode
from stencil_nb.runtime.session.float_warnings import PendingWarnings, ReplayLedger
from stencil_nb.runtime.session.interrupts import Interrupts, protected
from stencil_nb.runtime.session.observer import Observer, Progress
from stencil_nb.runtime.session.race import Race, this_thread
from stencil_nb.runtime.session.recorder import Recorder
from stencil_nb.runtime.session.report import Fallback, Report
from stencil_nb.runtime.session.targets import Options, target_named
from stencil_nb.runtime.session.tier_up import Budget, TierUp
from stencil_nb.system.machine import default_threads


class Suspension(enum.Enum):
    """Why a session offers nothing to the compiler."""

    NUMPY_TARGET = enum.auto()
    WAITING = enum.auto()
    """`auto` has no time for a capture, or expects code for the whole loop. Loops are still offered."""
    NO_FASTER = enum.auto()
    """It is NumPy's turn in the race of a loop."""
    CHECK_FAILED = enum.auto()
    RUN_ENDED = enum.auto()
    """A generator that was made in the run may outlive the run."""


class OutermostLoop:
    """What Python's iterations of the outermost running loop have done, and the report has yet to count."""

    def __init__(self) -> None:
        self.iterations: defaultdict[Span, int] = defaultdict(int)
        """Of this loop and of each loop inside it."""
        self.compiled_bytes: defaultdict[Span | None, int] = defaultdict(int)
        """The traffic of the compiled regions inside, by their loops. None stands for all other regions."""
        self.samples: dict[Span, Any] = {}
        """For each short loop inside: what its hooked iterations have counted."""
        self.has_unseen_work = False
        """A plain lap has taken far longer than its sample would have, perhaps in an inner loop."""


class Session:
    """Enter it for the length of the run: it then holds interrupts back, and at the end fetches the arrays.

    A call of a compiled function is given that function's `budget`. In an interactive run, the observer may
    assign to variables or call `switch`, so a compiled loop starts afresh each time that it has been called.
    With `insists`, compiled code runs even where NumPy is the faster.
    """

    MAY_OFFER = None, Suspension.WAITING

    def __init__(
        self,
        options: Options,
        observer: Observer | None = None,
        budget: Budget | None = None,
        is_interactive: bool = False,
        insists: bool = False,
    ) -> None:
        self.series = budget or object(), threading.get_ident()
        """What a launch has prepared serves all the runs of a series: one thread's calls of one function."""
        self.suspended: Suspension | None
        """Why nothing is offered to the compiler just now. None while code is offered."""
        self._adopt(options)
        self.is_interactive = is_interactive
        self.may_compile = is_interactive or not self.suspended
        self.needs_syncs = is_interactive or self.target.copies_arrays
        """Python may have to fetch arrays from a device before it touches them."""
        is_automatic = options.automatic and not Sharded.is_in_use
        is_studied = (insists or bool(options.schedule)) and not is_automatic
        insists = is_studied or options.strict or options.check or self.target.is_emulated
        # Ranks that went by their own clocks would part ways.
        self.may_go_plain = not (is_interactive or Sharded.is_in_use or (insists and self.may_compile))
        """Whether code may run without hooks where that is faster."""
        self.races: defaultdict[Hashable, Race] = defaultdict(Race)
        self.loops_raced = 0
        self.is_countable = True
        """If not, plain code has done an unknown amount of array work, and the report gives no T_eff."""
        self.recursive_calls = 0
        """Those that have had hooks."""
        self.is_bisecting = False
        """`check` has found a step that differs, and is running the step again in smaller pieces."""

        self.report = Report("numpy" if is_automatic else options.target)
        self.recorder, self.clock = Recorder(self.report), Clock(self.report)
        self.tier_up = TierUp(budget or Budget(), self.clock) if is_automatic else None
        self.mirrors, self.interrupts = Mirrors(self.clock.transferring), Interrupts()
        self.outermost: OutermostLoop | None = None
        self.captures: defaultdict[Hashable, int] = defaultdict(int)
        """How often each site has been captured."""
        self.sources: dict[Hashable, tuple[CodeType, Any, CodeType]] = {}
        """For each function that gets hooks: its code, its tree, and its code without a prologue."""
        self.pending_warnings = PendingWarnings()
        self.ledgers: dict[Hashable, ReplayLedger] | None = None if budget else defaultdict(ReplayLedger)
        """By region. A function may be called for every step, so its calls share the region's own ledger."""
        self._probe = ConcurrencyProbe()

        self.observer, self._observer_due_at = observer, 0.0
        self.most_iterations: int | None = None
        """Between two calls of the observer."""
        self.observed_names: set[str] | None = None
        """The only variables that the observer reads, where that is known."""

    def _adopt(self, options: Options) -> None:
        self.options, self.target = options, target_named(options.target)
        self.threads = options.threads or default_threads()
        self.suspended = None if self.target.package else Suspension.NUMPY_TARGET
        self.faults: dict[Hashable, Decline] = {}
        """The sites at which the compiler itself has failed, which are not tried again."""

    @protected
    def __enter__(self) -> Self:
        self.interrupts.install()
        self.clock.start()
        self._was_plain, this_thread.is_plain = this_thread.is_plain, not self.may_compile
        if self.tier_up:
            self.suspend_unless_offers_pay()
        return self

    @protected
    def __exit__(self, *exception: object) -> None:
        try:
            self.mirrors.release()
        finally:
            self.interrupts.uninstall()
        report, this_thread.is_plain = self.report, self._was_plain
        report.effective_bytes *= self.is_countable
        self.recorder.word_verdicts()
        report.run_seconds, self.suspended = self.clock.seconds(), Suspension.RUN_ENDED
        if self.tier_up:
            self.tier_up.end()
            self.tier_up.explain(report)
        if exception[0] is None:
            self.interrupts.deliver()  # One may have come while the arrays were fetched.

    @property
    def has_ended(self) -> bool:
        return self.suspended is Suspension.RUN_ENDED

    def suspend_unless_offers_pay(self) -> None:
        self.suspended = Suspension.WAITING if self.tier_up and not self.tier_up.offers_statements else None

    def switch(self, options: Options) -> None:
        """Go on under other options. Only between two steps of an interactive run."""
        if options != self.options:
            self.mirrors.release()
            self._adopt(options)
            self.recorder.start_over(options.target)

    def fall_back(self, reason: str, span: Span) -> Fallback:
        """Note that array work runs in NumPy, or raise under `strict`."""
        if self.options.strict:
            raise CompileError(reason, span)
        return self.recorder.note(self.report.fallbacks, reason, span)

    def concurrent_code(self, program: Program) -> ConcurrentCode:
        """No thread can reach the panel's private copy, and a script's ranks cannot each stop for one."""
        if self.is_interactive or program.sharded:
            return ConcurrentCode()
        return self._probe.look(afresh=program.resumable)

    def observer_is_due(self) -> bool:
        return self.observer is not None and time.perf_counter() >= self._observer_due_at

    def make_observer_due(self) -> None:
        """From any thread: have the observer called after the step that is running."""
        self._observer_due_at = 0.0

    def notify(self, progress: Progress) -> None:
        assert self.observer is not None
        self.report.run_seconds = self.clock.seconds()
        with self.clock.paused():
            self.observer(progress)
        self._observer_due_at = time.perf_counter() + self.observer.interval
