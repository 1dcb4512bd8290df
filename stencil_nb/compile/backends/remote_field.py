"""A field that lies in other processes, from which a live frame fetches only the points that it draws.

Slices, transposes, rolls and elementwise functions of one are remote fields too. Each knows which points of
its operands its own points need. Anything else raises TypeError, and the caller then gathers the arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin

from stencil_nb.compile.ir.nodes import Shape

Picks = Sequence[np.ndarray]
"""Indices for each axis. They stand for all their combinations, as with `np.ix_`."""
_MOST_POINTS = 1 << 18


@dataclass(eq=False)
class RemoteField(NDArrayOperatorsMixin):
    shape: Shape
    dtype: np.dtype
    at: Callable[[Picks], np.ndarray]
    extremes: Callable[[int], np.ndarray] | None = None
    """Of a stored line: the least and the greatest of each bucket of so many elements, as rows."""

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self._shape_only.size)
    real = property(lambda self: _elementwise(np.real, self))
    imag = property(lambda self: _elementwise(np.imag, self))
    T = property(lambda self: self.transpose(range(self.ndim)[::-1]))

    @property
    def _shape_only(self) -> np.ndarray:
        return np.broadcast_to(False, self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.get())

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("a remote field has to be gathered for this")

    def get(self) -> np.ndarray:
        if self.size > _MOST_POINTS:
            raise TypeError("so many points have to be gathered")
        return self.at([np.arange(length) for length in self.shape])

    def transpose(self, axes: Sequence[int]) -> RemoteField:
        if list(axes) == list(range(self.ndim)):
            return self
        shape, back = self._shape_only.transpose(axes).shape, np.argsort([k % self.ndim for k in axes])
        return RemoteField(shape, self.dtype, lambda picks: self.at([picks[k] for k in back]).transpose(axes))

    def __getitem__(self, key: Any) -> Any:
        parts = list(key) if type(key) is tuple else [key]
        if not all(type(part) in (int, slice) or part is None or part is ... for part in parts):
            raise TypeError("a remote field takes only integers and slices")
        shape = self._shape_only[key].shape
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - sum(p not in (None, ...) for p in parts))
        if all(part == slice(None) for part in parts):
            return self

        def at(picks: Picks) -> np.ndarray:
            wanted, own = iter(picks), list[np.ndarray]()
            for part in parts:
                if part is None:
                    next(wanted)
                elif isinstance(kept := range(self.shape[len(own)])[part], range):
                    own.append(kept.start + kept.step * next(wanted))
                else:
                    own.append(np.array([kept]))
            values = self.at(own)[*(0 if type(part) is int else part and slice(None) for part in parts), ...]
            return np.broadcast_to(values, tuple(map(len, picks)))

        return RemoteField(shape, self.dtype, at) if shape else at([])[()]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        is_elementwise = method == "__call__" and ufunc.nout == 1 and not (keywords or ufunc.signature)
        return _elementwise(ufunc, *operands) if is_elementwise else NotImplemented

    def __array_function__(
        self, function: Any, kinds: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if function is np.roll:
            return _rolled(*arguments, **keywords)
        if function in (np.real, np.imag, np.angle, np.clip) or (function, len(arguments)) == (np.where, 3):
            return NotImplemented if keywords else _elementwise(function, *arguments)
        return NotImplemented


def _rolled(a: RemoteField, shift: int, axis: int) -> RemoteField:
    axis, shift = normalize_axis_index(axis, a.ndim), int(shift)

    def at(picks: Picks) -> np.ndarray:
        return a.at([*picks[:axis], (picks[axis] - shift) % a.shape[axis], *picks[axis + 1 :]])

    return RemoteField(a.shape, a.dtype, at)


def _elementwise(function: Callable[..., Any], *operands: Any) -> RemoteField:
    if not all(type(x) in (RemoteField, np.ndarray) or np.isscalar(x) or x is None for x in operands):
        raise TypeError("a remote field combines only with arrays and numbers")
    shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
    dtype = function(*(np.empty(0, x.dtype) if getattr(x, "ndim", 0) else x for x in operands)).dtype

    def at(picks: Picks) -> np.ndarray:
        return function(*map(functools.partial(_broadcast_at, picks), operands))

    return RemoteField(shape, dtype, at)


def _broadcast_at(picks: Picks, operand: Any) -> Any:
    if not getattr(operand, "ndim", 0):
        return operand
    own = [pick * (length > 1) for pick, length in zip(picks[-operand.ndim :], operand.shape, strict=True)]
    return operand.at(own) if isinstance(operand, RemoteField) else operand[np.ix_(*own)]
