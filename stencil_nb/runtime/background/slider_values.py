"""The values that a slider offers, and their texts.

A value travels to the browser and back as text, which is read in the variable's own type. So the number that
is shown is the number in use, also for a float32 or a 64-bit integer, which JavaScript would round.
"""

import contextlib
import decimal
import math
import numbers
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

_STOPS = 200
"""At least so many, and under three times that, unless the type has fewer values in the range."""
_ARITHMETIC = decimal.Context(prec=60)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_logarithmic: bool = False

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def kind_for(self, value: Any) -> type:
        """The variable's own type, except that an integer becomes a float between ends with a point."""
        has_whole_ends = isinstance(self.low, int) and isinstance(self.high, int)
        return float if isinstance(value, numbers.Integral) and not has_whole_ends else type(value)

    def stops(self, kind: type) -> list[Any]:
        """Both ends and round values between them, in order."""
        with decimal.localcontext(_ARITHMETIC):
            low, high = Decimal(repr(self.low)), Decimal(repr(self.high))
            between = _by_ratios(low, high) if self.is_logarithmic else _by_steps(low, high)
            if issubclass(kind, numbers.Integral):
                between = [each.to_integral_value() for each in between]
        values = set()
        for each in low, *between, high:
            with contextlib.suppress(ValueError):
                values.add(parsed(str(each), kind))
        return sorted(values)


def _by_steps(low: Decimal, high: Decimal) -> list[Decimal]:
    longest = (high - low) / _STOPS
    step = next(step for n in (5, 2, 1) if (step := Decimal(n).scaleb(longest.adjusted())) <= longest)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _by_ratios(low: Decimal, high: Decimal) -> list[Decimal]:
    if high < 0:
        return [-each for each in _by_ratios(-high, -low)]
    ratio = (high / low) ** (Decimal(1) / _STOPS)
    return [_roundest(low * ratio**count, low * ratio ** (count + 1)) for count in range(_STOPS)]


def _roundest(low: Decimal, high: Decimal) -> Decimal:
    """The number with the fewest digits between two that are positive."""
    roundings = (decimal.Context(digits, decimal.ROUND_CEILING).plus(low) for digits in range(1, 61))
    return next(each for each in roundings if each <= high)


def parsed(text: str, kind: type) -> Any:
    """The value of this type that is nearest to the text. Raises ValueError, with words for the user."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    try:
        is_finite, exact = math.isfinite(float(text)), Decimal(text)
    except (ValueError, decimal.InvalidOperation):
        raise ValueError(f"{text!r} is not a number, such as 0.25 or 1e-3") from None
    beyond = ValueError(f"{text} is beyond the range of {kind.__name__}")
    if not is_finite or (exact and not float(text)):
        raise beyond if exact.is_finite() else ValueError(f"{text} is not finite")
    if issubclass(kind, numbers.Integral) and exact != int(exact):
        raise ValueError("it is an integer. For fractions, write an end of the slider's range with a point")
    make: Any = kind
    try:
        with np.errstate(all="ignore"):
            value = make(int(exact) if issubclass(kind, numbers.Integral) else str(exact))
    except OverflowError:
        raise beyond from None
    if math.isinf(value) or (exact and not value):
        raise beyond
    return value


def spelled(value: Any) -> str:
    """The shortest text that gives this very value in its type."""
    if not isinstance(value, np.floating):
        return str(value)
    # NumPy's `str` depends on the print options.
    is_moderate = not value or 1e-4 <= abs(float(value)) < 1e16
    return (
        np.format_float_positional(value, trim="0")
        if is_moderate
        else np.format_float_scientific(value, trim="-")
    )
