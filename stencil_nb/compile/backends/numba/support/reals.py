"""Floats and their bits in LLVM IR, with Python's operators. Each operation rounds once, as written.

So a function made of these has the same value in a vector lane as in a scalar loop, also under fast math.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba.extending import intrinsic

Operand: TypeAlias = "Real | float | Fraction"
T = TypeVar("T")

# Numba adds its fast-math flags to instructions that have none. These two permit nothing where they stand.
_NO_DIVISION, _DIVISION = ["arcp"], ["contract"]
_ALWAYS_FUSED = ("aarch64", "arm64", "powerpc64", "ppc64", "s390x")


class _NoFlags(ir.instructions.FastMathFlags):
    """Numba adds its flags to every call, even to one that has some."""

    def add(self, name: str) -> None:
        pass


@dataclass(frozen=True)
class Real:
    builder: ir.IRBuilder
    value: ir.Value
    is_fused: bool
    """Whether the processor multiplies and adds in one rounding."""

    def by_width(self, single: T, double: T) -> T:
        return single if isinstance(self.value.type, ir.FloatType) else double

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
        return other if isinstance(other, Real) else self.holding(self.value.type(float(other)))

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
            self.builder.module.declare_intrinsic(f"llvm.{name}", [kind], signature), args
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

    def exact_product(self, other: "Real") -> tuple["Real", "Real"]:
        """The rounded product, and what rounding took from it."""
        product = self * other
        if self.is_fused:
            return product, self.times_plus(other, -product)
        (a, small_a), (b, small_b) = self._halves(), other._halves()
        return product, a * b - product + a * small_b + small_a * b + small_a * small_b

    def _halves(self) -> tuple["Real", "Real"]:
        spread = self * (2 ** (self.fraction_bits // 2 + 1) + 1)
        high = spread - (spread - self)
        return high, self - high

    def polynomial(self, coefficients: Sequence[Operand]) -> "Real":
        """The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    @property
    def bits(self) -> "Bits":
        return Bits(self, self.builder.bitcast(self.value, ir.IntType(self.by_width(32, 64))))

    def bits_of(self, constant: float) -> int:
        return int.from_bytes(struct.pack(self.by_width(">f", ">d"), constant))


@dataclass(frozen=True)
class Bits:
    """An unsigned integer as wide as the float that it came from."""

    origin: Real
    value: ir.Value

    def _apply(self, name: str, other: "Bits | int") -> "Bits":
        operand = other.value if isinstance(other, Bits) else self.value.type(other)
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
        return self.origin.builder.icmp_unsigned("!=", (self & 1).value, self.value.type(0))

    @property
    def real(self) -> Real:
        return self.origin.holding(self.origin.builder.bitcast(self.value, self.origin.value.type))

    @property
    def power_of_two(self) -> Real:
        """The float whose biased exponent is in the lowest bits."""
        return (self << self.origin.fraction_bits).real


def _is_fused(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(_ALWAYS_FUSED) or "+fma" in features.split(",")


def inlined(formula: Callable[[Real], Real]) -> object:
    """A formula as a function for Numba. A module gets one copy of it for each type, which LLVM inlines."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        kind = args[0].type
        name = f"stencil_nb.{formula.__name__}.{kind}"
        if name not in builder.module.globals:
            function = ir.Function(builder.module, ir.FunctionType(kind, [kind]), name)
            function.linkage = "internal"
            function.attributes.add("alwaysinline")
            body = ir.IRBuilder(function.append_basic_block())
            body.ret(formula(Real(body, function.args[0], _is_fused(context))).value)
        return builder.call(builder.module.globals[name], args)

    def typed(typing: Any, x: Any) -> Any:
        return x(x), lower

    return intrinsic(typed)
