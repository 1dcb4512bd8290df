"""The functions of `stencil_nb.lazy`."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from stencil_nb.lazy.arrays import Array, wrapped
from stencil_nb.lazy.building import elementwise, indexing, inputs, patterns, products, reductions, shapes
from stencil_nb.lazy.building.inputs import as_node
from stencil_nb.lazy.computing import running
from stencil_nb.lazy.graph import Node, Shape
from stencil_nb.runtime.session.report import Report

_OF_WHOLE_ARRAYS = {
    np.add: (sum, np.sum),
    np.multiply: (np.prod,),
    np.maximum: (max, np.max, np.amax),
    np.minimum: (min, np.min, np.amin),
    np.logical_or: (any, np.any),
    np.logical_and: (all, np.all),
}
"""Functions that are easily taken for a ufunc, and would use a whole array where an element is meant."""


def array(data: Any, dtype: Any = None, *, copy: bool = True) -> Array:
    """A lazy array with the elements that `data` has now.

    With `copy=False` it borrows the memory of a NumPy array, which must then stay unchanged while in use.
    """
    if inputs.holds_lazy(data):
        return Array(as_node(data) if dtype is None else elementwise.astype(data, dtype))
    return Array(inputs.given(data, dtype, copy))


def map(function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply a function of numbers to each element of the arrays, which are broadcast together.

    It is called once, with lazy arrays, and with Python's numbers as they are. If it returns a tuple, so does
    this.
    """
    _check_function("map", function)
    # As an array, 2.0 would turn float32 into float64.
    operands = [each if type(each) in (int, float, complex) else Array(as_node(each)) for each in arrays]
    shape = elementwise.common_shape("map", [np.shape(each) for each in operands])
    result = function(*operands)
    return wrapped(_spread(result, shape) if isinstance(result, tuple) else _spread((result,), shape)[0])


def _check_function(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} takes a function first, such as np.add, not {type(function).__name__}")
    for ufunc, whole in _OF_WHOLE_ARRAYS.items():
        if function in whole:
            raise TypeError(f"{name} takes a function of single elements: write np.{ufunc.__name__}")


def _spread(results: tuple[Any, ...], shape: Shape) -> tuple[Node, ...]:
    if any(result is None for result in results):
        raise TypeError("the function returned None, not a number")
    return tuple(shapes.broadcast_to(result, shape) for result in results)


def reshape(a: Any, pattern: str | int | Sequence[int], /, **sizes: int) -> Array:
    """Permute, broadcast, shift, reverse, split or merge axes by a pattern, such as `"m n -> n m"`.

    `sizes` gives the lengths that the array does not. A shape in the place of the pattern is as in NumPy.
    """
    if isinstance(pattern, str):
        return Array(patterns.rearranged(as_node(a), pattern, sizes))
    if sizes:
        raise TypeError("reshape takes the lengths of named axes only with a pattern")
    return Array(shapes.reshape(a, pattern))


def _pairs(name: str, pieces: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pieces):
        raise TypeError(f"{name} takes pairs of an index and a piece, such as (np.s_[1:-1], piece)")
    return pieces


def overwrite(base: Any, *pieces: tuple[Any, Any]) -> Array:
    """`base`, as it would be after `base[index] = piece` for each `(index, piece)` in turn."""
    node = as_node(base)
    for index, piece in _pairs("overwrite", pieces):
        node = indexing.overwrite(node, index, piece)
    return Array(node)


def fuse(*pieces: tuple[Any, Any], shape: int | Sequence[int] | None = None) -> Array:
    """One array from `(index, piece)` pairs that cover each of its elements once.

    The default `shape` is the least that holds them.
    """
    if not pieces:
        raise ValueError("fuse needs at least one piece")
    lengths = None if shape is None else indexing.phantom(shapes.integers(shape)).shape
    return Array(indexing.fuse(_pairs("fuse", pieces), lengths))


def reduce(op: Callable[..., Any], a: Any, axis: int | Sequence[int] | None = 0) -> Any:
    """Combine the elements along `axis`, or along all for None, by an associative function or ufunc.

    For a tuple of k arrays, `op` takes k values from the left and k from the right, and returns k.
    """
    is_several = isinstance(a, tuple)
    if isinstance(op, np.ufunc) and not is_several:
        return Array(reductions.by_ufunc(op, a, axis))
    _check_function("reduce", op)
    if is_several and not a:
        raise ValueError("reduce needs at least one array")
    nodes = [as_node(each) for each in (a if is_several else (a,))]
    nodes = list(_spread(tuple(nodes), elementwise.common_shape("reduce", [node.shape for node in nodes])))

    def combine(left: Sequence[Node], right: Sequence[Node]) -> Sequence[Node]:
        result = op(*wrapped((*left, *right)))
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(left):
            raise TypeError(
                f"reduce is given {len(left)} arrays, and its function returns {len(results)} values"
            )
        return _spread(results, left[0].shape)

    results = wrapped(tuple(reductions.tree(combine, nodes, shapes.axes_of("reduce", nodes[0], axis))))
    return results if is_several else results[0]


def einsum(subscripts: str, /, *operands: Any, optimize: bool = False) -> Array:
    """As `np.einsum`, with subscripts in a string."""
    return Array(products.einsum(subscripts, *operands, optimize=optimize))


@overload
def compute(
    a: Any, /, *, target: str = ..., threads: int | None = ..., fast_math: bool = ..., strict: bool = ...
) -> np.ndarray: ...
@overload
def compute(
    *arrays: Any, target: str = ..., threads: int | None = ..., fast_math: bool = ..., strict: bool = ...
) -> tuple[np.ndarray, ...]: ...
def compute(
    *arrays: Any,
    target: str = running.DEFAULT_TARGET,
    threads: int | None = None,
    fast_math: bool = False,
    strict: bool = False,
) -> Any:
    """New NumPy arrays with these values: one for one, and otherwise a tuple.

    Work that they share is done once. The options are those of `stencil_nb.run`.
    """
    results = running.run(
        [array(each, copy=False)._node for each in arrays], target, threads, fast_math, strict
    )
    return results[0] if len(results) == 1 else tuple(results)


def source(*arrays: Any) -> str:
    """The NumPy function that `compute` would hand to the compiler."""
    return running.program([array(each, copy=False)._node for each in arrays])[0].source


def report() -> Report | None:
    """The report of this thread's last `compute` or `np.asarray`."""
    return running.last_report()
