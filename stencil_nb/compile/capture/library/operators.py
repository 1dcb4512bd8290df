"""Python's operators, sent to the host, to Python's scalar rules or to a ufunc."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library.products import calls
from stencil_nb.compile.capture.library.sparse import matrices, multiplying
from stencil_nb.compile.capture.objects import (
    containers,
    elision,
    masked,
    scalars,
    static_arguments,
    ufuncs,
    union_scalars,
)
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    PYTHON_SCALARS,
    Array,
    CompiledScalar,
    Items,
    Masked,
    Method,
    Value,
    is_a,
    is_union,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.compile.ir.nodes import BOOL, Op, Statement

OPERATORS: dict[type[ast.AST], tuple[Callable[..., Any], np.ufunc]] = {
    ast.Add: (operator.add, np.add),
    ast.Sub: (operator.sub, np.subtract),
    ast.Mult: (operator.mul, np.multiply),
    ast.Div: (operator.truediv, np.divide),
    ast.FloorDiv: (operator.floordiv, np.floor_divide),
    ast.Mod: (operator.mod, np.remainder),
    ast.Pow: (operator.pow, np.power),
    ast.BitAnd: (operator.and_, np.bitwise_and),
    ast.BitOr: (operator.or_, np.bitwise_or),
    ast.BitXor: (operator.xor, np.bitwise_xor),
    ast.LShift: (operator.lshift, np.left_shift),
    ast.RShift: (operator.rshift, np.right_shift),
    ast.Lt: (operator.lt, np.less),
    ast.LtE: (operator.le, np.less_equal),
    ast.Gt: (operator.gt, np.greater),
    ast.GtE: (operator.ge, np.greater_equal),
    ast.Eq: (operator.eq, np.equal),
    ast.NotEq: (operator.ne, np.not_equal),
    ast.USub: (operator.neg, np.negative),
    ast.UAdd: (operator.pos, np.positive),
    ast.Invert: (operator.invert, np.invert),
}
_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def operate(b: Builder, op: ast.AST, *operands: Value) -> Value:
    match op:
        case ast.Is() | ast.IsNot():
            return b.guards.constant(_identical(b, *operands) == isinstance(op, ast.Is))
        case ast.Not():
            return _negate(b, operands[0])
        case ast.In() | ast.NotIn():
            item, container = (static_arguments.plain(b, operand) for operand in operands)
            if item is None or container is None:
                raise Decline("`in` has no compiled form")
            found = scalars.on_host(b, operator.contains, container, item)
            return found if isinstance(op, ast.In) else _negate(b, found)
        case _ if any(map(matrices.is_matrix, operands)):
            return multiplying.operate(b, op, *operands)
        case _ if any(map(matrices.is_for_building, operands)):
            remedy = "Convert it with `.tocsr()` before the loop."
            raise Decline(Reason("a sparse matrix in the LIL or DOK format has no compiled form", remedy))
        case ast.MatMult():
            return calls.operator(b, *operands)
        case ast.Add() | ast.Mult() if any(is_a(operand, tuple, list) for operand in operands):
            return _sequence_arithmetic(b, op, *operands)
    return apply(b, *OPERATORS[type(op)], *operands)


def on_temporaries(b: Builder, op: ast.AST, operands: Sequence[Value], made: Sequence[Statement]) -> Value:
    """A binary operator, whose operands the statements `made` have just computed."""
    if like := elision.reused(b, op, operands, made):
        result = b.allocate(like.shape, like.dtype, aliasing.like_order(like.access, like.shape))
        if isinstance(op, ast.Mult) and like is operands[1]:
            operands = operands[::-1]
        return apply(b, *OPERATORS[type(op)], *operands, out=result)
    return operate(b, op, *operands)


def multiply(b: Builder, left: Value, right: Value) -> Value:
    return operate(b, ast.Mult(), left, right)


def apply(
    b: Builder, function: Callable[..., Any], ufunc: np.ufunc, *operands: Value, out: Array | None = None
) -> Value:
    kinds = set(map(type, operands))
    if Masked in kinds and out is None:
        return masked.lift(b, lambda *plain: apply(b, function, ufunc, *plain), *operands)
    if Array in kinds and ufunc is not np.power:
        return ufuncs.apply(b, ufunc, operands, out)
    if kinds.isdisjoint((Array, CompiledScalar)):
        known = [static_arguments.plain(b, operand) for operand in operands]
        if None not in known:
            result = scalars.on_host(b, function, *(operand for operand in known if operand is not None))
            return b.env.admit(result, "text") if type(result.value) is str else result
    if tuple(map(scalar_type, operands)) == (complex, np.float64) and ufunc not in _ORDERINGS:
        # np.float64 is a float, so Python's complex takes it before NumPy is asked.
        number, real = operands
        real = scalars.to_float(b, real) if isinstance(real, CompiledScalar) else real
        real = scalars.on_host(b, float, real) if isinstance(real, HostValue) else real
        return scalars.binary(b, ufunc.__name__, number, real)
    if any(map(is_union, operands)) and all(map(scalar_type, operands)):
        if union_scalars.tag_range(*operands):
            return union_scalars.operate(b, ufunc.__name__, *operands)
        if all(is_union(operand) or scalar_type(operand) in PYTHON_SCALARS for operand in operands):
            raise Decline("the type of the result depends on the data")
    if all(scalar_type(operand) in PYTHON_SCALARS for operand in operands):
        if len(operands) == 2:
            return scalars.binary(b, ufunc.__name__, *operands)
        assert isinstance(operands[0], CompiledScalar)
        return scalars.unary(b, ufunc.__name__, operands[0])
    is_scalar_product = ufunc is np.multiply and all(map(scalar_type, operands))
    if is_scalar_product and (dtype := ufuncs.common_type(*operands)).kind == "c":
        return ufuncs.native(b, scalars.complex_product(*(scalars.expression(b, x, dtype) for x in operands)))
    # `**2` is np.square, whose type for booleans and rounding of complex numbers are not np.power's.
    differs = ufunc is np.power and isinstance(operands[0], Array) and operands[0].dtype.kind in "bc"
    if differs and scalar_type(operands[1]) is int and scalars.fixed_integer(b, operands[1]) == 2:
        return ufuncs.apply(b, np.square, operands[:1], out)
    if function is operator.pow and _type_depends_on_exponent(*operands):
        raise Decline("before NumPy 2.3, the type of this power depends on the exponent's value")
    return ufuncs.apply(b, ufunc, operands, out)


def _type_depends_on_exponent(base: Value, exponent: Value) -> bool:
    """Older short cuts, as for a square, keep an array's type where a NumPy scalar would widen it."""
    if not isinstance(base, Array) or (np.ones(1, np.float32) ** np.float64(2)).dtype == np.float64:
        return False
    if ufuncs.shape_of(exponent) or scalar_type(exponent) in PYTHON_SCALARS:
        return False
    return ufuncs.common_type(base, exponent) != base.dtype


def operate_in_place(b: Builder, op: ast.operator, target: Value, value: Value) -> Value:
    if isinstance(target, Array) and type(op) in OPERATORS:
        return apply(b, *OPERATORS[type(op)], target, value, out=target)
    if isinstance(target, Array) and isinstance(op, ast.MatMult):
        return calls.matmul(b, target, value, out=target)
    if isinstance(target, Masked) and type(op) in OPERATORS:
        return masked.update(b, target, lambda x, y: operate_in_place(b, op, x, y), value)
    if isinstance(target, Array | Masked) or is_a(target, list, dict) or matrices.is_matrix(target):
        raise Decline("this update in place has no compiled form")
    return operate(b, op, target, value)


def _identical(b: Builder, left: Value, right: Value) -> bool:
    """`left is right`."""
    if isinstance(left, HostValue) and isinstance(right, HostValue):
        return bool(b.guards.assume(operator.is_, left, right))
    for one, other in ((left, right), (right, left)):
        if (
            isinstance(one, HostValue)
            and one.value is None
            and isinstance(other, CompiledScalar | Array | Items | Method)
        ):
            return False
    raise Decline("`is` between computed values has no compiled form")


def _negate(b: Builder, value: Value) -> Value:
    truth = scalars.truth(b, value)
    return scalars.as_bool(b, not truth if isinstance(truth, bool) else Op("logical_not", (truth,), BOOL))


def _sequence_arithmetic(b: Builder, op: ast.AST, left: Value, right: Value) -> Value:
    sequence, other = (left, right) if is_a(left, tuple, list) else (right, left)
    kind = tuple if is_a(sequence, tuple) else list
    if isinstance(op, ast.Add) and is_a(other, kind):
        return Items(kind, (*containers.elements(b, left), *containers.elements(b, right)))
    if (
        isinstance(op, ast.Mult)
        and scalar_type(other) is int
        and scalars.fixed_integer(b, other) <= containers.MAX_UNROLL
    ):
        return Items(kind, tuple(containers.elements(b, sequence)) * scalars.fixed_integer(b, other))
    raise Decline(f"this arithmetic on a {kind.__name__} has no compiled form")
