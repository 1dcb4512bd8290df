"""NumPy's functions and array methods. A new one is a handler, a row in a table below, and a test.

A handler takes the arguments that it supports under NumPy's own names. A call that does not fit its
signature is left to NumPy.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture import (
    arguments,
    attributes,
    differences,
    elementwise,
    gathers,
    indexing,
    memory,
    products,
    ragged,
    reductions,
    scalars,
    shapes,
)
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.values import (
    NUMPY_SCALARS,
    SCALARS,
    Array,
    Items,
    Native,
    Ragged,
    Value,
    as_array,
    given,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import (
    BOOL,
    FLOAT,
    Op,
    Shape,
)

Handler = Callable[..., Value]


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
        if not (given(out) and indexing.is_mask(where)):
            raise Decline("where= without out= leaves garbage, and has no compiled form")
        everywhere = elementwise.apply(b, ufunc, operands, elementwise.copy(b, as_array(out)))
        _copyto(b, out, elementwise.where(b, where, everywhere, out))
        return out
    if given(out):
        return elementwise.apply(b, ufunc, operands, as_array(out))
    return ragged.lift(b, lambda *plain: elementwise.apply(b, ufunc, plain), *operands)


def _dtype(b: Builder, dtype: Value | None, default: np.dtype) -> np.dtype:
    if not given(dtype):
        return default
    known = arguments.plain(b, dtype)
    if known is None:
        raise Decline("this dtype has no compiled form")
    return supported(b.tape.assume(np.dtype, known))


def _allocate_like(b: Builder, array: Array, dtype: np.dtype) -> Array:
    return b.allocate(array.shape, dtype, memory.like_order(array.access, array.shape))


def _fill(b: Builder, array: Array, value: Value | int | None) -> Array:
    b.has_garbage |= value is None
    if isinstance(value, int):
        value = b.tape.constant(value)
    elif value is not None and array.dtype.kind in "iu" and scalar_type(value) is not int:
        # np.full casts silently where an assignment would raise.
        kind = elementwise.promotion_type(value)
        b.assign(
            array,
            elementwise.convert(elementwise.element(b, value, array.shape, np.dtype(kind)), array.dtype),
        )
        return array
    if value is not None:
        elementwise.store(b, array, value)
    return array


def _new(fill: Value | int | None, b: Builder, shape: Value, dtype: Value | None = None) -> Array:
    lengths: Shape = tuple(scalars.fixed_integer(b, length) for length in arguments.several(b, shape))
    if any(length < 0 for length in lengths) or any(
        scalar_type(length) is bool for length in arguments.several(b, shape)
    ):
        raise WouldRaise("ValueError")
    return _fill(b, b.allocate(lengths, _dtype(b, dtype, FLOAT)), fill)


def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value | None = None) -> Array:
    if scalar_type(fill_value) is None:
        raise Decline("filling with an array has no compiled form")
    natural = np.dtype(elementwise.promotion_type(fill_value))
    return _new(fill_value, b, shape, b.tape.constant(_dtype(b, dtype, natural)))


def _like(fill: Value | int | None, b: Builder, a: Value, dtype: Value | None = None) -> Array:
    array = as_array(a)
    return _fill(b, _allocate_like(b, array, _dtype(b, dtype, array.dtype)), fill)


def _full_like(b: Builder, a: Value, fill_value: Value, dtype: Value | None = None) -> Array:
    if scalar_type(fill_value) is None:
        raise Decline("filling with an array has no compiled form")
    return _like(fill_value, b, a, dtype)


def _copy(b: Builder, a: Value) -> Value:
    return _astype(b, a, None)


def _copy_method(b: Builder, a: Value) -> Value:
    return ragged.lift(b, lambda array: elementwise.copy(b, as_array(array)), a)


def _astype(b: Builder, a: Value, dtype: Value | None, *, copy: Value | None = None) -> Value:
    if copy is not None and not scalars.fixed_integer(b, copy):
        return _asarray(b, as_array(a), dtype)

    def converted(array: Array) -> Array:
        return _copy_into(
            b, _allocate_like(b, as_array(array), _dtype(b, dtype, as_array(array).dtype)), array
        )

    return ragged.lift(b, converted, a)


def _array(b: Builder, a: Value, /, dtype: Value | None = None) -> Value:
    if isinstance(a, Array):
        return _astype(b, a, dtype)
    array = shapes.array_from(b, a)
    if _dtype(b, dtype, array.dtype) == array.dtype:
        return array
    if _dtype(b, dtype, array.dtype).kind in "iu":
        raise Decline("converting a sequence to integers can raise")
    return _astype(b, array, dtype)


def _asarray(b: Builder, a: Value, dtype: Value | None = None) -> Value:
    return a if isinstance(a, Array) and _dtype(b, dtype, a.dtype) == a.dtype else _array(b, a, dtype)


def _tabulated(function: Callable[..., Any], b: Builder, *args: Value, **keywords: Value) -> Array:
    """A table that host numbers decide. NumPy makes it before the launch, and compiled code copies it."""
    positional, named = (
        arguments.plain_with_lists(b, Items(tuple, tuple(values))) for values in (args, keywords.values())
    )
    if positional is None or named is None:
        raise Decline(f"np.{function.__name__} of run-time numbers has no compiled form")
    fixed = (b.tape.constant(thing, literal=False) for thing in (function, tuple(keywords)))
    return elementwise.copy(
        b, as_array(b.world.admit(b.tape.apply(_call, *fixed, positional, named), function.__name__))
    )


def _call(
    function: Callable[..., Any], names: tuple[str, ...], args: tuple[Any, ...], values: tuple[Any, ...]
) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))


def _copy_into(b: Builder, target: Array, source: Array) -> Array:
    elementwise.store(b, target, source)
    return target


def _copyto(b: Builder, dst: Value, src: Value) -> Value:
    target = as_array(dst)
    if not np.can_cast(
        elementwise.common_type(src, target) if scalar_type(src) else as_array(src).dtype,
        target.dtype,
        "same_kind",
    ):
        raise Decline("this cast has no compiled form")
    elementwise.store(b, target, src)
    return b.tape.constant(None)


def _fill_method(b: Builder, a: Value, value: Value, /) -> Value:
    if scalar_type(value) is None:
        raise Decline("filling with an array has no compiled form")
    if isinstance(a, Ragged):
        ragged.store(b, a, value)
    else:
        elementwise.store(b, as_array(a), value)
    return b.tape.constant(None)


def _scalar_type(kind: type, b: Builder, value: Value, /) -> Value:
    dtype = SCALARS[kind]
    if isinstance(value, Array) and value.shape:
        return _asarray(b, value, b.tape.constant(dtype))
    if isinstance(value, Array) or (dtype.kind in "iu" and scalar_type(value) is float):
        raise Decline(f"np.{kind.__name__} of this argument has no compiled form")
    return elementwise.native(b, scalars.expression(b, value, dtype))


def _where(b: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    return ragged.lift(b, partial(elementwise.where, b), condition, x, y)


def _clip(
    b: Builder,
    a: Value,
    a_min: Value | None = None,
    a_max: Value | None = None,
    out: Value | None = None,
    *,
    min: Value | None = None,
    max: Value | None = None,
) -> Value:
    limits = {
        name: limit for name, limit in (("maximum", a_min or min), ("minimum", a_max or max)) if given(limit)
    }

    def clipped(*operands: Value) -> Value:
        dtype, shape = (
            elementwise.common_type(*operands),
            elementwise.broadcast(*map(elementwise.shape_of, operands)),
        )
        if not limits or dtype.kind == "c":
            raise Decline("this use of clip has no compiled form")
        value, *edges = (elementwise.element(b, operand, shape, dtype) for operand in operands)
        for name, edge in zip(limits, edges, strict=True):
            value = Op(name, (edge, value), dtype)  # On a tie, as of -0.0 with 0.0, the element stays.
        return elementwise.fresh_result(b, value, shape, operands) if shape else elementwise.native(b, value)

    result = ragged.lift(
        b,
        clipped,
        a if isinstance(a, Ragged) or not scalar_type(a) else shapes.array_from(b, a),
        *limits.values(),
    )
    if not given(out):
        return result
    _copyto(b, out, result)
    return out


def _contiguous(b: Builder, a: Value) -> Value:
    array = as_array(a)
    if not array.shape:
        raise Decline("this use of np.ascontiguousarray has no compiled form")
    return array if shapes.is_contiguous(array) else elementwise.copy(b, array)


def _isclose(
    b: Builder, left: Value, right: Value, /, rtol: Value | None = None, atol: Value | None = None
) -> Value:
    def op(ufunc: np.ufunc, *operands: Value) -> Value:
        return elementwise.apply(b, ufunc, operands)

    if elementwise.common_type(as_array(right)).kind not in "fc":
        raise Decline("this use of np.isclose has no compiled form")
    allowed = op(
        np.add,
        atol or b.tape.constant(1e-8),
        op(np.multiply, rtol or b.tape.constant(1e-5), op(np.absolute, right)),
    )
    near = op(np.less_equal, op(np.absolute, op(np.subtract, left, right)), allowed)
    return op(np.bitwise_or, op(np.bitwise_and, near, op(np.isfinite, right)), op(np.equal, left, right))


def _allclose(
    b: Builder, left: Value, right: Value, /, rtol: Value | None = None, atol: Value | None = None
) -> Value:
    everywhere = reductions.logical("bitwise_and", b, _isclose(b, left, right, rtol, atol))
    return Native(b.let(scalars.expression(b, everywhere, BOOL)), bool)


def _round(b: Builder, a: Value) -> Value:
    if elementwise.common_type(a).kind != "f":
        raise Decline("this use of round has no compiled form")
    return elementwise.apply(b, np.rint, (a,))


def _angle(b: Builder, z: Value) -> Value:
    return elementwise.apply(
        b, np.arctan2, [attributes.get_attribute(b, z, name) for name in ("imag", "real")]
    )


def _conjugate_method(b: Builder, a: Value) -> Value:
    return elementwise.apply(b, np.conjugate, (a,)) if elementwise.common_type(a).kind == "c" else a


def _transpose_method(b: Builder, a: Value, *axes: Value) -> Value:
    return shapes.axis_view(np.transpose, b, a, *(axes if len(axes) < 2 else [Items(tuple, axes)]))


def _scaled(ufunc: np.ufunc, b: Builder, x: Value, /) -> Value:
    """A change of unit, by the factor that NumPy uses for this type."""
    dtype = supported(ufunc.resolve_dtypes((elementwise.common_type(x), None))[-1])
    return elementwise.apply(b, np.multiply, (x, b.tape.constant(ufunc(dtype.type(1)))))


def _attribute(name: str, b: Builder, a: Value) -> Value:
    return attributes.get_attribute(b, a if name in ("real", "imag") else as_array(a), name)


def _with_out(handler: Handler) -> Handler:
    """The same function, also taking an `out` of exactly the result's shape and type."""

    def call(b: Builder, *args: Value, out: Value | None = None, **keywords: Value) -> Value:
        try:
            inspect.signature(handler).bind(b, *args, **keywords)
        except TypeError:
            raise Decline("it is given arguments that have no compiled form") from None
        result = handler(b, *args, **keywords)
        if not given(out):
            return result
        if (as_array(result).shape, as_array(result).dtype) != (as_array(out).shape, as_array(out).dtype):
            raise Decline("it is given an out of another shape or type")
        _copyto(b, out, result)
        return out

    return call


_SHARED: dict[str, Handler] = {
    "sum": _with_out(reductions.total),
    "mean": _with_out(reductions.mean),
    "var": reductions.variance,
    "std": reductions.deviation,
    "max": _with_out(partial(reductions.extreme, "maximum")),
    "min": _with_out(partial(reductions.extreme, "minimum")),
    "any": partial(reductions.logical, "bitwise_or"),
    "all": partial(reductions.logical, "bitwise_and"),
    "prod": reductions.product,
    "clip": _clip,
    "astype": _astype,
    "round": _round,
    "dot": products.dot,
    "ravel": shapes.ravel,
    "reshape": shapes.reshape,
    "squeeze": partial(shapes.axis_view, np.squeeze),
    "swapaxes": partial(shapes.axis_view, np.swapaxes),
}

METHODS: dict[str, Handler] = _SHARED | {
    "at": gathers.ufunc_at,
    "conj": _conjugate_method,
    "conjugate": _conjugate_method,
    "copy": _copy_method,
    "fill": _fill_method,
    "flatten": shapes.flatten,
    "transpose": _transpose_method,
}

FUNCTIONS: dict[Any, Handler] = {
    **{ufunc: partial(ufunc_call, ufunc) for ufunc in elementwise.UFUNCS},
    **{kind: partial(_scalar_type, kind) for kind in NUMPY_SCALARS},
    **{getattr(np, name): handler for name, handler in _SHARED.items()},
    **{getattr(np, name): partial(_attribute, name) for name in ("shape", "size", "ndim", "real", "imag")},
    **{ufunc: partial(_scaled, ufunc) for ufunc in (np.deg2rad, np.rad2deg, np.radians, np.degrees)},
    np.amax: _SHARED["max"],
    np.amin: _SHARED["min"],
    np.count_nonzero: reductions.count_nonzero,
    np.ptp: reductions.peak_to_peak,
    np.linalg.norm: reductions.norm,
    np.empty: partial(_new, None),
    np.zeros: partial(_new, 0),
    np.ones: partial(_new, 1),
    np.full: _full,
    np.empty_like: partial(_like, None),
    np.zeros_like: partial(_like, 0),
    np.ones_like: partial(_like, 1),
    np.full_like: _full_like,
    np.array: _array,
    np.asarray: _asarray,
    np.copy: _copy,
    np.copyto: _copyto,
    np.diff: differences.diff,
    np.gradient: differences.gradient,
    np.roll: shapes.roll,
    np.pad: shapes.pad,
    np.concatenate: shapes.concatenate,
    np.stack: shapes.stack,
    np.vstack: shapes.vstack,
    np.hstack: shapes.hstack,
    np.column_stack: shapes.column_stack,
    np.outer: shapes.outer,
    np.matmul: products.matmul,
    np.einsum: products.einsum,
    np.inner: products.inner,
    np.tensordot: products.tensordot,
    np.vdot: reductions.vdot,
    np.angle: _angle,
    np.isclose: _isclose,
    np.allclose: _allclose,
    np.ascontiguousarray: _contiguous,
    **{
        function: partial(shapes.axis_view, function)
        for function in (np.transpose, np.moveaxis, np.expand_dims, np.flip, np.fliplr, np.flipud)
    },
    **{function: partial(_tabulated, function) for function in (np.arange, np.linspace)},
    np.where: _where,
}
