"""Keep the elements that a select discards out of a gradient. This automates JAX's "double where" trick.

    where(v > 0, sqrt(v), 0)      ->      where(v > 0, droppable(lambda x: sqrt(x), v), 0)

A select computes `sqrt(v)` for every element, and discards some. The gradient at those elements is zero times
NaN, which is NaN. The analysis takes a backward slice from the sides of each select, through stored arrays
and scalars too. The printer wraps each operation that it finds in `droppable`, which passes a zero back as
zero.

Needs: the program exactly as it will be printed, since an operation is known by its value.
Right because `droppable` changes no result, and changes a derivative only where that is multiplied by zero.
"""

from collections import defaultdict

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_FINITE_SLOPE = {"add", "subtract", "negative", "where", "cast", "maximum", "minimum"}
_FINITE_SLOPE |= {"complex", "real", "imag", "conjugate"}


def droppable_operations(body: ir.Block) -> set[ir.Op]:
    """The operations that feed a side of a select, and whose slope may be infinite or NaN."""
    sources: dict[ir.Expr | ir.Buffer, list[ir.Expr | ir.Buffer]] = defaultdict(list)
    pending: list[ir.Expr | ir.Buffer] = []
    for statement in walk.statements(body):
        for symbol, source in walk.moves(statement):
            sources[symbol].append(source)
        if isinstance(statement, ir.Assign | ir.Reduce | ir.Let):
            sources[walk.writes(statement)[0]].append(statement.value)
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
            pending += sources[reached]
    operations = (part for part in found if isinstance(part, ir.Op))
    return {op for op in operations if op.dtype.kind in "fc" and op.name not in _FINITE_SLOPE}
