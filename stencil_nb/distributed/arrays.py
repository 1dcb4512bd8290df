"""A global array, or a view of one."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.compile.capture.state.aliasing import Descriptor, Sharded, Sharding, window_on_whole
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.distributed import operations
from stencil_nb.distributed.stand_ins import REDUCTIONS, Component, Selection, is_a_mask, without_components

_ADDRESSES = itertools.count(1 << 64, 1 << 64)
"""Where whole arrays are said to lie: past all real memory."""
_VIEWS = {np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.flip, np.flipud, np.fliplr}
_FACTS = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_AS_ATTRIBUTES: dict[Any, Callable[..., Any]] = {
    np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
    np.ravel: lambda a, order="C": a.ravel(order),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
}
_METHODS = (*REDUCTIONS, "clip", "dot", "swapaxes", "squeeze")


class Array(Sharded, NDArrayOperatorsMixin):
    """An array that all ranks slice and compute with together, as they would with a NumPy array."""

    _sharding: Sharding
    _buffer: ir.Buffer
    _shape_only: np.ndarray
    """A stand-in on which NumPy works out views. It has one element of memory, and must never be read."""
    _origin: int
    """The address of the whole array's stand-in."""

    def __init__(self) -> None:
        raise TypeError("make a distributed array with zeros, full, from_function, scatter or load")

    def __sharding__(self) -> Sharding:
        return self._sharding

    def _view(self, shape_only: np.ndarray) -> Any:
        if not shape_only.size:
            return np.empty(shape_only.shape, self.dtype)
        address = self._sharding.whole.address + shape_only.ctypes.data - self._origin
        part = Descriptor(address, shape_only.shape, shape_only.strides, self.dtype)
        view = Array.__new__(Array)
        vars(view).update(vars(self), _shape_only=shape_only, _sharding=self._sharding._replace(view=part))
        return view

    @property
    def _base(self) -> Array:
        sharding = self._sharding
        return from_local(sharding.local, self._buffer, sharding.creation_number)

    @property
    def _distribution(self) -> Distribution:
        """That of the whole array. A launch may change it."""
        return self._sharding.local.distribution.transposed(
            np.argsort(ir.memory_order(self._buffer)).tolist()
        )

    @property
    def _offset(self) -> int:
        """The bytes from the start of the whole array to the start of this view."""
        return self._sharding.view.address - self._sharding.whole.address

    @property
    def _is_reshaped(self) -> bool:
        try:
            window_on_whole(self._sharding)
        except Decline:
            return True
        return False

    def _taken_from(self, base: np.ndarray) -> np.ndarray:
        """A copy of this view, from a NumPy copy of its whole array."""
        memory = np.ascontiguousarray(base.transpose(ir.memory_order(self._buffer)))
        return np.ndarray(self.shape, self.dtype, memory, self._offset, self.strides).copy()

    shape = property(lambda self: self._shape_only.shape)
    strides = property(lambda self: self._shape_only.strides)
    dtype = property(lambda self: self._shape_only.dtype)
    ndim = property(lambda self: self._shape_only.ndim)
    size = property(lambda self: self._shape_only.size)
    itemsize = property(lambda self: self._shape_only.itemsize)
    nbytes = property(lambda self: self._shape_only.nbytes)
    flags = property(lambda self: self._shape_only.flags)
    T = property(np.transpose)

    @property
    def real(self) -> Any:
        return Component(self, "real") if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return Component(self, "imag") if self.dtype.kind == "c" else np.zeros_like(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    @property
    def _owned(self) -> tuple[slice, ...]:
        return boxes.key(self._distribution.box(self.shape, world.communicator().rank))[:-1]

    @property
    def _local(self) -> np.ndarray:
        """Unlike `local`, it leaves the array free to move, and so is good only until the next launch."""
        return self._sharding.local.values.transpose(np.argsort(ir.memory_order(self._buffer)))

    @property
    def owned(self) -> tuple[slice, ...]:
        """Where this rank's part lies in the whole array."""
        if self._sharding.view != self._sharding.whole:
            raise ValueError("a view has no part of its own: ask the whole array, or a copy of the view")
        return self._owned

    @property
    def local(self) -> np.ndarray:
        """This rank's part, as a NumPy view."""
        assert self.owned
        return self._sharding.local.lend().transpose(np.argsort(ir.memory_order(self._buffer)))

    def __len__(self) -> int:
        return len(self._shape_only)

    def __repr__(self) -> str:
        ranks = world.communicator().size
        return f"<distributed array: shape {self.shape}, {self.dtype}, over {ranks} ranks>"

    def __bool__(self) -> bool:
        return bool(np.empty(min(self.size, 2)) if self.size != 1 else self[(0,) * self.ndim])

    def __array__(self, *args: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("no rank holds a distributed array whole: use distributed.gather, or its .local part")

    def __reduce__(self) -> Any:
        raise TypeError("a distributed array cannot be pickled: use distributed.save")

    def __copy__(self, memo: object = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if len(parts) == 1 and is_a_mask(parts[0], self):
            return Selection(self.copy(), parts[0].copy())
        kinds = int | np.integer | slice | types.EllipsisType | None
        if not all(isinstance(part, kinds) and type(part) is not bool for part in parts):
            return operations.load(self, key)
        has_ellipsis = any(part is Ellipsis for part in parts)
        view = self._view(self._shape_only[parts if has_ellipsis else (*parts, ...)])
        return view if view.ndim or has_ellipsis else view._element()

    def _element(self) -> np.generic:
        """The value of a view without axes. Its owner broadcasts it."""
        communicator, local, offset = (
            world.communicator(),
            self._sharding.local,
            self._offset // self.itemsize,
        )
        agreement.agree_on("the reading of an element", self._sharding.creation_number, offset)
        box = tuple(range(k, k + 1) for k in np.unravel_index(offset, local.shape))
        ((owner, _),) = local.distribution.owners(local.shape, box, 0)
        value = local.view(box).flat[0] if communicator.rank == owner else None
        return communicator.bcast(value, owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Selection):
            value.store_in(self, key)
        else:
            operations.store(self, key, without_components(value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if any(isinstance(each, Component) for each in (*args, *keywords.get("out", ()))):
            return NotImplemented
        if "out" in keywords and len(keywords["out"]) == 1:
            keywords["out"] = keywords["out"][0]
        return operations.call(ufunc if method == "__call__" else getattr(ufunc, method), *args, **keywords)

    def __array_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if Component in kinds:
            return NotImplemented
        if function in _FACTS:
            return function(*(getattr(arg, "_shape_only", arg) for arg in args), **keywords)
        if function in _VIEWS and args:
            return self._view(function(self._shape_only, *args[1:], **keywords))
        if function in _AS_ATTRIBUTES:
            return _AS_ATTRIBUTES[function](*args, **keywords)
        return operations.call(function, *args, **keywords)

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        """Always a view. Compiled code accepts the view if it keeps the whole array's axes apart."""
        try:
            return self._view(self._shape_only.reshape(*shape, order=order, copy=False))
        except ValueError:
            np.broadcast_to(False, self.size).reshape(*shape, order=order)  # A wrong shape has NumPy's error.
        raise TypeError("a distributed array can be reshaped only as a view. Gather it first.")

    def ravel(self, order: Any = "C") -> Any:
        is_in_order = self.flags.f_contiguous if order == "F" else self.flags.c_contiguous
        if not is_in_order and order != "C":
            raise TypeError(f"a distributed array cannot be flattened in order {order!r}. Gather it first.")
        return (self if is_in_order else self.copy()).reshape(-1, order="F" if order == "F" else "C")

    def transpose(self, *axes: Any) -> Any:
        return self._view(self._shape_only.transpose(*axes))

    def copy(self) -> Any:
        return operations.call(_copy, self)

    def astype(self, dtype: Any) -> Any:
        return operations.call(_astype, self, np.dtype(dtype))

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _METHODS:
            raise AttributeError(f"a distributed array has no attribute {name!r}")
        return functools.partial(getattr(np, name), self)


def from_local(local: LocalArray, buffer: ir.Buffer, creation_number: int) -> Array:
    """The whole array of which this rank has `local`."""
    Sharded.is_in_use = True
    array, strides = Array.__new__(Array), tuple(stride * buffer.dtype.itemsize for stride in buffer.strides)
    whole = Descriptor(next(_ADDRESSES), buffer.shape, strides, buffer.dtype)
    array._sharding, array._buffer = Sharding(whole, whole, creation_number, local, from_local), buffer
    array._shape_only = np.lib.stride_tricks.as_strided(np.zeros(1, buffer.dtype), buffer.shape, strides)
    array._origin = array._shape_only.ctypes.data
    return array


def _copy(array: Any) -> Any:
    return array.copy()


def _astype(array: Any, dtype: np.dtype) -> Any:
    return array.astype(dtype)
