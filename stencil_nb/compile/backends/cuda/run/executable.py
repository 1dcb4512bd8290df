"""A program compiled for a GPU or its emulator."""

import functools
import time
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.cuda.codegen.kernel import TOTAL_BYTES
from stencil_nb.compile.backends.cuda.codegen.layout import Field
from stencil_nb.compile.backends.cuda.codegen.module import generate
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.backends.cuda.run.launch import Launch, Shared
from stencil_nb.compile.backends.cuda.run.resident import Pace
from stencil_nb.compile.backends.cuda.run.tile_choice import TileChoice, with_schedules
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings


@functools.lru_cache(maxsize=256)
def load_once(hardware: Hardware, source: str, names: tuple[str, ...], fast_math: bool) -> dict[str, Any]:
    return hardware.load(source, names, fast_math)


class Executable:
    threads = 1

    def __init__(
        self, program: ir.Program, hardware: Hardware, fast_math: bool, settings: ScheduleSettings
    ) -> None:
        module = generate(program, settings, hardware.properties)
        start, misses = time.perf_counter(), load_once.cache_info().misses
        functions = load_once(hardware, module.source, tuple(module.entries), fast_math)
        load = functools.partial(load_once, hardware, fast_math=fast_math)
        self._tiles = [TileChoice(module, phase, hardware, fast_math, load) for phase in module.control.tiled]
        self.compile_seconds = (time.perf_counter() - start) * (load_once.cache_info().misses > misses)
        self.device = hardware
        sizes: dict[Field, int] = {
            field: buffer.nbytes
            for field, buffer in module.control.storage.items()
            if field in module.layout.fields or field in program.outputs
        }
        for kernel in module.control.kernels:
            sizes |= dict.fromkeys(kernel.scratch, kernel.geometry(hardware.properties)[0] * TOTAL_BYTES)
        self._pace = Pace(module, hardware, functions) if module.resident else None
        self.shared = Shared(module, hardware, functions, sizes, self._tiles, self._pace)

    @property
    def revision(self) -> Hashable:
        return self._pace and self._pace.schedule, *(choice.revision for choice in self._tiles)

    @property
    def kernels(self) -> list[KernelSummary]:
        module = self.shared.module
        text = self._pace.schedule if self._pace else module.resident_plan.reason
        first, *others = with_schedules(module, self._tiles)
        return [replace(first, schedule="; ".join(filter(None, (first.schedule, text)))), *others]

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        return Launch(self.shared, scalars, arrays, mirrors)
