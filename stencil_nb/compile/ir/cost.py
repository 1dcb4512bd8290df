"""Rough costs, counted in additions. They steer choices that never change a result."""

import math
from collections import Counter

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


class BranchShares:
    """How often the branches of a block are taken, as far as tests such as `n % 16 != 0` tell."""

    def __init__(self, block: ir.Block) -> None:
        lets = [statement for statement in walk.statements(block) if isinstance(statement, ir.Let)]
        counts = Counter(let.variable for let in lets)
        self._values: dict[ir.Expr, ir.Expr] = {s.variable: s.value for s in lets if counts[s.variable] == 1}

    def of(self, branch: ir.If) -> tuple[float, float]:
        """The shares of a loop's iterations that take each side, or zeros if they are not known."""
        share = self._passing(branch.condition)
        return (0, 0) if share is None else (share, 1 - share)

    def _passing(self, condition: ir.Expr) -> float | None:
        if not isinstance(test := self._values.get(condition, condition), ir.Op):
            return None
        if test.name == "logical_not":
            return None if (share := self._passing(test.args[0])) is None else 1 - share
        name, limit = (
            ("not_equal", ir.Const(0, ir.INT)) if test.name == "cast" else (test.name, test.args[-1])
        )
        match self._values.get(test.args[0], test.args[0]):
            case ir.Op("remainder", (_, ir.Const(period))) if period >= 1 and isinstance(limit, ir.Const):
                below, upto = (min(max(limit.value + k, 0), period) / period for k in (0, 1))
                passing = {"less": below, "less_equal": upto, "greater": 1 - upto, "greater_equal": 1 - below}
                return (passing | {"equal": upto - below, "not_equal": 1 - upto + below}).get(name)
            case ir.Op("remainder"):  # Its period is a variable, and presumably long.
                return {"equal": 0, "not_equal": 1}.get(name)
        return None


def is_rounded_differently(expr: ir.Expr) -> bool:
    """Whether this operation may differ from NumPy's by a few units in the last place."""
    if not isinstance(expr, ir.Op) or expr.args[-1].dtype.kind not in "fc":
        return False
    is_complex = expr.args[-1].dtype.kind == "c"
    return expr.name in _TRANSCENDENTALS or (is_complex and expr.name not in ("add", "subtract", "cast"))
