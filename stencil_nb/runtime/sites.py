"""A place where code is offered to the compiler, and what came of earlier offers there."""

from __future__ import annotations

import ast
import contextlib
import copy
import textwrap
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stencil_nb.compile.backends import Executable
from stencil_nb.compile.capture.expressions import statement_span
from stencil_nb.compile.capture.region import Attempt, Capture, Region, capture
from stencil_nb.compile.capture.tape import Tape
from stencil_nb.compile.errors import CompileError, Decline, Span, TargetError
from stencil_nb.compile.exclusion import one_at_a_time, uninterrupted
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_rounded_differently
from stencil_nb.compile.ir.nodes import Loop, Op, Program, Symbol
from stencil_nb.compile.passes import optimise
from stencil_nb.compile.passes.rehearsal import split_rehearsal, without_data
from stencil_nb.compile.passes.traffic import Traffic, count_traffic
from stencil_nb.compile.schedule.wishes import Wishes
from stencil_nb.compile.slabs.splitting import NotDistributable
from stencil_nb.runtime import economy, forks
from stencil_nb.runtime.listings import listing
from stencil_nb.runtime.lockstep import Outline
from stencil_nb.runtime.rollback import at_risk
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.syntax import jumps
from stencil_nb.runtime.targets import default_device, load_backend

MAX_VARIANTS = 32
MAX_CAPTURES = 64
"""Of one site in one run. Code whose shapes change more often than this is left to NumPy, unless strict."""

_RAISING_ERRSTATE = {"raise", "call", "log"}


@dataclass(frozen=True)
class Build:
    main: Executable
    rehearsal: Executable | None


@dataclass(eq=False)
class Lowered:
    """A capture that holds array work, after the passes."""

    capture: Capture
    program: Program
    rehearsal: Program | None
    traffic: Traffic
    at_risk: list[int] | None
    """Where checks depend on data: the tape entries of the arrays that a failure may spoil."""
    builds: dict[Hashable, Build] = field(default_factory=dict)

    def inexact_types(self, has_exact_arithmetic: bool = True) -> frozenset[np.dtype]:
        """Those of its sums, and of the operations that may be rounded otherwise than NumPy's."""
        operands = (e for statement in walk.statements(self.program.body) for e in walk.operands(statement))
        return self.capture.sums | {
            e.dtype
            for e in walk.subexpressions(*operands)
            if isinstance(e, Op) and (is_rounded_differently(e) or not has_exact_arithmetic)
        }

    @cached_property
    def is_exact(self) -> bool:
        return not self.inexact_types()

    @cached_property
    def from_cupy_arrays(self) -> set[Symbol]:
        """The scalars that are computed from CuPy's arrays. CuPy makes those arrays with no axes."""
        found: set[Symbol] = set()
        if self.program.on_device:
            without_data(self.capture.program.body, found)
        return found

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.capture, self.program)

    def lister(self, wishes: Wishes) -> Callable[[str], str]:
        return lambda target: listing(self.program, target, wishes)


@dataclass(frozen=True)
class Plain:
    """Leading statements that need no compiling."""

    count: int


@dataclass(frozen=True)
class Glance(Plain):
    """They read a few elements. That is worth compiling only to leave the arrays on a device."""

    capture: Capture

    @cached_property
    def lowered(self) -> Lowered | int:
        return _optimised(self.capture)


@dataclass(frozen=True)
class TooDear(Plain):
    """`auto` does not expect compiling them to pay."""


Outcome = Lowered | Plain | Decline


@dataclass(frozen=True)
class Ready:
    lowered: Lowered
    build: Build
    values: list[Any]
    """The tape's entries for this launch."""


class Site:
    def __init__(self, region: Region, counters: frozenset[str] = frozenset()) -> None:
        self.region = region
        self._variants: list[tuple[Tape, Outcome]] = []
        self._only_if_keeping: WeakKeyDictionary[Tape, bool] = WeakKeyDictionary()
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
        self, session: Session, roots: Sequence[object], trips: range = range(1)
    ) -> Ready | Plain | Decline:
        """Compiled code that fits the present state, or why there is none."""
        if not _RAISING_ERRSTATE.isdisjoint(np.geterr().values()):
            return Decline("np.errstate asks for floating-point errors, which compiled code does not raise")
        if self in session.faults:
            return session.faults[self]
        try:
            outcome, values = self._find(session, roots)
            if isinstance(outcome, Glance) and session.mirrors:
                if isinstance(outcome.lowered, Lowered):
                    outcome = outcome.lowered
                else:
                    session.mirrors.release()
            if not isinstance(outcome, Lowered):
                return outcome
            if outcome.program.on_device and (session.options.check or not session.options.takes_cupy):
                return Decline("CuPy arrays compile only on the target cupy, and without check", self.span)
            if outcome.program.spread and (session.options.check or session.options.has_device):
                return Decline(
                    "distributed arrays compile only on the targets auto, numba and mpi, and without check",
                    self.span,
                )
            forks.claim(session.options.target)
            if outcome.program.spread and not _is_agreed(session, outcome, values, self.span, trips):
                return self._give_way(session, roots, trips, outcome.capture.count)
            build = _build(session, outcome)
            return Ready(outcome, build, values) if build else TooDear(outcome.capture.count)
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
        self, session: Session, roots: Sequence[object], trips: range, count: int
    ) -> Ready | Plain | Decline:
        """Offer less, since other ranks could not compile as much."""
        if self.region.is_loop and not self.region.is_wary:
            return self._wary.offer(session, roots, trips)
        if count > 1:
            return self.first_alone.offer(session, roots)
        return Decline("the ranks do not all run this alike", self.span)

    def analyse(self, session: Session, roots: Sequence[object]) -> Outcome | None:
        """The outcome without machine code, for figures only, so that even a fault must not stop the run."""
        with contextlib.suppress(Exception):
            return self._find(session, roots)[0]
        return None

    def _find(self, session: Session, roots: Sequence[object]) -> tuple[Outcome, list[Any]]:
        keeps = session.options.keeps_products
        with np.errstate(all="ignore"):
            tried = self._variants
            if found := self._replay(keeps, roots):
                return found
            session.captures[self] += 1
            if session.captures[self] > MAX_CAPTURES and not session.options.strict:
                return Decline(f"its shapes or types changed more than {MAX_CAPTURES} times"), []
            with session.analysing(), one_at_a_time:
                # Another thread may have captured the same while this one waited.
                found = None if self._variants is tried else self._replay(keeps, roots)
                return found or self._add_variant(keeps, roots)

    def _replay(self, keeps: bool, roots: Sequence[object]) -> tuple[Outcome, list[Any]] | None:
        for position, (tape, outcome) in enumerate(self._variants):
            values = tape.replay(roots) if self._only_if_keeping.get(tape, keeps) == keeps else None
            if values is not None:
                if position:
                    self._variants = [(tape, outcome), *(v for v in self._variants if v[0] is not tape)]
                return outcome, values
        return None

    def _add_variant(self, keeps: bool, roots: Sequence[object]) -> tuple[Outcome, list[Any]]:
        attempt, outcome = self._capture(replace(self.region, keeps_products=keeps), roots)
        values = attempt.tape.values
        attempt.tape.close()
        self._learn(attempt)
        if attempt.has_large_product:
            self._only_if_keeping[attempt.tape] = keeps
        self._variants = [(attempt.tape, outcome), *self._variants[: MAX_VARIANTS - 1]]
        return outcome, values

    def _capture(self, region: Region, roots: Sequence[object]) -> tuple[Attempt, Outcome]:
        while True:
            attempt = capture(region, roots, self._varying)
            outcome = _lower(attempt.outcome)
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


def _lower(outcome: Capture | Decline) -> Outcome | int:
    """A number is the position of a statement with a loop that has to be compiled on its own."""
    if isinstance(outcome, Decline):
        return outcome
    program = outcome.program
    reads = any(walk.loads(*walk.operands(s)) for s in walk.statements(program.body))
    if walk.does_array_work(program.body) or (reads and (program.loop or outcome.tried_loops)):
        return _optimised(outcome)
    return Glance(outcome.count, outcome) if reads else Plain(outcome.count)


def _optimised(outcome: Capture) -> Lowered | int:
    program, rehearsal = split_rehearsal(outcome.program)
    program, traffic = count_traffic(optimise(program))
    for statement in walk.statements(program.body):
        if isinstance(statement, Loop) and statement.counter in outcome.tried_loops:
            return outcome.tried_loops[statement.counter]
    written = at_risk(program)
    entries = written and [
        entry for buffer, found in outcome.members.items() if buffer in written for entry in found
    ]
    return Lowered(outcome, program, rehearsal, traffic, None if written is None else list(entries or ()))


def _build_key(session: Session) -> Hashable:
    options = session.options
    return options.target, session.threads, options.fast_math, options.wishes, default_device(options.target)


def _is_agreed(session: Session, lowered: Lowered, values: list[Any], span: Span, trips: range) -> bool:
    def build_anew() -> None:
        lowered.builds.pop(key, None)
        _build(session, lowered)

    key = _build_key(session)
    return lowered.outline.is_agreed(session, span, values, trips, key in lowered.builds, build_anew)


def _reason_for(fault: Exception) -> str:
    if isinstance(fault, Decline):
        return fault.reason
    if isinstance(fault, MemoryError):
        return "there was not enough memory to compile it"
    return f"a fault in stencil_nb ({type(fault).__name__}: {textwrap.shorten(str(fault), 200)})"


def _build(session: Session, lowered: Lowered) -> Build | None:
    key = _build_key(session)
    if key not in lowered.builds:
        if session.economy and not session.economy.buy(
            economy.compile_seconds(lowered.program, lowered.rehearsal)
        ):
            return None
        with session.analysing(), one_at_a_time:
            if key not in lowered.builds:
                lowered.builds[key] = _compiled(session, lowered)
    return lowered.builds[key]


def _compiled(session: Session, lowered: Lowered) -> Build:
    options, start = session.options, time.perf_counter()
    with uninterrupted():
        backend = load_backend("mpi" if lowered.program.spread else options.target)
        # A rehearsal holds only scalars, which no device runs as well as the host does.
        host = load_backend("numba") if lowered.rehearsal else backend
    loading = time.perf_counter() - start
    place = options.target.partition(":")[2]
    main = backend.build(lowered.program, place, session.threads, options.fast_math, options.wishes)
    rehearsal = host.build(lowered.rehearsal, "", 1, False, Wishes()) if lowered.rehearsal else None
    compiling = main.compile_seconds + (rehearsal.compile_seconds if rehearsal else 0)
    session.report.compile_seconds += compiling and compiling + loading
    return Build(main, rehearsal)
