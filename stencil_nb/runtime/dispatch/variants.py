"""A site's guard cache.

A capture holds only under its *guards*: the shapes, dtypes, overlaps and constants that capture assumed. A
*variant* is a capture with its guards. `u[1:] += 1` gets one variant for a `u` of 100 float64 and another for
a `u` of 200 float32. The variants are tried with the most recently used first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stencil_nb.compile.capture.region import Attempt, Capture, Region, capture
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.float_errors import FloatError, with_error_handling
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.lowering import Lowered, Prefix, lower
from stencil_nb.runtime.dispatch.outcomes import Analysis, Match, NoArrayWork, ScalarReadsOnly
from stencil_nb.runtime.session.error_state import WORDING
from stencil_nb.runtime.session.session import Session
from stencil_nb.system.locks import COMPILER_LOCK

MAX_VARIANTS = 32
MAX_CAPTURES = 64
"""Of one site in one run. Code whose shapes change more often than this is left to NumPy, unless strict."""


class _Variant(NamedTuple):
    guards: Guards
    analysis: Analysis
    keeps_products: bool | None
    """If the capture met a large product: whether the product was to be compiled, or left to BLAS."""


class VariantCache:
    def __init__(self, region: Region, varying: frozenset[str]) -> None:
        self._region = region
        self.varying = varying
        """The integers that are passed to compiled code, and not assumed to keep their values."""
        self._variants: list[_Variant] = []
        """Other threads may be reading the list, so it is replaced and never changed."""
        self._last_attempt: Attempt | None = None

    @property
    def has_machine_code(self) -> bool:
        return any(isinstance(each.analysis, Lowered) and each.analysis.builds for each in self._variants)

    def find(self, session: Session, roots: Sequence[object]) -> Match:
        """The variant for the variables that `roots` lead to. It is captured if it is missing."""
        errors: set[int] = set()
        match = with_error_handling(lambda: self._find(session, roots, errors), lambda _, f: errors.add(f))
        if not errors:
            return match
        signs = FloatError(sum(kind for kind in WORDING if any(flags & kind for flags in errors)))
        return match._replace(host_errors=signs)

    def _find(self, session: Session, roots: Sequence[object], errors: set[int]) -> Match:
        tried, keeps_products = self._variants, session.target.is_xla
        if match := self._look_up(keeps_products, roots, errors):
            return match
        session.captures[self] += 1
        if session.captures[self] > MAX_CAPTURES and not session.options.strict:
            reason = f"its shapes or types changed more than {MAX_CAPTURES} times"
            return Match(Decline(reason), Guards(()), [])
        with session.clock.analysing(), COMPILER_LOCK:
            # Another thread may have captured the same while this one waited.
            match = None if self._variants is tried else self._look_up(keeps_products, roots, errors)
            return match or self._add(keeps_products, roots)

    def _look_up(self, keeps_products: bool, roots: Sequence[object], errors: set[int]) -> Match | None:
        for position, variant in enumerate(self._variants):
            errors.clear()
            guards = variant.guards
            values = guards.replay(roots) if variant.keeps_products in (None, keeps_products) else None
            if values is not None:
                if position:
                    self._variants = [variant, *(other for other in self._variants if other is not variant)]
                return Match(variant.analysis, guards, values)
        return None

    def _add(self, keeps_products: bool, roots: Sequence[object]) -> Match:
        attempt, analysis = self._capture(replace(self._region, keeps_products=keeps_products), roots)
        match = Match(analysis, attempt.guards, attempt.guards.values)
        attempt.guards.close()
        self._learn_varying(attempt)
        variant = _Variant(attempt.guards, analysis, keeps_products if attempt.has_large_product else None)
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        return match

    def _capture(self, region: Region, roots: Sequence[object]) -> tuple[Attempt, Analysis]:
        while True:
            attempt = capture(region, roots, self.varying)
            analysis = attempt.outcome if isinstance(attempt.outcome, Decline) else _analyse(attempt.outcome)
            if not isinstance(analysis, Prefix):
                return attempt, analysis
            if not analysis.length:
                span = statement_span(region.filename, region.statements[0])
                return attempt, Decline("an outermost loop is compiled on its own", span)
            region = replace(region, statements=region.statements[: analysis.length])

    def _learn_varying(self, attempt: Attempt) -> None:
        """An integer that changed while the arrays stayed alike will change again, so pass it from now on."""
        last, self._last_attempt = self._last_attempt, attempt
        if last and last.layouts == attempt.layouts:
            self.varying |= {
                name for name, value in attempt.integers.items() if last.integers.get(name, value) != value
            }


def _analyse(captured: Capture) -> Analysis | Prefix:
    program = captured.program
    reads = any(walk.loads(*walk.operands(s)) for s in walk.statements(program.body))
    if walk.does_array_work(program.body) or (reads and (program.loop or captured.tried_loops)):
        return lower(captured)
    return ScalarReadsOnly(captured.count, captured) if reads else NoArrayWork(captured.count)
