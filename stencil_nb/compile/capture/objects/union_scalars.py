"""Numbers whose type depends on the data: `int`, `float` or `np.float64`.

`max(0, u[i])`, or a total that starts as `0`, is one of these. All three round alike as a float64, so
compiled code holds the value in one, and beside it a tier that tells the type when the user sees it.
"""

import numpy as np

from stencil_nb.compile.capture.objects import scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import Known
from stencil_nb.compile.capture.state.values import TIERS, Native, Value, is_mixed, scalar_type
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT, Const, Expr, Op, cast

_INT, _FLOAT, _NUMPY = range(3)


def tiers(*values: Value) -> tuple[int, int] | None:
    """The lowest and highest tier among these values, or None if one is of another type."""
    found: list[int] = []
    for value in values:
        if scalar_type(value) not in TIERS:
            return None
        found += value.bounds if is_mixed(value) else [TIERS.index(scalar_type(value))]
    return min(found), max(found)


def parts(b: Builder, value: Value) -> tuple[Expr, Expr]:
    """The value as a float64, and its tier."""
    scalars.require_exact_in_float(b, value)
    tier = value.tier if isinstance(value, Native) else None
    return scalars.expression(b, value, FLOAT), tier or Const(TIERS.index(scalar_type(value)), INT)


def _make(b: Builder, value: Expr, tier: Expr, limits: tuple[int, int]) -> Native:
    if limits[0] == limits[1] > _INT:
        is_numpy = limits[0] == _NUMPY
        return Native(b.let(value), value.dtype.type if is_numpy else bool if value.dtype == BOOL else float)
    return Native(b.let(value), value.dtype.type, limits, tier=b.let(tier, "tier"))


def extreme(b: Builder, name: str, best: Value, other: Value) -> Native:
    """As `scalars.extreme`."""
    limits = tiers(best, other)
    assert limits is not None
    (first, first_tier), (second, second_tier) = parts(b, best), parts(b, other)
    wins = b.let(Op(name, (second, first), BOOL))
    return _make(
        b,
        Op("where", (wins, second, first), FLOAT),
        Op("where", (wins, second_tier, first_tier), INT),
        limits,
    )


def operate(b: Builder, name: str, *operands: Value) -> Native:
    """An operator, by its ufunc's name. Where Python's rules could raise or round otherwise, it checks."""
    if name not in (*scalars.COMPARISONS, *scalars.ARITHMETIC, "negative", "positive", "absolute"):
        raise Decline(f"{name} of a number whose type depends on the data has no compiled form")
    lows, highs = zip(*filter(None, map(tiers, operands)), strict=True)
    floor = _FLOAT if name == "divide" else _INT
    limits = max(*lows, floor), max(*highs, floor)
    if name == "power":
        operands = operands[0], scalars.opaque(b, operands[1])
    values, each_tier = zip(*(parts(b, operand) for operand in operands), strict=True)
    tier: Expr = Const(floor, INT)
    for one in each_tier:
        tier = Op("maximum", (tier, one), INT)
    value = Op(name, values, BOOL if name in scalars.COMPARISONS else FLOAT)
    if limits[0] == _INT and value.dtype == FLOAT:  # An integer has no negative zero.
        is_integer = Op("equal", (tier, Const(_INT, INT)), BOOL)
        is_its_zero = Op("bitwise_and", (is_integer, Op("equal", (value, Const(0.0, FLOAT)), BOOL)), BOOL)
        value = Op("where", (is_its_zero, Const(0.0, FLOAT), value), FLOAT)
    result = _make(b, value, tier, limits)

    def require(below: int, condition: Expr) -> None:
        if limits[0] < below:
            exempt = Op("greater_equal", (tier, Const(below, INT)), BOOL)
            b.check(Op("bitwise_or", (exempt, condition), BOOL), "arithmetic on Python numbers can raise")

    divisor = operands[-1]
    if name in ("divide", "floor_divide", "remainder") and not (
        isinstance(divisor, Known) and b.guards.assume(bool, divisor)
    ):
        require(_NUMPY, cast(values[1], BOOL))
    if name == "power":
        require(_NUMPY, Op("isfinite", (result.variable,), BOOL))
        require(_FLOAT, Op("greater_equal", (values[1], Const(0.0, FLOAT)), BOOL))
    if name in ("add", "subtract", "multiply", "power"):
        size = Op("absolute", (result.variable,), FLOAT)
        require(_FLOAT, Op("less", (size, Const(float(scalars.EXACT_IN_FLOAT), FLOAT)), BOOL))
    return result


def possible_types(value: Native) -> list[np.dtype | type]:
    """What it may count as in NumPy's promotion."""
    if value.type is np.bool:
        return [BOOL]
    return [FLOAT if kind is np.float64 else kind for kind in TIERS[value.bounds[0] : value.bounds[1] + 1]]
