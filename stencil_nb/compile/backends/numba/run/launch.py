"""One run of a compiled program on CPU threads."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.control_flow import FINAL_AT, DirectCall, ResumableLaunch
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.backends.numba.codegen.module import ABANDONED, SCRATCH
from stencil_nb.compile.backends.numba.run import direct, scratch, sticky_flags, thread_pool
from stencil_nb.compile.backends.numba.run.cells import Block, Layout, layouts_of
from stencil_nb.compile.backends.numba.run.plans import Plan
from stencil_nb.compile.backends.numba.run.scratch import PAGE
from stencil_nb.compile.backends.numba.support.table_layout import Team
from stencil_nb.compile.capture.state.aliasing import address_of
from stencil_nb.compile.errors import OutOfThreads
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir

if TYPE_CHECKING:
    from stencil_nb.compile.backends.numba.run.executable import Executable

_LAYOUTS_KEPT = 8


class Launch(ResumableLaunch):
    """It gets its memory and its threads first, so that no shortage can stop it between two iterations."""

    has_underflowed = False
    """Among the flags that `float_errors` has last read."""

    def __init__(
        self, executable: Executable, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement]
    ) -> None:
        module, self._layouts = executable.module, layouts_of(executable)
        self._executable, self._module, self._layout = executable, module, self._layouts[-1]
        super().__init__(executable.program, module.state | self._layout.launches | scalars)
        self._arrays: dict[int, np.ndarray] = {}
        self._own: dict[int, np.ndarray] = {}
        values = self._values
        for buffer, (members, distance) in arrays.items():
            address = address_of(array := members[0])
            values[buffer] = address + distance
            if array.size or array.flags.owndata:
                self._arrays[address] = array
        for key, make in self._layout.makers:
            values[key] = address = address_of(array := make())
            self._arrays[address] = self._own[address] = array
        self._rings_at = executable.back_buffer_bytes + (values.get(self._layout.largest, 0) & 16)
        self._reserve(self._layout.scratch_bytes)
        values[SCRATCH] = self._scratch.address + self._rings_at
        self._in_caller = executable.runs_in_caller
        if not self._in_caller:
            try:
                thread_pool.hire(executable.threads)
            except OutOfThreads:
                if executable.threads > 1:
                    raise
                self._in_caller = True
        elif executable.threads > 1:
            thread_pool.hire(executable.threads - 1)
        self._is_first = True
        self._flags: list[int] = []

    def direct_call(
        self, scalars: Mapping[ir.Var, int], arrays: Mapping[ir.Buffer, tuple[int, int]]
    ) -> DirectCall | None:
        executable, layout = self._executable, self._layout
        is_brief = executable.runs_in_caller or layout.most_if_brief
        # An array with no elements may have another's address, by which the results are known.
        if (
            self._loop
            or self._module.back_buffers
            or not (is_brief and all(buffer.size for buffer in arrays))
        ):
            return None
        if executable.tuning and executable.tuning.team:
            return direct.on_the_best_team(executable, executable.tuning, scalars, arrays)
        return direct.direct_call(executable, layout, scalars, arrays)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        executable, values, loop = self._executable, self._values, self._loop
        portion = executable.portion(len(counters), self._is_first, self._in_caller)
        self._is_first = False

        def drive(request: Callable[[], Request]) -> int:
            if loop is None:
                self._drive(1, request)
                self.stored = not self.abandoned
                return int(self.stored)
            self._resume(loop, counters, portion.most, final)
            self._drive(min(portion.most, len(counters)), request)
            return self._suspend(loop, counters, FINAL_AT in self._module.state)

        if tuning := executable.tuning:
            with contextlib.suppress(MemoryError):  # The plan in use serves as well.
                self._use(portion.plan)
            values.update(self._layout.launches)
            values[SCRATCH] = self._scratch.address + self._rings_at
            if self._layout.plan == portion.plan:
                return tuning.run(portion, self._layout.tables, drive, request)
        return drive(request)

    def _reserve(self, size: int) -> None:
        """Scratch memory holds nothing from one call of the driver to the next."""
        self._scratch = scratch.reserve(size + self._executable.back_buffer_bytes, self)
        self._scratch_bytes = size

    def _use(self, plan: Plan) -> None:
        if self._layout.plan != plan:
            known = (layout for layout in self._layouts if layout.plan == plan)
            layout = next(known, None) or Layout(self._executable, plan)
            others = [each for each in self._layouts if each is not layout]
            self._layouts[:] = [*others[-_LAYOUTS_KEPT:], layout]
            if layout.scratch_bytes > self._scratch_bytes:
                self._reserve(layout.scratch_bytes)
            self._layout = layout

    def _drive(self, iterations: int, request: Callable[[], Request]) -> None:
        """Call the driver and take its results."""
        layout, values, block = self._layout, self._values, self._layout.take()
        homes = self._fill_back_buffers() if self._module.back_buffers else {}
        layout.pack(block.memory, layout.state_at, *layout.state_of(values))
        cells = block.cells
        cells[Team.SCRATCH] = values[SCRATCH]
        if (calls := block.calls) and self._in_caller:
            calls.listen_to(request)
        try:
            if self._in_caller or iterations <= layout.most_if_brief:
                self._flags.append(block.run_in_caller())
            else:
                self._run_on_threads(block, request)
        except BaseException as error:  # From a signal handler. The iterations that have run still count.
            if not cells[Team.WRITTEN]:
                raise
            self.interruption = error
        if calls:
            self.interruption = calls.finish() or self.interruption
        values.update(zip(self._module.results, layout.unpack(block.memory, layout.results_at), strict=False))
        self.abandoned = values[ABANDONED] or bool(cells[Team.TORN])
        self.failed = self.abandoned and cells[Team.REQUEST] < Request.ABANDON
        layout.idle.append(block)
        for buffer, home in homes.items():
            if values[buffer] != home:
                values[buffer] = ctypes.memmove(home, values[buffer], buffer.nbytes)

    def _fill_back_buffers(self) -> dict[ir.Buffer, int]:
        """Each starts as a copy of its array. Returns the arrays' own memory, in which they have to end."""
        values, back_buffers, address = self._values, self._module.back_buffers, self._scratch.address
        homes = {buffer: values[buffer] for buffer in back_buffers}
        for buffer, home in homes.items():
            # Half a page from the array, so that the processor takes no load for a clash with a recent store.
            values[back_buffers[buffer]] = ctypes.memmove(
                address + (home + PAGE // 2) % PAGE, home, buffer.nbytes
            )
            address += scratch.pages_for(buffer.nbytes)
        return homes

    def _run_on_threads(self, block: Block, request: Callable[[], Request]) -> None:
        def share(thread: int) -> None:
            flags.append(block.run_share(thread))

        def ask(asked: Request | None = None) -> None:
            block.cells[Team.REQUEST] = max(block.cells[Team.REQUEST], asked or request())

        flags = self._flags
        thread_pool.run_on_threads(len(block.shares), share, ask, lambda: ask(Request.ABANDON))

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
        self.has_underflowed = bool(flags & sticky_flags.OF_UNDERFLOW)
        return sticky_flags.errors_in(flags)

    def scalar(self, variable: ir.Var) -> Any:
        return self._values[variable]

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        return self._arrays[self._values[buffer]]
