"""A place where code is offered to the compiler, and what came of earlier offers there."""

from __future__ import annotations

import ast
import copy
import textwrap
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stencil_nb.compile.capture.region import Attempt, Capture, Region, capture
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.distribute.partition import NotDistributable
from stencil_nb.compile.errors import CompileError, Decline, Span, TargetError
from stencil_nb.compile.float_errors import NO_ERROR, FloatError, with_error_handling
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.dispatch import forks
from stencil_nb.runtime.dispatch.lowering import Build, Lowered, lower
from stencil_nb.runtime.dispatch.syntax import jumps
from stencil_nb.runtime.session import auto_policy
from stencil_nb.runtime.session.concurrency import ConcurrentCode
from stencil_nb.runtime.session.error_state import WORDING, ErrorState, error_state
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import load_backend, target_named
from stencil_nb.system.locks import COMPILER_LOCK, uninterrupted

MAX_VARIANTS = 32
MAX_CAPTURES = 64
"""Of one site in one run. Code whose shapes change more often than this is left to NumPy, unless strict."""


@dataclass(frozen=True)
class Skip:
    """Leading statements that need no compiling."""

    count: int


@dataclass(frozen=True)
class ScalarReadsOnly(Skip):
    """They read a few elements. That is worth compiling only to leave the arrays on a device."""

    capture: Capture

    @cached_property
    def lowered(self) -> Lowered | Decline | int:
        return lower(self.capture)


@dataclass(frozen=True)
class NotProfitable(Skip):
    """`auto` does not expect compiling them to pay."""


Outcome = Lowered | Skip | Decline


@dataclass
class Found:
    """A variant that fits the present state."""

    outcome: Outcome
    guards: Guards | None
    values: list[Any]
    """The tape's entries."""
    host_errors: FloatError = NO_ERROR
    """Those of the scalar arithmetic on the tape."""


@dataclass
class Ready:
    region: Region
    lowered: Lowered
    build: Build
    guards: Guards
    values: list[Any]
    """The tape's entries for this launch."""
    host_errors: FloatError
    error_state: ErrorState
    concurrent: ConcurrentCode
    is_contended: bool
    """Another thread or process may write to its arrays meanwhile."""

    def arrays(self, buffer: Buffer) -> list[Any]:
        return [self.values[entry] for entry in self.lowered.capture.members[buffer]]


class Site:
    def __init__(self, region: Region, counters: frozenset[str] = frozenset()) -> None:
        self.region = region
        self._variants: list[tuple[Guards, Outcome]] = []
        self._only_if_keeping: WeakKeyDictionary[Guards, bool] = WeakKeyDictionary()
        """The variants that met a large product, each with whether it was to be compiled."""
        self._varying = counters
        self._estimators: dict[bool, Site] = {}
        self._last: Attempt | None = None

    @cached_property
    def span(self) -> Span:
        return statement_span(self.region.filename, self.region.statements[0])

    @cached_property
    def may_end_early(self) -> bool:
        """Of a loop."""
        body = getattr(self.region.statements[0], "body", ())
        return any(jumps(statement) - {ast.Continue} for statement in body)

    @cached_property
    def binds_only_names(self) -> bool:
        """Of a `for` loop."""
        target = getattr(self.region.statements[0], "target", None)
        return all(isinstance(part, ast.Name) for part in getattr(target, "elts", [target]))

    @cached_property
    def has_inner_loop(self) -> bool:
        return sum(isinstance(node, ast.For) for node in ast.walk(self.region.statements[0])) > 1

    @property
    def is_built(self) -> bool:
        return any(isinstance(outcome, Lowered) and outcome.builds for _, outcome in self._variants)

    @cached_property
    def first_alone(self) -> Site:
        return Site(replace(self.region, statements=self.region.statements[:1]), self._varying)

    @cached_property
    def _wary(self) -> Site:
        return Site(replace(self.region, is_wary=True), self._varying)

    def estimator(self, counted: bool) -> Site:
        """The loop for measuring. One over anything but a range keeps its variable as it now is."""
        if counted not in self._estimators:
            (loop,) = self.region.statements
            if isinstance(loop, ast.For) and not counted:
                loop = copy.copy(loop)
                loop.target = ast.copy_location(ast.Name("<step>", ast.Store()), loop.target)
            self._estimators[counted] = Site(
                replace(self.region, statements=[loop], estimating=True), self._varying
            )
        return self._estimators[counted]

    def offer(
        self, session: Session, roots: Sequence[object], iterations: range = range(1)
    ) -> Ready | Skip | Decline:
        """Compiled code that fits the present state, or why there is none."""
        if self in session.faults:
            return session.faults[self]
        try:
            found = self._find(session, roots)
            outcome, values = found.outcome, found.values
            if isinstance(outcome, ScalarReadsOnly) and session.mirrors:
                if isinstance(outcome.lowered, Lowered):
                    outcome = outcome.lowered
                else:
                    session.mirrors.release()
            if not isinstance(outcome, Lowered):
                return outcome
            if outcome.program.on_device and (session.options.check or not session.target.takes_cupy_arrays):
                return Decline("CuPy arrays compile only on the target cupy, and without check", self.span)
            if outcome.program.sharded and (session.options.check or session.target.copies_arrays):
                return Decline(
                    "distributed arrays compile only on the targets auto, numba and mpi, and without check",
                    self.span,
                )
            state, concurrent = error_state(), session.concurrent(outcome.program)
            if outcome.program.sharded:  # No rank can go back alone, so a warning comes late.
                state = state._replace(can_raise=False)
            outcome = outcome.exhaustive if state.can_raise else outcome
            foreign = _foreign_buffers(outcome, values)
            if reason := _obstacle(session, outcome, state, concurrent, foreign):
                return Decline(reason, self.span)
            is_contended = concurrent.has_threads or bool(foreign)
            forks.claim(session.target)
            if outcome.program.sharded and not _is_agreed(session, outcome, values, self.span, iterations):
                return self._give_way(session, roots, iterations, outcome.capture.count)
            if not (build := _build(session, outcome, is_contended)):
                return NotProfitable(outcome.capture.count)
            assert found.guards is not None
            return Ready(
                self.region,
                outcome,
                build,
                found.guards,
                values,
                found.host_errors,
                state,
                concurrent,
                is_contended,
            )
        except TargetError:
            raise
        except NotDistributable as obstacle:
            advice = (
                "Gather the arrays and run this on one rank, or write it with slices along the first axis."
            )
            raise CompileError(str(obstacle), self.span, "cannot be distributed", advice) from None
        except Exception as fault:
            reason = _reason_for(fault)
            if session.options.strict:
                raise CompileError(reason, self.span) from fault
            session.fall_back(reason, self.span)
            session.faults[self] = Decline(reason)
            return session.faults[self]

    def _give_way(
        self, session: Session, roots: Sequence[object], iterations: range, count: int
    ) -> Ready | Skip | Decline:
        """Offer less, since other ranks could not compile as much."""
        if self.region.is_loop and not self.region.is_wary:
            return self._wary.offer(session, roots, iterations)
        if count > 1:
            return self.first_alone.offer(session, roots)
        return Decline("the ranks do not all run this alike", self.span)

    def analyse(self, session: Session, roots: Sequence[object]) -> Outcome | None:
        """The outcome without machine code, for figures only, so that even a fault must not stop the run."""
        try:
            return self._find(session, roots).outcome
        except Exception as fault:
            session.note_fault(_reason_for(fault), self.span)
            return None

    def _find(self, session: Session, roots: Sequence[object]) -> Found:
        keeps = session.target.is_xla
        errors: set[int] = set()

        def find() -> Found:
            tried = self._variants
            if found := self._replay(keeps, roots, errors):
                return found
            session.captures[self] += 1
            if session.captures[self] > MAX_CAPTURES and not session.options.strict:
                return Found(Decline(f"its shapes or types changed more than {MAX_CAPTURES} times"), None, [])
            with session.analysing(), COMPILER_LOCK:
                # Another thread may have captured the same while this one waited.
                found = None if self._variants is tried else self._replay(keeps, roots, errors)
                found = found or self._add_variant(keeps, roots)
                return replace(found, host_errors=_as_signs(errors))

        return with_error_handling(find, lambda _, flags: errors.add(flags))

    def _replay(self, keeps: bool, roots: Sequence[object], errors: set[int]) -> Found | None:
        for position, (guards, outcome) in enumerate(self._variants):
            errors.clear()
            values = guards.replay(roots) if self._only_if_keeping.get(guards, keeps) == keeps else None
            if values is not None:
                if position:
                    self._variants = [(guards, outcome), *(v for v in self._variants if v[0] is not guards)]
                return Found(outcome, guards, values, _as_signs(errors) if errors else NO_ERROR)
        return None

    def _add_variant(self, keeps: bool, roots: Sequence[object]) -> Found:
        attempt, outcome = self._capture(replace(self.region, keeps_products=keeps), roots)
        values = attempt.guards.values
        attempt.guards.close()
        self._learn(attempt)
        if attempt.has_large_product:
            self._only_if_keeping[attempt.guards] = keeps
        self._variants = [(attempt.guards, outcome), *self._variants[: MAX_VARIANTS - 1]]
        return Found(outcome, attempt.guards, values)

    def _capture(self, region: Region, roots: Sequence[object]) -> tuple[Attempt, Outcome]:
        while True:
            attempt = capture(region, roots, self._varying)
            outcome = _outcome_of(attempt.outcome)
            if not isinstance(outcome, int):
                return attempt, outcome
            if outcome == 0:
                return attempt, Decline("an outermost loop is compiled on its own", self.span)
            region = replace(region, statements=region.statements[:outcome])

    def _learn(self, attempt: Attempt) -> None:
        """An integer that changed while the arrays stayed alike will change again, so pass it from now on."""
        last, self._last = self._last, attempt
        if last and last.layouts == attempt.layouts:
            self._varying |= {
                name for name, value in attempt.integers.items() if last.integers.get(name, value) != value
            }


def _outcome_of(outcome: Capture | Decline) -> Outcome | int:
    """A number is the position of a statement with a loop that has to be compiled on its own."""
    if isinstance(outcome, Decline):
        return outcome
    program = outcome.program
    reads = any(walk.loads(*walk.operands(s)) for s in walk.statements(program.body))
    if walk.does_array_work(program.body) or (reads and (program.loop or outcome.tried_loops)):
        return lower(outcome)
    return ScalarReadsOnly(outcome.count, outcome) if reads else Skip(outcome.count)


def _as_signs(flags: set[int]) -> FloatError:
    return FloatError(sum(kind for kind in WORDING if any(each & kind for each in flags)))


def _foreign_buffers(lowered: Lowered, values: list[Any]) -> set[Buffer]:
    """Those that lie in a file or in shared memory."""
    return {
        buffer
        for buffer, (entry, _) in lowered.capture.arrays.items()
        if type(array := values[entry]) is np.ndarray and array.base is not None and not is_private(array)
    }


def _obstacle(
    session: Session, lowered: Lowered, state: ErrorState, concurrent: ConcurrentCode, foreign: set[Buffer]
) -> str:
    """Why code that compiles must not run just now, if it must not."""
    options, can_raise = session.options, state.can_raise and lowered.hazards.can_warn
    if state.minds_underflow:
        return "np.errstate asks for underflows, which compiled code does not report"
    if can_raise and session.target.device_library and lowered.may_hide_errors:
        return "floating-point errors are set to raise, and on this target one could go unseen"
    if lowered.has_long_steps and (concurrent or foreign):
        return "another thread, process or signal handler could not be heard during its inner loop"
    if not (foreign or concurrent.has_threads) or (session.target.copies_arrays and not options.check):
        return ""
    undone = lowered.footprint.stores if can_raise or options.check else lowered.at_risk or ()
    if not foreign.isdisjoint(undone):
        return "a step may have to be undone, and it writes to a file or to shared memory"
    if undone and concurrent.has_threads and not (lowered.footprint.is_exact or options.strict):
        return "a step may have to be undone, which could undo another thread's writes too"
    return ""


def _settings(session: Session, is_contended: bool) -> ScheduleSettings:
    options = session.options
    is_in_place = not session.target.device_library
    return (
        replace(options.settings, has_other_writers=True)
        if is_contended and is_in_place
        else options.settings
    )


def _build_key(session: Session, settings: ScheduleSettings) -> Hashable:
    options = session.options
    return options.target, session.threads, options.fast_math, settings, session.target.default_device()


def _is_agreed(session: Session, lowered: Lowered, values: list[Any], span: Span, iterations: range) -> bool:
    def build_anew() -> None:
        lowered.builds.pop(key, None)
        _build(session, lowered, False)

    key = _build_key(session, session.options.settings)
    return lowered.outline.is_agreed(session, span, values, iterations, key in lowered.builds, build_anew)


def _reason_for(fault: Exception) -> str:
    if isinstance(fault, Decline):
        return fault.reason
    if isinstance(fault, MemoryError):
        return "there was not enough memory to compile it"
    return f"a fault in stencil_nb ({type(fault).__name__}: {textwrap.shorten(str(fault), 200)})"


def _build(session: Session, lowered: Lowered, is_contended: bool) -> Build | None:
    settings = _settings(session, is_contended and not lowered.program.sharded)
    key = _build_key(session, settings)
    if key not in lowered.builds:
        if session.tier_up and not session.tier_up.buy(
            auto_policy.compile_seconds(lowered.program, lowered.program.inspector)
        ):
            return None
        with session.analysing(), COMPILER_LOCK:
            if key not in lowered.builds:
                lowered.builds[key] = _compiled(session, lowered, settings)
    return lowered.builds[key]


def _compiled(session: Session, lowered: Lowered, settings: ScheduleSettings) -> Build:
    options, start = session.options, time.perf_counter()
    with uninterrupted():
        backend = load_backend(target_named("mpi") if lowered.program.sharded else session.target)
        # A rehearsal holds only scalars, which no device runs as well as the host does.
        host = load_backend(target_named("numba")) if lowered.program.inspector else backend
    loading = time.perf_counter() - start
    place = session.target.place
    main = backend.build(lowered.program, place, session.threads, options.fast_math, settings)
    inspector = (
        host.build(lowered.program.inspector, "", 1, False, ScheduleSettings())
        if lowered.program.inspector
        else None
    )
    compiling = main.compile_seconds + (inspector.compile_seconds if inspector else 0)
    session.report.compile_seconds += compiling and compiling + loading
    return Build(main, inspector)
