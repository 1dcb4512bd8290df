"""The messages of one `Communicate`, on a rank that has a GPU. The host calls `start`, and then `finish`.

A kernel packs all halos into one memory on the GPU, by the orders that a CPU rank would carry out. MPI reads
that memory if it can, and otherwise a copy in pinned memory. Whatever is launched between the two calls runs
while the host sends and waits.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Call, Hardware, Memory
from stencil_nb.compile.backends.cuda.run.executable import load_once
from stencil_nb.compile.backends.mpi.rank import transfers
from stencil_nb.compile.backends.mpi.rank.channels import copies
from stencil_nb.compile.backends.numba.support.table_layout import Order
from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, ExchangePlan, Segment
from stencil_nb.compile.ir import nodes as ir

_SOURCE = Path(__file__).with_name("copy_boxes.cuh").read_text(encoding="utf-8")
_BYTES_FOR_A_BLOCK, _MOST_BLOCKS = 32 * THREADS, 256
_ALIGNMENT = 16


class _Side:
    """All that one exchange sends, or all that it receives."""

    def __init__(self, hardware: Hardware, segments: list[Segment], kind: int, is_direct: bool) -> None:
        self._hardware, self._is_pack = hardware, kind == Order.PACK
        self._kernel = load_once(hardware, _SOURCE, ("copy_boxes",), False)["copy_boxes"]
        groups = {peer: list(own) for peer, own in itertools.groupby(segments, lambda each: each.peer)}
        sizes = [sum(segment.nbytes for segment in own) for own in groups.values()]
        *starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._memory = hardware.allocate(total)
        self._staged = None if is_direct or not total else hardware.pinned(total)
        address = self._memory.address if self._staged is None else self._staged.ctypes.data
        self.messages = {
            peer: MPI.buffer.fromaddress(address + start, size)
            for peer, start, size in zip(groups, starts, sizes, strict=True)
        }
        buffers = list(dict.fromkeys(segment.buffer for segment in segments))
        orders = [
            order
            for own, start in zip(groups.values(), starts, strict=True)
            for order in copies(
                kind, [(s.buffer, s.local) for s in own], self._memory.address + start, buffers
            )
        ]
        self._tables: dict[ir.Buffer, tuple[Memory, int, int]] = {}
        """For each buffer: its orders, their number, and the blocks for each."""
        for number, buffer in enumerate(buffers):
            rows = [order for order in orders if order.buffer == number]
            blocks = max(row.bytes * row.rows * row.planes for row in rows) // _BYTES_FOR_A_BLOCK + 1
            self._tables[buffer] = (
                hardware.upload(np.array(rows, np.int64)),
                len(rows),
                min(blocks, _MOST_BLOCKS),
            )

    def start_copying(self, addresses: Mapping[Any, Any]) -> None:
        """Between the buffers and the messages. A name has no address until a branch gives it an array."""
        hardware, memory, staged, calls = self._hardware, self._memory, self._staged, []
        for buffer, (table, count, blocks) in self._tables.items():
            if address := addresses.get(buffer):
                numbers = np.int32(blocks), np.int32(self._is_pack)
                arguments = np.uint64(address), np.uint64(table.address), *numbers
                calls.append(Call(self._kernel, count * blocks, THREADS, arguments))
        if staged is not None and not self._is_pack:
            hardware.start_copy(memory.address, staged.ctypes.data, memory.size)
        hardware.launch(calls)
        if staged is not None and self._is_pack:
            hardware.start_copy(staged.ctypes.data, memory.address, memory.size)


class Exchange:
    """The GPU has to be idle at `start`, since the last unpacking reads what the new messages overwrite."""

    def __init__(self, communicator: Any, plan: ExchangePlan, hardware: Hardware, is_direct: bool) -> None:
        self._hardware = hardware
        self._out = _Side(hardware, plan.sends, Order.PACK, is_direct)
        self._in = _Side(hardware, plan.receives, Order.UNPACK, is_direct)
        self._sends = [communicator.Send_init(m, peer, plan.tag) for peer, m in self._out.messages.items()]
        self._receives = [communicator.Recv_init(m, peer, plan.tag) for peer, m in self._in.messages.items()]
        self._requests = transfers.persistent(self)
        self._requests += self._receives + self._sends

    def start(self, addresses: Mapping[Any, Any]) -> None:
        self._out.start_copying(addresses)
        self._wait_until_packed = self._hardware.mark()
        MPI.Prequest.Startall(self._receives)

    def finish(self, addresses: Mapping[Any, Any]) -> None:
        self._wait_until_packed()  # MPI knows nothing of streams.
        MPI.Prequest.Startall(self._sends)
        transfers.wait(self._requests)
        self._in.start_copying(addresses)


class AllReduce:
    """Its few bytes always pass through pinned memory, where the host clears the other ranks' parts."""

    def __init__(
        self, communicator: Any, buffers: Sequence[ir.Buffer], plan: AllReducePlan, hardware: Hardware
    ) -> None:
        self._communicator, self._hardware = communicator, hardware
        *starts, total = itertools.accumulate((b.nbytes + -b.nbytes % _ALIGNMENT for b in buffers), initial=0)
        self._bytes = hardware.pinned(total)
        self._arrays = {
            b: np.ndarray(b.shape, b.dtype, self._bytes, start, [k * b.dtype.itemsize for k in b.strides])
            for b, start in zip(buffers, starts, strict=True)
        }
        self._others_parts = [self._arrays[buffer][boxes.key(box)] for buffer, box in plan.others_parts]

    def start(self, addresses: Mapping[Any, Any]) -> None:
        for buffer, array in self._arrays.items():
            self._hardware.start_copy(array.ctypes.data, addresses[buffer], buffer.nbytes)
        self._wait_until_copied = self._hardware.mark()

    def finish(self, addresses: Mapping[Any, Any]) -> None:
        self._wait_until_copied()
        for part in self._others_parts:
            part[...] = 0
        transfers.wait([self._communicator.Iallreduce(MPI.IN_PLACE, self._bytes, MPI.BOR)])
        for buffer, array in self._arrays.items():
            self._hardware.start_copy(addresses[buffer], array.ctypes.data, buffer.nbytes)
