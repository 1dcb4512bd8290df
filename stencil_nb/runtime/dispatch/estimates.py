"""Rough times for a captured program, which has one statement for each of NumPy's operations.

They are for a laptop's core. They decide only what is worth compiling or timing: the clock has the last word.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property

from stencil_nb.compile.capture.state.channels import Channel, Role
from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import cost

_CALL_SECONDS, _ELEMENT_SECONDS, _SCALAR_SECONDS = 3e-7, 4e-8, 1.5e-8
_CACHED_BYTE_SECONDS, _BYTE_SECONDS, _REDUCED_BYTE_SECONDS = 2.5e-11, 8e-11, 1e-11
_ADDITION_SECONDS = 5e-11
_DRAW_SECONDS = 8e-9
"""For each random number. Compiled code gets them from the same generator."""
_CACHE_BYTES = 1 << 21
_COMPLEX_FACTOR = 2
"""NumPy's complex loops do not keep up with the cache, and a real operand is converted first."""
_CROSSING_SECONDS = 2e-5
"""With the hooks around it."""
_MOST_SAVED, _MOST_SAVED_OF_PIECES = 0.7, 0.3
"""Of an iteration's measured time."""
_USUAL_OVER_LEAST, _MOST_OVER_LEAST = 2.6, 4.5
"""An iteration that takes longer still spends the rest on what will not compile."""
_PROGRAM_SECONDS, _ARRAY_OPERATION_SECONDS, _SCALAR_OPERATION_SECONDS = 0.035, 0.0012, 0.0008
_SHARE_FOR_A_COPY = 0.25
"""The copies of a line that is unrolled, or inlined again, mostly share their machine code."""


class Estimates:
    def __init__(self, program: ir.Program, channels: Sequence[Channel] = ()) -> None:
        self._program = program
        self._step = program.loop.body if program.loop else program.body
        draws = (
            effect for each in channels if each.role is Role.GENERATOR for effect in each.effects.values()
        )
        numbers = sum(math.prod(tape.shape[1:]) * effect.repeats for effect in draws for tape in effect.tapes)
        self._drawing_seconds = numbers * _DRAW_SECONDS

    @cached_property
    def numpy_seconds(self) -> float:
        """About the least that NumPy needs for the region, or for an iteration of a loop."""
        return _numpy_seconds(self._step)

    @property
    def usual_seconds(self) -> float:
        return _USUAL_OVER_LEAST * self.numpy_seconds

    @cached_property
    def _unsaved_seconds(self) -> float:
        return _seconds_in_libraries(self._step)

    @cached_property
    def has_loops(self) -> bool:
        """Inside the region or the iteration."""
        return any(isinstance(statement, ir.Loop) for statement in walk.statements(self._step))

    @cached_property
    def is_open_ended(self) -> bool:
        """Whether NumPy may need any multiple of `numpy_seconds`."""
        return _is_open_ended(self._step)

    @cached_property
    def _is_unbounded(self) -> bool:
        return self.is_open_ended or any(map(_changes_length, walk.statements(self._step)))

    @cached_property
    def _array_operations(self) -> int:
        return sum(bool(walk.shape_of(statement)) for statement in walk.statements(self._step))

    @cached_property
    def compile_seconds(self) -> float:
        """The part that holds the GIL."""
        total, share, seen, last = _PROGRAM_SECONDS, 1.0, set[Hashable](), None
        for statement in walk.statements(self._step):
            if isinstance(statement, ir.Assign | ir.Reduce) and statement.spans != last:
                last = statement.spans
                share = _SHARE_FOR_A_COPY if last in seen else 1.0
                seen.add(last)
            total += share * (
                _ARRAY_OPERATION_SECONDS if walk.shape_of(statement) else _SCALAR_OPERATION_SECONDS
            )
        return total

    def saving(self, measured: float | None, has_pieces: bool) -> float:
        """What compiling is likely to save. `measured` is the time of an iteration of the innermost loop."""
        least = self.numpy_seconds - self._unsaved_seconds
        if measured is not None:
            measured = max(measured - self._drawing_seconds - self._unsaved_seconds, measured / 10)
        if not self._program.loop:
            # Compiled code, too, reads the inputs and writes the result.
            fused = 1.0 if self.has_loops else 1 - 1.5 / max(self._array_operations, 1)
            return (
                min(_USUAL_OVER_LEAST * least * fused, _MOST_SAVED * (measured or math.inf))
                - _CROSSING_SECONDS
            )
        if measured is None:
            return least / 2
        share = _MOST_SAVED_OF_PIECES if has_pieces else _MOST_SAVED
        return min(share * measured, math.inf if self._is_unbounded else _MOST_OVER_LEAST * least)


def _numpy_seconds(block: ir.Block) -> float:
    total = 0.0
    for statement in block:
        if isinstance(statement, ir.Assign | ir.Reduce):
            total += _operation_seconds(statement) if statement.shape else _ELEMENT_SECONDS
        elif isinstance(statement, ir.Call):
            total += (statement.routine.work + statement.routine.spared) * _ADDITION_SECONDS
        elif isinstance(statement, ir.Loop) and statement.is_one_call:
            total += _CALL_SECONDS + _bytes_combined(statement) * _REDUCED_BYTE_SECONDS
        elif isinstance(statement, ir.Loop):
            iterations = 1 if statement.proceed else statement.expected_iterations
            total += iterations * _numpy_seconds(statement.body)
        elif isinstance(statement, ir.If):
            total += _SCALAR_SECONDS + min(map(_numpy_seconds, walk.blocks(statement)))
        else:
            total += _SCALAR_SECONDS
    return total


def _seconds_in_libraries(block: ir.Block) -> float:
    """The part of `_numpy_seconds` that compiling does not shorten."""
    total = 0.0
    for statement in block:
        inner = min(map(_seconds_in_libraries, walk.blocks(statement)), default=0.0)
        if isinstance(statement, ir.Loop) and not statement.proceed:
            inner *= statement.expected_iterations
        total += inner
        total += statement.routine.work * _ADDITION_SECONDS if isinstance(statement, ir.Call) else 0
    return total


def _operation_seconds(statement: ir.Assign | ir.Reduce) -> float:
    if isinstance(statement.value, ir.Const):  # The system may clear the memory only when it is touched.
        return _CALL_SECONDS
    if _changes_length(statement):
        return _CALL_SECONDS
    elements = math.prod(statement.shape)
    size = elements * statement.value.dtype.itemsize
    if isinstance(statement, ir.Reduce):  # It may be a product, which BLAS computes.
        return _CALL_SECONDS + size * _REDUCED_BYTE_SECONDS
    moving = size * (_BYTE_SECONDS if size > _CACHE_BYTES else _CACHED_BYTE_SECONDS)
    moving *= _COMPLEX_FACTOR if statement.value.dtype.kind == "c" and size <= _CACHE_BYTES else 1
    return _CALL_SECONDS + max(moving, elements * cost(statement.value) * _ADDITION_SECONDS)


def _bytes_combined(statement: ir.Statement) -> int:
    if isinstance(statement, ir.Loop):
        return len(statement.extent or ()) * sum(map(_bytes_combined, statement.body))
    is_sure = isinstance(statement, ir.Assign) and not statement.only
    return growth.elements(statement) * sum(a.dtype.itemsize for a in walk.accesses(statement)[:1]) * is_sure


def _changes_length(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Assign | ir.Reduce) and any(map(growth.slice_hint, statement.only))


def _is_open_ended(block: ir.Block, is_conditional: bool = False) -> bool:
    for statement in block:
        if isinstance(statement, ir.Loop) and statement.is_one_call:
            continue
        if isinstance(statement, ir.Loop) and (is_conditional or statement.proceed or not statement.extent):
            return True
        is_in_a_branch = is_conditional or isinstance(statement, ir.If)
        if any(_is_open_ended(inner, is_in_a_branch) for inner in walk.blocks(statement)):
            return True
    return False
