"""Ufuncs, broadcasting and assignment, with NumPy's promotion and NumPy's errors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import scalars, union_scalars
from stencil_nb.compile.capture.state import aliasing, tables
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Value,
    describe,
    is_union,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, Reason, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.overlap import may_overlap

UFUNCS = frozenset(
    getattr(np, name)
    for group in (
        "add subtract multiply divide floor_divide remainder fmod power",
        "negative positive absolute fabs sign",
        "square sqrt reciprocal floor ceil trunc rint copysign signbit heaviside conjugate",
        "minimum maximum fmin fmax isnan isinf isfinite",
        "less less_equal greater greater_equal equal not_equal",
        "logical_and logical_or logical_xor logical_not",
        "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift",
        "exp exp2 expm1 log log2 log10 log1p cbrt hypot sin cos tan arcsin arccos arctan arctan2",
        "sinh cosh tanh arcsinh arccosh arctanh",
    )
    for name in group.split()
)


_ON_COMPLEX = frozenset(
    name
    for group in (
        "add subtract multiply divide power negative positive conjugate absolute square reciprocal",
        "exp sqrt sin cos equal not_equal isnan isinf isfinite",
    )
    for name in group.split()
)
_TAKE_THE_ARRAY = "Work on a plain NumPy array: take one with np.asarray(...) or .values beforehand."


def shape_of(value: Value) -> ir.Shape:
    return value.shape if isinstance(value, Array) else ()


def promotion_type(value: Value) -> Any:
    """A dtype, or `int` or `float` for a Python scalar, which gives way to the other operand."""
    if isinstance(value, Array):
        return value.dtype
    kind = scalar_type(value)
    if kind is None:
        raise Decline(Reason(f"arithmetic on {describe(value)} has no compiled form", _TAKE_THE_ARRAY))
    return kind if kind in (int, float, complex) else SCALARS[kind]


def _for_all_types(function: Callable[..., Any], values: Sequence[Value]) -> Any:
    """What `function` gives for the values' promotion types. Where data decides those, it must not matter."""
    if not any(map(is_union, values)):
        return function(*map(promotion_type, values))
    choices = [
        union_scalars.possible_types(value) if is_union(value) else [promotion_type(value)]
        for value in values
    ]
    first, *others = (function(*kinds) for kinds in itertools.product(*choices))
    if any(other != first for other in others):
        raise Decline("the type of the result depends on the data")
    return first


def broadcast(*shapes: ir.Shape) -> ir.Shape:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise WouldRaise(error) from None


def stretched(b: Builder, array: Array, shape: ir.Shape) -> ir.Access:
    """The element of `array` that broadcasting puts at each index of `shape`."""
    if array.shape == shape:
        return b.access(array)
    lead = len(shape) - len(array.shape)
    axes = tuple(
        ir.Index.of(ir.Axis(lead + k)) if length != 1 else ir.Index() for k, length in enumerate(array.shape)
    )
    return b.access(array).substitute(axes)


def element(b: Builder, value: Value, shape: ir.Shape, dtype: np.dtype) -> ir.Expr:
    """An array or a scalar as an expression over the box `shape`, converted to `dtype`."""
    if isinstance(value, Array):
        return convert(stretched(b, value, shape), dtype)
    return scalars.expression(b, value, dtype)


def convert(value: ir.Expr, dtype: np.dtype) -> ir.Expr:
    if value.dtype.kind == "c" and dtype.kind not in "cb":
        raise Decline("NumPy warns where a complex array is made real")
    if value.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4:
        raise Decline(f"NumPy's conversion of floats to {dtype} differs between processors")
    return ir.cast(value, dtype)


def natural_order(b: Builder, shape: ir.Shape, operands: Sequence[Value]) -> list[int]:
    """How NumPy lays out an elementwise result of these operands."""
    accesses = [stretched(b, operand, shape) for operand in operands if isinstance(operand, Array)]
    return list(_elementwise_order(shape, *[tuple(map(a.stride, range(len(shape)))) for a in accesses]))


@functools.lru_cache(maxsize=1024)
def _elementwise_order(shape: ir.Shape, *strides: ir.Shape) -> list[int]:
    return aliasing.elementwise_order(shape, strides)


def fresh_result(b: Builder, value: ir.Expr, shape: ir.Shape, operands: Sequence[Value]) -> Array:
    result = b.allocate(shape, value.dtype, natural_order(b, shape, operands))
    b.assign(result, value)
    return result


def native(b: Builder, value: ir.Expr) -> CompiledScalar:
    """A NumPy scalar that holds the value of an expression as it is now."""
    return CompiledScalar(
        value if isinstance(value, ir.Var) and value.name == ir.UNNAMED else b.let(value), value.dtype.type
    )


def read(b: Builder, element: Array) -> Value:
    """An array of no axes as a scalar."""
    return tables.element(b, b.access(element)) or native(b, b.access(element))


@functools.cache
def _loop_types(ufunc: np.ufunc, key: tuple[str | type, ...], out: str | None) -> tuple[np.dtype, ...]:
    operands = [np.dtype(part) if isinstance(part, str) else part for part in key]
    # NumPy compares a Python integer by its value, whether or not it fits the other type.
    is_narrow = any(
        isinstance(part, np.dtype) and part.kind in "iu" and part.itemsize < 8 for part in operands
    )
    if ufunc.__name__ in scalars.COMPARISONS and int in key and is_narrow:
        operands = [ir.INT, ir.INT]
    if not any(isinstance(part, np.dtype) for part in operands):
        operands = [np.dtype(part) for part in operands]
    if ufunc is np.signbit:  # For small integers NumPy goes by way of float16.
        operands = [np.promote_types(operands[0], np.float32)]
    return ufunc.resolve_dtypes((*operands, np.dtype(out) if out else None))


def apply(b: Builder, ufunc: np.ufunc, operands: Sequence[Value], out: Array | None = None) -> Value:
    """`ufunc(*operands, out=out)`, in the types of the loop that NumPy would choose."""

    def loop_types(*kinds: Any) -> tuple[np.dtype, ...]:
        key = tuple(kind.char if isinstance(kind, np.dtype) else kind for kind in kinds)
        return _loop_types(ufunc, key, out.dtype.char if out else None)

    try:
        *inputs, dtype = map(supported, _for_all_types(loop_types, operands))
    except TypeError as error:
        raise WouldRaise(error) from None
    name = ufunc.__name__
    if name.startswith("logical"):
        inputs = [ir.BOOL] * len(inputs)
    if inputs[0].kind == "c" and name not in _ON_COMPLEX:
        raise Decline(f"{name} of complex numbers has no compiled form")
    if name == "reciprocal" and dtype.kind not in "fc":
        raise Decline("the reciprocal of an integer zero differs between processors")
    if len(set(inputs)) > 1:
        raise Decline(f"{name} of {inputs[0]} and {inputs[1]} has no compiled form")
    shape = broadcast(*map(shape_of, [*operands, *([out] if out else [])]))
    if name == "power":
        value = _power(b, *operands, shape=shape, dtype=dtype)
    else:
        value = ir.Op(name, tuple(element(b, operand, shape, inputs[0]) for operand in operands), dtype)
    if out is None and shape:
        return fresh_result(b, value, shape, operands)
    if out is None:
        scalar = native(b, value)
        b.numpy_scalars.add(scalar.variable)
        return scalar
    if shape != out.shape or not out.writeable:
        raise WouldRaise("ValueError")
    b.assign(out, value)
    return out


def _special_exponent(exponent: Any) -> float | None:
    return float(exponent.real) if exponent in (-1, 0, 0.5, 1, 2) else None


def _is_negative(number: Any) -> bool:
    return bool(number < 0)


def _power(b: Builder, base: Value, exponent: Value, *, shape: ir.Shape, dtype: np.dtype) -> ir.Expr:
    x = element(b, base, shape, dtype)
    if dtype.kind == "c":
        times = scalars.fixed_integer(b, exponent) if scalar_type(exponent) is int else 0
        if not 1 <= times <= 8:
            raise Decline("this complex power has no compiled form")
        return functools.reduce(scalars.complex_product, [x] * times)
    if dtype.kind == "i" and promotion_type(exponent) != ir.BOOL:
        reason = "a negative power of an integer raises"
        if isinstance(exponent, CompiledScalar):
            scalars.require_between(b, exponent, 0, 2**64, reason)
        elif not isinstance(exponent, HostValue):
            raise Decline(reason)
        elif b.guards.assume(_is_negative, exponent):
            raise WouldRaise("ValueError")
    y = element(b, exponent if shape else scalars.opaque(b, exponent), shape, dtype)
    if not shape or shape_of(exponent) or dtype.kind != "f":
        return ir.Op("power", (x, y), dtype)
    # For one exponent over a whole array, NumPy takes these exactly rounded short cuts.
    short_cuts: dict[float, ir.Expr] = {
        -1: ir.Op("reciprocal", (x,), dtype),
        0: ir.Const(1.0, dtype),
        0.5: ir.Op("sqrt", (x,), dtype),
        1: x,
        2: ir.Op("square", (x,), dtype),
    }
    general: ir.Expr = ir.Op("power", (x, y), dtype)
    if isinstance(exponent, HostValue):
        return short_cuts.get(b.guards.assume(_special_exponent, exponent), general)
    for special in (-1, 0.5, 2):
        is_special = ir.Op("equal", (y, ir.Const(float(special), dtype)), ir.BOOL)
        general = ir.Op("where", (is_special, short_cuts[special], general), dtype)
    return general


def common_type(*values: Value) -> np.dtype:
    def result_type(*kinds: Any) -> np.dtype:
        return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))

    return supported(_for_all_types(result_type, values))


def where(b: Builder, condition: Value, chosen: Value, other: Value) -> Array:
    dtype = common_type(chosen, other)
    promotion_type(condition)
    shape = broadcast(*map(shape_of, (condition, chosen, other)))
    try:
        args = element(b, condition, shape, ir.BOOL), *(element(b, v, shape, dtype) for v in (chosen, other))
    except WouldRaise:
        raise Decline(f"a number does not fit {dtype}") from None
    return fresh_result(b, ir.Op("where", args, dtype), shape, (condition, chosen, other))


def _as_stored(scalar: Any, dtype: np.dtype) -> Any:
    cell = np.empty(1, dtype)
    cell[0] = scalar
    return cell[0]


def store(b: Builder, target: Array, value: Value) -> None:
    """`target[...] = value`."""
    if not target.writeable:
        raise WouldRaise("ValueError")
    dtype = target.dtype
    if dtype.kind not in "cb" and scalar_type(value) and np.dtype(promotion_type(value)).kind == "c":
        raise Decline(scalars.MADE_REAL)
    if isinstance(value, Array):
        b.assign(target, convert(_source(b, target, value), dtype))
    elif isinstance(value, HostValue) and scalar_type(value):
        stored = b.guards.apply(_as_stored, value, b.guards.constant(dtype))
        b.env.labels.setdefault(stored.entry, b.env.labels.get(value.entry, "c"))
        b.assign(target, b.scalar(stored, dtype))
    elif isinstance(value, CompiledScalar):
        if dtype.kind in "iu" and value.type is not int and not np.can_cast(value.variable.dtype, dtype):
            limits, number = np.iinfo(dtype), ir.cast(value.variable, ir.FLOAT)
            for name, limit in (("greater_equal", limits.min), ("less_equal", min(limits.max, 2**62))):
                fits = ir.Op(name, (number, ir.Const(float(limit), ir.FLOAT)), ir.BOOL)
                b.check(fits, f"a number may not fit {dtype}")
        b.assign(target, scalars.expression(b, value, dtype))
    else:
        raise Decline(f"storing {describe(value)} in an array has no compiled form")


def _source(b: Builder, target: Array, value: Array) -> ir.Access:
    extra = max(len(value.shape) - len(target.shape), 0)
    if math.prod(value.shape[:extra]) != 1 or broadcast(target.shape, value.shape[extra:]) != target.shape:
        raise WouldRaise("ValueError")
    if extra:
        axes = (*[ir.Index()] * extra, *(ir.Index.of(ir.Axis(k)) for k in range(len(target.shape))))
        value = Array(value.access.substitute(axes), value.shape[extra:])
    source = stretched(b, value, target.shape)
    is_a_row = len(target.shape) == 1 and target.shape[0] > 1
    if is_a_row and may_overlap(source, target.shape, target.access, target.shape):
        (read,), (written,) = aliasing.view_strides(source, 1), aliasing.view_strides(target.access, 1)
        if read * written > 0 and read != written:
            raise Decline("NumPy copies between overlapping 1-D views of unequal step element by element")
    return source


def copy(b: Builder, array: Array, order: Sequence[int] | None = None) -> Array:
    result = b.allocate(array.shape, array.dtype, order)
    b.assign(result, b.access(array))
    return result


def component(b: Builder, name: str, value: Value) -> Value:
    """The real or imaginary part of a complex value. That of an array is a view."""
    dtype = common_type(value)
    part = ir.Op(name, (element(b, value, shape_of(value), dtype),), np.finfo(dtype).dtype)
    if isinstance(value, Array):
        stand_in = fresh_result(b, part, value.shape, (value,))
        has_hosts_view = value.buffer in b.env.inputs and value.buffer not in b.env.sharded
        if value.buffer not in b.view_copies and not has_hosts_view:
            b.components[stand_in.buffer] = name, value.access
        return as_view_of(b, stand_in, value, (getattr, value, b.guards.constant(name)))
    return CompiledScalar(b.let(part), float if scalar_type(value) is complex else part.dtype.type)


def as_view_of(b: Builder, stand_in: Array, source: Array, origin: tuple[Any, ...]) -> Array:
    """Make a view copy: it stands in for a view that indices cannot express, until the source changes."""
    original = b.view_copies.get(source.buffer)
    b.view_copies[stand_in.buffer] = original or (source.buffer, b.stamp(source.buffer))
    return Array(stand_in.access, stand_in.shape, source.writeable, origin)
