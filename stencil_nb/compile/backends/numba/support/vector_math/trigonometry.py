"""Sine and cosine: a polynomial after taking off the quarter turns, and the C library for huge angles.

Pairs of numbers are for float32 and float64.

The C library takes angles beyond 2**17 in float32 and 2**40 in float64, and all angles on a processor without
fused multiply-adds. So the last place can differ between processors.
"""

import math
from fractions import Fraction

from stencil_nb.compile.backends.numba.support.vector_math.formulas import with_rare_calls
from stencil_nb.compile.backends.numba.support.vector_math.polynomials import HALF_PI, economised, leading
from stencil_nb.compile.backends.numba.support.vector_math.reals import Real


def _sin_series(n: int) -> Fraction:
    """(sin(r) - r) / r**3, in powers of r**2"""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 3))


def _cos_series(n: int) -> Fraction:
    """(cos(r) - 1) / r**2, in powers of r**2"""
    return Fraction(-((-1) ** n), math.factorial(2 * n + 2))


def _largest_angle(x: Real) -> float:
    """Up to here, three floats hold enough of pi / 2 even for an angle that is very near a multiple."""
    return x.by_width(2.0**17, 2.0**40)


def _sine(size: Real, quarters_ahead: int) -> Real:
    shifted = size.times_plus(1 / HALF_PI, size.rounder + quarters_ahead)
    quarters, k = shifted.bits, shifted - (size.rounder + quarters_ahead)
    r, left = size, HALF_PI
    for _ in range(3):
        piece = leading(left, size.fraction_bits + 1)
        r, left = k.times_plus(-piece, r), left - piece
    square = r * r
    odd = square.polynomial(economised(_sin_series, 0, 0.63, r.by_width(3, 6)))
    even = square.polynomial([1, *economised(_cos_series, 0, 0.63, r.by_width(4, 7))])
    value = (r * square).times_plus(odd, r).unless(quarters.is_odd, even)
    return (value.bits ^ (quarters >> 1 << r.by_width(31, 63))).real


def sin(x: Real) -> Real:
    size = abs(x)
    return (_sine(size, 0).bits ^ x.bits ^ size.bits).real


def cos(x: Real) -> Real:
    return _sine(abs(x), 1)


NAMES = {formula.__name__: with_rare_calls(formula, _largest_angle) for formula in (sin, cos)}
