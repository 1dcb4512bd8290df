"""Reductions of a whole array to one number."""

import math

import numpy as np

from stencil_nb.compile.capture import elementwise, objects
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.values import Array, Native, Value, as_array, given
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, INT, UNNAMED, Const, Expr, Op, Reduce, Var, cast


def _whole(a: Value, axis: Value | None) -> Array:
    if given(axis):
        raise Decline("a reduction along an axis has no compiled form")
    return as_array(a)


def _reduce(b: Builder, op: str, array: Array, value: Expr, if_empty: int | None) -> Expr:
    if 0 in array.shape:
        if if_empty is None:
            raise WouldRaise("ValueError")
        return Const(value.dtype.type(if_empty).item(), value.dtype)
    if not array.shape:
        return value
    result = Var(UNNAMED, value.dtype)
    b.emit(Reduce(result, op, value, array.shape, (b.span,)))
    return result


def _sum(b: Builder, array: Array, dtype: np.dtype) -> Expr:
    """Floats are added in double precision, so that a float32 sum is at least as good as NumPy's."""
    return cast(
        _reduce(b, "add", array, cast(b.access(array), FLOAT if dtype.kind == "f" else dtype), 0), dtype
    )


def _floating(array: Array) -> np.dtype:
    return array.dtype if array.dtype.kind == "f" else FLOAT


def total(b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    return elementwise.native(b, _sum(b, array, np.zeros(0, array.dtype).sum().dtype))


def product(b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    if array.dtype.kind == "f":
        raise Decline("a product of floats depends on its order")
    value = cast(b.access(array), np.zeros(0, array.dtype).prod().dtype)
    return elementwise.native(b, _reduce(b, "multiply", array, value, 1))


def mean(b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    if 0 in array.shape:
        raise Decline("the mean of an empty array warns")
    count = b.scalar(objects.size(b, math.prod(array.shape)), FLOAT)
    quotient = Op("divide", (cast(_sum(b, array, _floating(array)), FLOAT), count), FLOAT)
    return elementwise.native(b, cast(quotient, _floating(array)))


def variance(b: Builder, a: Value, axis: Value | None = None) -> Native:
    spread = elementwise.apply(b, np.subtract, (a, mean(b, a, axis)))
    return mean(b, elementwise.apply(b, np.square, (spread,)))


def deviation(b: Builder, a: Value, axis: Value | None = None) -> Value:
    return elementwise.apply(b, np.sqrt, (variance(b, a, axis),))


def extreme(op: str, b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    return elementwise.native(b, _reduce(b, op, array, b.access(array), None))


def peak_to_peak(b: Builder, a: Value, axis: Value | None = None) -> Value:
    return elementwise.apply(b, np.subtract, [extreme(op, b, a, axis) for op in ("maximum", "minimum")])


def logical(op: str, b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    return elementwise.native(b, _reduce(b, op, array, cast(b.access(array), BOOL), op == "bitwise_and"))


def count_nonzero(b: Builder, a: Value, axis: Value | None = None) -> Native:
    array = _whole(a, axis)
    return elementwise.native(b, _reduce(b, "add", array, cast(cast(b.access(array), BOOL), INT), 0))


def norm(b: Builder, x: Value) -> Value:
    array = as_array(x)
    floats = elementwise.fresh_result(b, cast(b.access(array), _floating(array)), array.shape, (array,))
    return elementwise.apply(b, np.sqrt, (total(b, elementwise.apply(b, np.square, (floats,))),))
