"""The array that users hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stencil_nb.lazy import graph
from stencil_nb.lazy.building import dispatch, elementwise, indexing, products, shapes
from stencil_nb.lazy.computing.running import run
from stencil_nb.lazy.graph import Handle, Node, Shape

_OPERANDS = (Handle, float, int, np.ndarray, np.generic, complex, list, tuple)


def wrapped(result: Any) -> Any:
    if isinstance(result, Node):
        return Array(result)
    return tuple(map(wrapped, result)) if isinstance(result, tuple) else result


def _operators(
    build: Callable[[Any, Any], Any],
) -> tuple[Callable[[Array, Any], Array], Callable[[Array, Any], Array]]:
    def forward(self: Array, other: Any) -> Array:
        return wrapped(build(self, other)) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: Array, other: Any) -> Array:
        return wrapped(build(other, self)) if isinstance(other, _OPERANDS) else NotImplemented

    return forward, reflected


def _binary(ufunc: np.ufunc) -> tuple[Callable[[Array, Any], Array], Callable[[Array, Any], Array]]:
    return _operators(partial(elementwise.ufunc if ufunc.nout == 1 else elementwise.ufunc_results, ufunc))


def _unary(ufunc: np.ufunc) -> Callable[[Array], Array]:
    return lambda self: Array(elementwise.ufunc(ufunc, self))


def _method(function: Callable[..., Any]) -> Callable[..., Array]:
    def method(self: Array, *args: Any, **keywords: Any) -> Array:
        return wrapped(dispatch.call_function(function, (self, *args), keywords))

    method.__name__, method.__doc__ = function.__name__, f"As `np.{function.__name__}`."
    return method


class Array(Handle):
    """An immutable array whose elements are not computed yet. `lazy.array` makes one."""

    __slots__ = ()

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("make a lazy array with lazy.array")
        self._node = node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Array:
        return Array(shapes.transpose(self))

    @property
    def mT(self) -> Array:
        return Array(shapes.matrix_transpose(self))

    @property
    def real(self) -> Array:
        return Array(elementwise.real(self))

    @property
    def imag(self) -> Array:
        return Array(elementwise.imag(self))

    def reshape(self, shape: Any, *more: int) -> Array:
        return Array(shapes.reshape(self, (shape, *more) if more else shape))

    def transpose(self, axes: Any = None, *more: int) -> Array:
        return Array(shapes.transpose(self, (axes, *more) if more else axes))

    def conj(self) -> Array:
        return Array(elementwise.ufunc(np.conjugate, self)) if self.dtype.kind == "c" else self

    def copy(self) -> Array:
        return self

    conjugate = conj
    all, any, argmax, argmin = _method(np.all), _method(np.any), _method(np.argmax), _method(np.argmin)
    max, min, sum, prod = _method(np.max), _method(np.min), _method(np.sum), _method(np.prod)
    mean, var, std, trace = _method(np.mean), _method(np.var), _method(np.std), _method(np.trace)
    astype, clip, round, dot = _method(np.astype), _method(np.clip), _method(np.round), _method(np.dot)
    squeeze, swapaxes, take = _method(np.squeeze), _method(np.swapaxes), _method(np.take)
    repeat, diagonal = _method(np.repeat), _method(np.diagonal)
    ravel = flatten = _method(np.ravel)

    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __pow__, __rpow__ = _operators(elementwise.power)
    __matmul__, __rmatmul__ = _operators(products.matmul)
    __lt__, __gt__ = _binary(np.less)[0], _binary(np.greater)[0]
    __le__, __ge__ = _binary(np.less_equal)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]  # type: ignore[assignment]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __getitem__(self, index: Any) -> Array:
        return Array(indexing.subscript(self, index))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("a lazy array is immutable: write a = lazy.overwrite(a, (np.s_[index], value))")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a lazy array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a lazy array has no value yet: choose with np.where, use NumPy's functions in the place of "
            "math's, or call lazy.compute first"
        )

    __float__ = __int__ = __complex__ = __bool__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a lazy array has no memory to share, so copy=False is not possible")
        return np.asarray(run([self._node])[0], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return wrapped(dispatch.call_ufunc(ufunc, method, inputs, keywords))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return wrapped(dispatch.call_function(function, args, keywords))

    if not TYPE_CHECKING:  # A checker would take it that every attribute exists.

        def __getattr__(self, name: str) -> NoReturn:
            way_out = f". {dispatch.WAY_OUT}" if hasattr(np.ndarray, name) else ""
            raise AttributeError(f"a lazy array has no attribute {name!r}{way_out}")

    def __repr__(self) -> str:
        return f"lazy.Array(shape={self.shape}, dtype={self.dtype})"

    def __copy__(self) -> Array:
        return self

    def __deepcopy__(self, memo: Any) -> Array:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (graph.flattened(self._node),)


def _unpickled(flat: graph.Flat) -> Array:
    return Array(graph.restored(flat))
