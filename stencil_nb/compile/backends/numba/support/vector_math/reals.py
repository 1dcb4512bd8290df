"""Floats and their bits in LLVM IR, with Python's operators. Each operation rounds once, as written.

So a function made of these has the same value in a vector lane as in a scalar loop, also under fast math.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias, TypeVar

from llvmlite import ir

Operand: TypeAlias = "Real | float | Fraction"
T = TypeVar("T")

# Numba adds its fast-math flags to instructions that have none. These two permit nothing where they stand.
_NO_DIVISION, _DIVISION = ["arcp"], ["contract"]


class _NoFlags(ir.instructions.FastMathFlags):
    """Numba adds its flags to every call, even to one that has some."""

    def add(self, name: str) -> None:
        pass


def suffix(kind: ir.Type) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    return f"v{kind.count}{suffix(kind.element)}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _constant(kind: ir.Type, number: float) -> ir.Value:
    return kind([kind.element(number)] * kind.count if isinstance(kind, ir.VectorType) else number)


@dataclass(frozen=True)
class Real:
    """A float32 or a float64, or a vector of them."""

    builder: ir.IRBuilder
    value: ir.Value
    is_fused: bool
    """Whether the processor multiplies and adds in one rounding."""

    def by_width(self, single: T, double: T) -> T:
        return single if suffix(self.value.type).endswith("f32") else double

    @property
    def fraction_bits(self) -> int:
        return self.by_width(23, 52)

    @property
    def bias(self) -> int:
        return self.by_width(127, 1023)

    @property
    def rounder(self) -> int:
        """Adding this rounds to an integer, and leaves that in the lowest bits."""
        return 3 << (self.fraction_bits - 1)

    def like(self, other: Operand) -> "Real":
        return other if isinstance(other, Real) else self.holding(_constant(self.value.type, float(other)))

    def holding(self, value: ir.Value) -> "Real":
        return replace(self, value=value)

    def __add__(self, other: Operand) -> "Real":
        return self.holding(self.builder.fadd(self.value, self.like(other).value, flags=_NO_DIVISION))

    def __sub__(self, other: Operand) -> "Real":
        return self.holding(self.builder.fsub(self.value, self.like(other).value, flags=_NO_DIVISION))

    def __mul__(self, other: Operand) -> "Real":
        return self.holding(self.builder.fmul(self.value, self.like(other).value, flags=_NO_DIVISION))

    def __truediv__(self, other: Operand) -> "Real":
        return self.holding(self.builder.fdiv(self.value, self.like(other).value, flags=_DIVISION))

    def __neg__(self) -> "Real":
        return self.holding(self.builder.fneg(self.value))

    def __abs__(self) -> "Real":
        return self.call("fabs")

    def __lt__(self, other: Operand) -> ir.Value:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> ir.Value:
        return self.compare(">", other)

    def compare(self, op: str, other: Operand) -> ir.Value:
        return self.builder.fcmp_ordered(op, self.value, self.like(other).value, flags=_NO_DIVISION)

    def call(self, name: str, *others: Operand) -> "Real":
        kind, args = self.value.type, [self.value, *(self.like(other).value for other in others)]
        signature = ir.FunctionType(kind, [kind] * len(args))
        result = self.builder.call(
            self.builder.module.declare_intrinsic(f"llvm.{name}.{suffix(kind)}", [], signature), args
        )
        result.fastmath = _NoFlags()
        return self.holding(result)

    def unless(self, condition: ir.Value, other: Operand) -> "Real":
        return self.holding(self.builder.select(condition, self.like(other).value, self.value))

    def at_least(self, low: float) -> "Real":
        """NaN stays NaN, here and in `at_most`."""
        return self.unless(self < low, low)

    def at_most(self, high: float) -> "Real":
        return self.unless(self > high, high)

    def times_plus(self, factor: Operand, term: Operand) -> "Real":
        return self.call("fma", factor, term) if self.is_fused else self * factor + term

    def polynomial(self, coefficients: Sequence[Operand]) -> "Real":
        """The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    @property
    def bits(self) -> "Bits":
        kind = ir.IntType(self.by_width(32, 64))
        if isinstance(self.value.type, ir.VectorType):
            kind = ir.VectorType(kind, self.value.type.count)
        return Bits(self, self.builder.bitcast(self.value, kind))

    def bits_of(self, constant: float) -> int:
        return int.from_bytes(struct.pack(self.by_width(">f", ">d"), constant))


@dataclass(frozen=True)
class Bits:
    """An unsigned integer as wide as the float that it came from."""

    origin: Real
    value: ir.Value

    def _apply(self, name: str, other: "Bits | int") -> "Bits":
        operand = other.value if isinstance(other, Bits) else _constant(self.value.type, other)
        return replace(self, value=getattr(self.origin.builder, name)(self.value, operand))

    def __add__(self, other: "Bits | int") -> "Bits":
        return self._apply("add", other)

    def __sub__(self, other: "Bits | int") -> "Bits":
        return self._apply("sub", other)

    def __and__(self, other: "Bits | int") -> "Bits":
        return self._apply("and_", other)

    def __xor__(self, other: "Bits | int") -> "Bits":
        return self._apply("xor", other)

    def __lshift__(self, count: int) -> "Bits":
        return self._apply("shl", count)

    def __rshift__(self, count: int) -> "Bits":
        return self._apply("lshr", count)

    @property
    def is_odd(self) -> ir.Value:
        return self.origin.builder.icmp_unsigned("!=", (self & 1).value, _constant(self.value.type, 0))

    @property
    def real(self) -> Real:
        return self.origin.holding(self.origin.builder.bitcast(self.value, self.origin.value.type))

    @property
    def power_of_two(self) -> Real:
        """The float whose biased exponent is in the lowest bits."""
        return (self << self.origin.fraction_bits).real
