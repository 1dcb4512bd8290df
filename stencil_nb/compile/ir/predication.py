"""Keep the elements that a mask or a branch rules out from raising floating-point flags.

    where(r > 0, 1 / r, old)      ->      where(r > 0, 1 / where(r > 0, r, 2), old)

A condition is often there to keep zeros from a division, or negative numbers from a root. Compiled code
computes every element, and each false flag would cost a replay in NumPy.
"""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_SAFE_OPERANDS = {
    # LLVM would take a choice between a divisor and 1 out of the division again.
    **dict.fromkeys(["divide", "floor_divide", "remainder", "fmod"], (1, 2.0)),
    **dict.fromkeys(["reciprocal", "power", "sqrt", "log", "log2", "log10", "arccosh"], (0, 2.0)),
    **dict.fromkeys(["log1p", "arcsin", "arccos", "arctanh", "exp", "expm1", "sinh", "cosh"], (0, 0.0)),
}
"""For each ufunc with a limited domain: which operand that concerns, and a number within it."""


def harmless(value: ir.Expr, is_wanted: ir.Expr) -> ir.Expr:
    """For a value as capture emits it, with one operation. It is the same wherever `is_wanted` holds."""
    if not (isinstance(value, ir.Op) and value.dtype.kind == "f" and value.name in _SAFE_OPERANDS):
        return value
    position, number = _SAFE_OPERANDS[value.name]
    args, operand = list(value.args), value.args[position]
    if walk.loads(operand):
        args[position] = ir.Op("where", (is_wanted, operand, ir.Const(number, operand.dtype)), operand.dtype)
    return ir.Op(value.name, tuple(args), value.dtype)
