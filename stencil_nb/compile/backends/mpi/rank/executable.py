"""One rank's compiled program, and its launches. All ranks make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.backends.mpi.algebra import collective
from stencil_nb.compile.backends.mpi.rank import residence, transfers, world
from stencil_nb.compile.backends.mpi.rank.channels import Channel
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.mpi.rank.residence import Roles
from stencil_nb.compile.backends.numba.run.executable import Executable
from stencil_nb.compile.backends.numba.run.launch import Launch
from stencil_nb.compile.capture.state.aliasing import view_at
from stencil_nb.compile.distribute.decomposition import Decomposition, RankProgram, tags_in
from stencil_nb.compile.distribute.distribution import RankGrid
from stencil_nb.compile.distribute.exchange_plan import Segment
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings

if TYPE_CHECKING:
    from stencil_nb.compile.backends.mpi.gpu.launch import GpuExecutable, GpuLaunch


class CpuExecutable(Executable):
    def __init__(self, own: RankProgram, threads: int, fast_math: bool, settings: ScheduleSettings) -> None:
        super().__init__(own.program, threads, fast_math, settings)
        self._initial_exchange = own.initial_exchange
        self._channels = {
            statement: Channel(world.communicator(), statement, message, self.module.back_buffers)
            for statement, message in own.messages.items()
        }

    def start_on_rank(
        self, scalars: dict[Any, Any], arrays: dict[ir.Buffer, Placement], roles: Roles
    ) -> Launch:
        def parts(segments: list[Segment]) -> transfers.Parts:
            return [(each.peer, arrays[each.buffer].members[0][boxes.key(each.local)]) for each in segments]

        for buffer, placement in arrays.items():
            residence.fetch(placement.members[0], may_write=buffer in roles.written)
        plan = self._initial_exchange
        transfers.swap(world.communicator(), parts(plan.sends), parts(plan.receives))
        channels: dict[Any, int] = {key: channel.address for key, channel in self._channels.items()}
        return Launch(self, scalars | channels, arrays)


class RankExecutable:
    def __init__(
        self,
        program: ir.Program,
        grid: RankGrid,
        threads: int | None,
        fast_math: bool,
        settings: ScheduleSettings,
        gpu: str | None,
    ) -> None:
        """`threads` are for all the ranks together. `gpu` is a place of the CUDA back end's."""
        communicator = world.communicator()
        self.decomposition = decomposition = Decomposition(program, grid, settings)
        receive_sets = communicator.allgather(decomposition.receive_sets(communicator.rank))
        self.own = decomposition.program_of(communicator.rank, receive_sets)
        self.exchanges = tags_in(receive_sets)
        cores = world.share_the_machine()
        self.threads = max(threads // communicator.size, 1) if threads else cores
        epilogue = self.own.epilogue
        self.epilogue = epilogue and Executable(epilogue.program, 1, fast_math, ScheduleSettings())
        self.native: CpuExecutable | GpuExecutable
        if gpu is None:
            self.native = CpuExecutable(self.own, self.threads, fast_math, settings)
        else:
            from stencil_nb.compile.backends.mpi.gpu import launch

            self.native = launch.GpuExecutable(self.own, gpu, fast_math, settings)

    @property
    def kernels(self) -> list[KernelSummary]:
        return self.native.kernels


def _view(buffer: ir.Buffer, placements: Mapping[ir.Buffer, Placement]) -> np.ndarray:
    (first, *_), distance = placements[buffer]
    like = np.lib.stride_tricks.as_strided(first, buffer.shape, [k * first.itemsize for k in buffer.strides])
    return view_at(first.ctypes.data + distance, like, first)


def _run(launch: Launch | GpuLaunch, counters: range, final: bool) -> int:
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
        self._rings = {ring: np.zeros(ring.shape, ring.dtype) for ring in own.rings}
        placements = {buffer: Placement([array], 0) for buffer, array in (own.tables | self._rings).items()}
        roles = Roles(written={*own.rings}, shared_with_host={*own.rings}, lent=set())
        for buffer, array in arrays.items():
            local, order = own.buffers[buffer], ir.memory_order(buffer)
            if isinstance(array, LocalArray):
                array.redistribute(communicator, partition.stored(buffer))
                memory = array.with_halos(own.layouts.get(buffer), order)
                placements[local] = Placement([memory.transpose(np.argsort(order))], 0)
            else:
                placements[local] = array
            if isinstance(array, Placement) or array.is_lent:
                roles.lent.add(local)
            if partition.is_written(buffer):
                roles.written.add(local)
            if (buffer.is_tape or partition.is_written(buffer)) and not partition.is_split(buffer):
                roles.shared_with_host.add(local)
        self._collectives = {
            function: collective(
                plan, communicator, [objects[each] for each in plan.objects], executable.threads
            )
            for function, plan in own.calls.items()
        }
        functions = {function: id(call) for function, call in self._collectives.items()}
        self.native = executable.native.start_on_rank(scalars | functions, placements, roles)
        self._epilogue = executable.epilogue and Launch(executable.epilogue, scalars, placements)
        self._inputs = {id(placements[own.buffers[buffer]].members[0]): buffer for buffer in arrays}
        self._records = {b: _view(own.buffers[b], placements) for b in executable.decomposition.records}
        on_host = roles.written if isinstance(self.native, Launch) else roles.written & roles.shared_with_host
        self._written = [m for buffer in on_host for m in placements[buffer].members if m.flags.writeable]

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
        """A block may still be on the GPU, but an array that every rank holds whole is up to date."""
        memory = self.native.array(self._executable.own.buffers[buffer])
        if not (isinstance(self.native, Launch) or self._executable.decomposition.partition.is_split(buffer)):
            self.native.keep_showing(memory)
        return memory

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
