"""Complex numbers, as a value for each part. A vector of them is two vectors."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.backends.numba.llvm.arithmetic import isfinite, isinf, isnan
from stencil_nb.compile.backends.numba.llvm.emitter import Emitter
from stencil_nb.compile.backends.numba.llvm.values import Value


class Complex(NamedTuple):
    real: Value
    imag: Value

    @property
    def code(self) -> Emitter:
        return self.real.code

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"c{2 * self.real.dtype.itemsize}")

    @property
    def lanes(self) -> int:
        return max(self.real.lanes, self.imag.lanes)


Number = Value | Complex


def part_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def cast(number: Number, dtype: np.dtype) -> Number:
    part = part_type(dtype)
    if isinstance(number, Complex):
        return Complex(number.real.cast(part), number.imag.cast(part))
    real = number.cast(part)
    return Complex(real, real.like(0)) if dtype.kind == "c" else real


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def fused_multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real.times_plus(b.real, -(a.imag * b.imag)), a.real.times_plus(b.imag, a.imag * b.real))


@functools.cache
def numpy_fuses_products() -> bool:
    """Whether NumPy's loop on this processor rounds as `fused_multiply` does."""
    numbers = np.full(8, (1 + 2.0**-30) * (1 + 1j))
    return bool((numbers * numbers).real.all())


def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method, as in NumPy: scale by the divisor's larger part, so that no square overflows."""
    is_real, is_zero = abs(b.real).compare(">=", abs(b.imag)), b.real.equals(0) & b.imag.equals(0)
    larger, smaller = b.imag.unless(is_real, b.real), b.real.unless(is_real, b.imag)
    ratio = smaller / larger.unless(is_zero, 1)
    scale = ratio.like(1) / (larger + smaller * ratio).unless(is_zero, 0)
    first, second = a.imag.unless(is_real, a.real), a.real.unless(is_real, a.imag)
    real, lesser = first + second * ratio, first * ratio
    imag = lesser.unless(is_real, second) - second.unless(is_real, lesser)
    return Complex(real.unless(is_zero, a.real) * scale, imag.unless(is_zero, a.imag) * scale)


def absolute(a: Complex) -> Value:
    """The larger part times sqrt(1 + ratio**2). An infinite part wins over NaN."""
    real, imag = abs(a.real), abs(a.imag)
    is_real = real.bits > imag.bits  # That puts NaN above all, and raises no flag.
    larger, smaller = imag.unless(is_real, real), real.unless(is_real, imag)
    is_infinite = real.equals(math.inf) | imag.equals(math.inf)
    # With 1 in the place of 2, LLVM would divide first and choose afterwards, and 0 / 0 raises a flag.
    ratio = smaller.unless(is_infinite, 0) / larger.unless(larger.equals(0), 2)
    return (larger * ratio.times_plus(ratio, 1).call("sqrt")).unless(is_infinite, math.inf)


def equal(a: Complex, b: Complex) -> Value:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


ON_COMPLEX: dict[str, Callable[..., Number]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "multiply": multiply,
    "fused_multiply": fused_multiply,
    "divide": divide,
    "square": lambda a: multiply(a, a),
    "fused_square": lambda a: fused_multiply(a, a),
    "negative": lambda a: Complex(-a.real, -a.imag),
    "conjugate": lambda a: Complex(a.real, -a.imag),
    "absolute": absolute,
    "equal": equal,
    "not_equal": lambda a, b: ~equal(a, b),
    "isnan": lambda a: isnan(a.real) | isnan(a.imag),
    "isinf": lambda a: isinf(a.real) | isinf(a.imag),
    "isfinite": lambda a: isfinite(a.real) & isfinite(a.imag),
    "where": lambda is_a, a, b: Complex(b.real.unless(is_a, a.real), b.imag.unless(is_a, a.imag)),
}
