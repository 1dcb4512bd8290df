"""A program as one CUDA module."""

import functools
import re
from pathlib import Path

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.cuda.codegen.control import FAILED, FINISHED, GO_ON, Control
from stencil_nb.compile.backends.cuda.codegen.expressions import type_name
from stencil_nb.compile.backends.cuda.codegen.layout import Layout
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.pipeline import run_passes
from stencil_nb.compile.schedule.gpu.pipeline import PASSES
from stencil_nb.compile.schedule_settings import ScheduleSettings

_HEADERS = ("numpy.cuh", "primitives.cuh", "stencil.cuh")


@functools.cache
def _headers() -> str:
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _HEADERS)


def generate(program: ir.Program, settings: ScheduleSettings) -> "Module":
    return Module(program, run_passes(program, PASSES), settings)


class Module:
    def __init__(self, program: ir.Program, lowered: ir.Program, settings: ScheduleSettings) -> None:
        """`lowered` is `program` after the GPU's passes."""
        self.settings = settings
        flows_to = walk.flows_to(program.body)
        targets = {target.buffer for target in map(walk.target_of, walk.statements(program.body)) if target}
        self.changed = {s for s in program.inputs if not targets.isdisjoint((s, *flows_to.get(s, ())))}
        """The inputs whose memory may be written."""
        self.program = program = lowered
        self.back_buffers = {
            s.buffer: s.back for s in walk.statements(program.body) if isinstance(s, ir.Swap)
        }
        self.layout = Layout(program)
        self.control = Control(self.layout, flows_to)
        self._index = f"typedef {type_name(self.layout.index_type)} Index;"
        functions = [f"{GO_ON};\n", *(kernel.source for kernel in self.control.kernels), self.control.source]
        endings = f"enum {{ FINISHED = {FINISHED}, FAILED = {FAILED} }};\n"
        self._body = "\n".join([endings, self.layout.declaration(), *functions])

    @property
    def listing(self) -> str:
        return "\n".join([self._index, *(f'#include "{name}"' for name in _HEADERS), "", self._body])

    @property
    def source(self) -> str:
        """With the headers, and without the user's quoted lines, which make no different code."""
        body = re.sub(r"^ *//.*\n", "", self._body, flags=re.MULTILINE)
        # A variable may have the name of one of the compiler's macros, such as `linux` or `NAN`.
        scopes = [self.control.code.names, *(kernel.code.names for kernel in self.control.kernels)]
        names = {*self.layout.fields.values(), *(name for scope in scopes for name in scope.final)}
        freed = (f"#undef {name}" for name in sorted(names))
        return "\n".join([self._index, _headers(), *freed, body])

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
