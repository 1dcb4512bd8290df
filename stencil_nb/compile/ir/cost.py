"""Rough costs, counted in additions. They steer choices that never change a result."""

import math

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_COSTS = {
    **dict.fromkeys(["divide", "sqrt", "reciprocal"], 4),
    # About the instructions in the vectorised forms of these.
    **dict.fromkeys(["exp", "exp2", "expm1"], 20),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "sinh", "cosh", "tanh", "sin", "cos"], 30),
}
_TRANSCENDENTALS = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "power", "hypot", "cbrt", "arctan2"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
}
_LIBRARY_CALLS = {*_TRANSCENDENTALS, "fmod", "remainder", "floor_divide"}
_CALL = 60
"""A call to the C library serves one element, where an addition serves a whole vector."""


def cost(value: ir.Expr) -> int:
    """The cost of computing one element."""
    return _total_cost(value) if isinstance(value, ir.Op) else len(walk.loads(value))


@walk.remembered
def _total_cost(value: ir.Op) -> int:
    return sum(map(_own_cost, walk.subexpressions(value)))


def _own_cost(expr: ir.Expr) -> int:
    if isinstance(expr, ir.Op):
        return _COSTS.get(expr.name, _CALL if expr.name in _LIBRARY_CALLS else 1)
    return isinstance(expr, ir.Access)


def is_costly(expr: ir.Expr) -> bool:
    """Whether it is a division, a root or a function, and so dearer than an addition."""
    return _own_cost(expr) > 1


def work(statement: ir.ArrayStatement) -> int:
    return math.prod(statement.shape) * (cost(statement.value) + 2)


def block_work(block: ir.Block) -> int:
    """Branches count as taken, and loops as long as they are expected to be."""
    total = 0
    for statement in block:
        if isinstance(statement, ir.ArrayStatement):
            total += work(statement)
        elif isinstance(statement, ir.Call):
            total += statement.routine.work
        inner = sum(map(block_work, walk.blocks(statement)))
        total += inner * statement.expected_iterations if isinstance(statement, ir.AnyLoop) else inner
    return total


def branch_shares(branch: ir.If) -> tuple[float, float]:
    """The shares of a loop's iterations that take each side, or zeros if they are not known."""
    share = _share_that_passes(branch.condition)
    return (0, 0) if share is None else (share, 1 - share)


def _share_that_passes(condition: ir.Expr) -> float | None:
    """Of a test such as `n % 16 != 0`."""
    match condition:
        case ir.Op("logical_not", (inner,)):
            return None if (share := _share_that_passes(inner)) is None else 1 - share
        case ir.Op("cast", (ir.Op("remainder", (_, ir.Const(period))),)) if period >= 1:
            return 1 - 1 / period
        case ir.Op(name, (ir.Op("remainder", (_, ir.Const(period))), ir.Const(limit))) if period >= 1:
            below, upto = (min(max(count, 0), period) / period for count in (limit, limit + 1))
            passing = {"less": below, "less_equal": upto, "greater": 1 - upto, "greater_equal": 1 - below}
            return (passing | {"equal": upto - below, "not_equal": 1 - upto + below}).get(name)
    return None


def is_rounded_differently(expr: ir.Expr) -> bool:
    """Whether this operation may differ from NumPy's by a few units in the last place."""
    if not isinstance(expr, ir.Op) or expr.args[-1].dtype.kind not in "fc":
        return False
    is_complex = expr.args[-1].dtype.kind == "c"
    return expr.name in _TRANSCENDENTALS or (is_complex and expr.name not in ("add", "subtract", "cast"))
