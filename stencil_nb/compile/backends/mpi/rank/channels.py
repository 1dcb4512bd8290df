"""An exchange as persistent requests, and the orders by which machine code packs, starts and awaits them.

Only pointers cross into MPI, so this does not depend on any one library's handles.
"""

import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.support import table_layout
from stencil_nb.compile.backends.numba.support.table_layout import Order
from stencil_nb.compile.distribute.localise import Contribution, Parcel, Route
from stencil_nb.compile.ir import nodes as ir

Orders = list[tuple[int, ...]]


@functools.cache
def _entry(name: str) -> int:
    """The address of a function in the library that mpi4py has loaded."""
    path = MPI.__file__
    if sys.platform == "win32":
        path = "msmpi.dll" if MPI.get_vendor()[0] == "Microsoft MPI" else "impi.dll"
    return ctypes.cast(getattr(ctypes.CDLL(path), name), ctypes.c_void_p).value or 0


def _free(requests: list[Any], owner: int) -> None:
    for request in requests if os.getpid() == owner and not MPI.Is_finalized() else ():
        request.Free()


def plane_bytes(buffer: ir.Buffer) -> int:
    """A rank's own buffers have their planes outermost."""
    return max(buffer.strides, default=1) * buffer.dtype.itemsize


class Channel:
    def __init__(
        self,
        communicator: Any,
        statement: ir.Communicate,
        message: Route | Contribution,
        spares: Mapping[ir.Buffer, ir.Buffer],
    ) -> None:
        self._communicator, self._buffers, self._tag = communicator, statement.buffers, message.tag
        self._requests: list[Any] = []
        self._kept: list[np.ndarray] = []
        weakref.finalize(self, _free, self._requests, os.getpid())
        early, late = (
            self._halos(message, spares) if isinstance(message, Route) else (self._merge(message), [])
        )
        head = [jit.compile_routine("communicate")[0].address, _entry("MPI_Start"), _entry("MPI_Test")]
        head += [self._listed(early), self._listed(late) if late else 0]
        self.address = self._keep(np.zeros(table_layout.Channel.BUFFERS + 2 * len(self._buffers), np.int64))
        self._kept[-1][: len(head)] = head

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _listed(self, orders: Orders) -> int:
        return self._keep(np.array([*orders, (Order.END, 0, 0, 0, 0)], np.int64))

    def _request(self, make: Any, peer: int, size: int) -> tuple[int, int]:
        """The addresses of a new request and of its bytes."""
        address = self._keep(np.zeros(size, np.uint8))
        self._requests.append(make(self._kept[-1], peer, self._tag))
        return MPI._addressof(self._requests[-1]), address

    def _messages(self, make: Any, parcels: list[Parcel], kind: int) -> Iterator[tuple[int, Orders]]:
        """One for each peer: its request, and the copies between it and the buffers."""
        for peer, group in itertools.groupby(parcels, lambda parcel: parcel.peer):
            spans = [
                (
                    self._buffers.index(p.buffer),
                    p.places.start * plane_bytes(p.buffer),
                    len(p.places) * plane_bytes(p.buffer),
                )
                for p in group
            ]
            *starts, size = itertools.accumulate((size for *_, size in spans), initial=0)
            request, address = self._request(make, peer, size)
            yield (
                request,
                [
                    (kind, k, at, address + start, size)
                    for (k, at, size), start in zip(spans, starts, strict=True)
                ],
            )

    def _halos(self, route: Route, spares: Mapping[ir.Buffer, ir.Buffer]) -> tuple[Orders, Orders]:
        receives = dict(self._messages(self._communicator.Recv_init, route.receives, Order.UNPACK))
        sends = dict(self._messages(self._communicator.Send_init, route.sends, Order.PACK))
        early: Orders = [(Order.START, 0, 0, request, 0) for request in receives]
        for request, copies in sends.items():
            early += [*copies, (Order.START, 0, 0, request, 0)]
        late: Orders = []
        for request, copies in receives.items():
            late += [(Order.WAIT, 0, 0, request, 0), *copies]
            late += [
                (kind, len(self._buffers) + k, *rest)
                for kind, k, *rest in copies
                if self._buffers[k] in spares
            ]
        return early, late + [(Order.WAIT, 0, 0, request, 0) for request in sends]

    def _merge(self, part: Contribution) -> Orders:
        """Each round doubles how many ranks' parts a rank has. Or-ing a part in twice does no harm."""
        (buffer,), rank, ranks = self._buffers, self._communicator.rank, self._communicator.size
        row, zeros = plane_bytes(buffer), self._keep(np.zeros(buffer.nbytes, np.uint8))
        orders: Orders = [
            (Order.UNPACK, 0, run.start * row, zeros, len(run) * row) for run in part.blank.runs
        ]
        for step in (1 << power for power in range((ranks - 1).bit_length())):
            receive, theirs = self._request(
                self._communicator.Recv_init, (rank - step) % ranks, buffer.nbytes
            )
            send, ours = self._request(self._communicator.Send_init, (rank + step) % ranks, buffer.nbytes)
            orders += [(Order.START, 0, 0, receive, 0), (Order.PACK, 0, 0, ours, buffer.nbytes)]
            orders += [
                (Order.START, 0, 0, send, 0),
                (Order.WAIT, 0, 0, receive, 0),
                (Order.WAIT, 0, 0, send, 0),
            ]
            orders.append((Order.COMBINE, 0, 0, theirs, buffer.nbytes))
        return orders


def fill_halos(communicator: Any, route: Route, memories: Mapping[ir.Buffer, np.ndarray]) -> None:
    """Once, and straight from one slab into another."""
    requests = [
        post([memories[p.buffer][p.places.start : p.places.stop], MPI.BYTE], p.peer, route.tag)
        for post, parcels in ((communicator.Irecv, route.receives), (communicator.Isend, route.sends))
        for p in parcels
    ]
    MPI.Request.Waitall(requests)
