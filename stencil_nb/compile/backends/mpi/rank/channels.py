"""Channels: the persistent MPI requests of one `Communicate`, with orders that compiled code carries out.

An *order* is a row of integers: pack, unpack or combine a box, or start or await a request. A halo exchange
has two lists of orders. The early list packs and starts the messages, and the late list waits and unpacks, so
that the interior can be computed in between. Compiled code passes only pointers to MPI, so a channel does not
depend on the handle types of any one MPI library.
"""

import ctypes
import functools
import itertools
import sys
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import transfers
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.support import table_layout
from stencil_nb.compile.backends.numba.support.table_layout import Order
from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, ExchangePlan, Segment
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.footprint import Box


class _Order(NamedTuple):
    """A row of `table_layout.Order`."""

    kind: int
    other: int = 0
    buffer: int = 0
    offset: int = 0
    bytes: int = 0
    rows: int = 1
    row_stride: int = 0
    planes: int = 1
    plane_stride: int = 0


Orders = list[_Order]
_Parts = Sequence[tuple[ir.Buffer, Box]]


@functools.cache
def library() -> ctypes.CDLL:
    """The one that mpi4py has loaded."""
    path = MPI.__file__
    if sys.platform == "win32":
        path = "msmpi.dll" if MPI.get_vendor()[0] == "Microsoft MPI" else "impi.dll"
    return ctypes.CDLL(path)


def entry(name: str) -> int:
    """The address of one of its functions."""
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p).value or 0


def _bytes_in(parts: _Parts) -> int:
    return sum(boxes.size(box) * buffer.dtype.itemsize for buffer, box in parts)


def _loops_over(buffer: ir.Buffer, box: Box) -> list[tuple[int, int]]:
    """The counts and strides of as few loops as go through a box's bytes, the innermost first."""
    loops = [(buffer.dtype.itemsize, 1)]
    for axis in reversed(ir.memory_order(buffer)):
        (count, stride), step = loops[-1], buffer.strides[axis] * buffer.dtype.itemsize
        if count * stride == step:
            loops[-1] = count * len(box[axis]), stride
        elif len(box[axis]) > 1:
            loops.append((len(box[axis]), step))
    return loops


def copies(kind: int, parts: _Parts, address: int, buffers: Sequence[ir.Buffer]) -> Orders:
    """Between boxes of the buffers and a message, in which they follow each other."""
    orders = []
    for buffer, box in parts:
        (size, _), rows, planes, *outer = [*_loops_over(buffer, box), (1, 0), (1, 0)]
        corner = sum(side.start * stride for side, stride in zip(box, buffer.strides, strict=True))
        for steps in itertools.product(*([k * stride for k in range(n)] for n, stride in outer[::-1])):
            offset = corner * buffer.dtype.itemsize + sum(steps)
            orders.append(_Order(kind, address, buffers.index(buffer), offset, size, *rows, *planes))
            address += size * rows[0] * planes[0]
    return orders


def _start(request: int) -> _Order:
    return _Order(Order.START, request)


def _wait(request: int) -> _Order:
    return _Order(Order.WAIT, request)


class Channel:
    def __init__(
        self,
        communicator: Any,
        statement: ir.Communicate,
        message: ExchangePlan | AllReducePlan,
        back_buffers: Container[ir.Buffer],
    ) -> None:
        self._communicator, self._buffers, self._tag = communicator, statement.buffers, message.tag
        self._requests = transfers.persistent(self)
        self._kept: list[np.ndarray] = []
        if isinstance(message, ExchangePlan):
            early, late = self._halos(message, back_buffers)
        else:
            early, late = self._allreduce(message), []
        head = [*jit.compile_functions(["communicate"])[0], entry("MPI_Start"), entry("MPI_Test")]
        head += [self._listed(early), self._listed(late) if late else 0]
        self.address = self._keep(np.zeros(table_layout.Channel.BUFFERS + 2 * len(self._buffers), np.int64))
        self._kept[-1][: len(head)] = head

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _listed(self, orders: Orders) -> int:
        return self._keep(np.array([*orders, _Order(Order.END)], np.int64))

    def _request(self, make: Any, peer: int, size: int) -> tuple[int, int]:
        """The addresses of a new request and of its bytes."""
        address = self._keep(np.zeros(size, np.uint8))
        self._requests.append(make(self._kept[-1], peer, self._tag))
        return MPI._addressof(self._requests[-1]), address

    def _copies(self, kind: int, parts: _Parts, address: int) -> Orders:
        return copies(kind, parts, address, self._buffers)

    def _messages(self, make: Any, segments: list[Segment], kind: int) -> Iterator[tuple[int, Orders]]:
        """For each peer: the request of one message, and the copies between the message and the buffers."""
        for peer, group in itertools.groupby(segments, lambda segment: segment.peer):
            parts = [(segment.buffer, segment.local) for segment in group]
            request, address = self._request(make, peer, _bytes_in(parts))
            yield request, self._copies(kind, parts, address)

    def _halos(self, plan: ExchangePlan, back_buffers: Container[ir.Buffer]) -> tuple[Orders, Orders]:
        """The early and the late orders. A halo is unpacked into its buffer's back buffer too."""
        receives = dict(self._messages(self._communicator.Recv_init, plan.receives, Order.UNPACK))
        sends = dict(self._messages(self._communicator.Send_init, plan.sends, Order.PACK))
        early: Orders = [_start(request) for request in receives]
        for request, packing in sends.items():
            early += [*packing, _start(request)]
        late: Orders = []
        for request, unpacking in receives.items():
            late += [_wait(request), *unpacking]
            doubled = (copy for copy in unpacking if self._buffers[copy.buffer] in back_buffers)
            late += [copy._replace(buffer=len(self._buffers) + copy.buffer) for copy in doubled]
        return early, late + [_wait(request) for request in sends]

    def _allreduce(self, plan: AllReducePlan) -> Orders:
        """A dissemination allreduce: each round doubles the parts that a rank has. A repeat does no harm."""
        world, wholes = self._communicator, [(buffer, boxes.whole(buffer.shape)) for buffer in self._buffers]
        size = _bytes_in(wholes)
        zeros = self._keep(np.zeros(size, np.uint8))
        orders = [order for part in plan.others_parts for order in self._copies(Order.UNPACK, [part], zeros)]
        for step in (1 << power for power in range((world.size - 1).bit_length())):
            receive, theirs = self._request(world.Recv_init, (world.rank - step) % world.size, size)
            send, ours = self._request(world.Send_init, (world.rank + step) % world.size, size)
            orders += [_start(receive), *self._copies(Order.PACK, wholes, ours), _start(send)]
            orders += [_wait(receive), _wait(send), *self._copies(Order.COMBINE, wholes, theirs)]
        return orders
