"""A program compiled for one grid: its machine code, its plans, and the memory that a run needs."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.control_flow import PoolMemory
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.codegen.driver import generate
from stencil_nb.compile.backends.numba.codegen.expressions import code_of
from stencil_nb.compile.backends.numba.codegen.module import Module
from stencil_nb.compile.backends.numba.run import scratch
from stencil_nb.compile.backends.numba.run.launch import Launch
from stencil_nb.compile.backends.numba.run.plans import Plan, Plans
from stencil_nb.compile.backends.numba.run.tables import Function
from stencil_nb.compile.backends.numba.run.tuning import Portion, Tuning
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.cpu.transforms import is_native
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WORK_PER_CALL = 100_000_000
"""What the caller's own thread does before it looks for signals."""
_FEWEST_ITERATIONS_IN_CALLER = 16

_DRIVER = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * 2, ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_void_p] * 2
)


def _cells(keys: Iterable[Hashable]) -> np.dtype:
    """A record with the layout that generated code reads and writes."""
    formats = [np.dtype(code_of(key)) for key in keys]
    *offsets, size = itertools.accumulate((max(kind.itemsize, 8) for kind in formats), initial=0)
    return np.dtype(
        {"names": [str(k) for k in offsets], "formats": formats, "offsets": offsets, "itemsize": size}
    )


class Executable:
    device = None

    def __init__(
        self, program: ir.Program, threads: int, fast_math: bool, settings: ScheduleSettings
    ) -> None:
        self.module = module = generate(program, settings)
        self.program = program = module.program
        self.state, self.results = _cells(module.state), _cells(module.results)
        groups, sources = module.groups, module.sources

        routines = ("submit", "sweep", "copy")[: 1 + bool(groups) + any(group.folded for group in groups)]
        units = [*sources, *routines, *["make_call"] * bool(module.calls)]
        compiled, self.compile_seconds = jit.compile_functions(units, fast_math)
        calling = compiled.pop() if module.calls else 0
        addresses = iter(compiled)
        functions = {
            kernel: [Function(next(addresses), np.array(stage.sizes, np.int64)) for stage in kernel.stages]
            for kernel in module.kernels
        }
        self.drive, self.routines = _DRIVER(next(addresses)), [*addresses, 0, 0][:3]

        self.plans = plans = Plans(module, functions, threads, settings)
        self.threads, self.calling = plans.threads, calling
        is_tuned = settings.tune and ((program.loop and groups) or self.threads > 1)
        self.tuning = Tuning(plans, jit.fingerprint(sources, fast_math)) if is_tuned else None
        self._untuned = plans.plan(self.threads, tuple(each[0] for each in plans.candidates(self.threads)))
        if not self.tuning:
            plans.begin_with(self._untuned)
        # A library may keep settings for each thread, so its functions are called on the cell's own.
        is_wanted = self.threads == 1 or not all(map(is_native, module.calls))
        self.runs_in_caller = is_wanted and not _may_be_long(program, self.plans.step)

        self.back_buffer_bytes = sum(scratch.pages_for(buffer.nbytes) for buffer in module.back_buffers)
        self.partials = {buffer for kernel in module.kernels for buffer in kernel.partials.values()}
        self.storage = dict(_storage(module, self.partials))

    @property
    def plan(self) -> Plan:
        """The best that is known."""
        return self.tuning.best if self.tuning else self._untuned

    def portion(self, iterations: int, is_first: bool, in_caller: bool) -> Portion:
        """How many of these iterations to give to one call of the driver, and under which plan."""
        portion = self.tuning.portion(iterations, is_first) if self.tuning else Portion(self.plan, iterations)
        if in_caller and not portion.plan.is_timed:
            return Portion(portion.plan, self.plans.iterations_for(_WORK_PER_CALL, portion.plan))
        return portion

    @property
    def revision(self) -> Hashable:
        return self.tuning and self.tuning.revision

    @property
    def kernels(self) -> list[KernelSummary]:
        found, schedules = [], self.plans.descriptions(self.plan, self.tuning.bases if self.tuning else {})
        for source in self.module.kernels:
            kernel = source.kernel
            if kernel in schedules:
                spans = tuple(span for stage in kernel.stages for span in stage.statement.spans)
                text, count = schedules[kernel]
                name, reason = source.name, kernel.reason
                found.append(KernelSummary(name, spans, reason, schedule=text, iterations_in_a_pass=count))
        loose = tuple(span for statement in self.module.element_statements for span in statement.spans)
        loose += tuple(span for call in self.module.calls for span in call.spans)
        return [*found, KernelSummary("drive", loose, "")] if loose or not found else found

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        return Launch(self, scalars, arrays)


def _may_be_long(program: ir.Program, step_work: int) -> bool:
    """Whether the shortest call of the driver could keep the caller's thread from its signals."""
    step, count = (program.loop.body, _FEWEST_ITERATIONS_IN_CALLER) if program.loop else (program.body, 1)
    inner = [s for s in walk.statements(step) if isinstance(s, ir.AnyLoop) and not _enters_python(s.body)]
    is_heavy = max(step_work, block_work(step)) * count > _WORK_PER_CALL and not _enters_python(step)
    return is_heavy or any(program.loop or not loop.extent for loop in inner)


def _enters_python(block: ir.Block) -> bool:
    """Signals are heard there."""
    return any(isinstance(statement, ir.Call) and not is_native(statement) for statement in block)


def _storage(module: Module, partials: set[ir.Buffer]) -> Iterator[tuple[Hashable, ir.Buffer]]:
    """Each entry of the driver's state that needs memory of our own, and the buffer whose layout it has."""
    pooled = {key.buffer for key in module.state if isinstance(key, PoolMemory)}
    folded = {buffer for group in module.groups for buffer in group.folded} - set(module.program.outputs)
    ahead = {buffer for group in module.groups if group.ahead for buffer in group.ahead.storage}
    whole = (walk.allocated(module.program.body) | partials | ahead) - pooled - folded
    for key in module.state:
        if isinstance(key, PoolMemory):
            yield key, key.buffer
        elif isinstance(key, ir.Buffer) and key in whole:
            yield key, key
