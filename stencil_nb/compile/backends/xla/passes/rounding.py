"""Hold XLA to NumPy's rounding, in which each operation is rounded by itself.

    q - m * m      ->      q - rounded(m * m)          where rounded(x) is x - zero

XLA has no switch for that. LLVM contracts a product with the sum that reads it, and XLA's simplifier
rewrites `(x + 1) + 2`, `x + 0`, `a / b / c`, `a / sqrt(b)`, `log(exp(x))`, `x * mask`, double casts and more.
Each rewrite needs to see that an operand is a constant, or which operation made it. So those values are
*hidden*: the code subtracts 0.0 from them, as an argument whose value neither compiler knows.
A product is then contracted with that subtraction, which is one instruction and rounds as a plain product.
Adding an opaque -0.0 would not do, since XLA folds `0 + z` to `z`.

Needs: the printer to hide each value where it is made, so that it stays hidden across statements and devices.
Right because `x - 0.0` is `x` for every number, even for a zero of either sign.
"""

import math

import numpy as np

from stencil_nb.compile.ir import nodes as ir

ZERO = ir.Var("zero", np.dtype(np.float32))

_NEVER_REWRITTEN = frozenset(
    name
    for group in (
        "add subtract negative positive absolute where maximum minimum fmax fmin",
        "complex real imag conjugate",
    )
    for name in group.split()
)
"""No rewrite that changes a number looks into these, once their operands are hidden."""


def must_be_hidden(op: ir.Op) -> bool:
    is_modulus = op.name == "absolute" and op.args[0].dtype.kind == "c"
    return op.dtype.kind in "fc" and (is_modulus or op.name not in _NEVER_REWRITTEN)


def has_exact_reciprocal(divisor: ir.Expr) -> bool:
    """Whether the divisor is a power of two whose reciprocal is a normal number."""
    if not (isinstance(divisor, ir.Const) and divisor.dtype.kind == "f"):
        return False
    fraction, exponent = math.frexp(divisor.value)
    return abs(fraction) == 0.5 and abs(exponent) < -np.finfo(divisor.dtype).minexp
