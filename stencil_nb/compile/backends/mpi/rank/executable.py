"""One rank's compiled program, and its launches. All ranks make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.backends.mpi.algebra import collective
from stencil_nb.compile.backends.mpi.rank import transfers, world
from stencil_nb.compile.backends.mpi.rank.channels import Channel
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.numba.run.executable import Executable
from stencil_nb.compile.backends.numba.run.launch import Launch
from stencil_nb.compile.capture.state.aliasing import view_at
from stencil_nb.compile.distribute.decomposition import Decomposition, tags_in
from stencil_nb.compile.distribute.distribution import RankGrid
from stencil_nb.compile.distribute.exchange_plan import Segment
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings


class RankExecutable:
    def __init__(
        self,
        program: ir.Program,
        grid: RankGrid,
        threads: int | None,
        fast_math: bool,
        settings: ScheduleSettings,
    ) -> None:
        """`threads` are for all the ranks together."""
        communicator = world.communicator()
        self.decomposition = decomposition = Decomposition(program, grid, settings)
        receive_sets = communicator.allgather(decomposition.receive_sets(communicator.rank))
        self.own = decomposition.program_of(communicator.rank, receive_sets)
        self.exchanges = tags_in(receive_sets)
        cores = world.share_the_machine()
        self.threads = max(threads // communicator.size, 1) if threads else cores
        self.native = Executable(self.own.program, self.threads, fast_math, settings)
        epilogue = self.own.epilogue
        self.epilogue = epilogue and Executable(epilogue.program, 1, fast_math, ScheduleSettings())
        self.channels = {
            statement: Channel(communicator, statement, message, self.native.module.back_buffers)
            for statement, message in self.own.messages.items()
        }

    @property
    def kernels(self) -> list[KernelSummary]:
        return self.native.kernels


def _view(buffer: ir.Buffer, placements: Mapping[ir.Buffer, Placement]) -> np.ndarray:
    (first, *_), distance = placements[buffer]
    like = np.lib.stride_tricks.as_strided(first, buffer.shape, [k * first.itemsize for k in buffer.strides])
    return view_at(first.ctypes.data + distance, like, first)


def _run(launch: Launch, counters: range, final: bool) -> int:
    """Run all of the iterations, unless the loop ends. To stop sooner would leave other ranks waiting."""
    done = 0
    while counters[done:] and not (launch.ended or launch.abandoned):
        done += launch.advance(counters[done:], final, lambda: Request.CONTINUE)
        if launch.interruption:
            raise launch.interruption
    return done


class RankLaunch:
    def __init__(
        self,
        executable: RankExecutable,
        scalars: dict[ir.Var, Any],
        arrays: Mapping[ir.Buffer, LocalArray | Placement],
        objects: Mapping[ir.Var, Any],
    ) -> None:
        """`objects` has the rank's part of each sparse matrix."""
        self._executable, own = executable, executable.own
        arrays = {buffer: array for buffer, array in arrays.items() if buffer in own.buffers}
        communicator, partition = world.communicator(), executable.decomposition.partition
        memories, views = {}, {}
        for buffer, array in arrays.items():
            if isinstance(array, LocalArray):
                local, order = own.buffers[buffer], ir.memory_order(buffer)
                array.redistribute(communicator, partition.stored(buffer))
                memories[local] = array.with_halos(own.layouts.get(buffer), order)
                views[local] = memories[local].transpose(np.argsort(order))

        def parts(segments: list[Segment]) -> transfers.Parts:
            return [(each.peer, views[each.buffer][boxes.key(each.local)]) for each in segments]

        transfers.swap(communicator, parts(own.initial_exchange.sends), parts(own.initial_exchange.receives))
        self._rings = {ring: np.zeros(ring.shape, ring.dtype) for ring in own.rings}
        placements = {
            b: Placement([memory], 0) for b, memory in (memories | own.tables | self._rings).items()
        }
        placements |= {buffer: place for buffer, place in arrays.items() if isinstance(place, Placement)}
        channels: dict[Any, int] = {key: channel.address for key, channel in executable.channels.items()}
        self._collectives = {
            function: collective(
                plan, communicator, [objects[each] for each in plan.objects], executable.threads
            )
            for function, plan in own.calls.items()
        }
        channels |= {function: id(call) for function, call in self._collectives.items()}
        self.native = Launch(executable.native, scalars | channels, placements)
        self._epilogue = executable.epilogue and Launch(executable.epilogue, scalars, placements)
        self._inputs = {id(placements[own.buffers[buffer]].members[0]): buffer for buffer in arrays}
        self._records = {b: _view(own.buffers[b], placements) for b in executable.decomposition.records}
        self._written = [
            member
            for buffer in filter(partition.is_written, arrays)
            for member in placements[own.buffers[buffer]].members
            if member.flags.writeable
        ]

    def advance(self, counters: range, final: bool) -> int:
        epilogue, done = self._executable.own.epilogue, 0
        while counters[done:] and not (self.native.ended or self.native.abandoned):
            part = counters[done:][: epilogue.slots if epilogue else None]
            part = part[: _run(self.native, part, final and done + len(part) == len(counters))]
            done += len(part)
            if self._epilogue:
                for ring in self._rings.values():
                    transfers.combine(world.communicator(), ring)
                _run(self._epilogue, part, False)
                for ring in self._rings.values():
                    ring.fill(0)
        for buffer, array in self._records.items():
            if box := self._executable.decomposition.recorded(buffer, counters[: done + 1]):
                transfers.combine(world.communicator(), array[boxes.key(box)])
        return done

    def checkpoint(self) -> Callable[[], None]:
        restores = [launch.checkpoint() for launch in (self.native, self._epilogue) if launch]
        copies = [memory.copy() for memory in self._written]

        def restore() -> None:
            for restore_launch in restores:
                restore_launch()
            for memory, copy in zip(self._written, copies, strict=True):
                memory[...] = copy

        return restore

    def scalar(self, variable: ir.Var) -> Any:
        epilogue = self._executable.own.epilogue
        is_late = epilogue and variable in epilogue.program.outputs
        return (self._epilogue if self._epilogue and is_late else self.native).scalar(variable)

    def float_errors(self) -> FloatError:
        return self.native.float_errors() | (self._epilogue.float_errors() if self._epilogue else NO_ERROR)

    def memory(self, buffer: ir.Buffer) -> np.ndarray:
        return self.native.array(self._executable.own.buffers[buffer])

    def input_in(self, buffer: ir.Buffer) -> ir.Buffer | None:
        """The input whose memory an output now names, if any."""
        return self._inputs.get(id(self.memory(buffer)))

    def result(self, buffer: ir.Buffer) -> LocalArray:
        executable, order = self._executable, ir.memory_order(buffer)
        layout, stored = executable.own.layouts.get(buffer), executable.decomposition.partition.stored(buffer)
        block = layout.local_block if layout else boxes.whole(buffer.shape)
        shape, place = tuple(buffer.shape[k] for k in order), tuple(block[k] for k in order)
        return LocalArray(
            shape, stored, world.communicator().rank, self.memory(buffer).transpose(order), place
        )
