"""A sparse matrix times an array, where each rank has the rows that give its block of the result.

A *ghost* is an element of the array that a rank's rows read and another rank owns. The ghosts are found once
for a matrix, and each product gets them by persistent requests. An *outer* row reads a ghost. The other
rows are multiplied while the messages travel:

    columns     0 1 2 3 4 5 6 7
    row 2           # # .                   this rank owns rows and elements 2:5
    row 3           # . #
    row 4         g     # # . g             outer, with the ghosts 1 and 7

Every row is summed whole on one rank, so the result has SciPy's bits.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import transfers
from stencil_nb.compile.backends.numba.run import sticky_flags
from stencil_nb.compile.capture.library.sparse.by_rows import ByRows, Rows
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG, Operand

_OUTER_SHARE = 4
"""Where the outer rows have over one in so many entries, all rows count as outer."""


def rows_of_ranks(distribution: Distribution, height: int, ranks: int) -> list[range]:
    return [distribution.box((height,), rank)[0] for rank in range(ranks)]


@dataclass
class Received:
    """Stands for a notebook's matrix, on a rank that has been sent its rows."""

    parts: dict[range, Rows] = field(default_factory=dict)
    prepared: dict[Hashable, Any] = field(default_factory=dict)

    def rows(self, wanted: list[range], rank: int) -> Rows:
        return self.parts[wanted[rank]]


def prepared_product(
    matrix: ByRows | Received, result: Operand, array: Operand, communicator: Any
) -> "GhostedProduct":
    key = result.distribution, result.dtype, array.distribution, array.dtype, array.shape
    if communicator.allreduce(key not in matrix.prepared):
        wanted = rows_of_ranks(result.distribution, result.shape[0], communicator.size)
        rows = matrix.rows(wanted, communicator.rank)
        rows = rows._replace(values=rows.values.astype(result.dtype, copy=False))
        matrix.prepared[key] = GhostedProduct(rows, array, communicator)
    product: GhostedProduct = matrix.prepared[key]
    return product


class GhostedProduct:
    def __init__(self, rows: Rows, array: Operand, communicator: Any) -> None:
        own = array.distribution.box(array.shape, communicator.rank)[0]
        places = np.flatnonzero((rows.columns < own.start) | (rows.columns >= own.stop))
        outer_rows = np.unique(np.searchsorted(rows.pointers, places, "right") - 1)
        self._inner: Any = None
        self._outer_rows: Any = slice(None)
        if _OUTER_SHARE * np.diff(rows.pointers)[outer_rows].sum() < len(rows.values):
            # It has the outer rows too, which spares a copy of the values. Their sums are overwritten.
            self._inner = rows._replace(columns=rows.columns.clip(own[0], own[-1]) - own[0]).matrix(len(own))
            self._outer_rows, rows = outer_rows, Rows.of(rows.matrix(array.shape[0])[outer_rows])
        read, columns = np.unique(rows.columns, return_inverse=True)
        self._outer = rows._replace(columns=columns).matrix(len(read))
        self._elements = np.zeros((len(read), *array.shape[1:]), array.dtype)
        """All that the outer rows read, in the order of the whole array."""
        self._connect(read, array, communicator)

    def _connect(self, read: np.ndarray, array: Operand, communicator: Any) -> None:
        """Tell each owner which of its elements to send."""
        whole, asked = boxes.whole(array.shape), [read[:0]] * communicator.size
        landings = {}
        for peer, (side, *_) in array.distribution.owners(array.shape, whole, communicator.rank):
            part = slice(*np.searchsorted(read, [side.start, side.stop]))
            asked[peer], landings[peer] = read[part] - side.start, self._elements[part]
        self._packings: list[tuple[np.ndarray, np.ndarray]] = []
        self._requests = transfers.persistent(self)
        for peer, indices in enumerate(communicator.alltoall(asked)):
            if peer == communicator.rank:
                self._own = indices.astype(np.intp), landings.get(peer, self._elements[:0])
                continue
            if len(asked[peer]):
                self._requests.append(
                    communicator.Recv_init(transfers.as_bytes(landings[peer]), peer, INITIAL_TAG)
                )
            if len(indices):
                message = np.zeros((len(indices), *array.shape[1:]), array.dtype)
                self._packings.append((indices.astype(np.intp), message))
                self._requests.append(communicator.Send_init(transfers.as_bytes(message), peer, INITIAL_TAG))

    def __call__(self, result: np.ndarray, array: np.ndarray) -> None:
        flags = sticky_flags.read()
        for indices, message in self._packings:
            _take(array, indices, message)
        for request in self._requests:
            request.Start()
        _take(array, *self._own)
        if self._inner is not None:
            result[...] = self._inner @ array
        transfers.wait(self._requests)
        if self._outer.shape[0]:
            result[self._outer_rows] = self._outer @ self._elements
        sticky_flags.set_underflow(flags)  # SciPy's own products report none.


def _take(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    np.take(array, indices, axis=0, out=out, mode="clip")  # The default mode would write through a copy.
