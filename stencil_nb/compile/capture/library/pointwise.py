"""Calls of ufuncs, and NumPy's other functions that work element by element."""

from dataclasses import replace
from functools import partial

import numpy as np

from stencil_nb.compile.capture.library import creation, reductions, shapes
from stencil_nb.compile.capture.objects import attributes, basic_indexing, masked, scalars, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import (
    CompiledScalar,
    Items,
    Masked,
    Value,
    as_array,
    given,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, Assign, Op
from stencil_nb.compile.ir.predication import harmless


def ufunc_call(
    ufunc: np.ufunc, b: Builder, *args: Value, out: Value | None = None, where: Value | None = None
) -> Value:
    if len(args) == ufunc.nin + 1 and out is None:
        *operands, out = args
    else:
        operands = list(args)
    if len(operands) != ufunc.nin:
        raise WouldRaise("TypeError")
    if isinstance(out, Items) and out.kind is tuple and len(out.parts) == 1:
        out = out.parts[0]
    if where is not None:
        if not (given(out) and basic_indexing.is_mask(where)):
            raise Decline("where= without out= leaves garbage, and has no compiled form")
        b.has_masks = True
        everywhere = ufuncs.apply(b, ufunc, operands, ufuncs.copy(b, as_array(out)))
        last, result = b.path.block[-1], as_array(everywhere)
        fits = ufuncs.broadcast(ufuncs.shape_of(where), result.shape) == result.shape
        if fits and isinstance(last, Assign) and last.target == result.access:
            is_wanted = ufuncs.element(b, where, result.shape, BOOL)
            b.path.block[-1] = replace(last, value=harmless(last.value, is_wanted))
        creation.copyto(b, out, ufuncs.where(b, where, everywhere, out))
        return out
    if isinstance(out, Masked):

        def into(old: Value, *plain: Value) -> Value:
            return ufuncs.apply(b, ufunc, plain, ufuncs.copy(b, as_array(old)))

        masked.store(b, out, masked.lift(b, into, out, *operands))
        return out
    if given(out):
        return ufuncs.apply(b, ufunc, operands, as_array(out))
    return masked.apply(b, ufunc, *operands)


def where(b: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    return masked.lift(b, partial(ufuncs.where, b), condition, x, y)


def clip(
    b: Builder,
    a: Value,
    a_min: Value | None = None,
    a_max: Value | None = None,
    out: Value | None = None,
    *,
    min: Value | None = None,
    max: Value | None = None,
) -> Value:
    if not (a_min or a_max):
        return clip_method(b, a, min, max, out)
    if not (a_min and a_max) or min or max:
        raise WouldRaise("ValueError" if a_min and a_max else "TypeError")
    return clip_method(b, a, a_min, a_max, out)


def clip_method(
    b: Builder, a: Value, /, min: Value | None = None, max: Value | None = None, out: Value | None = None
) -> Value:
    limits = {name: limit for name, limit in (("maximum", min), ("minimum", max)) if given(limit)}

    def clipped(*operands: Value) -> Value:
        dtype = ufuncs.common_type(*operands)
        shape = ufuncs.broadcast(*map(ufuncs.shape_of, operands))
        if not limits or dtype.kind == "c":
            raise Decline("this use of clip has no compiled form")
        value, *edges = (ufuncs.element(b, operand, shape, dtype) for operand in operands)
        for name, edge in zip(limits, edges, strict=True):
            value = Op(name, (edge, value), dtype)  # On a tie, as of -0.0 with 0.0, the element stays.
        return ufuncs.fresh_result(b, value, shape, operands) if shape else ufuncs.native(b, value)

    result = masked.lift(
        b,
        clipped,
        a if isinstance(a, Masked) or not scalar_type(a) else shapes.array_from(b, a),
        *limits.values(),
    )
    if not given(out):
        return result
    creation.copyto(b, out, result)
    return out


def isclose(
    b: Builder, left: Value, right: Value, /, rtol: Value | None = None, atol: Value | None = None
) -> Value:
    def op(ufunc: np.ufunc, *operands: Value) -> Value:
        return ufuncs.apply(b, ufunc, operands)

    if ufuncs.common_type(as_array(right)).kind not in "fc":
        raise Decline("this use of np.isclose has no compiled form")
    allowed = op(
        np.add,
        atol or b.guards.constant(1e-8),
        op(np.multiply, rtol or b.guards.constant(1e-5), op(np.absolute, right)),
    )
    near = op(np.less_equal, op(np.absolute, op(np.subtract, left, right)), allowed)
    return op(np.bitwise_or, op(np.bitwise_and, near, op(np.isfinite, right)), op(np.equal, left, right))


def allclose(
    b: Builder, left: Value, right: Value, /, rtol: Value | None = None, atol: Value | None = None
) -> Value:
    everywhere = reductions.logical("bitwise_and", b, isclose(b, left, right, rtol, atol))
    return CompiledScalar(b.let(scalars.expression(b, everywhere, BOOL)), bool)


def rounded(b: Builder, a: Value) -> Value:
    if ufuncs.common_type(a).kind != "f":
        raise Decline("this use of round has no compiled form")
    return ufuncs.apply(b, np.rint, (a,))


def angle(b: Builder, z: Value) -> Value:
    return ufuncs.apply(b, np.arctan2, [attributes.get_attribute(b, z, name) for name in ("imag", "real")])


def conjugate_method(b: Builder, a: Value) -> Value:
    return ufuncs.apply(b, np.conjugate, (a,)) if ufuncs.common_type(a).kind == "c" else a


def scaled(ufunc: np.ufunc, b: Builder, x: Value, /) -> Value:
    """A change of unit, by the factor that NumPy uses for this type."""
    dtype = supported(ufunc.resolve_dtypes((ufuncs.common_type(x), None))[-1])
    return ufuncs.apply(b, np.multiply, (x, b.guards.constant(ufunc(dtype.type(1)))))
