"""NumPy's operations on reals, integers and booleans. Integers wrap and keep their width."""

import math
import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from stencil_nb.compile.backends.numba.llvm.values import Slot, Value, constant, type_of
from stencil_nb.compile.ir.nodes import BOOL, FLOAT

Operation = TypeVar("Operation", bound=Callable[..., Value])

OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": operator.abs,
    "fabs": operator.abs,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "logical_and": lambda a, b: a.is_true & b.is_true,
    "logical_or": lambda a, b: a.is_true | b.is_true,
    "logical_xor": lambda a, b: a.is_true ^ b.is_true,
    "logical_not": lambda a: a.equals(0),
    "square": lambda a: a * a,
    "copysign": lambda a, b: a.call("copysign", b),
    **{name: operator.methodcaller("call", name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
}
"""By the names that the source calls them by, which for a ufunc is NumPy's."""


def _operation(function: Operation) -> Operation:
    OPERATIONS[function.__name__] = function
    return function


@_operation
def isnan(a: Value) -> Value:
    return a.apply("fcmp uno", a, BOOL) if a.is_float else constant(a.code, False, BOOL)


@_operation
def isinf(a: Value) -> Value:
    return abs(a).equals(math.inf) if a.is_float else constant(a.code, False, BOOL)


@_operation
def isfinite(a: Value) -> Value:
    return abs(a).bits < a.like(math.inf).bits if a.is_float else constant(a.code, True, BOOL)


@_operation
def signbit(a: Value) -> Value:
    return a.convert("bitcast", np.dtype(f"i{a.dtype.itemsize}")) < 0


@_operation
def reciprocal(a: Value) -> Value:
    real = a if a.is_float else a.cast(FLOAT)
    return (real.like(1) / real).cast(a.dtype)


@_operation
def sign(a: Value) -> Value:
    return a.unless(a.equals(0), 0).unless(a < 0, -1).unless(a > 0, 1)


@_operation
def heaviside(a: Value, b: Value) -> Value:
    return a.unless(a.equals(0), b).unless(a < 0, 0).unless(a > 0, 1)


@_operation
def maximum(a: Value, b: Value) -> Value:
    result = b.unless(a > b, a)
    return result.unless(isnan(a), a) if a.is_float else result


@_operation
def minimum(a: Value, b: Value) -> Value:
    result = b.unless(a < b, a)
    return result.unless(isnan(a), a) if a.is_float else result


@_operation
def fmax(a: Value, b: Value) -> Value:
    return b.unless(a > b, a).unless(isnan(b), a)


@_operation
def fmin(a: Value, b: Value) -> Value:
    return b.unless(a < b, a).unless(isnan(b), a)


def _truncated_division(a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder, with NumPy's answers where C's would trap."""
    prefix = "s" if a.is_signed else "u"
    if b.known is not None and b.known > 0:
        return a.apply(f"{prefix}div", b), a.apply(f"{prefix}rem", b)
    by_zero, by_minus_one = b.equals(0), b.equals(-1)
    divisor = b.unless(by_zero | by_minus_one if a.is_signed else by_zero, 1)
    quotient, rest = a.apply(f"{prefix}div", divisor), a.apply(f"{prefix}rem", divisor)
    return (quotient.unless(by_minus_one, -a) if a.is_signed else quotient).unless(by_zero, 0), rest


def _overshoots(rest: Value, b: Value) -> Value:
    return rest.is_true & ((rest < 0) ^ (b < 0))


@_operation
def fmod(a: Value, b: Value) -> Value:
    return a.apply("frem", b) if a.is_float else _truncated_division(a, b)[1]


@_operation
def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    result = rest.unless(_overshoots(rest, b), rest + b)
    return result.unless(rest.equals(0), a.like(0).call("copysign", b)) if a.is_float else result


@_operation
def floor_divide(a: Value, b: Value) -> Value:
    if not a.is_float:
        quotient, rest = _truncated_division(a, b)
        return quotient - _overshoots(rest, b).cast(a.dtype)
    # The quotient that agrees with `remainder`, snapped to a whole number.
    rest, plain = fmod(a, b), a / b
    near = (a - rest) / b
    near = near.unless(_overshoots(rest, b), near - 1)
    whole = near.call("floor")
    whole = whole.unless(near - whole > 0.5, whole + 1)
    return whole.unless(near.equals(0), a.like(0).call("copysign", plain)).unless(b.equals(0), plain)


@_operation
def power(a: Value, b: Value) -> Value:
    """Of integers, by squaring."""
    lanes, bits = max(a.lanes, b.lanes), b.convert("bitcast", np.dtype(f"u{b.dtype.itemsize}"))
    result, factor, rest = (Slot.holding(first, lanes) for first in (a.like(1), a, bits))
    stream = a.code.stream(lanes)
    again, done = stream.label(), stream.label()
    stream.go_on_at(again)
    result.store(result.load().unless((rest.load() & 1).is_true, result.load() * factor.load()))
    factor.store(factor.load() * factor.load())
    rest.store(rest.load() >> 1)
    stream.branch(rest.load().is_true.any(), again, done)
    stream.begin(done)
    return result.load()


@_operation
def cube(a: Value) -> Value:
    return a * a * a


def _is_below(a: Value, limit: Value | int) -> Value:
    """As unsigned integers, so that a negative one is not."""
    return a.apply("icmp ult", limit, BOOL)


@_operation
def left_shift(a: Value, b: Value) -> Value:
    return a.like(0).unless(_is_below(b, 8 * a.dtype.itemsize), a << b)


@_operation
def right_shift(a: Value, b: Value) -> Value:
    width = 8 * a.dtype.itemsize
    if a.is_signed:
        return a >> b.like(width - 1).unless(_is_below(b, width), b)
    return a.like(0).unless(_is_below(b, width), a >> b)


@_operation
def lookup(index: Value, length: Value) -> Value:
    """An index from an array. One that is out of range fails a check, and must do no harm until then."""
    counted = index.unless(index < 0, index + length)
    return index.like(0).unless(_is_below(counted, length), counted)


@_operation
def largest(a: Value, b: Value) -> Value:
    """`maximum` of floats, with the same result in either order: of two zeros, the positive one.

    LLVM 15 aborts the process on `llvm.maximum` for x86.
    """
    return maximum(a, b).unless(a.equals(b), (a.bits & b.bits).as_float)


@_operation
def largest_magnitude(a: Value, b: Value) -> Value:
    """`largest` of absolute values, which are in the order of their bits, NaN last. It is far quicker."""
    first, second = (each.convert("bitcast", np.dtype(f"i{a.dtype.itemsize}")) for each in (a, b))
    return first.call("smax", second).as_float


@_operation
def smallest(a: Value, b: Value) -> Value:
    return minimum(a, b).unless(a.equals(b), (a.bits | b.bits).as_float)


@_operation
def where(condition: Value, a: Value, b: Value) -> Value:
    return b.unless(condition, a)


@_operation
def blend(condition: Value, a: Value, b: Value) -> Value:
    """As `where`, for floats, but both sides are computed and raise their flags, as they do in NumPy.

    LLVM would turn a select into a masked division, which is silent. It cannot see through this mask.
    """
    first, second = a.bits, b.bits
    kind = type_of(first.dtype)
    zero = Value(a.code, a.code.main.pure(f'call {kind} asm "", "=r,0"({kind} 0) readnone'), first.dtype)
    return (second ^ ((first ^ second) & (condition.convert("sext", first.dtype) ^ zero))).as_float
