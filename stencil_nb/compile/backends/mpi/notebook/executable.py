"""A program that a notebook runs on ranks. Its arrays are scattered, and gathered when Python looks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.mirrors import Mirror, Mirrors, Placement
from stencil_nb.compile.backends.mpi.explain import of_all_ranks
from stencil_nb.compile.backends.mpi.notebook import server
from stencil_nb.compile.backends.mpi.notebook.link import Handle, Link, RankDevice, link_to
from stencil_nb.compile.backends.mpi.notebook.matrices import sent_matrices
from stencil_nb.compile.backends.mpi.pacing import iteration_work
from stencil_nb.compile.backends.numba.run import executable as on_threads
from stencil_nb.compile.backends.numba.run.launch import Launch as ThreadsLaunch
from stencil_nb.compile.distribute.decomposition import Decomposition
from stencil_nb.compile.distribute.distribution import RankGrid
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings

_CALL_OVERHEAD = 0.04
"""Seconds for the round trip, and for a last step that shares its pass over memory with no other."""
_PATIENCE = 3.0
"""Seconds for which a second interrupt still waits. To stop ranks within a step is to end them."""


class Undistributed(on_threads.Executable):
    """A program that cannot be distributed runs on the notebook's own threads, and reports the reason."""

    def __init__(
        self, program: ir.Program, threads: int, fast_math: bool, settings: ScheduleSettings, reason: str
    ) -> None:
        super().__init__(program, threads, fast_math, settings)
        self._reason = reason

    @property
    def kernels(self) -> list[KernelSummary]:
        return [replace(kernel, undistributed=self._reason) for kernel in super().kernels]

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> ThreadsLaunch:
        mirrors.release()
        return super().start(scalars, arrays, mirrors)


class Executable:
    def __init__(
        self,
        program: ir.Program,
        grid: RankGrid,
        threads: int | None,
        fast_math: bool,
        settings: ScheduleSettings,
        gpu: str | None,
    ) -> None:
        self._count = math.prod(grid)
        self._recipe = program, grid, threads, fast_math, settings, gpu
        self.decomposition = Decomposition(program, grid, settings)
        self.interface = server.interface_of(program)
        work = iteration_work(self.decomposition.program, self._count, gpu)
        self.batch_size = BatchSize(work + 200, _CALL_OVERHEAD)
        self._build(link_to(self._count))

    def _build(self, link: Link) -> None:
        handle = link.handle()
        built = link.ask_all(server.build, handle.number, *self._recipe)
        seconds, threads, (self._exchanges, *_), self.kernels_of_ranks = zip(*built, strict=True)
        self.compile_seconds, self.threads = max(seconds), sum(threads)
        self.device, self.handle = RankDevice(link), handle

    @property
    def revision(self) -> Hashable:
        return tuple(map(tuple, self.kernels_of_ranks))

    @property
    def kernels(self) -> list[KernelSummary]:
        return of_all_ranks(self.decomposition, self._exchanges, self.kernels_of_ranks)

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        with mirrors.transferring():
            if (link := link_to(self._count)) is not self.device.link:  # The ranks have been started anew.
                mirrors.release()
                self._build(link)
        return Launch(self, scalars, arrays, mirrors)


class Launch:
    device_seconds = 0.0
    interruption: BaseException | None = None

    def __init__(
        self,
        executable: Executable,
        scalars: dict[ir.Var, Any],
        arrays: dict[ir.Buffer, Placement],
        mirrors: Mirrors,
    ) -> None:
        self._executable, self._mirrors, self._link = executable, mirrors, executable.device.link
        self._partition, self._position = executable.decomposition.partition, executable.interface.index
        self.ended = self.abandoned = self.failed = self.stored = False
        self._scalars = {self._position(v): scalars[v] for v in scalars if v in executable.interface}
        self._memories: dict[int, int] = {}
        self._float_errors = NO_ERROR
        self._arrays: dict[int, np.ndarray] = {}
        self._changing: list[Mirror] = []
        parts: dict[int, Handle] = {}
        for buffer, placement in arrays.items():
            if buffer in executable.interface:
                self._arrays[self._position(buffer)] = placement.members[0]
                mirror = self._mirror(buffer, placement)
                parts[self._position(buffer)] = mirror.data
                self._changing += [mirror] * self._partition.is_written(buffer)
        with mirrors.transferring():
            matrices = sent_matrices(self._link, executable.decomposition, scalars)
            parts |= {self._position(variable): handle for variable, handle in matrices}
        self._handle, numbers = self._link.handle(), {k: part.number for k, part in parts.items()}
        built = executable.handle.number
        self._link.enqueue(server.start, self._handle.number, built, self._scalars, numbers)

    def _device(self, buffer: ir.Buffer) -> RankDevice:
        return RankDevice(self._link, self._partition.stored(buffer))

    def _mirror(self, buffer: ir.Buffer, placement: Placement) -> Mirror:
        device = self._device(buffer)
        mirror = self._mirrors.of(device, buffer, placement)
        if mirror.device == device:
            return mirror
        self._mirrors.download(*placement.members)
        self._mirrors.forget(mirror)
        return self._mirrors.of(device, buffer, placement)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        executable, start = self._executable, time.perf_counter()
        chosen = counters[: executable.batch_size.iterations(executable.decomposition.depth)]

        def give_up() -> bool:
            return request() is Request.ABANDON and time.perf_counter() - start > _PATIENCE

        self.stored = True  # If the ranks are lost, no further iteration is to be asked of them.
        is_final = final and len(chosen) == len(counters)
        states = self._link.ask_all(server.advance, self._handle.number, chosen, is_final, give_up=give_up)
        state: server.State = states[0]
        executable.batch_size.record(state.iterations, time.perf_counter() - start)
        executable.kernels_of_ranks = tuple(each.kernels for each in states)
        self.ended, self.stored = state.ended, all(each.stored for each in states)
        self.abandoned = self.failed = state.failed
        for each in states:
            self._float_errors |= each.float_errors
        self._scalars, self._memories = self._scalars | state.scalars, state.memories
        for mirror in self._changing:
            self._link.mark_changed(mirror)
        return state.iterations

    def checkpoint(self) -> Callable[[], None]:
        handle, before = self._link.handle(), (self.ended, self.stored, self._scalars, self._memories)
        self._link.enqueue(server.checkpoint, handle.number, self._handle.number)

        def restore() -> None:
            self._link.enqueue(server.restore, handle.number)
            self.ended, self.stored, self._scalars, self._memories = before
            self.abandoned = self.failed = False

        return restore

    def float_errors(self) -> FloatError:
        errors, self._float_errors = self._float_errors, NO_ERROR
        return errors

    def scalar(self, variable: ir.Var) -> Any:
        return self._scalars.get(self._position(variable), 0)

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        position = self._position(buffer)
        memory = self._memories.get(position, position)
        if memory not in self._arrays:
            self._arrays[memory], mirror = self._mirrors.for_result(self._device(buffer), buffer)
            mirror.data = self._link.handle()
            self._link.mark_changed(mirror)
            self._link.enqueue(server.keep_result, mirror.data.number, self._handle.number, position)
            self._changing.append(mirror)
        return self._arrays[memory]
