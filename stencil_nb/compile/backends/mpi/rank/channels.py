"""Channels: the persistent MPI requests of one `Communicate`, with orders that compiled code carries out.

An *order* is a row of five integers: pack, unpack, start a request, wait for one, or combine. A halo exchange
has two lists of orders. The early list packs and starts the messages, and the late list waits and unpacks, so
that the interior can be computed in between. Compiled code passes only pointers to MPI, so a channel does not
depend on the handle types of any one MPI library.
"""

import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.support import table_layout
from stencil_nb.compile.backends.numba.support.table_layout import Order
from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, ExchangePlan, Segment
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


def _plane_bytes(buffer: ir.Buffer) -> int:
    """A local buffer has its split axis outermost."""
    return max(buffer.strides, default=1) * buffer.dtype.itemsize


def _start(request: int) -> tuple[int, ...]:
    return Order.START, 0, 0, request, 0


def _wait(request: int) -> tuple[int, ...]:
    return Order.WAIT, 0, 0, request, 0


class Channel:
    def __init__(
        self,
        communicator: Any,
        statement: ir.Communicate,
        message: ExchangePlan | AllReducePlan,
        back_buffers: Container[ir.Buffer],
    ) -> None:
        self._communicator, self._buffers, self._tag = communicator, statement.buffers, message.tag
        self._requests: list[Any] = []
        self._kept: list[np.ndarray] = []
        weakref.finalize(self, _free, self._requests, os.getpid())
        if isinstance(message, ExchangePlan):
            early, late = self._halos(message, back_buffers)
        else:
            early, late = self._allreduce(message), []
        head = [*jit.compile_functions(["communicate"])[0], _entry("MPI_Start"), _entry("MPI_Test")]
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

    def _messages(self, make: Any, segments: list[Segment], kind: int) -> Iterator[tuple[int, Orders]]:
        """For each peer: the request of one message, and the copies between the message and the buffers."""
        for peer, group in itertools.groupby(segments, lambda segment: segment.peer):
            copies, total = [], 0
            for segment in group:
                plane = _plane_bytes(segment.buffer)
                start, size = segment.local.start * plane, len(segment.local) * plane
                copies.append((self._buffers.index(segment.buffer), start, total, size))
                total += size
            request, address = self._request(make, peer, total)
            yield request, [(kind, k, start, address + offset, size) for k, start, offset, size in copies]

    def _halos(self, plan: ExchangePlan, back_buffers: Container[ir.Buffer]) -> tuple[Orders, Orders]:
        """The early and the late orders. A halo is unpacked into its buffer's back buffer too."""
        receives = dict(self._messages(self._communicator.Recv_init, plan.receives, Order.UNPACK))
        sends = dict(self._messages(self._communicator.Send_init, plan.sends, Order.PACK))
        early: Orders = [_start(request) for request in receives]
        for request, copies in sends.items():
            early += [*copies, _start(request)]
        late: Orders = []
        for request, copies in receives.items():
            late += [_wait(request), *copies]
            doubled = (copy for copy in copies if self._buffers[copy[1]] in back_buffers)
            late += [(kind, len(self._buffers) + k, *rest) for kind, k, *rest in doubled]
        return early, late + [_wait(request) for request in sends]

    def _allreduce(self, plan: AllReducePlan) -> Orders:
        """A dissemination allreduce: each round doubles the parts that a rank has. A repeat does no harm."""
        (buffer,), world = self._buffers, self._communicator
        row, size = _plane_bytes(buffer), buffer.nbytes
        zeros, cleared = self._keep(np.zeros(size, np.uint8)), plan.others_rows.ranges
        orders: Orders = [(Order.UNPACK, 0, rows.start * row, zeros, len(rows) * row) for rows in cleared]
        for step in (1 << power for power in range((world.size - 1).bit_length())):
            receive, theirs = self._request(world.Recv_init, (world.rank - step) % world.size, size)
            send, ours = self._request(world.Send_init, (world.rank + step) % world.size, size)
            orders += [_start(receive), (Order.PACK, 0, 0, ours, size), _start(send)]
            orders += [_wait(receive), _wait(send), (Order.COMBINE, 0, 0, theirs, size)]
        return orders


def fill_halos(communicator: Any, plan: ExchangePlan, memories: Mapping[ir.Buffer, np.ndarray]) -> None:
    """The initial exchange. It runs once, so it needs no channel and goes straight from slab to slab."""
    requests = [
        post([memories[s.buffer][s.local.start : s.local.stop], MPI.BYTE], s.peer, plan.tag)
        for post, segments in ((communicator.Irecv, plan.receives), (communicator.Isend, plan.sends))
        for s in segments
    ]
    MPI.Request.Waitall(requests)
