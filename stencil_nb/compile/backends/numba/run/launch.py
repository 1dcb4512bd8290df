"""One run of a compiled program on CPU threads."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.control_flow import FINAL_AT, ResumableLaunch
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.backends.numba.codegen.module import ABANDONED, SCRATCH
from stencil_nb.compile.backends.numba.run import scratch, sticky_flags, thread_pool
from stencil_nb.compile.backends.numba.run.scratch import PAGE
from stencil_nb.compile.backends.numba.run.tables import Tables
from stencil_nb.compile.backends.numba.support.table_layout import Member, Team
from stencil_nb.compile.errors import OutOfThreads
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir

if TYPE_CHECKING:
    from stencil_nb.compile.backends.numba.run.executable import Executable

_LINE_CELLS = 16
"""Processors fetch cache lines in pairs."""


class Launch(ResumableLaunch):
    """It gets its memory and its threads first, so that no shortage can stop it between two iterations."""

    def __init__(
        self, executable: Executable, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement]
    ) -> None:
        super().__init__(executable.program, executable.module.state | scalars)
        self._executable, self._module = executable, executable.module
        self._arrays: dict[int, np.ndarray] = {}
        self._own: dict[int, np.ndarray] = {}
        for buffer, (members, distance) in arrays.items():
            self._values[buffer] = self._hold(members[0]) + distance
        for key, layout in executable.storage.items():
            array = np.ndarray(*layout)
            if key in executable.partials:  # A reduction that is cut short still gives a possible value.
                array.fill(0)
            self._values[key] = self._hold(array)
            self._own[self._values[key]] = array
        # Rings line up with the largest array, which the allocator has put on a multiple of 16 bytes.
        self._alignment = self._values[max(arrays, key=lambda buffer: buffer.size)] & 16 if arrays else 0
        self._scratch = scratch.reserve(executable.plans.scratch_bytes + executable.back_buffer_bytes, self)
        self._values[SCRATCH] = self._scratch.address + executable.back_buffer_bytes + self._alignment
        self._in_caller = executable.runs_in_caller
        try:
            thread_pool.hire(0 if self._in_caller else executable.threads)
        except OutOfThreads:
            if executable.threads > 1:
                raise
            self._in_caller = True
        self._is_first = True
        self._flags: set[int] = set()

    def _hold(self, array: np.ndarray) -> int:
        address = array.ctypes.data
        if array.size or array.flags.owndata:
            self._arrays[address] = array
        return address

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        executable, values, loop = self._executable, self._values, self._loop
        most, trial = executable.portion(len(counters), self._is_first, self._in_caller)
        self._is_first = False
        if loop:
            self._resume(loop, counters, most, final)
        tables = executable.plans.tables(trial)
        with self._back_buffers_at(self._scratch.address):
            start = time.perf_counter()
            results, requested, is_torn = self._drive(tables, request)
            seconds = time.perf_counter() - start
            values.update(zip(self._module.results, results, strict=True))
        self.abandoned = values[ABANDONED] or is_torn
        self.failed = self.abandoned and requested < Request.ABANDON
        if loop is None:
            self.stored = not self.abandoned
            return int(self.stored)
        iterations = self._suspend(loop, counters, FINAL_AT in self._module.state)
        if executable.plans.tuner and trial and 2 * iterations > most:
            executable.plans.tuner.record(trial, seconds / iterations)
        return iterations

    @contextlib.contextmanager
    def _back_buffers_at(self, address: int) -> Iterator[None]:
        """A back buffer starts as a copy of its array, and the array ends in its own memory."""
        values, back_buffers = self._values, self._module.back_buffers
        homes = {buffer: values[buffer] for buffer in back_buffers}
        for buffer, home in homes.items():
            # Half a page from the array, so that the processor takes no load for a clash with a recent store.
            values[back_buffers[buffer]] = ctypes.memmove(
                address + (home + PAGE // 2) % PAGE, home, buffer.nbytes
            )
            address += scratch.pages_for(buffer.nbytes)
        yield
        for buffer, home in homes.items():
            if values[buffer] != home:
                values[buffer] = ctypes.memmove(home, values[buffer], buffer.nbytes)

    def _drive(
        self, tables: list[Tables], request: Callable[[], Request]
    ) -> tuple[tuple[Any, ...], int, bool]:
        """The driver's results, the last request that it was given, and whether that cut a kernel short."""
        executable, values, threads = self._executable, self._values, self._executable.threads
        for each in tables:
            values.update(each.launches)
        state = np.array(tuple(map(values.__getitem__, self._module.state)), executable.state).tobytes()
        # One block holds the team, its members, its latches, the results and what a lone thread shares.
        record_cells = executable.plans.parameters.record_cells
        queue_cells = max((each.queue_cells for each in tables), default=0)
        member = scratch.rounded_up(Member.STAGED + record_cells + queue_cells, _LINE_CELLS)
        latches = Team.CELLS + threads * member
        results = 8 * (latches + 2 * threads + _LINE_CELLS)
        shared = results + executable.results.itemsize
        cells = (ctypes.c_int64 * (shared // 8 + 2 * self._module.most_shared))()
        base = ctypes.addressof(cells)
        cells[: Team.LATCHES + 1] = [
            *(threads, thread_pool.YIELD_ADDRESS, *executable.routines, values[SCRATCH]),
            *(base + 8 * Team.CELLS, member, record_cells, base + 8 * latches),
        ]

        def share(thread: int) -> None:
            me = Team.CELLS + thread * member
            cells[me + Member.TEAM], cells[me + Member.NUMBER] = base, thread
            sticky_flags.clear()
            executable.drive(base + 8 * me, base, thread, state, base + results, base + shared)
            self._flags.add(sticky_flags.read())

        def ask(asked: Request | None = None) -> None:
            cells[Team.REQUEST] = max(cells[Team.REQUEST], asked or request())

        try:
            if self._in_caller:
                share(0)
            else:
                thread_pool.run_on_threads(executable.threads, share, ask, lambda: ask(Request.ABANDON))
        except BaseException as error:  # From a signal handler. The iterations that have run still count.
            if not cells[Team.WRITTEN]:
                raise
            self.interruption = error
        written = np.frombuffer(memoryview(cells), executable.results, 1, results).item()
        return written, cells[Team.REQUEST], bool(cells[Team.TORN])

    def checkpoint(self) -> Callable[[], None]:
        held = {self._values[symbol] for symbol in self._module.results if isinstance(symbol, ir.Buffer)}
        # Before the first iteration, no memory of ours holds anything.
        saved = [(a, a.copy("K")) for address, a in self._own.items() if address in held and self.stored]

        def restore_memory() -> None:
            for array, contents in saved:
                array[...] = contents

        return self._checkpoint_with(restore_memory)

    def float_errors(self) -> FloatError:
        flags = 0
        while self._flags:
            flags |= self._flags.pop()
        return sticky_flags.errors_in(flags)

    def scalar(self, variable: ir.Var) -> Any:
        return self._values[variable]

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        return self._arrays[self._values[buffer]]
