"""Make distributed arrays, and move whole ones to and from a single rank."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import transfers, world
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.compile.capture.library.builtins_and_math import declare_pure
from stencil_nb.compile.capture.library.sparse.by_rows import ByRows
from stencil_nb.compile.capture.state.values import supported
from stencil_nb.compile.distribute.partition import default_distribution
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.distributed.arrays import Array, from_local
from stencil_nb.distributed.failures import together
from stencil_nb.distributed.stand_ins import Selection, without_components

_RANK, _RANKS = world.communicator().rank, world.communicator().size
"""Asked once, so that they are still known after `MPI.Finalize()`."""


@declare_pure
def rank() -> int:
    """The number of this rank, from 0."""
    return _RANK


@declare_pure
def ranks() -> int:
    """How many ranks there are."""
    return _RANKS


def zeros(shape: int | Iterable[int], dtype: DTypeLike = float) -> Array:
    """It is cut into slabs along its first axis, unless that is short and only counts components."""
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    if not lengths or min(lengths) < 1:
        raise ValueError(
            f"a distributed array has at least one axis, and no empty one, not the shape {lengths}"
        )
    buffer = ir.dense_buffer("array", np.dtype(dtype), lengths)
    try:
        supported(buffer.dtype)
    except Decline as decline:
        raise TypeError(f"a distributed array cannot have this type: {decline.reason}") from None
    local = LocalArray.of_zeros(lengths, buffer.dtype, default_distribution(buffer, ranks()), rank())
    return from_local(local, buffer, next(agreement.creation_numbers))


def full(shape: int | Iterable[int], value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    array = zeros(shape, np.asarray(value).dtype if dtype is None else dtype)
    array._local[...] = np.broadcast_to(np.full(np.shape(value), value, array.dtype), array.shape)[
        array._owned
    ]
    return array


def from_function(
    function: Callable[..., ArrayLike], shape: int | Iterable[int], dtype: DTypeLike = float
) -> Array:
    """`function` gets this rank's global indices: an integer array for each axis, shaped to broadcast."""
    array = zeros(shape, dtype)
    with together("from_function"):
        if array._local.size:
            array._local[...] = function(
                *np.ix_(*(np.arange(part.start, part.stop) for part in array._owned))
            )
    return array


def scatter(array: ArrayLike | None, root: int = 0) -> Array:
    """From the array on rank `root`. What the other ranks give is ignored."""
    communicator, whole = world.communicator(), np.empty(0)
    with together("scatter"):
        if rank() == _checked(root):
            if array is None:
                raise TypeError(f"rank {root} has to give the array to scatter, and gave None")
            whole = np.asarray(array)
    result = zeros(*communicator.bcast((whole.shape, whole.dtype.newbyteorder("=")), root))
    sends = _blocks(result, np.asarray(whole, result.dtype)) if rank() == root else []
    transfers.swap(communicator, sends, [(root, result._local)])
    return result


def gather(array: Any, root: int | None = 0) -> Any:
    """A NumPy or SciPy copy on rank `root`, and None elsewhere. With no root, every rank gets it.

    A view is gathered without the rest of its array, unless it has been reshaped.
    """
    is_wanted = root is None or rank() == _checked(root)
    if isinstance(array, ByRows):
        return array.gathered(root)
    if isinstance(array, Selection):
        values, mask = gather(array.values, root), gather(array.mask, root)
        return None if values is None else values[mask]
    if isinstance(array, Array) and array._is_reshaped:
        whole = gather(array._base, root)
        return None if whole is None else array._taken_from(whole)
    array = as_whole(array)
    if not isinstance(array, Array):
        return np.array(array) if is_wanted else None
    number, local = array.__sharding__().creation_number, array._local
    agreement.agree_on("gather", number, array.shape, array.dtype, root if root is None else int(root))
    whole = np.empty(array.shape, array.dtype) if is_wanted else None
    sends = [(peer, local) for peer in (range(ranks()) if root is None else [root])]
    transfers.swap(world.communicator(), sends, [] if whole is None else _blocks(array, whole))
    return whole


def as_whole(array: Any) -> Any:
    """Copy a view to an array of its own. A copy that has no axis to split is a NumPy array."""
    is_view = isinstance(array, Array) and array.__sharding__().view != array.__sharding__().whole
    return array.copy() if is_view else without_components(array)


def _checked(root: int) -> int:
    if root not in range(ranks()):
        raise ValueError(f"root must be a rank from 0 to {ranks() - 1}, not {root!r}")
    return root


def _blocks(array: Array, whole: np.ndarray) -> transfers.Parts:
    """Each rank's block, as a view of a NumPy array of the same shape."""
    distribution = array._distribution
    return [(each, whole[boxes.key(distribution.box(whole.shape, each))]) for each in range(ranks())]
