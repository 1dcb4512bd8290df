"""Keep the side of a select that is not taken out of a gradient.

A mask or a branch computes `sqrt(v)` for every element, and drops some. The derivative of those is zero times
NaN. So each side reads its operands through a select that passes a gradient only where it is taken.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

STOP_GRADIENT = "stop_gradient"
_ALWAYS_FINITE = {"add", "subtract", "multiply", "negative", "square", "where", "cast", "maximum", "minimum"}


def guard_gradients(program: ir.Program) -> ir.Program:
    def guard(block: ir.Block) -> ir.Block:
        return tuple(
            replace(s, value=_guarded(s.value)) if isinstance(s, ir.Assign | ir.Reduce | ir.Let) else s
            for s in block
        )

    return replace(program, body=walk.map_blocks(program.body, guard))


def _guarded(root: ir.Expr) -> ir.Expr:
    new: dict[ir.Expr, ir.Expr] = {}
    for part in walk.subexpressions(root):
        if isinstance(part, ir.Op):
            args = tuple(new.get(argument, argument) for argument in part.args)
            if part.name == "where":
                args = args[0], _side(args[1], args[0], True), _side(args[2], args[0], False)
            new[part] = replace(part, args=args)
    return new.get(root, root)


def _side(value: ir.Expr, condition: ir.Expr, when: bool) -> ir.Expr:
    def gated(leaf: ir.Expr) -> ir.Expr:
        if leaf.dtype.kind not in "fc" or isinstance(leaf, ir.Const):
            return leaf
        sides = leaf, ir.Op(STOP_GRADIENT, (leaf,), leaf.dtype)
        return ir.Op("where", (condition, *sides[:: 1 if when else -1]), leaf.dtype)

    operations = (
        part for part in walk.subexpressions(value) if isinstance(part, ir.Op) and part.dtype.kind in "fc"
    )
    is_safe = all(part.name in (*_ALWAYS_FINITE, STOP_GRADIENT) for part in operations)
    return value if is_safe else walk.rewrite(value, gated)
