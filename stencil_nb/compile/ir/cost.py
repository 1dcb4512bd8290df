"""Rough costs, in additions. They steer choices that never change a result."""

import math

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Access, Assign, Expr, Op, Reduce

_DIVISIONS = {"divide", "sqrt", "reciprocal"}
_LIBRARY_CALLS = (
    "exp",
    "log",
    "sin",
    "cos",
    "tan",
    "arc",
    "power",
    "hypot",
    "cbrt",
    "fmod",
    "remainder",
    "floor_d",
)


def cost(value: Expr) -> int:
    """Of computing one element."""
    total = 0
    for expr in walk.subexpressions(value):
        if isinstance(expr, Op):
            total += 20 if expr.name.startswith(_LIBRARY_CALLS) else 4 if expr.name in _DIVISIONS else 1
        total += isinstance(expr, Access)
    return total


def work(statement: Assign | Reduce) -> int:
    return math.prod(statement.shape) * (cost(statement.value) + 2)
