"""Find the writes that XLA may simplify to a copy of an array that it already has.

    b[:] = a + 1          printed with an optimisation barrier, as most writes are
    b[:] = a * 1          printed without one, as are a.copy() and maximum(a, a)

A barrier gives its operand's memory a second name. If that memory is also `a`'s, and one fusion reads both
names, XLA may write into the memory while it still reads the neighbours. XLA knows more identities than could
be listed here, so the analysis evaluates the expression on random samples and compares it with each load.

Needs: nothing.
Right because a true copy agrees with its load on every sample, and a false alarm only costs a barrier.
"""

import math
from typing import Any, assert_never

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_SAMPLES = 32


def may_be_a_copy(statement: ir.Assign) -> bool:
    target, size = statement.target, math.prod(statement.shape)
    originals = [
        load
        for load in walk.loads(statement.value)
        if load.dtype == target.dtype and (load == target or load.buffer.size == target.buffer.size == size)
    ]
    if not originals:
        return False
    rounding = 16 * np.finfo(target.dtype).eps if target.dtype.kind in "fc" else 0
    with np.errstate(all="ignore"):
        values = _on_samples(statement.value)
        result = values[statement.value]
        return any(
            (np.isclose(result, values[load], rounding, rounding) | ~np.isfinite(result)).all()
            for load in originals
        )


def _on_samples(value: ir.Expr) -> dict[ir.Expr, Any]:
    random = np.random.default_rng(0)
    values: dict[ir.Expr, Any] = {}
    for expr in walk.subexpressions(value):
        match expr:
            case ir.Const(constant):
                found: Any = constant
            case ir.Op("cast", (operand,)):
                found = values[operand]
            case ir.Op("complex", (real, imaginary)):
                found = values[real] + 1j * values[imaginary]
            case ir.Op("power", (base, exponent)) if expr.dtype.kind == "i":  # NumPy would raise below zero.
                found = values[base] ** np.maximum(values[exponent], 0)
            case ir.Op(name, operands):
                found = getattr(np, name)(*(values[each] for each in operands))
            case ir.Var() | ir.Access() | ir.Position():
                if expr.dtype.kind in "fc":
                    found = random.uniform(-4, 4, _SAMPLES)
                else:
                    found = random.integers(2 if expr.dtype.kind == "b" else 10, size=_SAMPLES)
            case _:
                assert_never(expr)
        is_made_real = np.iscomplexobj(found) and expr.dtype.kind not in "cb"
        values[expr] = np.asarray(np.real(found) if is_made_real else found).astype(expr.dtype)
    return values
