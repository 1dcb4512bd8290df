"""Typed values, whose operators add instructions. Each operation rounds once, as it is written.

So a formula has the same result in a vector's lane as in a scalar, also under fast math.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias, TypeVar

import numpy as np

from stencil_nb.compile.backends.numba.llvm.emitter import Emitter
from stencil_nb.compile.ir.nodes import BOOL, INT

POINTER = np.dtype(object)

Operand: TypeAlias = "Value | float | Fraction"
T = TypeVar("T")

_CONDITIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


@functools.cache
def type_of(dtype: np.dtype, lanes: int = 0) -> str:
    if lanes > 1:
        return f"<{lanes} x {type_of(dtype)}>"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return {"b": "i1", "O": "ptr"}.get(dtype.kind, f"i{8 * dtype.itemsize}")


def suffix_of(dtype: np.dtype, lanes: int) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    return f"v{lanes}" * (lanes > 1) + f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def constant(code: Emitter, number: float | Fraction, dtype: np.dtype = INT) -> Value:
    if dtype is INT and type(number) is int and abs(number) < 2**31:  # By far the most frequent.
        return Value(code, str(number), INT, 0, number)
    if dtype.kind == "f":
        rounded = struct.unpack("f", struct.pack("f", number))[0] if dtype.itemsize == 4 else float(number)
        return Value(code, f"0x{struct.pack('>d', rounded).hex()}", dtype)
    if dtype == BOOL:
        return Value(code, "true" if number else "false", dtype)
    half = 1 << (8 * dtype.itemsize - 1)
    wrapped = (int(number) + half) % (2 * half) - half
    return Value(code, str(wrapped), dtype, known=wrapped)


def computed(code: Emitter, instruction: str, dtype: np.dtype, lanes: int) -> Value:
    if not lanes:
        return Value(code, code.main.pure(instruction), dtype)
    code.made.append(dtype.itemsize)
    return Value(code, code.body.pure(instruction), dtype, lanes)


class Value:
    """A real number, an integer, a boolean or an address, or a vector of numbers."""

    __slots__ = ("code", "dtype", "known", "lanes", "name")

    def __init__(
        self, code: Emitter, name: str, dtype: np.dtype, lanes: int = 0, known: int | None = None
    ) -> None:
        self.code, self.name, self.dtype = code, name, dtype
        self.lanes = lanes
        """For how many of a vector loop's elements it stands. 0 if it is the same for all of them."""
        self.known = known
        """The value of an integer constant."""

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.name}"

    def spread(self, lanes: int) -> str:
        """As an operand, with its type, of an instruction on so many lanes."""
        return f"{type_of(self.dtype, lanes)} {self.name_for(lanes)}"

    def name_for(self, lanes: int) -> str:
        if lanes <= 1 or self.lanes == lanes:
            return self.name
        if self.name[0] != "%":
            return f"<{', '.join([str(self)] * lanes)}>"
        kind, stream = type_of(self.dtype, lanes), self.code.stream(self.lanes)
        first = stream.pure(f"insertelement {kind} poison, {self}, i32 0")
        return stream.pure(f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else constant(self.code, other, self.dtype)

    def apply(self, instruction: str, other: Operand, dtype: np.dtype | None = None) -> Value:
        other, lanes = self.like(other), self.lanes
        assert other.dtype == self.dtype, f"{instruction} on {self.dtype} and {other.dtype}"
        if other.lanes == lanes:
            text = f"{instruction} {type_of(self.dtype, lanes)} {self.name}, {other.name}"
        else:
            lanes = max(lanes, other.lanes)
            text = f"{instruction} {self.spread(lanes)}, {other.name_for(lanes)}"
        return computed(self.code, text, self.dtype if dtype is None else dtype, lanes)

    @property
    def real(self) -> Value:
        return self

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def __add__(self, other: Operand) -> Value:
        other = self.like(other)
        if self.known is not None and other.known is not None:
            return self.like(self.known + other.known)
        if 0 in (self.known, other.known):
            return other if self.known == 0 else self
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        other = self.like(other)
        if other.known is not None:
            return self + -other.known
        return self.apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        other = self.like(other)
        if self.known is not None and other.known is not None:
            return self.like(self.known * other.known)
        if 0 in (self.known, other.known):
            return self.like(0)
        if 1 in (self.known, other.known):
            return other if self.known == 1 else self
        return self.apply("fmul" if self.is_float else "mul", other)

    def stepped(self, step: Operand) -> Value:
        """A loop counter's next value.

        The `xor`, which becomes no instruction, hides the counter from LLVM's strength reduction. That pass
        would double the time to compile a stage, and give each row a pointer where one index serves them all.
        """
        return self.apply("add nsw", step) ^ 0

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("fdiv", other)

    def __neg__(self) -> Value:
        if self.is_float:
            return computed(self.code, f"fneg {self}", self.dtype, self.lanes)
        return self.like(0) - self

    def __abs__(self) -> Value:
        return self.call("fabs") if self.is_float else self.unless(self < 0, -self)

    def __and__(self, other: Operand) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, count: Operand) -> Value:
        return self.apply("shl", count)

    def __rshift__(self, count: Operand) -> Value:
        return self.apply("ashr" if self.is_signed else "lshr", count)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare(">", other)

    def compare(self, symbol: str, other: Operand) -> Value:
        condition = _CONDITIONS[symbol]
        if self.is_float:
            return self.apply(f"fcmp {'u' if symbol == '!=' else 'o'}{condition}", other, BOOL)
        order = "" if symbol in ("==", "!=") else "s" if self.is_signed else "u"
        return self.apply(f"icmp {order}{condition}", other, BOOL)

    def equals(self, other: Operand) -> Value:
        return self.compare("==", other)

    @property
    def is_true(self) -> Value:
        return self if self.dtype == BOOL else self.compare("!=", 0)

    def unless(self, condition: Value, other: Operand) -> Value:
        """`other` where the condition holds, and this elsewhere."""
        other = self.like(other)
        lanes = max(self.lanes, condition.lanes, other.lanes)
        text = f"select {condition.spread(lanes)}, {other.spread(lanes)}, {self.spread(lanes)}"
        return computed(self.code, text, self.dtype, lanes)

    def call(self, intrinsic: str, *others: Operand) -> Value:
        """One of LLVM's functions whose arguments and result have one type."""
        operands = [self, *map(self.like, others)]
        lanes = max(operand.lanes for operand in operands)
        kind = type_of(self.dtype, lanes)
        callee = f"{kind} @llvm.{intrinsic}.{suffix_of(self.dtype, lanes)}"
        self.code.declarations[f"declare {callee}({', '.join([kind] * len(operands))})"] = None
        text = f"call {callee}({', '.join(operand.spread(lanes) for operand in operands)})"
        return computed(self.code, text, self.dtype, lanes)

    def convert(self, instruction: str, dtype: np.dtype) -> Value:
        if type_of(dtype) == type_of(self.dtype):
            return Value(self.code, self.name, dtype, self.lanes, self.known)
        return computed(self.code, f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)

    def cast(self, dtype: np.dtype) -> Value:
        """As NumPy's `astype`. A float becomes an integer by the processor's conversion to 32 or 64 bits."""
        if dtype is self.dtype:
            return self
        if dtype == BOOL:
            return self.is_true
        if self.known is not None and self.is_signed:
            return constant(self.code, self.known, dtype)
        grows = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if self.is_float and dtype.kind == "f":
            return self.convert("fpext" if grows else "fptrunc", dtype)
        if self.is_float:
            return self.convert("fptosi", np.dtype(f"i{max(dtype.itemsize, 4)}")).cast(dtype)
        if dtype.kind == "f":
            return self.convert("sitofp" if self.is_signed else "uitofp", dtype)
        return self.convert(("sext" if self.is_signed else "zext") if grows else "trunc", dtype)

    def shuffled(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """A vector of these lanes. Those of `other` are numbered after this one's."""
        if len(picks) == 1:
            return computed(self.code, f"extractelement {self}, i32 {picks[0]}", self.dtype, 1)
        numbers = ", ".join(f"i32 {pick}" for pick in picks)
        text = f"shufflevector {self}, {other or self}, <{len(picks)} x i32> <{numbers}>"
        return computed(self.code, text, self.dtype, len(picks))

    def with_lane(self, lanes: int, lane: int, item: Value) -> Value:
        return computed(
            self.code, f"insertelement {self.spread(lanes)}, {item}, i32 {lane}", self.dtype, lanes
        )

    def any(self) -> str:
        """The name of a single boolean: whether this one is true in any lane."""
        if self.lanes <= 1:
            return self.name
        bits = self.code.body.pure(f"bitcast {self} to i{self.lanes}")
        return self.code.body.pure(f"icmp ne i{self.lanes} {bits}, 0")

    @property
    def bits(self) -> Value:
        """A float's, as an unsigned integer."""
        return self.convert("bitcast", np.dtype(f"u{self.dtype.itemsize}"))

    @property
    def as_float(self) -> Value:
        """The float that has these bits."""
        return self.convert("bitcast", np.dtype(f"f{self.dtype.itemsize}"))

    def by_width(self, single: T, double: T) -> T:
        return single if self.dtype.itemsize == 4 else double

    def times_plus(self, factor: Operand, term: Operand) -> Value:
        return self.call("fma", factor, term) if self.code.processor.is_fused else self * factor + term


class Slot:
    """A variable. It lies on the stack until LLVM's first pass puts it into registers."""

    def __init__(self, code: Emitter, dtype: np.dtype, lanes: int = 0) -> None:
        self._code, self.dtype, self.lanes, self._type = code, dtype, lanes, type_of(dtype, lanes)
        self._address = code.reserve(self._type)

    @staticmethod
    def holding(value: Value, lanes: int) -> Slot:
        slot = Slot(value.code, value.dtype, lanes)
        slot.store(value)
        return slot

    def load(self) -> Value:
        stream = self._code.stream(self.lanes)
        if (name := stream.loaded.get(self._address)) is None:
            name = stream.result(f"load {self._type}, ptr {self._address}")
            stream.loaded[self._address] = name
        return Value(self._code, name, self.dtype, self.lanes)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype, f"a variable of {self.dtype} is given {value.dtype}"
        stream, name = self._code.stream(self.lanes), value.name_for(self.lanes)
        stream.add(f"store {self._type} {name}, ptr {self._address}")
        stream.loaded[self._address] = name
