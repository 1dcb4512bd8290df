"""Sparse matrices for MPI ranks. Each rank holds a range of rows, with about as many entries as the others.

A product with one is a collective call: see `backends/mpi/algebra/sparse.py`.
"""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

SHARES = 720
"""The parts of equal work that describe a matrix. Most small numbers of ranks divide it."""
_MOST_BINS = 1 << 18


class Rows(NamedTuple):
    """The CSR format, with each row's entries in the order in which SciPy adds them."""

    pointers: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(matrix: Any) -> Rows:
        """Of one of SciPy's matrices, with which it may share memory."""
        if matrix.format == "coo":  # Its own conversion would add up the entries that share a place.
            return Rows.of_entries(matrix.row, matrix.col, matrix.data, matrix.shape[0])
        if matrix.format == "dia":  # Its own would drop zeros, and sort the diagonals.
            columns = np.arange(min(matrix.shape[1], matrix.data.shape[1]))
            rows = columns - matrix.offsets[:, None]
            places = np.nonzero((rows >= 0) & (rows < matrix.shape[0]))
            return Rows.of_entries(rows[places], places[1], matrix.data[places], matrix.shape[0])
        rows = matrix.tocsr()
        return Rows(rows.indptr, rows.indices[: rows.nnz], rows.data[: rows.nnz])

    @staticmethod
    def of_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, height: int) -> Rows:
        order = np.argsort(rows, kind="stable")
        return Rows(np.bincount(rows + 1, minlength=height + 1).cumsum(), columns[order], values[order])

    @property
    def numbers(self) -> np.ndarray:
        """The row of each entry."""
        return np.arange(len(self.pointers) - 1).repeat(np.diff(self.pointers))

    def part(self, rows: range) -> Rows:
        pointers = self.pointers[rows.start : rows.stop + 1]
        entries = slice(pointers[0], pointers[-1])
        return Rows(pointers - pointers[0], self.columns[entries], self.values[entries])

    def matrix(self, width: int) -> Any:
        """SciPy's, on the same values. It multiplies faster with the narrower indices."""
        import scipy.sparse

        kind = np.int32 if max(width, len(self.values)) < 2**31 else np.int64
        indices = (each.astype(kind, copy=False) for each in (self.columns, self.pointers))
        return scipy.sparse.csr_array((self.values, *indices), shape=(len(self.pointers) - 1, width))


def rows_in_a_bin(height: int) -> int:
    return -(-height // _MOST_BINS)


def shares_of(totals: np.ndarray, height: int, parts: int = SHARES) -> tuple[int, ...]:
    """`totals` has the number of entries before each bin of rows, and then that of all."""
    before = np.linspace(0, totals[-1], parts + 1)[1:-1]
    bins = np.searchsorted((totals[1:] + totals[:-1]) / 2, before)
    return 0, *np.minimum(bins * rows_in_a_bin(height), height).tolist(), height


class ByRows:
    """A matrix that never changes. Capture knows its methods by their names, as it does SciPy's."""

    shape: tuple[int, int]
    dtype: np.dtype
    nnz: int
    shares: tuple[int, ...]
    """As in `SparseProduct`."""
    identity: Hashable
    """Equal on all ranks that have the same matrix."""

    @functools.cached_property
    def prepared(self) -> dict[Hashable, Any]:
        """What the back end has made for products with it."""
        return {}

    def rows(self, wanted: list[range], rank: int) -> Rows:
        """`wanted` has the rows that each rank is to get. All ranks have to call."""
        raise NotImplementedError

    def times(self, array: np.ndarray) -> Any:
        """The whole product, for a program that does not run on ranks after all."""
        raise NotImplementedError

    def gathered(self, root: int | None) -> Any:
        """As `distributed.gather` gives it."""
        raise NotImplementedError

    def transposed(self) -> ByRows:
        """It sends no message, so the guards may call it."""
        raise NotImplementedError

    def transpose(self) -> Any:
        return self.transposed()

    @property
    def T(self) -> Any:
        return self.transposed()

    def dot(self, other: Any) -> Any:
        return operator.matmul(self, other)


class Snapshot(ByRows):
    """A copy of one of SciPy's matrices."""

    def __init__(self, matrix: Any) -> None:
        self.whole = Rows(*map(np.copy, Rows.of(matrix)))
        self.shape, self.dtype, self.nnz = matrix.shape, matrix.dtype, len(self.whole.values)
        totals = np.append(self.whole.pointers[: -1 : rows_in_a_bin(self.shape[0])], self.nnz)
        self.shares = shares_of(totals, self.shape[0])
        self.identity = tuple(zlib.crc32(each.data) for each in self.whole)

    def rows(self, wanted: list[range], rank: int) -> Rows:
        return self.whole.part(wanted[rank])

    def times(self, array: np.ndarray) -> Any:
        return self.whole.matrix(self.shape[1]) @ array
