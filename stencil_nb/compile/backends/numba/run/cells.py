"""The memory through which the host calls the driver, laid out once for an executable and a plan.

One *block* holds the team, its members, its latches, the state, the results and what a lone thread shares. A
block serves one call at a time, and is kept for the next with the driver's arguments ready made.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends.numba.codegen.expressions import code_of
from stencil_nb.compile.backends.numba.run import scratch, sticky_flags, thread_pool
from stencil_nb.compile.backends.numba.run.call_sites import Sites
from stencil_nb.compile.backends.numba.run.plans import Plan
from stencil_nb.compile.backends.numba.run.python_calls import PythonCalls
from stencil_nb.compile.backends.numba.run.scratch import maker_of, rounded_up
from stencil_nb.compile.backends.numba.support.table_layout import Member, Team
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

if TYPE_CHECKING:
    from stencil_nb.compile.backends.numba.run.executable import Executable

_LINE_CELLS = 16
"""Processors fetch cache lines in pairs."""
_BRIEF_WORK = 20_000_000
"""In additions. The caller is one of a team that does no more, and hears no signal until the team is done."""


class _ComplexRecord:
    """As `struct.Struct`, which knows no complex numbers."""

    def __init__(self, record: np.dtype) -> None:
        self._record = record

    def pack_into(self, memory: memoryview, offset: int, *items: Any) -> None:
        np.frombuffer(memory, self._record, 1, offset)[0] = items

    def unpack_from(self, memory: memoryview, offset: int) -> Any:
        return np.frombuffer(memory, self._record, 1, offset).item()


def _codec(keys: Iterable[Hashable], record: np.dtype) -> struct.Struct | _ComplexRecord:
    codes = [code_of(key) for key in keys]
    if "F" in codes or "D" in codes:
        return _ComplexRecord(record)
    return struct.Struct("".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes))


class Layout:
    """It does not keep its executable alive."""

    def __init__(self, executable: Executable, plan: Plan) -> None:
        module, plans, program = executable.module, executable.plans, executable.program
        self.tables = tables = plans.tables(plan)
        self.plan, self.threads, self.drive = plan, plan.threads, executable.drive
        self.scratch_bytes = max((each.scratch_bytes for each in tables), default=0)
        self.launches: dict[Hashable, int] = {
            source: address for each in tables for source, address in each.launches.items()
        }
        self.sites = Sites(module.calls, self.threads, executable.calling)
        self.launches |= self.sites.addresses
        self.routines, self.record_cells = executable.routines, plans.record_cells
        queue_cells = max((each.queue_cells for each in tables), default=0)
        self.member_cells = rounded_up(Member.STAGED + self.record_cells + queue_cells, _LINE_CELLS)
        self.latches_at = 8 * (Team.CELLS + self.threads * self.member_cells)
        self.state_at = self.latches_at + 8 * (2 * self.threads + _LINE_CELLS)
        self.results_at = self.state_at + executable.state.itemsize + 8 * _LINE_CELLS
        self.shared_at = self.results_at + executable.results.itemsize
        self.size = self.shared_at + 16 * module.most_shared
        self.pack = _codec(module.state, executable.state).pack_into
        self.unpack = _codec(module.results, executable.results).unpack_from
        keys = list(module.state)
        self.state_of = operator.itemgetter(*keys) if keys[1:] else lambda values: [values[k] for k in keys]
        self.idle: list[Block] = []

        loop = program.loop
        self.makers = [
            # A reduction that is cut short still gives a possible value.
            (key, maker_of(buffer, is_cleared=key in executable.partials))
            for key, buffer in executable.storage.items()
        ]
        inputs = [symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer) and not symbol.is_tape]
        self.largest = max(inputs, key=lambda buffer: buffer.size, default=None)
        """Rings line up with this input, which the allocator has put on a multiple of 16 bytes."""
        step = walk.statements(loop.body if loop else program.body)
        has_inner_loop = any(isinstance(statement, ir.AnyLoop) for statement in step)
        self.most_if_brief = (
            0
            if has_inner_loop or executable.threads == 1 or self.sites.in_python
            else _BRIEF_WORK // plans.step
        )
        """The iterations that a team may run with the caller in it."""

    def take(self) -> Block:
        """A cleared block. Append it to `idle` once no thread uses it."""
        try:
            block = self.idle.pop()
        except IndexError:
            return Block(self)
        block.memory[:] = block.cleared
        return block


_layouts: weakref.WeakKeyDictionary[Executable, list[Layout]] = weakref.WeakKeyDictionary()


def layouts_of(executable: Executable) -> list[Layout]:
    """One for each plan that has lately been used, the latest last."""
    try:
        return _layouts[executable]
    except KeyError:
        return _layouts.setdefault(executable, [Layout(executable, executable.plan)])


class Block:
    def __init__(self, layout: Layout) -> None:
        self.memory = memoryview(bytearray(layout.size))
        self.cells = cells = self.memory.cast("q")
        base, threads = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)), layout.threads
        cells[Team.THREADS], cells[Team.YIELD] = threads, thread_pool.YIELD_ADDRESS
        cells[Team.SUBMIT], cells[Team.SWEEP], cells[Team.COPY] = layout.routines
        cells[Team.MEMBERS], cells[Team.LATCHES] = base + 8 * Team.CELLS, base + layout.latches_at
        cells[Team.MEMBER_CELLS], cells[Team.RECORD_CELLS] = layout.member_cells, layout.record_cells
        self.calls = PythonCalls(layout.sites.in_python, cells) if layout.sites.in_python else None
        cells[Team.PYTHON] = self.calls.address if self.calls else 0
        cells[Team.SLEEP], cells[Team.NAP] = thread_pool.SLEEP_ADDRESS, thread_pool.NAP
        cells[Team.CLOCK] = thread_pool.CLOCK_ADDRESS * layout.plan.is_timed
        cells[Team.READ_FLAGS], cells[Team.CLEAR_FLAGS] = sticky_flags.ADDRESSES
        pointer, state = ctypes.c_void_p, ctypes.c_char_p(base + layout.state_at)
        results, shared = pointer(base + layout.results_at), pointer(base + layout.shared_at)
        self.shares: list[Callable[[], object]] = []
        """For each thread: its call of the driver."""
        for thread in range(threads):
            me = Team.CELLS + thread * layout.member_cells
            cells[me + Member.TEAM], cells[me + Member.NUMBER] = base, thread
            arguments = pointer(base + 8 * me), pointer(base), ctypes.c_int64(thread), state, results, shared
            self.shares.append(functools.partial(layout.drive, *arguments))
        self.cleared = bytes(self.memory)
        self.scratch: scratch.Block | None = None

    def run_share(self, thread: int) -> int:
        """Return the flags that it has raised."""
        sticky_flags.clear()
        self.shares[thread]()
        flags: int = sticky_flags.read()
        return flags

    def run_in_caller(self) -> int:
        """Run every share, the first on this thread, and return the flags."""
        if len(self.shares) == 1:
            return self.run_share(0)
        own = sticky_flags.clear, self.shares[0], sticky_flags.read
        return functools.reduce(
            operator.or_, thread_pool.run_with_caller(len(self.shares), self.run_share, own)
        )
