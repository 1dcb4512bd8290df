"""Union-typed scalars: numbers that are an `int`, a `float` or an `np.float64`, as the data decides.

`max(0, u[i])` is one, and so is a total that starts as `0` and has elements added to it. All three round
alike as a float64, so compiled code holds the number in one. Beside it is a *type tag*, an index into
`UNION_TYPES`, from which the host gives the user the type that Python would have:

    x = max(0, u[i])      ->      wins = u[i] > 0; x = where(wins, u[i], 0.0); type_tag = where(wins, 2, 0)

Arithmetic gives the higher of its operands' tags. Where the types behave differently, as in dividing by zero
or beyond 2**53, a `Check` leaves the iteration to Python.
"""

import numpy as np

from stencil_nb.compile.capture.objects import scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import UNION_TYPES, CompiledScalar, Value, is_union, scalar_type
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT, Const, Expr, Op, Var, cast

_INT, _FLOAT, _NUMPY = range(3)


def tag_range(*values: Value) -> tuple[int, int] | None:
    """The lowest and highest tag among these values, or None if one is of another type."""
    found: list[int] = []
    for value in values:
        if scalar_type(value) not in UNION_TYPES:
            return None
        found += value.bounds if is_union(value) else [UNION_TYPES.index(scalar_type(value))]
    return min(found), max(found)


def new(name: str, limits: tuple[int, int]) -> CompiledScalar:
    """A union-typed scalar in fresh variables, for a join or for the head of a loop to set."""
    return CompiledScalar(Var(name, FLOAT), np.float64, limits, type_tag=Var(f"{name}_type_tag", INT))


def parts(b: Builder, value: Value) -> tuple[Expr, Expr]:
    """The value as a float64, and its tag."""
    scalars.require_exact_in_float(b, value)
    tag = value.type_tag if isinstance(value, CompiledScalar) else None
    return scalars.expression(b, value, FLOAT), tag or Const(UNION_TYPES.index(scalar_type(value)), INT)


def _make(b: Builder, value: Expr, tag: Expr, limits: tuple[int, int]) -> CompiledScalar:
    if limits[0] == limits[1] > _INT:
        is_numpy = limits[0] == _NUMPY
        return CompiledScalar(
            b.let(value), value.dtype.type if is_numpy else bool if value.dtype == BOOL else float
        )
    return CompiledScalar(b.let(value), value.dtype.type, limits, type_tag=b.let(tag, "type_tag"))


def extreme(b: Builder, name: str, best: Value, other: Value) -> CompiledScalar:
    """As `scalars.extreme`."""
    limits = tag_range(best, other)
    assert limits is not None
    (first, first_tag), (second, second_tag) = parts(b, best), parts(b, other)
    wins = b.let(Op(name, (second, first), BOOL))
    value, tag = Op("where", (wins, second, first), FLOAT), Op("where", (wins, second_tag, first_tag), INT)
    return _make(b, value, tag, limits)


def operate(b: Builder, name: str, *operands: Value) -> CompiledScalar:
    """An operator, by its ufunc's name. Where Python's rules could raise or round otherwise, it checks."""
    if name not in (*scalars.COMPARISONS, *scalars.ARITHMETIC, "negative", "positive", "absolute"):
        raise Decline(f"{name} of a number whose type depends on the data has no compiled form")
    lows, highs = zip(*filter(None, map(tag_range, operands)), strict=True)
    floor = _FLOAT if name == "divide" else _INT
    limits = max(*lows, floor), max(*highs, floor)
    if name == "power":
        operands = operands[0], scalars.opaque(b, operands[1])
    values, tags = zip(*(parts(b, operand) for operand in operands), strict=True)
    tag: Expr = Const(floor, INT)
    for one in tags:
        tag = Op("maximum", (tag, one), INT)
    value = Op(name, values, BOOL if name in scalars.COMPARISONS else FLOAT)
    if limits[0] == _INT and value.dtype == FLOAT:  # An integer has no negative zero.
        is_integer = Op("equal", (tag, Const(_INT, INT)), BOOL)
        is_its_zero = Op("bitwise_and", (is_integer, Op("equal", (value, Const(0.0, FLOAT)), BOOL)), BOOL)
        value = Op("where", (is_its_zero, Const(0.0, FLOAT), value), FLOAT)
    result = _make(b, value, tag, limits)

    def require(below: int, condition: Expr) -> None:
        if limits[0] < below:
            exempt = Op("greater_equal", (tag, Const(below, INT)), BOOL)
            b.check(Op("bitwise_or", (exempt, condition), BOOL), "arithmetic on Python numbers can raise")

    divisor = operands[-1]
    if name in ("divide", "floor_divide", "remainder") and not (
        isinstance(divisor, HostValue) and b.guards.assume(bool, divisor)
    ):
        require(_NUMPY, cast(values[1], BOOL))
    if name == "power":
        require(_NUMPY, Op("isfinite", (result.variable,), BOOL))
        require(_FLOAT, Op("greater_equal", (values[1], Const(0.0, FLOAT)), BOOL))
    if name in ("add", "subtract", "multiply", "power"):
        size = Op("absolute", (result.variable,), FLOAT)
        require(_FLOAT, Op("less", (size, Const(float(scalars.EXACT_IN_FLOAT), FLOAT)), BOOL))
    return result


def possible_types(value: CompiledScalar) -> list[np.dtype | type]:
    """What it may count as in NumPy's promotion."""
    if value.type is np.bool:
        return [BOOL]
    low, high = value.bounds
    return [FLOAT if kind is np.float64 else kind for kind in UNION_TYPES[low : high + 1]]
