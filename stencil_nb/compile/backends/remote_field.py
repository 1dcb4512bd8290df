"""A field that lies in other processes, from which a live frame fetches only the points that it draws.

Slices, transposes, rolls and elementwise functions of one are remote fields too. Each knows which points of
its operands its own points need, as a *formula* that can be pickled. A reduction sends that formula to where
the points lie. Anything else raises TypeError, and the caller then gathers the arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from stencil_nb.compile.ir.nodes import Shape

Picks = Sequence[np.ndarray]
"""Indices for each axis. They stand for all their combinations, as with `np.ix_`."""
_MOST_POINTS = 1 << 18
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "any": np.logical_or,
    "all": np.logical_and,
}
_UFUNCS |= {"max": np.maximum, "amax": np.maximum, "min": np.minimum, "amin": np.minimum}
_REDUCTIONS = *_UFUNCS, "mean", "var", "std"


class Reduction(NamedTuple):
    """Its results keep the reduced axes, with a length of 1."""

    ufunc: np.ufunc
    axes: tuple[int, ...]
    dtype: np.dtype

    def of(self, values: np.ndarray) -> Any:
        return self.ufunc.reduce(values, self.axes, self.dtype, keepdims=True)

    def shape_from(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))

    def combined(self, shape: Shape, parts: Iterable[tuple[Picks, np.ndarray | None]]) -> np.ndarray:
        """From the results for some boxes that make up an array of this shape, each after its indices."""
        total, is_begun = (np.zeros(self.shape_from(shape), dtype) for dtype in (self.dtype, bool))
        for places, part in parts:
            if part is not None:
                key = np.ix_(*([0] if axis in self.axes else each for axis, each in enumerate(places)))
                total[key], is_begun[key] = np.where(is_begun[key], self.ufunc(total[key], part), part), True
        return total


@dataclass(eq=False)
class RemoteField(NDArrayOperatorsMixin):
    shape: Shape
    dtype: np.dtype
    at: Callable[[Picks], np.ndarray]
    reduce: Callable[[RemoteField, Reduction, Picks], np.ndarray]
    """The reduction of any field's picks, computed where they lie."""
    cuts: tuple[Any, ...]
    """For each axis: about how the processes divide it, or None. Only speed depends on that."""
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

    def _derived(self, shape: Shape, at: Callable[[Picks], np.ndarray], cuts: Iterable[Any]) -> RemoteField:
        return RemoteField(shape, self.dtype, at, self.reduce, tuple(cuts))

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
        shape, order = self._shape_only.transpose(axes).shape, [k % self.ndim for k in axes]
        return self._derived(shape, partial(_transposed_at, self.at, order), [self.cuts[k] for k in order])

    def __getitem__(self, key: Any) -> Any:
        parts = list(key) if type(key) is tuple else [key]
        if not all(type(part) in (int, slice) or part is None or part is ... for part in parts):
            raise TypeError("a remote field takes only integers and slices")
        shape = self._shape_only[key].shape
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - sum(p not in (None, ...) for p in parts))
        if all(part == slice(None) for part in parts):
            return self
        at, own = partial(_sliced_at, self.at, self.shape, parts), iter(self.cuts)
        cuts = [None if part is None else next(own) for part in parts]
        kept = (cut for cut, part in zip(cuts, parts, strict=True) if type(part) is not int)
        return self._derived(shape, at, kept) if shape else at([])[()]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _REDUCTIONS:
            raise AttributeError(name)
        return partial(_reduced, name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        is_elementwise = method == "__call__" and ufunc.nout == 1 and not (keywords or ufunc.signature)
        return _elementwise(ufunc, *operands) if is_elementwise else NotImplemented

    def __array_function__(
        self, function: Any, kinds: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if function is np.roll:
            return _rolled(*arguments, **keywords)
        if function.__name__ in _REDUCTIONS and function is getattr(np, function.__name__):
            return _reduced(function.__name__, *arguments, **keywords)
        if function in (np.real, np.imag, np.angle, np.clip) or (function, len(arguments)) == (np.where, 3):
            return NotImplemented if keywords else _elementwise(function, *arguments)
        return NotImplemented


def _transposed_at(at: Callable[[Picks], np.ndarray], order: list[int], picks: Picks) -> np.ndarray:
    return at([picks[k] for k in np.argsort(order)]).transpose(order)


def _sliced_at(at: Callable[[Picks], np.ndarray], shape: Shape, parts: list[Any], picks: Picks) -> np.ndarray:
    wanted, own = iter(picks), list[np.ndarray]()
    for part in parts:
        if part is None:
            next(wanted)
        elif isinstance(kept := range(shape[len(own)])[part], range):
            own.append(kept.start + kept.step * next(wanted))
        else:
            own.append(np.array([kept]))
    values = at(own)[*(0 if type(part) is int else part and slice(None) for part in parts), ...]
    return np.broadcast_to(values, tuple(map(len, picks)))


def _rolled(a: RemoteField, shift: int, axis: int) -> RemoteField:
    axis = normalize_axis_index(axis, a.ndim)
    return a._derived(a.shape, partial(_rolled_at, a.at, int(shift), axis, a.shape[axis]), a.cuts)


def _rolled_at(
    at: Callable[[Picks], np.ndarray], shift: int, axis: int, length: int, picks: Picks
) -> np.ndarray:
    return at([*picks[:axis], (picks[axis] - shift) % length, *picks[axis + 1 :]])


def _reduced(name: str, a: RemoteField, axis: Any = None, *, keepdims: bool = False) -> Any:
    """A small result is computed at once, as NumPy's array. Of a large one, only what is drawn."""
    if not a.size:
        raise TypeError("an empty field is left to NumPy")
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    if name in ("var", "std"):
        variance = (abs(a - a.mean(axes, keepdims=True)) ** 2).mean(axes, keepdims=keepdims)
        return variance if name == "var" else np.sqrt(variance)
    reduction = Reduction(_UFUNCS.get(name, np.add), axes, getattr(np, name)(np.ones(1, a.dtype)).dtype)
    shape = reduction.shape_from(a.shape)

    def at(picks: Picks) -> np.ndarray:
        whole = [np.arange(a.shape[k]) if k in axes else each for k, each in enumerate(picks)]
        return np.broadcast_to(a.reduce(a, reduction, whole), tuple(map(len, picks)))

    field = RemoteField(shape, reduction.dtype, at, a.reduce, (None,) * a.ndim)
    total = field.get() if field.size <= _MOST_POINTS else field
    total = total[tuple(0 if k in axes and not keepdims else slice(None) for k in range(a.ndim))]
    return total / (a.size // field.size) if name == "mean" else total


def _elementwise(function: Callable[..., Any], *operands: Any) -> RemoteField:
    if not all(type(x) in (RemoteField, np.ndarray) or np.isscalar(x) or x is None for x in operands):
        raise TypeError("a remote field combines only with arrays and numbers")
    shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
    dtype = function(*(np.empty(0, x.dtype) if getattr(x, "ndim", 0) else x for x in operands)).dtype
    lead = max((x for x in operands if type(x) is RemoteField), key=lambda field: field.size)
    formulas = [(x.at if type(x) is RemoteField else x, getattr(x, "shape", ())) for x in operands]
    cuts = (None,) * (len(shape) - lead.ndim) + lead.cuts
    return RemoteField(shape, dtype, partial(_elementwise_at, function, formulas), lead.reduce, cuts)


def _elementwise_at(function: Callable[..., Any], operands: list[tuple[Any, Shape]], picks: Picks) -> Any:
    return function(*(_broadcast_at(operand, shape, picks) for operand, shape in operands))


def _broadcast_at(operand: Any, shape: Shape, picks: Picks) -> Any:
    own = [pick * (length > 1) for pick, length in zip(picks[len(picks) - len(shape) :], shape, strict=True)]
    return operand(own) if callable(operand) else operand[np.ix_(*own)] if shape else operand
