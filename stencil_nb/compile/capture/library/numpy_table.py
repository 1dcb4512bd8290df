"""The handler for each NumPy function and array method. This package's `__init__.py` says how to add one."""

import inspect
import sys
import types
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import creation, differences, pointwise, reductions, scans, shapes
from stencil_nb.compile.capture.library.filters import by_call, convolutions, ndimage
from stencil_nb.compile.capture.library.products import calls
from stencil_nb.compile.capture.library.sparse import by_rows, multiplying
from stencil_nb.compile.capture.objects import attributes, subscripts, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import NUMPY_SCALARS, Value, as_array, given
from stencil_nb.compile.errors import UnsupportedArgument

Handler = Callable[..., Value]


def accepts(handler: Handler, /, *args: object, **keywords: object) -> bool:
    """Whether a call fits the handler's signature, which lists only the arguments that compile."""
    return _accepts(handler, len(args), *keywords)


@lru_cache(maxsize=1024)
def _accepts(handler: Handler, count: int, *keywords: str) -> bool:
    try:
        inspect.signature(handler).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _with_out(handler: Handler) -> Handler:
    """The same function, also taking an `out` of exactly the result's shape and type."""

    def call(b: Builder, *args: Value, out: Value | None = None, **keywords: Value) -> Value:
        if not accepts(handler, b, *args, **keywords):
            raise UnsupportedArgument("arguments that have no compiled form")
        result = handler(b, *args, **keywords)
        if not given(out):
            return result
        if (as_array(result).shape, as_array(result).dtype) != (as_array(out).shape, as_array(out).dtype):
            raise UnsupportedArgument("an out of another shape or type")
        creation.copyto(b, out, result)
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
    "cumsum": _with_out(partial(scans.cumulative, np.add)),
    "cumprod": _with_out(partial(scans.cumulative, np.multiply)),
    "astype": creation.astype,
    "round": pointwise.rounded,
    "dot": calls.dot,
    "ravel": shapes.ravel,
    "repeat": shapes.repeat,
    "take": shapes.take,
    "squeeze": partial(shapes.axis_view, np.squeeze),
    "swapaxes": partial(shapes.axis_view, np.swapaxes),
}
"""Both a function and a method."""

METHODS: dict[str, Handler] = _SHARED | {
    "clip": pointwise.clip_method,
    "conj": pointwise.conjugate_method,
    "conjugate": pointwise.conjugate_method,
    "copy": creation.copy_method,
    "fill": creation.fill_method,
    "flatten": shapes.flatten,
    "reshape": shapes.reshape_method,
    "transpose": shapes.transpose_method,
}

UFUNC_METHODS: dict[str, Handler] = {
    "at": subscripts.ufunc_at,
    "outer": shapes.ufunc_outer,
    "accumulate": _with_out(scans.accumulate),
    "reduce": reductions.ufunc_reduce,
}

FUNCTIONS: dict[Any, Handler] = {
    **{ufunc: partial(pointwise.ufunc_call, ufunc) for ufunc in ufuncs.UFUNCS},
    **{kind: partial(creation.to_scalar_type, kind) for kind in NUMPY_SCALARS},
    **{getattr(np, name): handler for name, handler in _SHARED.items()},
    **{
        getattr(np, name): partial(attributes.by_function, name)
        for name in ("shape", "size", "ndim", "real", "imag")
    },
    **{ufunc: partial(pointwise.scaled, ufunc) for ufunc in (np.deg2rad, np.rad2deg, np.radians, np.degrees)},
    np.amax: _SHARED["max"],
    np.amin: _SHARED["min"],
    np.count_nonzero: reductions.count_nonzero,
    np.bincount: scans.bincount,
    np.ptp: reductions.peak_to_peak,
    np.linalg.norm: reductions.norm,
    np.empty: partial(creation.new, None),
    np.ndarray: partial(creation.new, None),
    np.zeros: partial(creation.new, 0),
    np.ones: partial(creation.new, 1),
    np.full: creation.full,
    np.empty_like: partial(creation.like, None),
    np.zeros_like: partial(creation.like, 0),
    np.ones_like: partial(creation.like, 1),
    np.full_like: creation.full_like,
    np.eye: creation.eye,
    np.identity: creation.identity_matrix,
    np.triu: partial(creation.triangle, "greater_equal"),
    np.tril: partial(creation.triangle, "less_equal"),
    np.array: creation.new_array,
    np.asarray: creation.asarray,
    np.copy: creation.copy,
    np.copyto: creation.copyto,
    np.diff: differences.diff,
    np.gradient: differences.gradient,
    np.convolve: partial(convolutions.correlate, True),
    np.correlate: partial(convolutions.correlate, False),
    np.reshape: shapes.reshape,
    np.roll: shapes.roll,
    np.pad: shapes.pad,
    np.concatenate: shapes.concatenate,
    np.stack: shapes.stack,
    np.vstack: shapes.vstack,
    np.hstack: shapes.hstack,
    np.dstack: shapes.dstack,
    np.tile: shapes.tile,
    np.column_stack: shapes.column_stack,
    np.outer: shapes.outer,
    np.matmul: calls.matmul,
    np.einsum: calls.einsum,
    np.inner: calls.inner,
    np.tensordot: calls.tensordot,
    np.vdot: reductions.vdot,
    np.clip: pointwise.clip,
    np.angle: pointwise.angle,
    np.isclose: pointwise.isclose,
    np.allclose: pointwise.allclose,
    np.ascontiguousarray: creation.ascontiguousarray,
    **{
        function: partial(shapes.axis_view, function)
        for function in (np.transpose, np.moveaxis, np.expand_dims, np.flip, np.fliplr, np.flipud)
    },
    **{function: partial(creation.tabulated, function) for function in (np.arange, np.linspace)},
    np.where: pointwise.where,
}

_SCIPY = {"scipy.ndimage": ndimage.FUNCTIONS, "scipy.signal": convolutions.SIGNAL_FUNCTIONS}


def scipy_handler(function: object) -> Handler | None:
    """By name, since SciPy is optional. It is the code's name, as the guards know a function by that."""
    if not isinstance(function, types.FunctionType):
        return None
    package, name = str(function.__module__).rpartition(".")[0], function.__code__.co_name
    if package == "scipy.sparse" or function.__module__ == by_rows.__name__:
        return multiplying.METHODS.get(name)
    is_scipys = package in _SCIPY and getattr(sys.modules.get(package), name, None) is function
    return _filter_handler(function, package, name) if is_scipys else None


@lru_cache(maxsize=256)
def _filter_handler(function: Callable[..., Any], package: str, name: str) -> Handler | None:
    if handler := _SCIPY[package].get(name):
        return partial(by_call.unless_small, handler, function)
    return partial(by_call.call, function) if name in by_call.ALWAYS else None
