"""The NumPy functions that take lazy arrays. A new one is a handler, a row here and an example in the docs.

A handler takes the arguments that it supports under NumPy's own names.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.lazy.building import elementwise, products, reductions, shapes
from stencil_nb.lazy.building.inputs import as_node
from stencil_nb.lazy.graph import Handle, Node

WAY_OUT = "Compute the array first, with np.asarray or lazy.compute"
_NO_OUT = "a lazy array cannot be written to out=, as `x += lazy_array` does: write x = x + lazy_array"


def _filled_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    return shapes.full_like(a, value, dtype, shape=shape)


def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*(as_node(value).dtype if isinstance(value, Handle) else value for value in values))


def _size(a: Any, axis: Any = None) -> int:
    node = as_node(a)
    return math.prod(node.shape[k] for k in shapes.axes_of("size", node, axis))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: as_node(a).shape,
    np.ndim: lambda a: as_node(a).ndim,
    np.size: _size,
    np.result_type: _result_type,
    np.iscomplexobj: lambda x: as_node(x).dtype.kind == "c",
    np.copy: lambda a: as_node(a),
    np.where: elementwise.where,
    np.clip: elementwise.clip,
    np.astype: elementwise.astype,
    np.real: elementwise.real,
    np.imag: elementwise.imag,
    np.angle: elementwise.angle,
    np.round: elementwise.rounded,
    np.around: elementwise.rounded,
    np.isclose: elementwise.isclose,
    np.zeros_like: partial(_filled_like, 0),
    np.empty_like: partial(_filled_like, 0),
    np.ones_like: partial(_filled_like, 1),
    np.full_like: shapes.full_like,
    np.transpose: shapes.transpose,
    np.matrix_transpose: shapes.matrix_transpose,
    np.swapaxes: shapes.swapaxes,
    np.moveaxis: shapes.moveaxis,
    np.reshape: shapes.reshape,
    np.ravel: shapes.ravel,
    np.expand_dims: shapes.expand_dims,
    np.squeeze: shapes.squeeze,
    np.flip: shapes.flip,
    np.flipud: lambda m: shapes.flip(m, 0),
    np.fliplr: lambda m: shapes.flip(m, 1),
    np.broadcast_to: shapes.broadcast_to,
    np.roll: shapes.roll,
    np.pad: shapes.pad,
    np.concatenate: shapes.concatenate,
    np.stack: shapes.stack,
    np.vstack: shapes.vstack,
    np.hstack: shapes.hstack,
    np.repeat: shapes.repeat,
    np.tile: shapes.tile,
    np.diagonal: shapes.diagonal,
    np.take: shapes.take,
    np.diff: shapes.diff,
    np.gradient: shapes.gradient,
    np.sum: reductions.total,
    np.prod: reductions.product,
    np.mean: reductions.mean,
    np.var: reductions.variance,
    np.std: reductions.deviation,
    np.max: reductions.largest,
    np.amax: reductions.largest,
    np.min: reductions.least,
    np.amin: reductions.least,
    np.ptp: reductions.peak_to_peak,
    np.argmax: partial(reductions.position, reductions.largest),
    np.argmin: partial(reductions.position, reductions.least),
    np.any: reductions.any_of,
    np.all: reductions.all_of,
    np.count_nonzero: reductions.count_nonzero,
    np.linalg.norm: reductions.norm,
    np.dot: products.dot,
    np.vdot: products.vdot,
    np.inner: products.inner,
    np.outer: products.outer,
    np.tensordot: products.tensordot,
    np.trace: products.trace,
    np.einsum: products.einsum,
}

_signature = functools.lru_cache(maxsize=256)(inspect.signature)


def _checked_call(
    name: str, handler: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    if keywords.get("out") is not None:
        raise TypeError(f"{name}: {_NO_OUT}")
    keywords = {key: value for key, value in keywords.items() if key != "out"}
    try:
        _signature(handler).bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{name} has no lazy form with these arguments ({error}). {WAY_OUT}") from None
    return handler(*args, **keywords)


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function not in FUNCTIONS:
        raise TypeError(f"{name} has no lazy form. {WAY_OUT}")
    return _checked_call(name, FUNCTIONS[function], args, keywords)


def _outer(function: np.ufunc, a: Any, b: Any, /) -> Any:
    left, right = as_node(a), as_node(b)
    return elementwise.ufunc_results(function, shapes.expand_dims(left, tuple(range(-right.ndim, 0))), right)


_UFUNC_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": elementwise.ufunc_results,
    "reduce": reductions.by_ufunc,
    "outer": _outer,
}


def call_ufunc(function: np.ufunc, method: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = function.__name__ + ("" if method == "__call__" else f".{method}")
    if function is np.matmul and method == "__call__":
        return _checked_call(name, products.matmul, args, keywords)
    if method not in _UFUNC_METHODS:
        raise TypeError(f"{name} has no lazy form. {WAY_OUT}")
    return _checked_call(name, _UFUNC_METHODS[method], (function, *args), keywords)
