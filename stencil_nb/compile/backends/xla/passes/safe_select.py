"""Keep the elements that a select drops out of a gradient.

    where(v > 0, sqrt(v), 0)      ->      where(v > 0, droppable(lambda x: sqrt(x), v), 0)

A mask or a branch computes `sqrt(v)` for every element, and drops some. The derivative of those is zero times
NaN. So we mark each operation on the way to a side of a select, through stored arrays and scalars too, and
a marked operation passes a zero back as zero.
"""

from dataclasses import replace

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

DROPPABLE = "droppable "
"""Stands before the name of a marked operation."""
MARKED = tuple(DROPPABLE + name for name, value in vars(np).items() if isinstance(value, np.ufunc))
_FINITE_SLOPE = {"add", "subtract", "negative", "where", "cast", "maximum", "minimum"}
_FINITE_SLOPE |= {"complex", "real", "imag", "conjugate"}


def guard_gradients(program: ir.Program) -> ir.Program:
    droppable = _droppable_parts(program.body)

    def guard(block: ir.Block) -> ir.Block:
        return tuple(
            replace(s, value=_marked(s.value, droppable))
            if isinstance(s, ir.Assign | ir.Reduce | ir.Let)
            else s
            for s in block
        )

    return replace(program, body=walk.map_blocks(program.body, guard))


def _droppable_parts(body: ir.Block) -> set[ir.Expr | ir.Buffer]:
    """All that a side of a select is computed from, element by element."""
    sources: dict[ir.Expr | ir.Buffer, list[ir.Expr | ir.Buffer]] = {}
    pending: list[ir.Expr | ir.Buffer] = []
    for statement in walk.statements(body):
        for symbol, source in _flows(statement):
            sources.setdefault(symbol, []).append(source)
        for part in walk.subexpressions(*walk.operands(statement)):
            if isinstance(part, ir.Access):
                sources[part] = [part.buffer]
            elif isinstance(part, ir.Op) and part.dtype.kind in "fc":
                sources[part] = list(part.args)
                pending += part.args[1:] if part.name == "where" else ()
    found: set[ir.Expr | ir.Buffer] = set()
    while pending:
        if (reached := pending.pop()) not in found:
            found.add(reached)
            pending += sources.get(reached, ())
    return found


def _flows(statement: ir.Statement) -> list[tuple[ir.Symbol, ir.Expr | ir.Buffer]]:
    """Each symbol that it sets, with where the value comes from."""
    match statement:
        case ir.Assign(target, value):
            return [(target.buffer, value)]
        case ir.Reduce(ir.Access(buffer), value=value):
            return [(buffer, value)]
        case ir.Let(variable, value) | ir.Reduce(ir.Var() as variable, value=value):
            return [(variable, value)]
        case ir.Alias(buffer, source):
            return [(buffer, source)]
        case ir.Loop(carries=carries):
            return [
                (carry.symbol, source) for carry in carries for source in (carry.initial, carry.following)
            ]
        case _:
            return []


def _marked(root: ir.Expr, droppable: set[ir.Expr | ir.Buffer]) -> ir.Expr:
    new: dict[ir.Expr, ir.Expr] = {}
    for part in walk.subexpressions(root):
        if isinstance(part, ir.Op):
            name, args = part.name, tuple(new.get(argument, argument) for argument in part.args)
            if part in droppable and part.dtype.kind in "fc" and name not in _FINITE_SLOPE:
                if name == "absolute" and args[0].dtype.kind == "c":  # It has a slope for each part.
                    name, args = "hypot", tuple(ir.Op(each, args, part.dtype) for each in ("real", "imag"))
                name = DROPPABLE + name
            new[part] = ir.Op(name, args, part.dtype)
    return new.get(root, root)
