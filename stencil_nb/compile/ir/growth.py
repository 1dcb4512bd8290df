"""The one bound on what compiling may add to the source's own work and memory.

Computing what nobody asked for keeps code free of branches: both sides of an `if`, the rest of an axis,
all the iterations of a loop at once. That is allowed up to `SLACK` times what the source is sure to need, so
it never changes the order of either. Work counts elements, and NumPy's fixed costs count as so many elements.
"""

import math
from collections.abc import Callable
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

SLACK = 4
ARRAY_CALL, SCALAR_OPERATION = 256, 16
"""What NumPy and Python spend on an operation before they reach its first element."""
_SMALL_BYTES = 8 << 20
"""A temporary this small is within the bound whatever the source needs."""


def elements(statement: ir.Statement) -> int:
    if isinstance(statement, ir.Call):
        return sum(buffer.size for buffer in statement.buffers)
    return math.prod(statement.shape) if isinstance(statement, ir.Assign | ir.Reduce) else 1


def slice_hint(hint: ir.Expr) -> tuple[int, ir.Expr] | None:
    """The axis and the count, if a hint in a statement's `only` is of the form `i0 < count`."""
    match hint:
        case ir.Op("less", (ir.Position(ir.Index(0, ((ir.Axis(axis), 1),))), count)):
            return axis, count
        case ir.Op() | ir.Access() | ir.Position() | ir.Var() | ir.Const():
            return None
        case _:
            assert_never(hint)


def _sure_elements(statement: ir.Statement) -> int:
    return 0 if isinstance(statement, ir.Assign | ir.Reduce) and statement.only else elements(statement)


def _least(block: ir.Block, measure: Callable[[ir.Statement], int]) -> int:
    """With the cheaper side of each branch, and one iteration of a loop whose length is not fixed."""
    total = 0
    for statement in block:
        inner = min((_least(each, measure) for each in walk.blocks(statement)), default=0)
        extent = statement.extent if isinstance(statement, ir.Loop) and not statement.proceed else None
        total += measure(statement) + inner * len(extent or [0])
    return total


def least_work(block: ir.Block) -> int:
    """What NumPy is sure to do."""
    return _least(block, lambda s: ARRAY_CALL + _sure_elements(s) if _is_on_arrays(s) else SCALAR_OPERATION)


def _is_on_arrays(statement: ir.Statement) -> bool:
    return bool(walk.shape_of(statement)) or isinstance(statement, ir.Call)


def least_use(block: ir.Block, buffers: set[ir.Symbol]) -> int:
    """How often NumPy is sure to touch an element of these buffers."""

    def use(statement: ir.Statement) -> int:
        if isinstance(statement, ir.Call):
            return sum(buffer.size for buffer in statement.buffers if buffer in buffers)
        return _sure_elements(statement) * any(a.buffer in buffers for a in walk.accesses(statement))

    return _least(block, use)


def most_work(block: ir.Block) -> int:
    """What compiled code does if it takes both sides of each branch, and every slice at its longest."""
    total = 0
    for statement in block:
        inner = sum(map(most_work, walk.blocks(statement)))
        iterations = len(statement.extent) if isinstance(statement, ir.Loop) and statement.extent else 1
        total += elements(statement) + inner * iterations
    return total


def footprint(loop: ir.Loop) -> int:
    """About the bytes that a loop holds or goes through, in the source's own order."""
    touched: dict[ir.Buffer, int] = {}

    def visit(block: ir.Block, iterations: int) -> None:
        for statement in block:
            for access in walk.accesses(statement):
                touched[access.buffer] = touched.get(access.buffer, 0) + iterations * elements(statement)
            repeats = statement.expected_iterations if isinstance(statement, ir.Loop) else 1
            for inner in walk.blocks(statement):
                visit(inner, iterations * repeats)

    visit((loop,), 1)
    return sum(min(count, buffer.size) * buffer.dtype.itemsize for buffer, count in touched.items())


def fits_in(block: ir.Block, source_bytes: int) -> bool:
    """Whether each of a block's temporaries is within the bound."""
    return all(b.nbytes <= max(SLACK * source_bytes, _SMALL_BYTES) for b in walk.allocated(block))
