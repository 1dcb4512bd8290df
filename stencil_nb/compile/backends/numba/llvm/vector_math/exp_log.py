"""Exponentials, logarithms and hyperbolic functions without branches, so that their loops vectorise.

Each splits off a power of two, and takes a polynomial of the small rest. Pairs of numbers are for float32
and float64.
"""

import math
from fractions import Fraction

from stencil_nb.compile.backends.numba.llvm.values import Value
from stencil_nb.compile.backends.numba.llvm.vector_math.floats import (
    at_least,
    at_most,
    bias,
    bits_of,
    fraction_bits,
    polynomial,
    power_of_two,
    rounder,
)
from stencil_nb.compile.backends.numba.llvm.vector_math.polynomials import LN2, LN10, economised, leading


def _exp_series(n: int) -> Fraction:
    """(exp(r) - 1 - r) / r**2"""
    return Fraction(1, math.factorial(n + 2))


def _sinh_series(n: int) -> Fraction:
    """(sinh(x) - x) / x**3, in powers of x**2"""
    return Fraction(1, math.factorial(2 * n + 3))


def _log_series(n: int) -> Fraction:
    """(log((1 + s) / (1 - s)) - 2 * s) / s**3, in powers of s**2"""
    return Fraction(2, 2 * n + 3)


def _short(constant: Fraction, x: Value) -> Fraction:
    """So few of its bits that the product with any exponent is exact."""
    return leading(constant, x.by_width(16, 42))


def _split(x: Value, offset: int) -> tuple[Value, Value]:
    """`k + offset` in the lowest bits, and `r`, where x = k log(2) + r and |r| <= log(2) / 2."""
    shifted = x.times_plus(1 / LN2, rounder(x) + offset)
    k, high = shifted - (rounder(x) + offset), _short(LN2, x)
    return shifted.bits, k.times_plus(high - LN2, k.times_plus(-high, x))


def _exp_tail(r: Value, terms: int) -> Value:
    return polynomial(r, economised(_exp_series, -0.347, 0.347, terms))


def _scaled_exp(r: Value, exponent: Value) -> Value:
    """`exponent` is biased twice. Two factors reach the subnormals and infinity, with one rounding."""
    half = exponent >> 1
    near_one = polynomial(r, [1, 1, _exp_tail(r, r.by_width(5, 10))])
    return near_one * power_of_two(half) * power_of_two(exponent - half)


def _scaled_expm1(x: Value, power: int) -> Value:
    """(exp(x) - 1) * 2**power, where exp(x) * 2**power is well within the normal numbers."""
    exponent, r = _split(x, bias(x) + power)
    scale = power_of_two(exponent)
    return (r * r).times_plus(_exp_tail(r, r.by_width(6, 11)), r).times_plus(scale, scale - 2.0**power)


def _half_exp(size: Value) -> Value:
    exponent, r = _split(at_most(size, size.by_width(90, 711)), 2 * bias(size) - 1)
    return _scaled_exp(r, exponent)


def exp(x: Value) -> Value:
    limit = x.by_width(105, 746)
    exponent, r = _split(at_most(at_least(x, -limit), limit), 2 * bias(x))
    return _scaled_exp(r, exponent)


def exp2(x: Value) -> Value:
    limit, shift = x.by_width(151, 1076), rounder(x) + 2 * bias(x)
    x = at_most(at_least(x, -limit), limit)
    shifted = x + shift
    return _scaled_exp((x - (shifted - shift)) * LN2, shifted.bits)


def expm1(x: Value) -> Value:
    half = _scaled_expm1(at_most(at_least(x, -40), x.by_width(89, 710)), -1)
    return (half + half).unless(abs(x) < 2.0**-60, x)


def tanh(x: Value) -> Value:
    size = at_most(abs(x), 20)
    grown = _scaled_expm1(size + size, 0)
    return (grown / (grown + 2)).call("copysign", x)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + x.like(0.25) / half


def sinh(x: Value) -> Value:
    size, square = abs(x), x * x
    half = _half_exp(size)
    tail = polynomial(square, economised(_sinh_series, 0, 1, x.by_width(4, 7)))
    small = (size * square).times_plus(tail, size)
    return (half - x.like(0.25) / half).unless(size < 1, small).call("copysign", x)


def _log_parts(x: Value) -> tuple[Value, Value, Value, Value]:
    """`k`, `f` and a small `rest`, where log(x) = k log(2) + f + rest, and the logarithm of any other x."""
    width, root = fraction_bits(x), bits_of(math.sqrt(0.5), x)
    is_subnormal = x < 2.0 ** (1 - bias(x))
    # This carries into the exponent from sqrt(2) on, so that 1 + f lies between sqrt(1/2) and sqrt(2).
    bits = (x * x.like(1).unless(is_subnormal, 2**width)).bits + (bits_of(1, x) - root)
    offset = x.like(2**width + bias(x)).unless(is_subnormal, 2**width + bias(x) + width)
    k = ((bits >> width) + bits_of(2**width, x)).as_float - offset
    f = ((bits & (2**width - 1)) + root).as_float - 1
    # Outside the domain this is -1 / 0 or 0 / 0, which gives both the result and the processor's flag.
    is_outside = x.compare("<=", 0)
    s = x.like(0).unless(x.equals(0), -1).unless(x > 0, f) / (f + 2).unless(is_outside, 0)
    limit, s = x.unless(is_outside, s), s.unless(is_outside, 0)
    square = s * s
    tail = polynomial(square, economised(_log_series, 0, 0.0295, x.by_width(3, 7)))
    return k, f, s * square.times_plus(tail, -f), limit  # Since 2 s = f - s f.


def _with_log_limits(x: Value, limit: Value, result: Value) -> Value:
    return limit.unless((x > 0) & (x < math.inf), result)


def _natural_log(k: Value, f: Value, rest: Value) -> Value:
    high = _short(LN2, k)
    return k.times_plus(high, f + k.times_plus(LN2 - high, rest))


def _log_to_base(x: Value, log_of_base: Fraction) -> Value:
    k, f, rest, limit = _log_parts(x)
    scale, per_octave = 1 / log_of_base, LN2 / log_of_base
    high_scale, high_octave = leading(scale, fraction_bits(x) + 1), _short(per_octave, x)
    if not x.code.processor.is_fused:
        high_scale = leading(scale, 1)  # So that its product with `f` is not rounded either way.
    small = f.times_plus(scale - high_scale, rest * scale)
    if per_octave != high_octave:
        small = k.times_plus(per_octave - high_octave, small)
    return _with_log_limits(x, limit, k.times_plus(high_octave, f.times_plus(high_scale, small)))


def log(x: Value) -> Value:
    k, f, rest, limit = _log_parts(x)
    return _with_log_limits(x, limit, _natural_log(k, f, rest))


def log2(x: Value) -> Value:
    return _log_to_base(x, LN2)


def log10(x: Value) -> Value:
    return _log_to_base(x, LN10)


def log1p(x: Value) -> Value:
    whole = x + 1
    k, f, rest, limit = _log_parts(whole)
    lost = (x - (whole - 1)) / whole.unless(whole.equals(0), 1)
    return _with_log_limits(whole, limit, _natural_log(k, f, rest + lost)).unless(x.equals(0), x)


FORMULAS = {f.__name__: f for f in (exp, exp2, expm1, tanh, cosh, sinh, log, log2, log10, log1p)}
