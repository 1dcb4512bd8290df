"""A program as one CUDA module."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.cuda.codegen import small_phases
from stencil_nb.compile.backends.cuda.codegen.control import (
    CONTROL_KERNEL,
    FAILED,
    FINISHED,
    GO_ON,
    Control,
    Phase,
)
from stencil_nb.compile.backends.cuda.codegen.expressions import Code, type_name
from stencil_nb.compile.backends.cuda.codegen.kernel import KernelSource
from stencil_nb.compile.backends.cuda.codegen.layout import Layout
from stencil_nb.compile.backends.cuda.codegen.resident import MOST_SHARED_BYTES, NAME, TEAMS, ResidentKernel
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.backends.cuda.usage import usages
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.pipeline import Pass, run_passes
from stencil_nb.compile.schedule.gpu.cards import Properties
from stencil_nb.compile.schedule.gpu.exchanges import overlap_exchanges, spell_out_refreshes
from stencil_nb.compile.schedule.gpu.pipeline import PASSES
from stencil_nb.compile.schedule.gpu.resident import ResidentPlan, plan_resident
from stencil_nb.compile.schedule.gpu.tiles.solver import tileable_loops
from stencil_nb.compile.schedule_settings import ScheduleSettings

_HEADERS = ("numpy.cuh", "primitives.cuh", "stencil.cuh")
_TILES = "tiles/tiles.cuh"


@functools.cache
def _header(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def generate(program: ir.Program, settings: ScheduleSettings, device: Properties) -> "Module":
    passes = list(PASSES)
    if walk.communicates(program.body):
        program = run_passes(program, [Pass(spell_out_refreshes)])
        passes += [Pass(overlap_exchanges, (bool(settings.overlap),))] * (settings.overlap is not False)
    lowered = run_passes(program, passes)
    module = Module(program, lowered, settings, plan_resident(lowered, settings, device))
    if module.resident and module.layout.record.itemsize + 8 * module.resident.words > MOST_SHARED_BYTES:
        return Module(program, lowered, settings, ResidentPlan("resident=off, since the loop is too long"))
    return module


class Module:
    def __init__(
        self,
        program: ir.Program,
        lowered: ir.Program,
        settings: ScheduleSettings,
        resident_plan: ResidentPlan,
    ) -> None:
        """`lowered` is `program` after the GPU's passes."""
        self.settings, self.resident_plan = settings, resident_plan
        is_resident = bool(resident_plan.block_counts)
        flows_to = walk.flows_to(program.body)
        targets = {target.buffer for target in map(walk.target_of, walk.statements(program.body)) if target}
        targets |= {
            b for s in walk.statements(program.body) if isinstance(s, ir.Communicate) for b in s.buffers
        }
        self.changed = {s for s in program.inputs if not targets.isdisjoint((s, *flows_to.get(s, ())))}
        """The inputs whose memory may be written."""
        loops = {} if is_resident else tileable_loops(program, settings)
        self.untiled = {counter: reason for counter, reason in loops.items() if isinstance(reason, str)}
        """By their counters: why large loops cannot run in tiles."""
        self.usages = usages(program)
        self.before_passes = program
        self.program = program = lowered
        self.back_buffers = {
            s.buffer: s.back for s in walk.statements(program.body) if isinstance(s, ir.Swap)
        }
        self.layout = Layout(program)
        tileable = {counter: loop for counter, loop in loops.items() if not isinstance(loop, str)}
        self.control = control = Control(self.layout, flows_to, tileable, is_resident)
        self.resident: ResidentKernel | None = None
        self.entries = {kernel.name: kernel.source for kernel in control.kernels if kernel.is_launched}
        """The kernels that the host can launch, each with the source that quotes the user's lines."""
        self._headers: tuple[str, ...] = _HEADERS
        self._index = f"typedef {type_name(self.layout.index_type)} Index;"
        functions = [
            *(k.source for k in control.kernels),
            control.source,
        ]
        if is_resident:
            self.resident = ResidentKernel(control.kernels, control.touches_arrays, self.layout)
            self.entries = {NAME: "\n".join(functions)}
            self._index += f"\n#define STENCIL_TEAMS {TEAMS}"
            self._headers += ("resident.cuh",)
            functions.append(self.resident.source)
        else:
            self.entries["control"] = control.source
            if small := control.small_kernels:
                last = small_phases.small_phases_source(small), small_phases.CONTROL_KERNEL
                functions = [f"{small_phases.HEAD};\n", *functions, *last]
            else:
                functions = [f"{GO_ON};\n", *functions, CONTROL_KERNEL]
        endings = f"enum {{ FINISHED = {FINISHED}, FAILED = {FAILED} }};\n"
        self._declarations = "\n".join([endings, self.layout.declaration()])
        self._body = "\n".join([self._declarations, *functions])

    def listing(self, tiles: Sequence[TileKernel] = ()) -> str:
        headers = (*_HEADERS, _TILES) if tiles else self._headers
        includes = (f'#include "{name}"' for name in headers)
        return "\n".join([self._index, *includes, "", self._body, *(kernel.source for kernel in tiles)])

    @functools.cached_property
    def source(self) -> str:
        codes = [self.control.code, *(kernel.code for kernel in self.control.kernels)]
        return self._to_compile(self._headers, self._body, codes)

    def source_with(self, kernel: TileKernel) -> str:
        """A pass's kernel alone. It is compiled apart, since it takes far longer than the rest."""
        return self._to_compile((*_HEADERS, _TILES), f"{self._declarations}\n{kernel.source}", [kernel.code])

    def _to_compile(self, headers: Sequence[str], body: str, codes: Sequence[Code]) -> str:
        """With the headers, and without the user's quoted lines, which make no different code."""
        body = re.sub(r"^ *//.*\n", "", body, flags=re.MULTILINE)
        # A variable may have the name of one of the compiler's macros, such as `linux` or `NAN`.
        names = {*self.layout.fields.values(), *(name for code in codes for name in code.names.final)}
        freed = (f"#undef {name}" for name in sorted(names))
        return "\n".join([self._index, *map(_header, headers), *freed, body])

    def kernels_in(self, counter: ir.Var) -> list[KernelSource]:
        """Those of a loop's own body."""
        items = self.control.loops[counter].items if counter in self.control.loops else []
        return [kernel for item in items if isinstance(item, Phase) for kernel in item.kernels]

    def replaced_by(self, phase: TiledPhase) -> list[KernelSource]:
        """The kernels that do a pass's work when there are no tiles."""
        spans, kernels = set(phase.spans), self.kernels_in(phase.loop.step.loop.counter)
        return [k for k in kernels if any(spans.issuperset(s.spans) for s in k.kernel.statements)]

    @property
    def kernels(self) -> list[KernelSummary]:
        found = []
        for source in self.control.kernels:
            fused = tuple(span for statement in source.kernel.statements for span in statement.spans)
            found.append(KernelSummary(source.name, fused, source.kernel.reason))
        spans = [span for statement in self.control.element_statements for span in statement.spans]
        spans += [span for call in self.control.calls.values() for span in call.spans]
        serial = tuple(dict.fromkeys(loop.span for loop in self.control.serial_loops))
        if spans or serial or not found:
            found.append(KernelSummary("control", tuple(spans), "", serial))
        return found
