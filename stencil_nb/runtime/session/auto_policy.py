"""When the `auto` target compiles.

It starts in NumPy, and earns credit: the time that NumPy is expected to need for the rest of a loop, or,
where a loop's length is unknown, the time that it has needed so far. A region is compiled once the
credit covers its estimated compile time. The estimates are for a laptop's core, and need only be rough.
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
"""A loop over large arrays is likely to be compiled once more, for its iterations in pairs."""
_FIRST_EVER_SECONDS = 1.0
"""With an empty cache, the code that follows a schedule has to be compiled too."""
_CALL_SECONDS, _SCALAR_OPERATION_SECONDS, _ELEMENT_SECONDS = 1e-7, 4e-8, 8e-10
"""About the least that NumPy needs, so that an estimate made before any iteration has run errs towards
waiting.
"""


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
            total += numpy_seconds(statement.body) * (
                1 if statement.proceed else statement.expected_iterations
            )
    return total


class TierUpPolicy:
    def __init__(self, history: CallHistory) -> None:
        self.history = history
        self.budget = history.seconds
        self.price = compile_seconds() + _FUNCTION_SECONDS + _STAGE_SECONDS
        """The least credit at which there is any point in looking."""
        self.gave_up = False
        """Compiled pieces were tried, and were no faster."""

    def buy(self, seconds: float) -> bool:
        if seconds > self.budget:
            self.price = seconds
            return False
        self.budget -= seconds
        return True

    @property
    def is_promising(self) -> bool:
        return not self.gave_up and self.budget >= self.price

    def explain(self, compiled: bool) -> str:
        if self.gave_up:
            return "auto went back to NumPy: the compiled pieces were no faster."
        if compiled:
            return "auto chose Numba: the work that was left would repay compiling."
        return f"auto chose NumPy: compiling would take {self.price:.1f} s or more. -t numba always compiles."
