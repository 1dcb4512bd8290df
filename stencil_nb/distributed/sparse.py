"""Sparse matrices that no rank holds whole. Each has a range of rows, with about as many entries as any."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.backends.mpi.algebra.sparse import rows_of_ranks
from stencil_nb.compile.backends.mpi.rank import transfers, world
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.compile.capture.library.sparse import by_rows
from stencil_nb.compile.capture.library.sparse.by_rows import Rows
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.distributed import making, operations
from stencil_nb.distributed.arrays import Array
from stencil_nb.distributed.failures import together

_Number = int | float | complex | np.number
_Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Rows, columns and values, in the coordinates of the whole matrix."""
_GENERATIONS_KEPT = 2
"""Otherwise the first `A` would keep all that a loop makes by `A = 0.9 * A`."""


class SparseMatrix(by_rows.ByRows):
    """It multiplies distributed arrays as SciPy's `csr_array` does NumPy's, and cannot be changed."""

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, entries: _Entries, shape: tuple[int, int]) -> None:
        """Use `sparse_matrix`."""
        import scipy.sparse

        Sharded.is_in_use = True
        self.shape, self.identity = shape, next(agreement.creation_numbers)
        self.shares, self._shares_of_columns = map(_balanced, entries[:2], shape)
        self._ranges = rows_of_ranks(
            Distribution.balanced(self.shares, making.ranks()), shape[0], making.ranks()
        )
        own, (rows, columns, values) = self._ranges[making.rank()], _sent(entries, self._ranges)
        summed = scipy.sparse.csr_array((values, (rows - own.start, columns)), shape=(len(own), shape[1]))
        self._held, self.dtype = Rows.of(summed), summed.dtype
        self.nnz = world.communicator().allreduce(summed.nnz)
        self._is_transposed = False
        """If so, `_held` and `_ranges` are still those of the matrix that it comes from."""
        self._generation = 0
        self._latest: dict[bool, tuple[str, SparseMatrix]] = {}
        """Its transpose and a multiple, so that `dt * A.T` in each of many calls finds its ghosts once."""

    def _entries(self) -> _Entries:
        """This rank's."""
        places = self._held.numbers + self._ranges[making.rank()].start, self._held.columns
        rows, columns = places[::-1] if self._is_transposed else places
        return rows, columns, self._held.values

    def _derived(self, name: str, attributes: Callable[[], dict[str, Any]]) -> SparseMatrix:
        latest_name, other = self._latest.get(name == "T", ("", self))
        if latest_name != name:
            other = object.__new__(SparseMatrix)
            vars(other).update(vars(self), prepared={}, _latest={}, **attributes())
            other.identity = zlib.crc32(f"{self.identity} {name}".encode())
            other._generation += 1
            if other._generation <= _GENERATIONS_KEPT:
                self._latest[name == "T"] = name, other
        return other

    def rows(self, wanted: list[range], rank: int) -> Rows:
        if wanted == self._ranges and not self._is_transposed:
            return self._held
        rows, columns, values = _sent(self._entries(), wanted)
        return Rows.of_entries(rows - wanted[rank].start, columns, values, len(wanted[rank]))

    def times(self, array: np.ndarray) -> Any:
        return making.gather(self @ array, None)

    def transposed(self) -> SparseMatrix:
        return self._derived(
            "T",
            lambda: {
                "shape": self.shape[::-1],
                "shares": self._shares_of_columns,
                "_shares_of_columns": self.shares,
                "_is_transposed": not self._is_transposed,
            },
        )

    def _with_values(self, name: str, change: Callable[[np.ndarray], np.ndarray]) -> SparseMatrix:
        def attributes() -> dict[str, Any]:
            values = change(self._held.values)
            return {"_held": self._held._replace(values=values), "dtype": values.dtype}

        return self._derived(name, attributes)

    def _scaled(self, factor: Any) -> Any:
        if not isinstance(factor, _Number):
            return NotImplemented
        return self._with_values(
            f"{type(factor)} {np.asarray(factor).item()!r}", lambda values: values * factor
        )

    __mul__ = __rmul__ = _scaled

    def __truediv__(self, divisor: Any) -> Any:
        """By the reciprocal, as in SciPy."""
        return self._scaled(1.0 / divisor) if isinstance(divisor, _Number) else NotImplemented

    def __neg__(self) -> Any:
        return self._with_values("-", operator.neg)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, SparseMatrix):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(f"matrices of the shapes {self.shape} and {other.shape} cannot be added")
        agreement.agree_on("a sum of sparse matrices", self.identity, other.identity)
        rows, columns, values = map(np.concatenate, zip(self._entries(), other._entries(), strict=True))
        return SparseMatrix((rows, columns, values), self.shape)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, SparseMatrix) else NotImplemented

    def __matmul__(self, other: Any) -> Any:
        import scipy.sparse

        if isinstance(other, SparseMatrix) or scipy.sparse.issparse(other):
            raise TypeError("a distributed sparse matrix cannot be multiplied by another: write A @ (B @ x)")
        array = other if isinstance(other, Array) else np.asarray(other)
        if array.ndim not in (1, 2) or array.shape[0] != self.shape[1]:
            raise ValueError(f"a matrix of the shape {self.shape} cannot multiply one of {array.shape}")
        if not isinstance(array, Array):
            array = making.full(array.shape, array)
        return operations.call(_product, self, array)

    def __rmatmul__(self, other: Any) -> Any:
        return (self.T @ np.transpose(other)).T

    def diagonal(self) -> Array:
        agreement.agree_on("the diagonal of a sparse matrix", self.identity)
        result, entries = making.zeros(min(self.shape), self.dtype), self._entries()
        rows, columns, values = (each[entries[0] == entries[1]] for each in entries)
        wanted = rows_of_ranks(result._distribution, len(result), making.ranks())
        rows, _, values = _sent((rows, columns, values), wanted)
        result._local[rows - wanted[making.rank()].start] = values
        return result

    @property
    def owned(self) -> tuple[slice, slice]:
        """Where this rank's part lies in the whole matrix: some rows, or of a transpose some columns."""
        own = self._ranges[making.rank()]
        part, whole = slice(own.start, own.stop), slice(0, self.shape[not self._is_transposed])
        return (whole, part) if self._is_transposed else (part, whole)

    @property
    def local(self) -> Any:
        """A copy of this rank's part, as one of SciPy's matrices."""
        part = self._held.matrix(self.shape[not self._is_transposed]).copy()
        return part.T if self._is_transposed else part

    def gathered(self, root: int | None) -> Any:
        agreement.agree_on("gather", self.identity, root)
        wanted = [range(self.shape[0] * (root in (None, rank))) for rank in range(making.ranks())]
        whole = self.rows(wanted, making.rank()).matrix(self.shape[1]).copy()
        return whole if root in (None, making.rank()) else None

    def __repr__(self) -> str:
        facts = f"shape {self.shape}, {self.nnz} entries, {self.dtype}, over {making.ranks()} ranks"
        return f"<distributed sparse matrix: {facts}>"

    def __array__(self, *args: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("no rank holds a distributed sparse matrix whole: use distributed.gather")

    def __reduce__(self) -> Any:
        raise TypeError("a distributed sparse matrix cannot be pickled: save each rank's .local part")

    def __copy__(self, memo: object = None) -> SparseMatrix:
        return self

    __deepcopy__ = __copy__


def sparse_matrix(entries: Any, shape: tuple[int, int]) -> SparseMatrix:
    """Each rank gives any entries of the whole matrix, or None. Those that share a place are added.

    `entries` is `(values, (rows, columns))`, or one of SciPy's matrices of the whole shape.
    """
    import scipy.sparse

    with together("sparse_matrix"):
        height, width = map(operator.index, shape)
        if min(height, width) < 1:
            raise ValueError(f"a distributed matrix has no empty axis, so not the shape {shape}")
        own = scipy.sparse.coo_array((height, width) if entries is None else entries, shape=(height, width))
    agreement.agree_on("sparse_matrix", height, width)
    types = [
        each for each in world.communicator().allgather(own.dtype if own.nnz else None) if each is not None
    ]
    values = own.data.astype(np.result_type(*types or [float]), copy=False)
    return SparseMatrix((own.row, own.col, values), (height, width))


def _product(matrix: SparseMatrix, array: Array) -> Any:
    return matrix @ array


def _balanced(rows: np.ndarray, height: int) -> tuple[int, ...]:
    """The shares of the matrix of which this rank has entries in these rows."""
    from mpi4py import MPI

    step, ranks = by_rows.rows_in_a_bin(height), making.ranks()
    counts = np.bincount(rows // step + 1, minlength=-(-height // step) + 1)
    world.communicator().Allreduce(MPI.IN_PLACE, counts)
    return by_rows.shares_of(counts.cumsum(), height, -(-by_rows.SHARES // ranks) * ranks)


def _sent(entries: _Entries, wanted: list[range]) -> _Entries:
    """The entries that all ranks have in this rank's rows: by sender, then by row, and then as they were."""
    communicator, order = world.communicator(), np.argsort(entries[0], kind="stable")
    in_order = entries[0][order]
    parts = [order[slice(*np.searchsorted(in_order, [rows.start, rows.stop]))] for rows in wanted]
    edges = np.cumsum([0, *communicator.alltoall(list(map(len, parts)))])

    def moved(array: np.ndarray) -> np.ndarray:
        arrived = np.empty(edges[-1], array.dtype)
        sends = [(peer, array[part]) for peer, part in enumerate(parts)]
        transfers.swap(communicator, sends, list(enumerate(np.split(arrived, edges[1:-1]))))
        return arrived

    rows, columns, values = entries
    return moved(rows.astype(np.int64)), moved(columns.astype(np.int64)), moved(values)
