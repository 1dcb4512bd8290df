"""The control flow that Numba's driver and CUDA's control kernel share: loops, carries and buffer pools.

Both print a loop in the same form. The carries and the counter advance only if another iteration follows:

    carries = initial; n = start            for the outermost loop, `ResumableLaunch` does this
    while True:
        body
        if n + step >= stop: break
        carries = following; n = n + step

A buffer is an address in both, so a swap or a carry moves no data. Each back end prints its other statements
itself, because nearly every line differs: Numba's threads need barriers, and CUDA's kernel has to resume.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.printing import signed_sum

FINAL_AT = ir.Var("final_at", ir.INT)
"""The counter's value in the iteration that has to store every output."""
_NEVER = -(2**63)

Moves = list[tuple[ir.Symbol, ir.Symbol]]
"""Pairs of a destination and a source. All sources are read before any destination is written."""


def carry_moves(loop: ir.AnyLoop | None, is_first: bool = False) -> Moves:
    """What a loop's carries take before its first iteration, or before any other."""
    return [(c.symbol, c.initial if is_first else c.following) for c in loop.carries] if loop else []


def next_counter(loop: ir.AnyLoop, counter: str) -> str:
    return signed_sum([(counter, 1)], loop.step)


def is_last_iteration(loop: ir.Loop, counter: str, stop: str) -> str:
    return f"{next_counter(loop, counter)} {'>=' if loop.step > 0 else '<='} {stop}"


def is_one_row(loop: ir.Loop) -> bool:
    """Whether it is an innermost loop, no longer than an array, and so ends too soon to look at the host."""
    indices = (index for statement in loop.body for a in walk.accesses(statement) for index in a.indices)
    is_bounded = loop.extent or any(loop.counter in dict(index.terms) for index in indices)
    return bool(is_bounded) and not any(isinstance(s, ir.AnyLoop) for s in walk.statements(loop.body))


@dataclass(frozen=True)
class PoolMemory:
    """One of the memories that an `Allocate` chooses from. The host provides them all before the run."""

    buffer: ir.Buffer
    number: int

    @property
    def name(self) -> str:
        return f"{self.buffer.name}_memory"


def pool_of(buffer: ir.Buffer, holders: Sequence[object]) -> list[PoolMemory]:
    """Enough memories that one is always free, if each of `holders` keeps one from an earlier iteration.

    In `for n: new = f(u); u = new`, the holder `u` has one memory, and `new` takes the other.
    """
    return [PoolMemory(buffer, number) for number in range(len(holders) + 1)]


DirectCall = Callable[[list[Any]], Any]
"""Runs a program that is no loop, given the host's values. None, with nothing changed, if memory is short.

Or else the result reads as a `Launch` does that has run. Its `is_plain` says that no check has failed and
that there is no sign of an error.
"""


class ResumableLaunch:
    """The host's half of the outermost loop. `backends.Launch` describes the public attributes."""

    def __init__(self, program: ir.Program, values: dict[Any, Any]) -> None:
        """`values` holds all that generated code reads at its start and leaves at its end."""
        self._program, self._loop, self._values = program, program.loop, values
        self._moves = carry_moves(self._loop, is_first=True)
        self.ended = self.abandoned = self.failed = self.stored = False
        self.interruption: BaseException | None = None
        self.device_seconds = 0.0

    def direct_call(
        self, scalars: Mapping[ir.Var, int], arrays: Mapping[ir.Buffer, tuple[int, int]]
    ) -> DirectCall | None:
        """A quicker way to run the same program again, if there is one."""
        return None

    def _resume(self, loop: ir.Loop, counters: range, most: int, final: bool) -> None:
        """Set the loop up for at most `most` of these iterations."""
        values = self._values
        if self._moves:
            values.update([(symbol, values.get(source, 0)) for symbol, source in self._moves])
            self._moves = carry_moves(loop)
        values[FINAL_AT] = counters[-1] if final else _NEVER
        values[loop.counter] = values[loop.start] = counters.start
        values[loop.stop] = counters[:most][-1] + counters.step

    def _suspend(self, loop: ir.Loop, counters: range, defers_stores: bool) -> int:
        """Note where the loop has stopped, and return how many iterations finished."""
        values = self._values
        self.ended = loop.proceed is not None and not values[loop.proceed] and not self.abandoned
        self.stored = not defers_stores or values[loop.counter] == values[FINAL_AT]
        return int(values[loop.counter] - counters.start) // counters.step + (not self.abandoned)

    def _checkpoint_with(self, restore_memory: Callable[[], None]) -> Callable[[], None]:
        state = dict(self._values), self._moves, self.ended, self.stored

        def restore() -> None:
            self._values, self._moves, self.ended, self.stored = state
            self.abandoned = self.failed = False
            restore_memory()

        return restore
