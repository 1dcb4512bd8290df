"""A program compiled for one grid: its machine code, its tables, and the runs made with them."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.numba import jit, workers
from stencil_nb.compile.backends.numba.driver import ABANDONED, FINAL_AT, Driver, Plan, Storage, code_of
from stencil_nb.compile.backends.numba.kernel import KernelSource
from stencil_nb.compile.backends.numba.support import team
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.fuse import march_axis
from stencil_nb.compile.schedule.tasks import END, is_final_only, plan_tasks

WORK_PER_MEETING = 60_000
"""The least work, in additions, that pays for a thread between two barriers."""
WORK_PER_WAKING = 1_000_000
"""The same where the threads have to be woken for a single pass."""
_WORK_PER_CALL = 100_000_000
"""What the caller's own thread does before it looks for signals."""

# Numba's own convention: where to put the result and an exception, then the arguments.
_DRIVER = ctypes.CFUNCTYPE(
    ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_void_p] * 2
)
_NO_TASKS = np.full(1, END, np.int64)
_NEVER = -(2**63)


def _cells(keys: Iterable[Hashable]) -> np.dtype:
    """A record with the layout that generated code reads and writes."""
    formats = [np.dtype(code_of(key)) for key in keys]
    *offsets, size = itertools.accumulate((max(kind.itemsize, 8) for kind in formats), initial=0)
    return np.dtype(
        {"names": [str(k) for k in offsets], "formats": formats, "offsets": offsets, "itemsize": size}
    )


class Executable:
    device = None

    def __init__(self, program: ir.Program, threads: int, fast_math: bool) -> None:
        self.program = program
        self.driver = driver = Driver(program)
        self.state, self.results = _cells(driver.state), _cells(driver.results)
        self._work = {
            k: sum(work(s.statement) for s in k.kernel.stages if not is_final_only(s)) for k in driver.kernels
        }
        step = sum(amount * driver.repeats[kernel] for kernel, amount in self._work.items())
        least = WORK_PER_MEETING * max(driver.meetings, 1)
        self.threads = max(1, min(threads, step // (least if program.loop else max(least, WORK_PER_WAKING))))
        has_inner_loop = program.loop and any(
            isinstance(s, ir.Loop) for s in walk.statements(program.loop.body)
        )
        self.trips_in_caller = (
            0 if self.threads > 1 or has_inner_loop else max(1, _WORK_PER_CALL // (step + 200))
        )
        """How many trips the caller's thread may run at once. Zero where it has to stay free."""

        sources = [*(kernel.source for kernel in driver.kernels), driver.source]
        compiled = [jit.compile_function(source, fast_math) for source in sources]
        self.compile_seconds = sum(seconds for _, seconds in compiled)
        self.machine_code = [code for code, _ in compiled]
        self.drive = _DRIVER(self.machine_code[-1].address)

        self.fixed: dict[Hashable, Any] = dict.fromkeys(driver.state, 0) | driver.constants
        self._tables: list[np.ndarray] = []
        self._planes: dict[ir.Buffer, int] = {}
        for key in driver.state:
            if isinstance(key, Plan):
                self.fixed[key] = self._plan(
                    key.kernel, key.final, self.machine_code[driver.kernels.index(key.kernel)]
                )
        made = {s.buffer for s in walk.statements(program.body) if isinstance(s, ir.Allocate)}
        made.update(*(kernel.partials.values() for kernel in driver.kernels))
        pooled = {key.buffer for key in driver.state if isinstance(key, Storage)}
        self.storage: dict[Hashable, tuple[Any, ...]] = {}
        for key in driver.state:
            if isinstance(key, Storage) or (isinstance(key, ir.Buffer) and key in made - pooled):
                self.storage[key] = self._layout(key.buffer if isinstance(key, Storage) else key)

    @property
    def kernels(self) -> list[KernelSummary]:
        found = []
        for source in self.driver.kernels:
            spans = tuple(span for stage in source.kernel.stages for span in stage.statement.spans)
            found.append(KernelSummary(source.name, spans, source.kernel.reason))
        loose = tuple(span for statement in self.driver.element_statements for span in statement.spans)
        return [*found, KernelSummary("drive", loose, "")] if loose or not found else found

    def _keep(self, table: Any) -> int:
        self._tables.append(np.ascontiguousarray(table, np.int64))
        return self._tables[-1].ctypes.data

    def _plan(self, source: KernelSource, final: bool, code: jit.Compiled) -> int:
        stores_all = final or Plan(source, True) not in self.driver.state
        parts = max(1, min(self.threads, self._work[source] * 4 // WORK_PER_MEETING))
        tasks = plan_tasks(source.kernel, parts, stores_all, self.program.outputs if stores_all else ())
        for buffer, planes in tasks.planes.items():
            self._planes[buffer] = max(planes, self._planes.get(buffer, 0))
        cells = [code.address, self._keep(source.sizes), bool(tasks.wedges)]
        for thread in range(self.threads):
            cells += [
                self._keep(phase[thread] if thread < len(phase) else _NO_TASKS)
                for phase in (tasks.trapezoids, tasks.wedges)
            ]
        return self._keep(cells)

    def _layout(self, buffer: ir.Buffer) -> tuple[list[int], np.dtype, None, int, list[int]]:
        """The arguments of `np.ndarray` for a buffer. A folded one gets only the planes that it uses."""
        shape, axis = list(buffer.shape), march_axis(buffer) if buffer in self._planes else None
        if axis is not None and buffer.strides[axis] * shape[axis] == buffer.size:
            shape[axis] = self._planes[buffer]
        return (
            shape,
            buffer.dtype,
            None,
            0,
            [stride * buffer.dtype.itemsize * (buffer.size > 0) for stride in buffer.strides],
        )

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        return Launch(self, scalars, arrays)


class Launch:
    device_seconds = 0.0

    def __init__(
        self, executable: Executable, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement]
    ) -> None:
        self._executable = executable
        self._values: dict[Any, Any] = executable.fixed | scalars
        self._arrays: dict[int, np.ndarray] = {}
        self.interruption: BaseException | None = None
        self._own: dict[int, np.ndarray] = {}
        self.ended = self.abandoned = self.failed = self.stored = False
        for buffer, (members, distance) in arrays.items():
            self._values[buffer] = self._hold(members[0]) + distance
        for key, layout in executable.storage.items():
            array = np.ndarray(*layout)
            self._values[key] = self._hold(array)
            self._own[self._values[key]] = array
        self._loop = executable.program.loop
        self._moves = [(carry.symbol, carry.initial) for carry in self._loop.carries] if self._loop else []

    def _hold(self, array: np.ndarray) -> int:
        address = array.ctypes.data
        if array.size or array.flags.owndata:
            self._arrays[address] = array
        return address

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        executable, values, loop = self._executable, self._values, self._loop
        if loop:
            values.update([(symbol, values[source]) for symbol, source in self._moves])
            self._moves = [(carry.symbol, carry.following) for carry in loop.carries]
            values[FINAL_AT] = counters[-1] if final else _NEVER
            values[loop.counter] = values[loop.start] = counters.start
            values[loop.stop] = counters[: executable.trips_in_caller or None][-1] + counters.step
        results, requested = self._drive(request)
        values.update(zip(executable.driver.results, results, strict=True))
        self.abandoned = values[ABANDONED]
        self.failed = self.abandoned and requested < Request.ABANDON
        if loop is None:
            return int(not self.abandoned)
        self.ended = loop.proceed is not None and not values[loop.proceed] and not self.abandoned
        self.stored = FINAL_AT not in executable.driver.state or values[loop.counter] == values[FINAL_AT]
        return int(values[loop.counter] - counters.start) // counters.step + (not self.abandoned)

    def _drive(self, request: Callable[[], Request]) -> tuple[tuple[Any, ...], int]:
        """The driver's results, and the last request that it was given."""
        executable = self._executable
        state = np.array(
            tuple(map(self._values.__getitem__, executable.driver.state)), executable.state
        ).tobytes()
        # One block holds the team, Numba's two return slots, the results and what threads share.
        returned, results = 8 * team.TEAM_CELLS, 8 * team.TEAM_CELLS + 16
        shared = results + executable.results.itemsize
        block = ctypes.c_int64 * (shared // 8 + 2 * executable.driver.most_shared)
        cells = block(executable.threads, workers.YIELD_ADDRESS)
        base = ctypes.addressof(cells)

        def share(thread: int) -> None:
            executable.drive(
                base + returned, base + returned + 8, base, thread, state, base + results, base + shared
            )

        def ask(wish: Request | None = None) -> None:
            cells[team.REQUEST] = max(cells[team.REQUEST], wish or request())

        try:
            if executable.trips_in_caller:
                share(0)
            else:
                workers.run_on_threads(executable.threads, share, ask, lambda: ask(Request.ABANDON))
        except BaseException as error:  # From a signal handler. The trips that have run still count.
            if not cells[team.WRITTEN]:
                raise
            self.interruption = error
        return np.frombuffer(memoryview(cells), executable.results, 1, results).item(), cells[team.REQUEST]

    def checkpoint(self) -> Callable[[], None]:
        values, moves, ended = dict(self._values), self._moves, self.ended
        held = {values[symbol] for symbol in self._executable.driver.results if isinstance(symbol, ir.Buffer)}
        # Before the first trip, no memory of ours holds anything.
        saved = [
            (array, array.copy("K"))
            for address, array in self._own.items()
            if address in held and self.stored
        ]

        def restore() -> None:
            self._values, self._moves, self.ended = values, moves, ended
            self.abandoned = self.failed = False
            for array, contents in saved:
                array[...] = contents

        return restore

    def scalar(self, variable: ir.Var) -> Any:
        return self._values[variable]

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        return self._arrays[self._values[buffer]]
