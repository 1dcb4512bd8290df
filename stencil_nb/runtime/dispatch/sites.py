"""A site: a place in the user's source where code is offered to the compiler.

A site lasts as long as its rewritten cell or function, so later runs reuse its captures and machine code.
"""

import ast
import copy
import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter

from stencil_nb.compile.capture.region import Region
from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.compile.capture.state.source import nodes_of
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.distribute.partition import NotDistributable
from stencil_nb.compile.errors import CompileError, Decline, Span, TargetError
from stencil_nb.runtime.dispatch import obstacles, rank_agreement
from stencil_nb.runtime.dispatch.builds import build_for, lowered_from
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import (
    Analysis,
    Captured,
    Clearance,
    Deferred,
    Match,
    Outcome,
    Ready,
    ScalarReadsOnly,
    Skip,
)
from stencil_nb.runtime.dispatch.syntax import jumps, mentions
from stencil_nb.runtime.dispatch.variants import VariantCache
from stencil_nb.runtime.session.concurrency import LOOK_SECONDS, running_threads
from stencil_nb.runtime.session.error_state import error_state
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.session import Session

_WORTH_A_LOOK = 0.003
"""A loop that takes NumPy so many seconds gains more from having its arrays to itself than the look costs."""
_ADVICE = "Gather the arrays and run this on one rank, or write it with slices along the first axis."


class Site:
    def __init__(self, region: Region, counters: frozenset[str] = frozenset()) -> None:
        """`counters` are the variables of the loops around the site, which will differ at each offer."""
        self.region, self.variants = region, VariantCache(region, counters)
        self._estimators: dict[bool, Site] = {}
        self.lost: tuple[Hashable, Race] | None = None
        """Of an outermost loop whose pieces have lost to NumPy: the circumstances, and the race."""

    @cached_property
    def span(self) -> Span:
        return statement_span(self.region.filename, self.region.statements[0])

    @cached_property
    def loop(self) -> ast.For | ast.While:
        """The statement of a loop's site."""
        (loop,) = self.region.statements
        assert isinstance(loop, ast.For | ast.While)
        return loop

    @cached_property
    def may_end_early(self) -> bool:
        return any(jumps(statement) - {ast.Continue} for statement in self.loop.body)

    @cached_property
    def has_plain_form(self) -> bool:
        """Python would not take a second copy of a `global` statement, after a use of its name."""
        return not any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes_of(self.loop))

    @cached_property
    def names(self) -> list[str]:
        return list(mentions(self.region.statements))

    @cached_property
    def first_alone(self) -> "Site":
        return Site(replace(self.region, statements=self.region.statements[:1]), self.variants.varying)

    @cached_property
    def _with_both_branches(self) -> "Site":
        return Site(replace(self.region, compiles_both_sides=True), self.variants.varying)

    def estimator(self, is_over_a_range: bool) -> "Site":
        """The loop, for measuring only. A loop over anything but a range keeps its variable as it now is."""
        if is_over_a_range not in self._estimators:
            loop = self.loop
            if isinstance(loop, ast.For) and not is_over_a_range:
                loop = copy.copy(loop)
                loop.target = ast.copy_location(ast.Name("<step>", ast.Store()), loop.target)
            region = replace(self.region, statements=[loop], estimating=True)
            self._estimators[is_over_a_range] = Site(region, self.variants.varying)
        return self._estimators[is_over_a_range]

    def analyse(self, session: Session, roots: Sequence[object]) -> Analysis | None:
        """For figures only, so even under `strict` a fault is reported and does not stop the run."""
        try:
            analysis = self.variants.find(session, roots).analysis
            return None if isinstance(analysis, Deferred) else analysis
        except Exception as fault:
            session.recorder.note(session.report.fallbacks, _reason_for(fault), self.span)
            return None

    def offer(self, session: Session, roots: Sequence[object], iterations: range = range(1)) -> Outcome:
        """Compiled code for the variables that `roots` lead to, or why there is none.

        A fault in the compiler is reported as a fallback, and NumPy keeps the site for the rest of the run.
        """
        if session.faults and self in session.faults:
            return session.faults[self]
        try:
            match = self.variants.find(session, roots, iterations)
            known = match.variant.clearance
            if (
                known is not None
                and known.series == session.series
                and known.options is session.options
                and known.threads == session.threads
                and known.error_state is error_state()
                and known.running_threads == running_threads()
                and known.lapses_at > perf_counter()
            ):
                for entry in known.arrays:
                    if (array := match.values[entry]).base is not None and not is_private(array):
                        break
                else:
                    state, others = known.error_state, known.concurrent
                    return Ready(
                        self.region,
                        known.lowered,
                        known.build,
                        match,
                        state,
                        others,
                        others.has_threads,
                        known,
                    )
            return self._offer(session, match, roots, iterations)
        except NotDistributable as obstacle:
            raise CompileError(str(obstacle), self.span, "cannot be distributed", _ADVICE) from None
        except Exception as fault:
            if isinstance(fault, TargetError) and not session.tier_up:
                raise
            reason = _reason_for(fault)
            if session.options.strict:
                raise CompileError(reason, self.span) from fault
            session.fall_back(reason, self.span)
            return session.faults.setdefault(self, Decline(reason))

    def _offer(self, session: Session, match: Match, roots: Sequence[object], iterations: range) -> Outcome:
        variant = match.variant
        if isinstance(lowered := match.analysis, Captured | Lowered) and self.region.is_loop:
            variant.looks_at_threads |= lowered.estimates.numpy_seconds * len(iterations) > _WORTH_A_LOOK
        if isinstance(lowered, Captured):
            look_around = partial(
                obstacles.bystanders_of, session, lowered.capture, match.values, variant.looks_at_threads
            )
            lowered = variant.analysis = lowered_from(session, lowered, look_around)
        if isinstance(lowered, ScalarReadsOnly) and session.mirrors:
            lowered = lowered.lowered or lowered
            if not isinstance(lowered, Lowered):
                session.mirrors.release()
        if not isinstance(lowered, Lowered):
            return lowered
        if reason := obstacles.in_the_arrays(session, lowered):
            return Decline(reason, self.span)

        threads_before = running_threads()
        others = obstacles.bystanders_of(session, lowered.capture, match.values, variant.looks_at_threads)
        state, concurrent = error_state(), others.concurrent
        state = state.on_ranks() if lowered.program.sharded else state
        lowered = lowered.exhaustive if state.can_raise else lowered
        if reason := obstacles.in_the_process(session.options, lowered, state, others):
            if others.threads_reach_arrays and not variant.looks_at_threads:
                variant.looks_at_threads = True
                return self._offer(session, match, roots, iterations)
            return Decline(reason, self.span)
        obstacles.raise_if_forked(session.target)

        is_divisible = lowered.program.sharded and not rank_agreement.single_operation.get()
        if is_divisible and rank_agreement.has_view_of_a_block(lowered, match):
            if lowered.capture.count > 1:
                return self.first_alone.offer(session, roots)
            return Decline("it uses both a distributed array and a view of its local part", self.span)
        if lowered.program.sharded and not rank_agreement.agree(
            session, lowered, match, self.span, iterations, state
        ):
            return self._offer_less(session, roots, iterations, lowered.capture.count)
        build = build_for(session, lowered, others.may_write)
        if isinstance(build, Skip):
            return build
        ready = Ready(self.region, lowered, build, match, state, concurrent, others.may_write)
        depends_on_arrays = others.mapped or concurrent.has_threads != others.threads_reach_arrays
        if not (depends_on_arrays or session.target.copies_arrays or lowered.program.sharded):
            ready.clearance = match.variant.clearance = _clearance(session, ready, threads_before)
        return ready

    def _offer_less(
        self, session: Session, roots: Sequence[object], iterations: range, count: int
    ) -> Outcome:
        """Shrink the region, since other ranks could not compile as much of it."""
        if self.region.is_loop and not self.region.compiles_both_sides:
            return self._with_both_branches.offer(session, roots, iterations)
        if count > 1:
            return self.first_alone.offer(session, roots)
        return Decline("the ranks do not all run this alike", self.span)


def _clearance(session: Session, ready: Ready, running: int) -> Clearance:
    last, lapses_at = ready.match.variant.clearance, perf_counter() + LOOK_SECONDS
    arrays = [entry for entry, _ in ready.lowered.capture.arrays.values()]
    circumstances = (
        ready.concurrent,
        session.series,
        session.options,
        session.threads,
        ready.error_state,
    )
    new = Clearance(ready.lowered, ready.build, *circumstances, running, lapses_at, arrays)
    if (
        last
        and last.series == session.series
        and last.build is new.build
        and last.error_state is new.error_state
    ):
        is_alike = last.concurrent == new.concurrent and last.options is new.options
        new.routine = last.routine if is_alike else None
    return new


def _reason_for(fault: Exception) -> str:
    if isinstance(fault, Decline):
        return fault.reason
    if isinstance(fault, TargetError):
        return textwrap.shorten(str(fault), 200)
    if isinstance(fault, MemoryError):
        return "there was not enough memory to compile it"
    return f"a fault in stencil_nb ({type(fault).__name__}: {textwrap.shorten(str(fault), 200)})"
