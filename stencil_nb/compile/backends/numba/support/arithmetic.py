"""NumPy's arithmetic where Numba's differs: integers that wrap and keep their width, and exact division."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

NAMES: dict[str, object] = {}
ON_INTEGERS: set[str] = set()
ON_FLOATS: set[str] = set()
"""The ufuncs for which generated code calls the function of that name here, and not Numba's."""

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Lowering = Callable[..., Value]
_EXACT = ["contract"]  # Any flag stops Numba from adding its fast-math flags; there is nothing to contract.


def _operation(*domains: set[str]) -> Callable[[Lowering], Lowering]:
    """Publish `lowering(builder, signed, *args)`, whose arguments and result share one type."""

    def publish(lowering: Lowering) -> Lowering:
        def typed(*args: Any) -> Any:
            kind = types.unliteral(args[0])
            signed = getattr(kind, "signed", False)
            return kind(*[kind] * len(args)), lambda context, builder, _, values: lowering(
                builder, signed, *values
            )

        def unary(typing: Any, a: Any) -> Any:
            return typed(a)

        def binary(typing: Any, a: Any, b: Any) -> Any:
            return typed(a, b)

        NAMES[lowering.__name__] = intrinsic(unary if lowering.__code__.co_argcount == 3 else binary)
        for domain in domains:
            domain.add(lowering.__name__)
        return lowering

    return publish


def _is_float(value: Value) -> bool:
    return not isinstance(value.type, ir.IntType)


def _compare(builder: Builder, signed: bool, op: str, a: Value, b: Value | int) -> Value:
    b = a.type(b) if isinstance(b, int) else b
    if _is_float(a):
        return (builder.fcmp_unordered if op == "!=" else builder.fcmp_ordered)(op, a, b)
    return (builder.icmp_signed if signed else builder.icmp_unsigned)(op, a, b)


def _llvm(builder: Builder, name: str, *args: Value) -> Value:
    kind = args[0].type
    declared = builder.module.declare_intrinsic(
        f"llvm.{name}", [kind], ir.FunctionType(kind, [kind] * len(args))
    )
    return builder.call(declared, args)


@_operation(ON_INTEGERS)
def add(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return builder.add(a, b)


@_operation(ON_INTEGERS)
def subtract(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return builder.sub(a, b)


@_operation(ON_INTEGERS)
def multiply(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return builder.mul(a, b)


@_operation(ON_INTEGERS)
def negative(builder: Builder, signed: bool, a: Value) -> Value:
    return builder.neg(a)


@_operation(ON_INTEGERS, ON_FLOATS)
def square(builder: Builder, signed: bool, a: Value) -> Value:
    return builder.fmul(a, a) if _is_float(a) else builder.mul(a, a)


@_operation(ON_INTEGERS, ON_FLOATS)
def absolute(builder: Builder, signed: bool, a: Value) -> Value:
    if _is_float(a):
        return _llvm(builder, "fabs", a)
    return builder.select(_compare(builder, signed, "<", a, 0), builder.neg(a), a)


@_operation(ON_FLOATS)
def sqrt(builder: Builder, signed: bool, a: Value) -> Value:
    return _llvm(builder, "sqrt", a)


@_operation(ON_FLOATS)
def cbrt(builder: Builder, signed: bool, a: Value) -> Value:
    """Numba's is a power of a rounded third, which only some versions of LLVM turn into the C library's."""
    name = "cbrtf" if isinstance(a.type, ir.FloatType) else "cbrt"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type]), name)
    function.attributes.add("readnone")
    return builder.call(function, [a])


@_operation(ON_INTEGERS, ON_FLOATS)
def sign(builder: Builder, signed: bool, a: Value) -> Value:
    result = builder.select(_compare(builder, signed, "==", a, 0), a.type(0), a)
    result = builder.select(_compare(builder, signed, "<", a, 0), a.type(-1), result)
    return builder.select(_compare(builder, signed, ">", a, 0), a.type(1), result)


@_operation(ON_FLOATS)
def heaviside(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    result = builder.select(_compare(builder, signed, "==", a, 0), b, a)
    result = builder.select(_compare(builder, signed, "<", a, 0), a.type(0), result)
    return builder.select(_compare(builder, signed, ">", a, 0), a.type(1), result)


def _extreme(op: str, builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    first = _compare(builder, signed, op, a, b)
    return builder.select(builder.or_(first, _compare(builder, signed, "!=", a, a)), a, b)


@_operation(ON_INTEGERS, ON_FLOATS)
def maximum(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return _extreme(">", builder, signed, a, b)


@_operation(ON_INTEGERS, ON_FLOATS)
def minimum(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return _extreme("<", builder, signed, a, b)


def _truncated_division(builder: Builder, signed: bool, a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder, with NumPy's answers where C's would trap."""
    by_zero, by_minus_one = _compare(builder, signed, "==", b, 0), _compare(builder, signed, "==", b, -1)
    divisor = builder.select(builder.or_(by_zero, by_minus_one) if signed else by_zero, b.type(1), b)
    if signed:
        quotient, rest = (
            builder.select(by_minus_one, builder.neg(a), builder.sdiv(a, divisor)),
            builder.srem(a, divisor),
        )
    else:
        quotient, rest = builder.udiv(a, divisor), builder.urem(a, divisor)
    return builder.select(by_zero, a.type(0), quotient), rest


def _overshoots(builder: Builder, signed: bool, rest: Value, b: Value) -> Value:
    opposite = builder.xor(_compare(builder, signed, "<", rest, 0), _compare(builder, signed, "<", b, 0))
    return builder.and_(_compare(builder, signed, "!=", rest, 0), opposite)


@_operation(ON_INTEGERS, ON_FLOATS)
def fmod(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return builder.frem(a, b, flags=_EXACT) if _is_float(a) else _truncated_division(builder, signed, a, b)[1]


@_operation(ON_INTEGERS, ON_FLOATS)
def remainder(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    rest = fmod(builder, signed, a, b)
    result = builder.select(
        _overshoots(builder, signed, rest, b), (builder.fadd if _is_float(a) else builder.add)(rest, b), rest
    )
    if not _is_float(a):
        return result
    return builder.select(
        _compare(builder, signed, "==", rest, 0), _llvm(builder, "copysign", a.type(0), b), result
    )


@_operation(ON_INTEGERS, ON_FLOATS)
def floor_divide(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    if not _is_float(a):
        quotient, rest = _truncated_division(builder, signed, a, b)
        return builder.sub(quotient, builder.zext(_overshoots(builder, signed, rest, b), a.type))
    # The quotient that agrees with `remainder`, snapped to a whole number.
    rest, plain, one = fmod(builder, signed, a, b), builder.fdiv(a, b), a.type(1)
    near = builder.fdiv(builder.fsub(a, rest), b)
    near = builder.select(_overshoots(builder, signed, rest, b), builder.fsub(near, one), near)
    whole = _llvm(builder, "floor", near)
    whole = builder.select(
        _compare(builder, signed, ">", builder.fsub(near, whole), a.type(0.5)),
        builder.fadd(whole, one),
        whole,
    )
    whole = builder.select(
        _compare(builder, signed, "==", near, 0), _llvm(builder, "copysign", a.type(0), plain), whole
    )
    return builder.select(_compare(builder, signed, "==", b, 0), plain, whole)


@_operation(ON_INTEGERS, ON_FLOATS)
def power(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    if _is_float(a):
        return _llvm(builder, "pow", a, b)
    result, factor = cgutils.alloca_once_value(builder, a.type(1)), cgutils.alloca_once_value(builder, a)
    bits = builder.sub(b.type(b.type.width), builder.ctlz(b, ir.IntType(1)(0)))
    with cgutils.for_range(builder, bits, intp=b.type) as bit:
        so_far, squared = builder.load(result), builder.load(factor)
        is_set = builder.trunc(builder.lshr(b, bit.index), ir.IntType(1))
        builder.store(builder.select(is_set, builder.mul(so_far, squared), so_far), result)
        builder.store(builder.mul(squared, squared), factor)
    return builder.load(result)


@_operation(ON_INTEGERS)
def left_shift(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return builder.select(_compare(builder, False, "<", b, b.type.width), builder.shl(a, b), a.type(0))


@_operation(ON_INTEGERS)
def right_shift(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    fits = _compare(builder, False, "<", b, b.type.width)
    if signed:
        return builder.ashr(a, builder.select(fits, b, b.type(b.type.width - 1)))
    return builder.select(fits, builder.lshr(a, b), a.type(0))


@_operation()
def lookup(builder: Builder, signed: bool, index: Value, length: Value) -> Value:
    """An index from an array. One that is out of range fails a check, and must do no harm until then."""
    counted = builder.select(_compare(builder, True, "<", index, 0), builder.add(index, length), index)
    return builder.select(_compare(builder, False, "<", counted, length), counted, index.type(0))


@_operation()
def add_in_any_order(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    """Lets LLVM keep several running sums in vector lanes. The order is still the same on every run."""
    return builder.fadd(a, b, flags=["reassoc", "nsz"])


@_operation()
def largest(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    """`maximum` of floats in the form that LLVM vectorises as a reduction."""
    return _llvm(builder, "maximum", a, b)


@_operation()
def smallest(builder: Builder, signed: bool, a: Value, b: Value) -> Value:
    return _llvm(builder, "minimum", a, b)


@intrinsic
def accumulate(typing: Any, total: Any, value: Any) -> Any:
    """Add to a sum that is held as a float and its rounding error (Knuth's two-sum)."""

    def lower(context: Any, builder: Builder, _: Any, args: Any) -> Value:
        plus, minus = (
            functools.partial(builder.fadd, flags=_EXACT),
            functools.partial(builder.fsub, flags=_EXACT),
        )
        (high, low), term = cgutils.unpack_tuple(builder, args[0]), args[1]
        summed = plus(high, term)
        taken = minus(summed, high)
        lost = plus(minus(high, minus(summed, taken)), minus(term, taken))
        return context.make_tuple(builder, total, [summed, plus(low, lost)])

    return total(total, value), lower


@intrinsic
def rounded(typing: Any, total: Any) -> Any:
    def lower(context: Any, builder: Builder, _: Any, args: Any) -> Value:
        high, low = cgutils.unpack_tuple(builder, args[0])
        # The error of an infinite sum is NaN.
        return builder.select(
            builder.fcmp_ordered("==", low, low), builder.fadd(high, low, flags=_EXACT), high
        )

    return types.float64(total), lower


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    kind = types.unliteral(a)
    return kind(types.boolean, kind, kind), lambda context, builder, _, args: builder.select(*args)


@intrinsic
def blend(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """As `where`, for floats, but both sides are computed and raise their flags, as they do in NumPy.

    LLVM would turn a select into a masked division, which is silent. It cannot see through this mask.
    """

    def lower(context: Any, builder: Builder, _: Any, args: Any) -> Value:
        bits = ir.IntType(a.bitwidth)
        hide = ir.InlineAsm(ir.FunctionType(bits, [bits]), "", "=r,0")
        zero = builder.call(hide, [bits(0)], attrs=("readnone", "nounwind"))
        mask = builder.xor(builder.sext(args[0], bits), zero)
        first, second = (builder.bitcast(side, bits) for side in args[1:])
        return builder.bitcast(
            builder.xor(second, builder.and_(builder.xor(first, second), mask)), args[1].type
        )

    return a(types.boolean, a, a), lower


@intrinsic
def truncate(typing: Any, value: Any, dtype: Any) -> Any:
    """A float as an integer, by the processor's conversion to 32 or 64 bits, as in NumPy."""
    kind = dtype.instance_type

    def lower(context: Any, builder: Builder, _: Any, args: Any) -> Value:
        wide = ir.IntType(max(kind.bitwidth, 32))
        whole = builder.fptosi(args[0], wide)
        return builder.trunc(whole, ir.IntType(kind.bitwidth))

    return kind(value, dtype), lower


NAMES |= {"accumulate": accumulate, "rounded": rounded, "where": where, "blend": blend, "truncate": truncate}
