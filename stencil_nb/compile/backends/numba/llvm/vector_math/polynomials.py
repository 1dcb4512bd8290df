"""The constants and polynomials of the elementary functions, derived in rational arithmetic."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

from stencil_nb.system.pacing import give_way

Series: TypeAlias = Callable[[int], Fraction]
"""The coefficient of each power."""

_TAYLOR_TERMS = 20  # On the intervals in use, the rest is far below the last place of a float64.


def _arctangent(inverse: int, bits: int, hyperbolic: bool = False) -> Fraction:
    """Of `1 / inverse`, to nearly that many bits."""
    total, power, n = 0, (1 << bits) // inverse, 0
    while power:
        total += (1 if hyperbolic else (-1) ** n) * (power // (2 * n + 1))
        power, n = power // inverse**2, n + 1
    return Fraction(total, 1 << bits)


def pi(bits: int) -> Fraction:
    return 16 * _arctangent(5, bits) - 4 * _arctangent(239, bits)


HALF_PI = pi(256) / 2
LN2 = 2 * _arctangent(3, 128, hyperbolic=True)
LN10 = 3 * LN2 + 2 * _arctangent(9, 128, hyperbolic=True)


def leading(value: Fraction, bits: int) -> Fraction:
    """`value` rounded to that many significant bits."""
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    return round(value / unit) * unit


@functools.cache
def economised(series: Series, low: float, high: float, terms: int) -> list[Fraction]:
    """A short polynomial that is nearly the best for `series` between `low` and `high`.

    Each of the highest powers is cancelled by a multiple of the interval's Chebyshev polynomial, which is
    the smallest change that can do so.
    """
    start, stop = (Fraction(end).limit_denominator(1000) for end in (low, high))
    slope, offset = 2 / (stop - start), (start + stop) / (start - stop)
    chebyshev, zero = [[Fraction(1)], [offset, slope]], [Fraction(0)]
    while len(chebyshev) < _TAYLOR_TERMS:
        give_way()
        before, last = chebyshev[-2:]
        columns = zip(last + zero, zero + last, before + 2 * zero, strict=True)
        chebyshev.append([2 * (offset * same + slope * lower) - old for same, lower, old in columns])
    kept = [series(n) for n in range(_TAYLOR_TERMS)]
    while len(kept) > terms:
        give_way()
        *rest, top = chebyshev[len(kept) - 1]
        factor = kept.pop() / top
        kept = [mine - factor * other for mine, other in zip(kept, rest, strict=True)]
    return kept
