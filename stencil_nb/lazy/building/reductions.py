"""Reductions: NumPy's own where the compiler has them, and otherwise a tree of elementwise steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.lazy.building import elementwise, shapes
from stencil_nb.lazy.building.elementwise import astype, ufunc
from stencil_nb.lazy.building.indexing import along
from stencil_nb.lazy.building.inputs import as_node, given
from stencil_nb.lazy.graph import Kind, Node, literal, record

Combine = Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]]


def _kept(node: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    return shapes.expand_dims(node, axes) if keepdims else node


def _check_not_empty(name: str, node: Node, axes: tuple[int, ...]) -> None:
    if not all(node.shape[axis] for axis in axes):
        raise ValueError(f"{name} has no value for an empty axis, and the shape is {node.shape}")


def named(
    function: Callable[..., Any], a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Node:
    """`function` is one of NumPy's, such as `np.sum`."""
    node, name = as_node(a), function.__name__
    axes = shapes.axes_of(name, node, axis)
    if function in (np.max, np.min):
        _check_not_empty(name, node, axes)
    if dtype is not None:
        return astype(named(function, astype(node, dtype), axes, keepdims=keepdims), dtype)
    if function is np.prod and node.dtype.kind in "fc":  # The compiler will not choose an order for these.
        return _kept(_by_tree(np.multiply, node, axes), axes, keepdims)
    shape = tuple(length for k, length in enumerate(node.shape) if k not in axes)
    which = f", axis={literal(axes[0] if len(axes) == 1 else axes)}" if shape else ""
    result = function(np.ones((1, 1), node.dtype), axis=0).dtype
    return _kept(record(Kind.FRESH, f"np.{name}({{0}}{which})", shape, result, node), axes, keepdims)


def _has_no_dtype(function: Callable[..., Any]) -> Callable[..., Node]:
    def reduction(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
        return named(function, a, axis, keepdims=keepdims)

    return reduction


largest, least = _has_no_dtype(np.max), _has_no_dtype(np.min)
any_of, all_of, count_nonzero = _has_no_dtype(np.any), _has_no_dtype(np.all), _has_no_dtype(np.count_nonzero)
total, product, mean = (functools.partial(named, function) for function in (np.sum, np.prod, np.mean))

_UFUNCS: dict[np.ufunc, Callable[..., Node]] = {
    np.add: total,
    np.multiply: product,
    np.maximum: largest,
    np.minimum: least,
    np.logical_or: any_of,
    np.logical_and: all_of,
}


def variance(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    node = as_node(a)
    result = named(np.var, node, axis, keepdims=keepdims)
    count = math.prod(node.shape[k] for k in shapes.axes_of("var", node, axis))
    return (
        ufunc(np.divide, ufunc(np.multiply, result, count), float(max(count - ddof, 0))) if ddof else result
    )


def deviation(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    return ufunc(np.sqrt, variance(a, axis, ddof=ddof, keepdims=keepdims))


def peak_to_peak(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return ufunc(np.subtract, largest(a, axis, keepdims=keepdims), least(a, axis, keepdims=keepdims))


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    node = as_node(x)
    node = node if node.dtype.kind in "fc" else astype(node, float)
    axes = shapes.axes_of("norm", node, axis)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        parts = [elementwise.real(node), elementwise.imag(node)] if node.dtype.kind == "c" else [node]
        squares = functools.reduce(
            functools.partial(ufunc, np.add), (ufunc(np.square, part) for part in parts)
        )
        return ufunc(np.sqrt, total(squares, axes, keepdims=keepdims))
    if len(axes) == 1 and ord in (1, math.inf):
        return (total if ord == 1 else largest)(ufunc(np.absolute, node), axes, keepdims=keepdims)
    raise ValueError(
        f"the norm of order {ord!r} over {len(axes)} axes of the shape {node.shape} has no lazy form. "
        "There are 1, 2 and inf for vectors, and 'fro' for matrices"
    )


def position(
    extreme: Callable[..., Node], a: Any, axis: int | None = None, *, keepdims: bool = False
) -> Node:
    """Of the first element that is the extreme or a NaN."""
    node = as_node(a)
    if axis is None:
        return _kept(position(extreme, shapes.ravel(node), 0), tuple(range(node.ndim)), keepdims)
    axis = shapes.axis_of("argmax or argmin", node, axis)
    found = ufunc(np.equal, node, extreme(node, axis, keepdims=node.ndim > 1))
    if node.dtype.kind in "fc":
        found = ufunc(np.bitwise_or, found, ufunc(np.isnan, node))
    numbers = np.arange(node.shape[axis]).reshape(-1, *[1] * (node.ndim - axis - 1))
    return least(elementwise.where(found, given(numbers), len(numbers)), axis, keepdims=keepdims)


def by_ufunc(function: np.ufunc, array: Any, axis: Any = 0, *, keepdims: bool = False) -> Node:
    if function in _UFUNCS:
        return _UFUNCS[function](array, axis, keepdims=keepdims)
    node = as_node(array)
    axes = shapes.axes_of(function.__name__, node, axis)
    try:
        dtype = function.reduce(np.ones((1, 1), node.dtype), axis=None).dtype
    except ValueError:
        raise ValueError(
            f"a reduction needs an associative operation on two values, and {function.__name__} is not one"
        ) from None
    return _kept(_by_tree(function, astype(node, dtype), axes), axes, keepdims)


def _by_tree(function: np.ufunc, node: Node, axes: tuple[int, ...]) -> Node:
    if function.identity is not None and not all(node.shape[axis] for axis in axes):
        shape = tuple(length for k, length in enumerate(node.shape) if k not in axes)
        return elementwise.full(shape, function.reduce(np.zeros(0, node.dtype)), node.dtype)
    return tree(lambda left, right: [ufunc(function, left[0], right[0])], [node], axes)[0]


def tree(combine: Combine, nodes: Sequence[Node], axes: tuple[int, ...]) -> Sequence[Node]:
    """Combine neighbours until one is left. The order of the elements is kept, so it need not commute."""
    _check_not_empty("this reduction", nodes[0], axes)
    for axis in sorted(axes, reverse=True):
        odd_ones = []
        while (length := nodes[0].shape[axis]) > 1:
            if length % 2:
                odd_ones.append([along(node, axis, slice(-1, None)) for node in nodes])
            left, right = (
                [along(n, axis, part) for n in nodes] for part in (slice(0, -1, 2), slice(1, None, 2))
            )
            nodes = combine(left, right)
        for odd in reversed(odd_ones):
            nodes = combine(nodes, odd)
        nodes = [along(node, axis, 0) for node in nodes]
    return nodes
