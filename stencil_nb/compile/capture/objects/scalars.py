"""Arithmetic on Python's own `int`, `float` and `bool`, which grow and raise where NumPy's do not.

If the host knows all the operands, Python does the arithmetic, before each launch. Otherwise compiled code
does it in 64 bits, and a `Check` leaves to Python any iteration that would raise or overflow. Two analyses of
each integer make most checks needless: interval arithmetic (`bounds`), and its value as a sum of counters
(`linear`). In an inner `for i in range(1, 7)`, they show that `u[i + 1]` lies within eight elements.
"""

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    INT_LIMIT,
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Value,
    describe,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT, Const, Expr, Index, Op, Var, Wrap, cast
from stencil_nb.compile.ir.overlap import counters_as_axes, reach

COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
ARITHMETIC = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"}
MADE_REAL = "NumPy warns or raises where a complex number is made real"
EXACT_IN_FLOAT = 2**53
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
_SMALL = 2**31
_INCREMENT = 1024  # From INT_LIMIT, steps this small would take months to overflow.


def on_host(b: Builder, function: Callable[..., Any], *args: HostValue) -> HostValue:
    result = b.guards.apply(function, *args)
    b.guards.assume(type, result)
    return result


def size(b: Builder, number: int) -> HostValue:
    """A length of the grid, which generated code must not contain."""
    known = b.guards.constant(number, literal=False)
    b.env.labels[known.entry] = "size"
    return known


def expression(b: Builder, value: Value, dtype: np.dtype) -> Expr:
    """A scalar in `dtype`. A Python integer has to fit, as NumPy demands."""
    if isinstance(value, HostValue) and scalar_type(value):
        return b.scalar(value, dtype)
    if not isinstance(value, CompiledScalar):
        raise Decline(f"{describe(value)} is not a number that compiles")
    if value.type is int and dtype.kind in "iu":
        require_between(b, value, np.iinfo(dtype).min, np.iinfo(dtype).max, f"an integer may not fit {dtype}")
    if value.variable.dtype.kind == "c" and dtype.kind not in "cb":
        raise Decline(MADE_REAL)
    if value.type is int and dtype.kind == "f":
        return cast(cast(value.variable, FLOAT), dtype)
    return cast(value.variable, dtype)


def _size_class(number: int) -> tuple[int, int] | None:
    for low, high in ((0, _SMALL), (-_SMALL, _SMALL), (-INT_LIMIT, INT_LIMIT)):
        if low <= number <= high:
            return low, high
    return None


def bounds(b: Builder, value: Value) -> tuple[int, int]:
    """Limits on an integer. Those of a host value are coarse, so that they seldom change."""
    if scalar_type(value) is bool:
        return 0, 1
    if isinstance(value, CompiledScalar):
        if value.type is int:
            return value.bounds
        return np.iinfo(value.variable.dtype).min, np.iinfo(value.variable.dtype).max
    assert isinstance(value, HostValue)
    limits = b.guards.assume(_size_class, value)
    if limits is None:
        raise Decline("an integer needs more than 62 bits")
    return (int(value.value),) * 2 if value.literal else limits


def folded(b: Builder, index: Index) -> Index:
    """With the host's integers assumed, except those that are expected to vary."""
    return index.map(
        lambda atom: Index(fixed_integer(b, b.foldable[atom])) if atom in b.foldable else Index.of(atom)
    )


def exact_bounds(b: Builder, value: CompiledScalar) -> tuple[int, int]:
    """Tighter limits, at the price of assuming the lengths of the inner loops that it counts with."""
    atoms = value.linear.atoms() if value.linear else []
    if value.linear is None or not any(atom in b.extents for atom in atoms):
        return bounds(b, value)
    counters = [atom for atom in dict.fromkeys(atoms) if isinstance(atom, Var) and atom in b.extents]
    extents = {counter: b.extents[counter]() for counter in counters}
    b.pinned |= extents
    span = reach(folded(b, value.linear).map(counters_as_axes(extents, 0)), tuple(map(len, extents.values())))
    return (span[0], span[-1]) if span else bounds(b, value)


def require_between(b: Builder, value: CompiledScalar, low: int, high: int, reason: str) -> None:
    least, most = exact_bounds(b, value)
    for needed, name, limit in ((least < low, "greater_equal", low), (most > high, "less_equal", high)):
        if needed:
            edge = b.scalar(b.guards.constant(limit, literal=limit == 0), value.variable.dtype)
            b.check(Op(name, (value.variable, edge), BOOL), reason)


def linear(b: Builder, value: Value) -> Index:
    """An integer as an index. A host value is folded in, unless it is expected to vary."""
    if isinstance(value, CompiledScalar):
        if value.linear:
            return folded(b, value.linear)
        return Index.of(value.variable if value.variable.dtype == INT else b.let(cast(value.variable, INT)))
    if isinstance(value, HostValue) and value.varying:
        return Index.of(_index_parameter(b, value))
    return Index(fixed_integer(b, value))


def _index_parameter(b: Builder, value: HostValue) -> Var:
    return b.parameter(b.guards.apply(np.int64, value), INT, b.env.labels.get(value.entry, "at"))


def fixed_integer(b: Builder, value: Value) -> int:
    """An integer that decides the structure of the code."""
    if not isinstance(value, HostValue) or not scalar_type(value):
        raise Decline(f"{describe(value)} decides a shape or an axis")
    return int(b.guards.assume(operator.index, value))


def is_integer(value: Value) -> bool:
    kind = scalar_type(value)
    return kind is not None and SCALARS[kind].kind in "iu"


def truth(b: Builder, value: Value) -> bool | Expr:
    """`bool(value)`, decided now where the host can tell."""
    match value:
        case CompiledScalar(variable):
            return cast(variable, BOOL)
        case Items(kind, parts) if kind in (tuple, list, dict):
            return bool(parts)
        case HostValue() if scalar_type(value) or type(value.value) in (type(None), str, tuple, list):
            return bool(b.guards.assume(bool, value))
        case Array(shape=shape) if math.prod(shape) != 1:
            raise WouldRaise("ValueError")
    raise Decline(f"the truth of {describe(value)} has no compiled form")


def as_bool(b: Builder, condition: bool | Expr) -> Value:
    """A truth as a Python `bool`."""
    return (
        b.guards.constant(condition)
        if isinstance(condition, bool)
        else CompiledScalar(b.let(condition), bool)
    )


def binary(b: Builder, name: str, left: Value, right: Value) -> CompiledScalar:
    """A Python operator, by its ufunc's name, on two Python scalars that the host does not both know."""
    kinds = {scalar_type(left), scalar_type(right)}
    for operand in (left, right):
        if isinstance(operand, HostValue) and scalar_type(operand) is int:
            bounds(b, operand)
    if name in ("divide", "floor_divide", "remainder"):
        _require_nonzero(b, right)
    if complex in kinds:
        if name == "divide" and scalar_type(right) is float:
            return _complex_by_float(b, left, right)
        if name in ("equal", "not_equal"):
            require_exact_in_float(b, left, right)
            return _apply(b, name, (left, right), SCALARS[complex], bool)
        if name == "multiply":
            factors = (expression(b, operand, SCALARS[complex]) for operand in (left, right))
            return CompiledScalar(b.let(complex_product(*factors)), complex)
        if name not in ("add", "subtract"):
            raise Decline(f"{name} of Python's complex numbers has no compiled form")
        return _apply(b, name, (left, right), SCALARS[complex], complex)
    if name in COMPARISONS:
        if float in kinds and not any(_is_modest(b, operand) for operand in (left, right)):
            require_exact_in_float(b, left, right)
        return _apply(b, name, (left, right), FLOAT if float in kinds else INT, bool)
    if name in _BITWISE and kinds == {bool}:
        return _apply(b, name, (left, right), BOOL, bool)
    if float not in kinds and name != "divide":
        return _integer(b, name, left, right)
    if name not in ARITHMETIC:
        raise WouldRaise("TypeError")
    if float not in kinds:
        require_exact_in_float(b, left, right)
    if name == "power":
        return finite(b, _apply(b, name, (left, opaque(b, right)), FLOAT, float), "a power of Python floats")
    return _apply(b, name, (left, right), FLOAT, float)


def complex_product(left: Expr, right: Expr) -> Expr:
    """With each operation rounded, as scalars multiply. The ufunc fuses some, on most processors."""
    part = np.finfo(left.dtype).dtype
    (a, b), (c, d) = ([Op(name, (side,), part) for name in ("real", "imag")] for side in (left, right))
    ac, bd, ad, bc = (Op("multiply", pair, part) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return Op("complex", (Op("subtract", (ac, bd), part), Op("add", (ad, bc), part)), left.dtype)


def _complex_by_float(b: Builder, left: Value, right: Value) -> CompiledScalar:
    """Python divides each part, where NumPy multiplies by a reciprocal."""
    number, divisor = expression(b, left, SCALARS[complex]), expression(b, right, FLOAT)
    real, imag = (Op(name, (number,), FLOAT) for name in ("real", "imag"))
    if sys.version_info < (3, 14):  # The divisor is made complex first, which shows in zeros and infinities.
        zero = Op("divide", (Const(0.0, FLOAT), divisor), FLOAT)
        real, imag = (
            Op(name, (one, Op("multiply", (other, zero), FLOAT)), FLOAT)
            for name, one, other in (("add", real, imag), ("subtract", imag, real))
        )
    parts = tuple(Op("divide", (part, divisor), FLOAT) for part in (real, imag))
    return CompiledScalar(b.let(Op("complex", parts, SCALARS[complex])), complex)


def opaque(b: Builder, exponent: Value) -> Value:
    """Hide a literal exponent: a scalar's `x**2` is `pow`, which LLVM would turn into `x*x`."""
    if isinstance(exponent, HostValue) and exponent.literal:
        return b.guards.constant(exponent.value, literal=False)
    return exponent


def finite(b: Builder, result: CompiledScalar, what: str) -> CompiledScalar:
    b.check(Op("isfinite", (result.variable,), BOOL), f"{what} can raise")
    return result


def unary(b: Builder, name: str, operand: CompiledScalar) -> CompiledScalar:
    if operand.type is complex:
        if name != "negative":
            raise Decline(f"{name} of Python's complex numbers has no compiled form")
        return _apply(b, name, (operand,), SCALARS[complex], complex)
    if operand.type is float:
        if name == "invert":
            raise WouldRaise("TypeError")
        return _apply(b, name, (operand,), FLOAT, float)
    if name == "absolute":
        return replace(_apply(b, name, (operand,), INT, int), bounds=(0, max(map(abs, bounds(b, operand)))))
    if name == "positive":
        return _integer(b, "add", operand, b.guards.constant(0))
    return _integer(b, "subtract", b.guards.constant(-1 if name == "invert" else 0), operand)


def _apply(
    b: Builder, name: str, operands: tuple[Value, ...], dtype: np.dtype, result: type
) -> CompiledScalar:
    args = tuple(expression(b, operand, dtype) for operand in operands)
    return CompiledScalar(b.let(Op(name, args, SCALARS[result])), result)


def _integer(b: Builder, name: str, left: Value, right: Value) -> CompiledScalar:
    (low, high), (least, most) = bounds(b, left), bounds(b, right)
    largest = max(abs(low), abs(high))
    match name:
        case "add":
            limits = low + least, high + most
        case "subtract":
            limits = low - most, high - least
        case "multiply":
            corners = [x * y for x in (low, high) for y in (least, most)]
            limits = min(corners), max(corners)
        case "floor_divide":
            limits = 0 if low >= 0 and least >= 0 else -largest, largest
        case "remainder":
            limits = min(least + 1, 0), max(most - 1, 0)
        case "bitwise_and" if low >= 0 or least >= 0:
            limits = 0, min(top for bottom, top in ((low, high), (least, most)) if bottom >= 0)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            size = 1 << max(high, most, -low - 1, -least - 1).bit_length()
            limits = -size if min(low, least) < 0 else 0, size - 1
        case "left_shift" | "right_shift":
            if least < 0:
                is_forward = Op("greater_equal", (expression(b, right, INT), Const(0, INT)), BOOL)
                b.check(is_forward, "a negative shift raises")
            move = operator.lshift if name == "left_shift" else operator.rshift
            corners = [move(x, min(max(n, 0), 64)) for x in (low, high) for n in (least, most)]
            limits = min(corners), max(corners)
        case "power":
            if least < 0:
                b.check(
                    Op("greater_equal", (expression(b, right, INT), Const(0, INT)), BOOL),
                    "a power may be a float",
                )
            limits = -2 * INT_LIMIT, 2 * INT_LIMIT
        case _:
            raise Decline(f"{name} of computed Python integers has no compiled form")
    increment = name in ("add", "subtract") and min(largest, max(abs(least), abs(most))) <= _INCREMENT
    if max(map(abs, limits)) > INT_LIMIT and not increment:
        fits = Op(
            "less",
            (Op("absolute", (_estimate(b, name, left, right),), FLOAT), Const(INT_LIMIT / 2, FLOAT)),
            BOOL,
        )
        b.check(fits, "a Python integer may outgrow 62 bits")
    limits = max(limits[0], -INT_LIMIT), min(limits[1], INT_LIMIT)
    result = replace(
        _apply(b, name, (left, right), INT, int), bounds=limits, linear=_linear(b, name, left, right)
    )
    if (
        isinstance(left, CompiledScalar)
        and left.type is int
        and name in ("add", "subtract")
        and result.linear
    ):
        shift = result.linear - (left.linear or Index.of(left.variable))
        at_least, at_most = (tuple(limit + shift for limit in side) for side in (left.at_least, left.at_most))
        return replace(result, at_least=at_least, at_most=at_most)
    return result


def _estimate(b: Builder, name: str, left: Value, right: Value) -> Expr:
    """An operation on integers in floating point, where it cannot wrap round."""
    if name in (*_BITWISE, "right_shift"):
        return cast(_apply(b, name, (left, right), INT, int).variable, FLOAT)
    if name == "left_shift":
        places = Op("minimum", (expression(b, right, INT), Const(62, INT)), INT)
        factor = cast(Op(name, (Const(1, INT), places), INT), FLOAT)
        return Op("multiply", (expression(b, left, FLOAT), factor), FLOAT)
    return _apply(b, name, (left, right), FLOAT, float).variable


def linear_limits(value: Value, upper: bool) -> tuple[Index, ...]:
    """What a run-time Python integer is sure not to be above, or else below."""
    if not (isinstance(value, CompiledScalar) and value.type is int):
        return ()
    return value.linear or Index.of(value.variable), *(value.at_most if upper else value.at_least)


def _linear(b: Builder, name: str, left: Value, right: Value) -> Index | None:
    """Host values stay variables here: that they are used in an index is not yet known."""

    def form(value: Value) -> Index:
        if isinstance(value, CompiledScalar):
            return value.linear or Index.of(
                b.let(cast(value.variable, INT)) if value.type is bool else value.variable
            )
        assert isinstance(value, HostValue)
        if value.literal:
            return Index(int(value.value))
        variable = _index_parameter(b, value)
        if not value.varying:
            b.foldable[variable] = value
        return Index.of(variable)

    if name in ("add", "subtract"):
        return form(left) + form(right) * (1 if name == "add" else -1)
    for factor, other in ((left, right), (right, left)):
        if isinstance(factor, HostValue) and not factor.varying and name in ("multiply", "remainder"):
            counts = any(atom in b.extents for atom in form(other).atoms())
            number = int(b.guards.assume(int, factor)) if counts or factor.literal else 0
            if name == "multiply" and 0 < abs(number) < _SMALL:
                return form(other) * number
            if name == "remainder" and factor is right and counts and 0 < number < _SMALL:
                return Index.of(Wrap(form(other), number))
    return None


def _require_nonzero(b: Builder, divisor: Value) -> None:
    if isinstance(divisor, HostValue):
        if not b.guards.assume(bool, divisor):
            raise WouldRaise("ZeroDivisionError")
    elif isinstance(divisor, CompiledScalar) and (
        divisor.type in (float, complex) or bounds(b, divisor)[0] <= 0
    ):
        b.check(cast(divisor.variable, BOOL), "dividing Python numbers can raise")


def _is_small_number(number: float) -> bool:
    return abs(number) < EXACT_IN_FLOAT


def _is_modest(b: Builder, value: Value) -> bool:
    """Whether comparing it with any integer in floating point gives Python's exact answer."""
    return isinstance(value, HostValue) and b.guards.assume(_is_small_number, value)


def require_exact_in_float(b: Builder, *operands: Value) -> None:
    reason = "a Python integer may be too large for a float to hold exactly"
    for operand in operands:
        if isinstance(operand, CompiledScalar) and operand.type is int:
            require_between(b, operand, -EXACT_IN_FLOAT, EXACT_IN_FLOAT, reason)
        elif scalar_type(operand) is int and not _is_modest(b, operand):
            raise Decline(reason)


def to_float(b: Builder, value: CompiledScalar) -> CompiledScalar:
    return CompiledScalar(b.let(expression(b, value, FLOAT)), float)


def to_int(b: Builder, value: CompiledScalar) -> CompiledScalar:
    if value.type is int:
        return value
    dtype = value.variable.dtype
    if dtype.kind == "c":
        raise Decline(MADE_REAL)
    if dtype.kind == "f" or dtype.itemsize == 8:
        size = Op("absolute", (cast(value.variable, FLOAT),), FLOAT)
        b.check(Op("less", (size, Const(INT_LIMIT / 2, FLOAT)), BOOL), "int() can raise or outgrow 62 bits")
        return CompiledScalar(b.let(cast(value.variable, INT)), int)
    return CompiledScalar(
        b.let(cast(value.variable, INT)), int, (0, 1) if dtype == BOOL else bounds(b, value)
    )


def extreme(b: Builder, name: str, best: Value, other: Value) -> CompiledScalar:
    """One step of Python's `min` (`name` is less) or `max` (greater): the first wins ties and NaNs."""
    kind = scalar_type(best)
    if kind is None or kind is not scalar_type(other) or SCALARS[kind].kind == "c":
        raise Decline("min and max of these types return a type that depends on the data")
    if kind is int:
        choose = min if name == "less" else max
        low, high = map(choose, bounds(b, best), bounds(b, other))
    else:
        low, high = -INT_LIMIT, INT_LIMIT
    first, second = (expression(b, value, SCALARS[kind]) for value in (best, other))
    chosen = Op("where", (Op(name, (second, first), BOOL), second, first), SCALARS[kind])
    result = CompiledScalar(b.let(chosen), kind, (low, high))
    limits = (*linear_limits(best, name == "less"), *linear_limits(other, name == "less"))
    return replace(result, at_most=limits) if name == "less" else replace(result, at_least=limits)
