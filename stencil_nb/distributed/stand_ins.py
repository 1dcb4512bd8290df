"""What stands in for the results that no distributed array can be: `z.real`, and `T[mask]`.

Inside a compiled function the compiler has forms of its own for both. These serve single operations, such as
the three that Python makes of `T[T > 100] *= 2`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stencil_nb.distributed import operations

REDUCTIONS = "sum", "max", "min", "mean", "std", "var", "all", "any"
_ONLY_READING = {*REDUCTIONS, "where", "roll", "diff", "clip", "copy", "zeros_like", "shape", "ndim", "size"}


class Component(NDArrayOperatorsMixin):
    """A view of the real or the imaginary part of a complex distributed array."""

    def __init__(self, array: Any, name: str) -> None:
        self._array, self._name = array, name
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size
        self.dtype = np.finfo(array.dtype).dtype

    owned = property(lambda self: self._array.owned)
    local = property(lambda self: getattr(self._array.local, self._name))
    T = property(lambda self: getattr(self._array.T, self._name))

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        return f"<{self._name} part of a {repr(self._array)[1:]}"

    def __array__(self, *args: Any, **keywords: Any) -> np.ndarray:
        return np.asarray(self._array)

    def copy(self) -> Any:
        return operations.call(_copy_of_part, self._array, self._name == "real")

    def __getitem__(self, key: Any) -> Any:
        key = without_components(key)
        return self.copy()[key] if is_a_mask(key, self) else getattr(self._array[key], self._name)

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = without_components((key, value))
        is_selected = isinstance(value, Selection)
        source = value.values_under(key) if is_selected else value
        operations.call(_store_part, self._array, self._name == "real", key, source, is_selected)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        out = keywords.get("out", ())
        if len(out) > 1 or (method == "at" and isinstance(args[0], Component)):
            return NotImplemented
        result = getattr(ufunc, method)(*without_components(args), **without_components(keywords))
        if len(out) == 1 and isinstance(out[0], Component):
            out[0][...] = result
            return out[0]
        return result

    def __array_function__(self, function: Any, kinds: Any, args: Any, keywords: dict[str, Any]) -> Any:
        outs = *args[3:], keywords.get("out")
        if function.__name__ not in _ONLY_READING or any(isinstance(out, Component) for out in outs):
            raise TypeError(f"{function.__name__} needs a copy of this part: use z.{self._name}.copy()")
        return function(*without_components(args), **without_components(keywords))

    def __getattr__(self, name: str) -> Any:
        if name not in (*REDUCTIONS, "astype"):
            raise AttributeError(f"the {self._name} part of a distributed array has no attribute {name!r}")
        return getattr(self.copy(), name)


def without_components(value: Any) -> Any:
    """With a copy in the place of each, also among arguments."""
    if type(value) is tuple:
        return tuple(map(without_components, value))
    if type(value) is dict:
        return {name: without_components(part) for name, part in value.items()}
    return value.copy() if isinstance(value, Component) else value


def is_a_mask(key: Any, array: Any) -> bool:
    """Whether the key is one that gives a `Selection`. A small NumPy mask for the first axis is an index."""
    if getattr(key, "dtype", None) != np.dtype(bool) or not key.shape:
        return False
    return bool(key.shape == array.shape[: array.ndim if isinstance(key, np.ndarray) else key.ndim])


class Selection(NDArrayOperatorsMixin):
    """A copy of the elements that a mask selects. They keep their places, among others that do not count."""

    def __init__(self, values: Any, mask: Any) -> None:
        self.values, self.mask = values, mask
        self.dtype, self.ndim = values.dtype, values.ndim - mask.ndim + 1

    shape = property(lambda self: (len(self), *self.values.shape[self.mask.ndim :]))
    size = property(lambda self: int(np.prod(self.shape)))

    def __len__(self) -> int:
        return int(self.mask.sum())

    def __repr__(self) -> str:
        return f"<selection from a distributed array of shape {self.values.shape}, {self.dtype}>"

    def __array__(self, *args: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("no rank holds a selection whole: use distributed.gather")

    def values_under(self, mask: Any) -> Any:
        is_alike = mask is self.mask or (
            is_a_mask(mask, self.values) and mask.shape == self.mask.shape and (mask == self.mask).all()
        )
        if not is_alike:
            raise TypeError("selections from distributed arrays need equal masks. Gather the arrays first.")
        return self.values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        (out,) = keywords.pop("out", (None,)) if ufunc.nout == 1 else (NotImplemented,)
        if method != "__call__" or keywords or not isinstance(out, Selection | None):
            return NotImplemented
        # NumPy finds the result's type, and raises where a type does not fit.
        empty = [np.empty(0, arg.dtype) if getattr(arg, "ndim", 0) else arg for arg in args]
        dtype = ufunc(*empty, out=None if out is None else np.empty(0, out.dtype)).dtype
        if out is None:
            out = Selection(np.zeros_like(self.values, dtype), self.mask)
        operands = tuple(
            (arg.values_under(self.mask), True) if isinstance(arg, Selection) else (arg, False)
            for arg in args
        )
        operations.call(_apply, ufunc, operands, out.values_under(self.mask), self.mask)
        return out

    def __array_function__(self, function: Any, kinds: Any, args: Any, keywords: dict[str, Any]) -> Any:
        is_reduction = function.__name__ in REDUCTIONS and len(args) == 1 and not keywords
        return operations.call(_reduce, function, self.values, self.mask) if is_reduction else NotImplemented

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in REDUCTIONS:
            raise AttributeError(f"a selection from a distributed array has no attribute {name!r}")
        return functools.partial(getattr(np, name), self)

    def store_in(self, array: Any, mask: Any) -> None:
        operations.call(_store_selected, array, mask, self.values_under(mask))


def _copy_of_part(array: Any, is_real: bool) -> Any:
    return (array.real if is_real else array.imag).copy()


def _store_part(array: Any, is_real: bool, key: Any, value: Any, is_selected: bool) -> None:
    (array.real if is_real else array.imag)[key] = value[key] if is_selected else value


def _apply(ufunc: np.ufunc, operands: tuple[tuple[Any, bool], ...], out: Any, mask: Any) -> None:
    out[mask] = ufunc(*[operand[mask] if is_selected else operand for operand, is_selected in operands])


def _reduce(function: Callable[[Any], Any], values: Any, mask: Any) -> Any:
    return function(values[mask])


def _store_selected(array: Any, mask: Any, values: Any) -> None:
    array[mask] = values[mask]
