"""A rank's program on its GPU.

The blocks of split arrays stay on the GPU, also between launches: see `rank/residence.py`. The arrays that
the host works on too go up before each batch and come back after it. Those are the small ones that every rank
holds whole, such as logs. A block of which a script has a view also comes back after each batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.cuda.run.executable import Executable
from stencil_nb.compile.backends.cuda.run.launch import Launch
from stencil_nb.compile.backends.mirrors import Placement, device_shape
from stencil_nb.compile.backends.mpi.gpu.cards import card_of_this_rank, is_mpi_gpu_aware
from stencil_nb.compile.backends.mpi.gpu.channels import AllReduce, Exchange
from stencil_nb.compile.backends.mpi.rank import heartbeat, residence, world
from stencil_nb.compile.backends.mpi.rank.residence import Roles
from stencil_nb.compile.distribute.decomposition import RankProgram
from stencil_nb.compile.distribute.exchange_plan import ExchangePlan
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings


class GpuExecutable(Executable):
    def __init__(self, own: RankProgram, place: str, fast_math: bool, settings: ScheduleSettings) -> None:
        communicator, hardware = world.communicator(), card_of_this_rank(place)
        hardware.make_current()
        super().__init__(own.with_every_block_marked(), hardware, fast_math, settings)
        self._is_direct = is_direct = is_mpi_gpu_aware(hardware)
        if is_direct:  # MPI can reach the GPU's memory only from a thread on which that GPU is current.
            heartbeat.prepare_threads(hardware.make_current)
        self.initial_exchange = Exchange(communicator, own.initial_exchange, hardware, is_direct)
        self.channels = {
            statement: Exchange(communicator, plan, hardware, is_direct)
            if isinstance(plan, ExchangePlan)
            else AllReduce(communicator, statement.buffers, plan, hardware)
            for statement, plan in own.messages.items()
        }
        messages = self.shared.module.control.messages
        self.waits = {each.completes: phase for phase, each in messages.items() if each.completes}
        """For each exchange that has work to overlap with, the phase that waits for it."""

    @property
    def kernels(self) -> list[KernelSummary]:
        path = "MPI reads the GPU's memory" if self._is_direct else "messages pass through pinned memory"
        return [replace(kernel, distribution=f"{path} ({self.device.name})") for kernel in super().kernels]

    def start_on_rank(
        self, scalars: dict[Any, Any], arrays: dict[ir.Buffer, Placement], roles: Roles
    ) -> GpuLaunch:
        return GpuLaunch(self, scalars, arrays, roles)


class GpuLaunch(Launch):
    def __init__(
        self,
        executable: GpuExecutable,
        scalars: dict[Any, Any],
        arrays: dict[ir.Buffer, Placement],
        roles: Roles,
    ) -> None:
        executable.device.make_current()
        self._seen = [m for buffer in roles.shared_with_host | roles.lent for m in arrays[buffer].members]
        self._show_the_host()
        for array in (member for placement in arrays.values() for member in placement.members):
            residence.forget_if_outdated(array)
        super().__init__(executable.shared, scalars, arrays, residence.mirrors)
        self._executable, self._lent = executable, roles.lent
        self._going_up = [
            (buffer, residence.mirrors.of(self._hardware, buffer, arrays[buffer]))
            for buffer in roles.shared_with_host
            if buffer in self._program.inputs
        ]
        blocks = (roles.lent & roles.written) - roles.shared_with_host
        for buffer in blocks.intersection(self._program.inputs):  # Only what the GPU changes is to come back.
            residence.mirrors.of(self._hardware, buffer, arrays[buffer]).contents(is_contended=True)
        for half in (executable.initial_exchange.start, executable.initial_exchange.finish):
            self._hardware.timed(functools.partial(half, self._values))

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        for buffer, mirror in self._going_up:
            contents = mirror.contents(is_contended=buffer in self._lent)  # A thread may write to it too.
            self._hardware.upload_box(mirror.data, contents, boxes.whole(device_shape(buffer)))
        iterations = super().advance(counters, final, request)
        self._show_the_host()
        return iterations

    def _show_the_host(self) -> None:
        for array in self._seen:
            residence.fetch(array)

    def _go_on(self, phase: int) -> None:
        control = self._module.control
        if (message := control.messages.get(phase)) is None:
            return super()._go_on(phase)
        laps = 1 if self._passes.kernels else control.laps.get(phase, 1)
        if message.completes:
            return self._queue_one_stretch(phase, laps)
        channel, wait = self._executable.channels[message], self._executable.waits.get(message)
        channel.start(self._values)
        if wait is None:
            channel.finish(self._values)
            return self._queue_one_stretch(phase, laps)
        self._queue_one_stretch(phase)  # The interior.
        channel.finish(self._values)
        self._replay.queue_past_a_wait(wait, laps)

    def checkpoint(self) -> Callable[[], None]:
        restore_device = super().checkpoint()

        def restore() -> None:
            restore_device()
            self._transfers.note(range(0), range(0))  # The host may have fetched a later state.
            self._show_the_host()

        return restore

    def keep_showing(self, result: np.ndarray) -> None:
        """For a result that the host reads as a plain array."""
        self._seen += [result] * all(array is not result for array in self._seen)
        residence.fetch(result)
