"""The tier-up policy of the `auto` target: start in NumPy, and compile only what will repay its compile time.

The *budget* is the time that NumPy is expected to need for the rest of a loop. Where a loop's length is
unknown, the budget is the time that NumPy has needed so far. A region is compiled once the budget covers its
estimated compile time. At 10 ms a step and 1.2 s to compile, a `for` loop of 1,000 steps compiles after its
first few steps, one of 100 steps never does, and a `while` loop does after about 120.

The estimates are for a laptop's core, and need only be rough. `host/auto_monitor.py` times the loops.
"""

import functools
import math
import sys
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.pipeline import fits_in_cache
from stencil_nb.system.cache import holds_any

_IMPORT_SECONDS, _FUNCTION_SECONDS, _STAGE_SECONDS, _SCALAR_SECONDS = 0.65, 0.2, 0.1, 0.008
_PAIRS_SECONDS = 0.9
"""A loop over large arrays is likely to be compiled once more, unrolled by two."""
_FIRST_EVER_SECONDS = 1.0
"""With an empty cache, the code that follows a schedule has to be compiled too."""
_CALL_SECONDS, _SCALAR_OPERATION_SECONDS, _ELEMENT_SECONDS = 1e-7, 4e-8, 8e-10
"""About the least that NumPy needs, so that an estimate before the first iteration errs towards waiting."""


@dataclass
class CallHistory:
    """The time that earlier calls of the same `@stencil` function have spent in NumPy."""

    seconds: float = 0.0


@functools.cache
def _cache_is_cold() -> bool:
    return not holds_any("numba")


def compile_seconds(*programs: ir.Program | None) -> float:
    total = 0.0
    if "stencil_nb.compile.backends.numba" not in sys.modules:
        total += _IMPORT_SECONDS + _FIRST_EVER_SECONDS * _cache_is_cold()
    for program in filter(None, programs):
        sizes = (
            _STAGE_SECONDS if walk.shape_of(s) else _SCALAR_SECONDS for s in walk.statements(program.body)
        )
        total += _FUNCTION_SECONDS + sum(sizes)
        total += _PAIRS_SECONDS if program.loop and not fits_in_cache(program) else 0
    return total


def numpy_seconds(block: ir.Block) -> float:
    """A low estimate for a block as it was captured, with one statement for each of NumPy's operations."""
    total = 0.0
    for statement in block:
        if isinstance(statement, ir.Assign | ir.Reduce):
            total += _CALL_SECONDS + _ELEMENT_SECONDS * math.prod(statement.shape)
        elif isinstance(statement, ir.Let):
            total += _SCALAR_OPERATION_SECONDS
        elif isinstance(statement, ir.Loop):
            iterations = 1 if statement.proceed else statement.expected_iterations
            total += iterations * numpy_seconds(statement.body)
    return total


@dataclass
class LoopTiming:
    """On the session's clock."""

    started: float
    iteration_started: float
    remaining: int | None = None
    """The iterations that are left, where that is known."""


class TierUpPolicy:
    def __init__(self, history: CallHistory) -> None:
        self.history, self.budget = history, history.seconds
        self.estimate = compile_seconds() + _FUNCTION_SECONDS + _STAGE_SECONDS
        """The compile time of the last region that the budget did not cover. At first, of the smallest."""
        self.outermost = LoopTiming(0.0, 0.0)
        """For the monitors of inner loops."""

    @property
    def can_afford_compiling(self) -> bool:
        return self.budget >= self.estimate

    def try_spend(self, seconds: float) -> bool:
        if seconds > self.budget:
            self.estimate = seconds
            return False
        self.budget -= seconds
        return True

    def explain(self, has_compiled: bool, gave_up: bool) -> str:
        if gave_up:
            return "auto went back to NumPy: the compiled pieces were no faster."
        if has_compiled:
            return "auto chose Numba: the work that was left would repay compiling."
        seconds = self.estimate
        return f"auto chose NumPy: compiling would take {seconds:.1f} s or more. -t numba always compiles."
