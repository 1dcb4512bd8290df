"""Rough times for a loop on a GPU. They decide only whether `auto` tries one: the clock has the last word."""

import math
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.runtime.dispatch.lowering import Lowered

_BUS_BYTES_A_SECOND, _LEAST_VISIT_SECONDS = 8e9, 0.002


class Rates(NamedTuple):
    """What simple kernels reach."""

    bytes_a_second: float
    float32_a_second: float
    float64_a_second: float
    kernel_seconds: float = 2e-6
    scalar_seconds: float = 1e-7


A_GOOD_GPU = Rates(1.2e12, 5e12, 2.5e12)
"""Taken until the card has been started and asked. A poor one then costs only that start."""
_A_CPU = Rates(4e10, 4e10, 2e10, 1e-7, 1e-9)


def step_seconds(lowered: Lowered, gpu: Rates, seconds_on_the_cpu: float) -> float:
    assert lowered.program.loop
    step = lowered.program.loop.body
    # Where inner loops run longer than was expected, they do so on both.
    longer = seconds_on_the_cpu / _seconds(step, _A_CPU) if lowered.estimates.has_loops else 1.0
    return _seconds(step, gpu) * max(longer, 1.0)


def visit_seconds(lowered: Lowered) -> float:
    """For moving the arrays there and back."""
    inputs = sum(symbol.nbytes for symbol in lowered.program.inputs if isinstance(symbol, ir.Buffer))
    return _LEAST_VISIT_SECONDS + (inputs + lowered.written_bytes + lowered.made_bytes) / _BUS_BYTES_A_SECOND


def _seconds(block: ir.Block, rates: Rates) -> float:
    total = rates.scalar_seconds
    for statement in block:
        inner = min((_seconds(each, rates) for each in walk.blocks(statement)), default=rates.scalar_seconds)
        total += inner * statement.expected_iterations if isinstance(statement, ir.Loop) else inner
        if isinstance(statement, ir.Call):
            total += 20 * rates.kernel_seconds + statement.routine.work / rates.float64_a_second
        elif isinstance(statement, ir.Assign) and statement.final_only:
            continue
        elif isinstance(statement, ir.Assign | ir.Reduce) and statement.shape:
            elements, buffers = math.prod(statement.shape), {a.buffer for a in walk.accesses(statement)}
            moved = sum(min(elements, buffer.size) * buffer.dtype.itemsize for buffer in buffers)
            is_double = any(buffer.dtype.char in "dD" for buffer in buffers)
            computing = work(statement) / (rates.float64_a_second if is_double else rates.float32_a_second)
            total += max(moved / rates.bytes_a_second, computing, rates.kernel_seconds)
    return total
