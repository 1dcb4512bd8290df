"""A site's guard cache.

A capture holds only under its *guards*: the shapes, dtypes, overlaps and constants that capture assumed. A
*variant* is a capture with its guards. `u[1:] += 1` gets one variant for a `u` of 100 float64 and another for
a `u` of 200 float32. The variants are tried with the most recently used first.

A capture takes milliseconds, which `u = u[u > 0]` would spend on every step and never win back. So a variant
starts with a *debt*, which the work that it is offered pays off. A site with several variants in debt leaves
new shapes to NumPy, in later runs too. It still captures for an array of a new order of magnitude, as on the
levels of a multigrid cycle, and for a shape that has come back often enough to pay in advance.
"""

import contextvars
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stencil_nb.compile.capture.region import Attempt, Capture, Region, capture
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.capture.state.builder import Products
from stencil_nb.compile.capture.state.contents import DOWNLOAD
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.compile.float_errors import NO_ERROR, RAISED, recording_errors
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.estimates import Estimates
from stencil_nb.runtime.dispatch.guard_code import Miss, replay_of
from stencil_nb.runtime.dispatch.lowering import Lowered, Prefix, lower
from stencil_nb.runtime.dispatch.outcomes import (
    Analysis,
    Captured,
    Deferred,
    Match,
    NoArrayWork,
    ScalarReadsOnly,
    Variant,
)
from stencil_nb.runtime.dispatch.read_only import forget_overlaps, with_distinct_arrays
from stencil_nb.runtime.dispatch.repeated_helpers import HelperWatch
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Target
from stencil_nb.system.locks import COMPILER_LOCK
from stencil_nb.system.pacing import OutOfTime

MAX_VARIANTS = 32
MAX_CAPTURES = 64
"""Of one site in one run, whatever they pay. Neither this limit nor the next holds under strict."""
MAX_IN_DEBT = 6
_DEBT = 0.005
"""In seconds of NumPy's, by an estimate that is low."""
_LEAST_PAYMENT = _DEBT / 64
_KEEPS_CHANGING = Reason(
    "its shapes or types keep changing, and each change would have to be compiled anew",
    "Make the arrays once at their full size, and work on slices or masks of them.",
)
_ONCE = range(1)
_NOT_NOW = Match(Variant(Deferred(1), Guards(())), [])


class VariantCache:
    def __init__(self, region: Region, varying: frozenset[str]) -> None:
        self._region = region
        self.varying = varying
        """The integers that are passed to compiled code, and not assumed to keep their values."""
        self._variants: list[Variant] = []
        """Other threads may be reading the list, so it is replaced and never changed."""
        self._last_attempt: Attempt | None = None
        self._magnitudes: set[int] = set()
        """Of the sizes of the arrays that have been captured for."""
        self._advances: dict[int, float] = {}
        """What each of the latest shapes that were refused would have paid by now, by its hash."""

    def find(self, session: Session, roots: Sequence[object], iterations: range = _ONCE) -> Match:
        """The variant for the variables that `roots` lead to. It is captured if it is missing."""
        if session.mirrors:
            session.mirrors.download_tables()
        tried, miss = self._variants, None
        for variant in tried:
            context = _guards_context(session) if session.mirrors else recording_errors()
            values = context.run(variant.replay or variant.first_replay, roots)
            if isinstance(values, Miss):
                miss = miss or values
            elif variant.kept_apart is not None and not (
                session.tier_up and variant.kept_apart <= session.tier_up.budget.kept_apart
            ):
                continue
            elif variant.products is None or variant.products is _products_on(session.target):
                if variant is not tried[0]:
                    self._variants = [variant, *[other for other in self._variants if other is not variant]]
                if variant.debt > 0:
                    variant.debt -= _payment(variant.analysis, iterations)
                return Match(variant, values, context.get(RAISED, NO_ERROR))
        tier_up = session.tier_up
        if tier_up and not (allowed := tier_up.seconds_for_capture()):
            return _NOT_NOW
        if miss and not (session.options.strict or self._is_worth_capturing(session, miss, iterations)):
            return Match(Variant(_refusal(session, tried[0].analysis), Guards(())), [])
        with session.clock.analysing(), COMPILER_LOCK:
            if self._variants is tried:
                session.captures[self] += 1
                if not tier_up:
                    return self._add(session, roots, iterations)
                step = tier_up.loops[-1].seconds_each if self._region.is_loop and tier_up.loops else None
                watch = HelperWatch(tier_up.budget.kept_apart, tier_up.affordable_seconds(), step or 0.0)
                try:
                    with tier_up.capturing(allowed):
                        return self._add(
                            session, roots, iterations, None if self._region.estimating else watch
                        )
                except OutOfTime:
                    if not watch.candidate:
                        return _NOT_NOW
                    tier_up.keep_apart(watch.candidate)
        return self.find(session, roots, iterations)  # Another thread may have captured the same meanwhile.

    def _is_worth_capturing(self, session: Session, miss: Miss, iterations: range) -> bool:
        if session.captures[self] >= MAX_CAPTURES:
            return False
        variants, advances, size = self._variants, self._advances, _size_in(miss)
        if sum(variant.debt > 0 for variant in variants) < MAX_IN_DEBT:
            return True
        if size is not None and size.bit_length() not in self._magnitudes:
            self._magnitudes.add(size.bit_length())
            return True
        try:
            key = hash(miss.found)
        except TypeError:
            key = 0
        paid = advances.pop(key, 0.0) + _payment(variants[0].analysis, iterations)
        if paid < _DEBT:
            advances[key] = paid
            if len(advances) > MAX_VARIANTS:
                advances.pop([*advances][0], None)  # noqa: RUF015  Another thread may change it meanwhile.
        return paid >= _DEBT

    def _add(
        self, session: Session, roots: Sequence[object], iterations: range, watch: HelperWatch | None = None
    ) -> Match:
        products = _products_on(session.target)
        context, region = _guards_context(session), replace(self._region, products=products)
        region = replace(region, around_helper=watch.inlining) if watch else region
        attempt, analysis, is_read_only = context.run(
            self._capture_widely, session, region, roots, bool(watch)
        )
        guards, values = attempt.guards, attempt.guards.values
        variant = Variant(analysis, guards, products if attempt.depends_on_target else None)
        variant.kept_apart = watch.declined if watch and (watch.declined or is_read_only) else None
        variant.compile_guards = replay_of(guards)
        # A cell that is run again with other arrays has not changed its shapes on the way.
        if session.captures[self] > 1 or session.ledgers is None:
            variant.debt = _DEBT - _payment(analysis, iterations)
        guards.close()
        self._learn_varying(attempt)
        self._magnitudes |= {value.size.bit_length() for value in values if type(value) is np.ndarray}
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        return Match(variant, values, context.get(RAISED, NO_ERROR))

    def _capture_widely(
        self, session: Session, region: Region, roots: Sequence[object], may_widen: bool
    ) -> tuple[Attempt, Analysis, bool]:
        """The last says whether the capture holds however its arrays overlap."""
        if may_widen and (distinct := with_distinct_arrays(roots)):
            attempt, analysis = self._capture(session, region, distinct)
            if forget_overlaps(attempt) and not isinstance(
                values := replay_of(attempt.guards)()(roots), Miss
            ):
                attempt.guards.values = values
                return attempt, analysis, True
        attempt, analysis = self._capture(session, region, roots)
        return attempt, analysis, may_widen and forget_overlaps(attempt)

    def _capture(self, session: Session, region: Region, roots: Sequence[object]) -> tuple[Attempt, Analysis]:
        may_defer = bool(session.tier_up) and not region.estimating
        while True:
            attempt = capture(region, roots, self.varying)
            outcome = attempt.outcome
            analysis = outcome if isinstance(outcome, Decline) else _analyse(outcome, may_defer)
            if not isinstance(analysis, Prefix):
                return attempt, analysis
            if not analysis.length:
                span = statement_span(region.filename, region.statements[0])
                return attempt, Decline("an outermost loop is compiled on its own", span)
            attempt.guards.close()
            region = replace(region, statements=region.statements[: analysis.length])

    def _learn_varying(self, attempt: Attempt) -> None:
        """An integer that changed while the arrays stayed alike will change again, so pass it from now on."""
        last, self._last_attempt = self._last_attempt, attempt
        if last and last.layouts == attempt.layouts:
            self.varying |= {
                name for name, value in attempt.integers.items() if last.integers.get(name, value) != value
            }


def _products_on(target: Target) -> Products:
    if target.has_ranks or Sharded.is_in_use:
        return Products.ON_RANKS
    return Products.COMPILED if target.is_xla else Products.IN_LIBRARY


def _guards_context(session: Session) -> contextvars.Context:
    context = recording_errors()
    context.run(DOWNLOAD.set, session.mirrors.download)
    return context


def _analyse(captured: Capture, may_defer: bool) -> Analysis | Prefix:
    program = captured.program
    reads = any(walk.loads(*walk.operands(s)) for s in walk.statements(program.body))
    has_work = any(map(_is_work, walk.statements(program.body)))
    if captured.channels and reads and not has_work:
        return Decline("it has no array work besides what it prints, appends or draws")
    if has_work or (reads and (program.loop or captured.tried_loops)):
        if may_defer and not captured.tried_loops:  # Otherwise the passes may call for another capture.
            return Captured(captured.count, captured, Estimates(program, captured.channels))
        return lower(captured)
    return ScalarReadsOnly(captured.count, captured) if reads else NoArrayWork(captured.count)


def _is_work(statement: ir.Statement) -> bool:
    is_taping = isinstance(statement, ir.Assign) and statement.target.buffer.is_tape
    return isinstance(statement, ir.ArrayStatement | ir.Call) and not is_taping


def _payment(analysis: Analysis, iterations: range) -> float:
    seconds = analysis.estimates.numpy_seconds if isinstance(analysis, Lowered | Captured) else 0.0
    return max(seconds * len(iterations), _LEAST_PAYMENT)


def _size_in(miss: Miss) -> int | None:
    """Where it is an array's signature that has changed: the array's size."""
    match miss.found:
        case (np.dtype(), tuple(shape), *_):
            return int(math.prod(shape))
    return None


def _refusal(session: Session, latest: Analysis) -> Analysis:
    """What did not compile for its last shapes is left to Python on the same grounds.

    A `Skip` promises that no array is read, which matters only where arrays may be on a device.
    """
    if type(latest) is Decline or (isinstance(latest, NoArrayWork | ScalarReadsOnly) and not session.mirrors):
        return latest
    return Decline(_KEEPS_CHANGING)
