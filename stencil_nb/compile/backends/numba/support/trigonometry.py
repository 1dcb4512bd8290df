"""Sine and cosine without branches, for arguments of any size.

An angle is counted in quarter turns, of which only the remainder by four matters. The leading bits of 2/pi
add only whole turns to a large float, so a table holds, for each exponent, the bits that follow them (the
reduction of Payne and Hanek). Pairs of numbers are for float32 and float64.
"""

import functools
import math
import struct
from fractions import Fraction

from llvmlite import ir

from stencil_nb.compile.backends.numba.support.reals import Bits, Real, inlined
from stencil_nb.compile.backends.numba.support.series import HALF_PI, economised, leading, pi

_DOUBLE = ir.DoubleType()
_HUGE = 512
"""From 2**_HUGE on, an angle is divided by that and its row multiplied, or the row would underflow."""


def _sin_series(n: int) -> Fraction:
    """(sin(r pi / 2) - r pi / 2) / r**3, in powers of r**2"""
    return leading(-((-1) ** n) * HALF_PI ** (2 * n + 3) / math.factorial(2 * n + 3), 100)


def _cos_series(n: int) -> Fraction:
    """(cos(r pi / 2) - 1) / r**2, in powers of r**2"""
    return leading(-((-1) ** n) * HALF_PI ** (2 * n + 2) / math.factorial(2 * n + 2), 100)


@functools.cache
def _table(fraction_bits: int, bias: int, widths: tuple[int, ...]) -> bytes:
    """Row n is for the floats whose last place is worth 2**n, in pieces of so many bits each."""
    precision, kept = 1400, 320
    two_by_pi = round(2 ** (precision + 1) / pi(precision))
    pieces = []
    for row in range(bias + 2 - fraction_bits):
        turn = 4 << kept
        rest = ((two_by_pi >> (precision - kept - row)) + turn // 2) % turn - turn // 2
        power = _HUGE * (row + fraction_bits >= _HUGE) - kept - row
        for width in widths:
            dropped = rest.bit_length() - width
            piece = (rest + (1 << (dropped - 1))) >> dropped
            pieces.append(math.ldexp(piece, dropped + power))
            rest -= piece << dropped
    return struct.pack(f"{len(pieces)}d", *pieces)


def _two_by_pi(size: Real, widths: tuple[int, ...]) -> list[Real]:
    """The row of the table for `size`, as float64."""
    builder, name = size.builder, f"stencil_nb.two_by_pi.{size.value.type}"
    if name not in builder.module.globals:
        data = bytearray(_table(size.fraction_bits, size.bias, widths))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), len(data)), name)
        table.initializer, table.global_constant = table.value_type(data), True
        table.linkage, table.align = "internal", 32
    start = builder.bitcast(builder.module.globals[name], ir.ArrayType(_DOUBLE, len(widths)).as_pointer())
    exponent = size.at_least(2.0**size.fraction_bits).bits >> size.fraction_bits
    row = (exponent - (size.bias + size.fraction_bits)).value
    places = [builder.gep(start, [row, ir.IntType(32)(n)], inbounds=True) for n in range(len(widths))]
    return [size.holding(builder.load(place)) for place in places]


def _reduce_single(size: Real) -> tuple[Bits, Real]:
    builder = size.builder
    high, low = _two_by_pi(size, (29, 53))
    wide = size.holding(builder.fpext(size.value, _DOUBLE))
    exact = wide * high
    shifted = wide.times_plus(low, exact) + wide.rounder
    rest = wide.times_plus(low, exact - (shifted - wide.rounder))
    quarters = Bits(size, builder.trunc(shifted.bits.value, ir.IntType(32)))
    return quarters, size.holding(builder.fptrunc(rest.value, size.value.type))


def _reduce_double(size: Real) -> tuple[Bits, Real]:
    """A float64 can lie within 2**-61 of a quarter turn, so the product needs four pieces."""
    *pieces, last = _two_by_pi(size, (53,) * 4)
    size = size.unless(size.compare(">=", 2.0**_HUGE), size * 2.0**-_HUGE)
    head, *terms, least = (part for piece in pieces for part in size.exact_product(piece))
    head = (head * 0.25).call("rint").times_plus(-4, head)
    shifted = head + terms[0] + terms[1] + size.rounder
    rest, lost = head - (shifted - size.rounder), size.times_plus(last, least)
    for term in terms:  # `rest` is a multiple of the term's last place, so the error is found exactly.
        total = rest + term
        rest, lost = total, lost + (rest - total + term)
    return shifted.bits, rest + lost


def _sine(size: Real, quarters_ahead: int) -> Real:
    quarters, r = size.by_width(_reduce_single, _reduce_double)(size)
    quarters, square = quarters + quarters_ahead, r * r
    slope = leading(HALF_PI, r.fraction_bits + 1)
    odd = square.polynomial([HALF_PI - slope, *economised(_sin_series, 0, 0.251, r.by_width(3, 6))])
    even = square.polynomial([1, *economised(_cos_series, 0, 0.251, r.by_width(4, 7))])
    value = r.times_plus(slope, r * odd).unless(quarters.is_odd, even)
    return (value.bits ^ (quarters >> 1 << r.by_width(31, 63))).real


def sin(x: Real) -> Real:
    size = abs(x)
    sign = x.bits ^ size.bits
    return (_sine(size, 0).bits ^ sign).real.unless(size < x.by_width(2.0**-12, 2.0**-26), x)


def cos(x: Real) -> Real:
    return _sine(abs(x), 1)


NAMES = {formula.__name__: inlined(formula) for formula in (sin, cos)}
