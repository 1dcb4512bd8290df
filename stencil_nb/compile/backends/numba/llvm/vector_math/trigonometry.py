"""Sine and cosine: a polynomial after taking off the quarter turns, and the C library for huge angles.

Pairs of numbers are for float32 and float64.

The C library takes angles beyond 2**17 in float32 and 2**40 in float64, and all angles on a processor without
fused multiply-adds. So the last place can differ between processors.
"""

import math
from fractions import Fraction

from stencil_nb.compile.backends.numba.llvm.values import Slot, Value
from stencil_nb.compile.backends.numba.llvm.vector_math.floats import (
    fraction_bits,
    polynomial,
    rounder,
)
from stencil_nb.compile.backends.numba.llvm.vector_math.polynomials import HALF_PI, economised, leading


def _sin_series(n: int) -> Fraction:
    """(sin(r) - r) / r**3, in powers of r**2"""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 3))


def _cos_series(n: int) -> Fraction:
    """(cos(r) - 1) / r**2, in powers of r**2"""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 2))


def _largest_angle(x: Value) -> float:
    """Up to here, three floats hold enough of pi / 2 even for an angle that is very near a multiple."""
    return x.by_width(2.0**17, 2.0**40)


def _sine(size: Value, quarters_ahead: int) -> Value:
    shifted = size.times_plus(1 / HALF_PI, rounder(size) + quarters_ahead)
    quarters, k = shifted.bits, shifted - (rounder(size) + quarters_ahead)
    r, left = size, HALF_PI
    for _ in range(3):
        piece = leading(left, fraction_bits(size) + 1)
        r, left = k.times_plus(-piece, r), left - piece
    square = r * r
    odd = polynomial(square, economised(_sin_series, 0, 0.63, r.by_width(3, 6)))
    even = polynomial(square, [1, *economised(_cos_series, 0, 0.63, r.by_width(4, 7))])
    value = (r * square).times_plus(odd, r).unless((quarters & 1).is_true, even)
    return (value.bits ^ (quarters >> 1 << r.by_width(31, 63))).as_float


def _unless_huge(name: str, x: Value, usual: Value) -> Value:
    """One branch serves all the lanes."""
    beyond, result = abs(x) > _largest_angle(x), Slot.holding(usual, x.lanes)
    with x.code.stream(x.lanes).when(beyond.any()):
        result.store(usual.unless(beyond, x.call(name)))
    return result.load()


def sin(x: Value) -> Value:
    if not x.code.processor.is_fused:
        return x.call("sin")
    size = abs(x)
    return _unless_huge("sin", x, (_sine(size, 0).bits ^ x.bits ^ size.bits).as_float)


def cos(x: Value) -> Value:
    return _unless_huge("cos", x, _sine(abs(x), 1)) if x.code.processor.is_fused else x.call("cos")


FORMULAS = {"sin": sin, "cos": cos}
