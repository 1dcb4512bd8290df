"""What the formulas need of a float's format. Pairs of numbers are for float32 and float64."""

import struct
from collections.abc import Sequence

from stencil_nb.compile.backends.numba.llvm.values import Operand, Value


def fraction_bits(x: Value) -> int:
    return x.by_width(23, 52)


def bias(x: Value) -> int:
    return x.by_width(127, 1023)


def rounder(x: Value) -> int:
    """Adding this rounds to an integer, and leaves that in the lowest bits."""
    return 3 << (fraction_bits(x) - 1)


def bits_of(number: float, like: Value) -> int:
    return int.from_bytes(struct.pack(like.by_width(">f", ">d"), number))


def power_of_two(exponent: Value) -> Value:
    """The float whose biased exponent is in the lowest bits."""
    return (exponent << fraction_bits(exponent)).as_float


def at_least(x: Value, low: float) -> Value:
    """NaN stays NaN, here and in `at_most`."""
    return x.unless(x < low, low)


def at_most(x: Value, high: float) -> Value:
    return x.unless(x > high, high)


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total
