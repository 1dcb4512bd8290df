"""Have `auto` compile a helper once, on its own, where inlining all its calls would take too long.

    for n in range(300):
        fields = [advance(q) for q in fields]

Inlined, five fields make five copies of `advance` to capture, optimise and compile. So capture is watched. If
a step outgrows what the run can afford, and is mostly calls of one helper, then that helper is *kept apart*:
capture declines its calls. Python makes them, and the helper's own statements are offered as any others are.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.runtime.dispatch.estimates import Estimates
from stencil_nb.system.pacing import OutOfTime

_WORTH_A_CALL = 1e-4
"""In seconds of NumPy's. A lighter helper would lose too much to its crossings."""
_STATEMENT_SECONDS = 0.0007
"""To capture and compile one, among many that are alike."""
_TELLING_SHARE, _MARGIN = 0.25, 1.4
_SMALL_SECONDS = 0.2
"""The piece is the largest helper that compiles in this time, or in a third of what can be afforded."""
_LEAST_SHARE, _FEWEST_STATEMENTS = 0.5, 24


class KeptApart(Decline):
    def __init__(self, name: str) -> None:
        text = f"{name} is called often, so it was quicker to compile it on its own"
        super().__init__(Reason(text, "For a long run, -t numba compiles the whole loop."))


class HelperWatch:
    """Of one capture."""

    def __init__(self, apart: frozenset[CodeType], affordable_seconds: float, step_seconds: float) -> None:
        """`step_seconds` are NumPy's for an iteration of the region, or 0 if they are not known."""
        self._apart, self._affordable, self._step_seconds = apart, affordable_seconds, step_seconds
        self.declined: frozenset[CodeType] = frozenset()
        """The helpers that were met, and were being kept apart."""
        self.candidate: CodeType | None = None
        """The helper to keep apart, should the capture be given up."""
        self._running: list[tuple[list[ir.Statement], int]] = []
        """Where each of the calls that are being inlined began."""
        self._block: list[ir.Statement] = []
        self._calls: defaultdict[CodeType, list[slice]] = defaultdict(list)
        """What each call has added to the block. A loop's body is captured into a new one each time."""

    @contextlib.contextmanager
    def inlining(self, helper: CodeType, block: list[ir.Statement]) -> Iterator[None]:
        if helper in self._apart:
            self.declined |= {helper}
            raise KeptApart(helper.co_name)
        if block is self._block and self._calls[helper]:
            self._consider(helper)
        start = len(block)
        self._running.append((block, start))
        try:
            yield
        finally:
            self._running.pop()
        if block is not self._block:
            self._block, self._calls = block, defaultdict(list)
        self._calls[helper].append(slice(start, len(block)))

    def _consider(self, helper: CodeType) -> None:
        """Before another call."""
        block, calls = self._block, self._calls[helper]
        again = block[calls[-1]]
        inlined = len(again) + sum(call.stop - call.start for call in calls)
        is_most = len(again) >= _FEWEST_STATEMENTS and inlined >= _LEAST_SHARE * (len(block) + len(again))
        if math.isinf(self._affordable) or not is_most:
            return
        best = self._calls[self.candidate] if self.candidate else []
        is_better = self._is_small(again) and all(len(block[call]) <= len(again) for call in best)
        if _estimates(again).numpy_seconds > _WORTH_A_CALL and (is_better or not self.candidate):
            self.candidate = helper
        # The helper around this one may turn out to repeat too, and would be the better piece.
        may_wait = any(self._is_small(its_block[start:]) for its_block, start in self._running[-1:])
        if self.candidate and not may_wait and self._is_too_long(block + again):
            raise OutOfTime

    def _is_too_long(self, statements: list[ir.Statement]) -> bool:
        """The step's time tells how much more there is to come, so most of it need not be captured."""
        share = len(statements) * _STATEMENT_SECONDS / self._affordable
        if not _TELLING_SHARE < share <= 1:
            return share > 1
        return share * self._step_seconds > _MARGIN * _estimates(statements).usual_seconds

    def _is_small(self, call: list[ir.Statement]) -> bool:
        return len(call) * _STATEMENT_SECONDS < max(self._affordable / 3, _SMALL_SECONDS)


def _estimates(statements: list[ir.Statement]) -> Estimates:
    return Estimates(ir.Program((), tuple(statements), ()))
