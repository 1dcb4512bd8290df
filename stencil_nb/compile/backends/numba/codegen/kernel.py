"""Source for a fused kernel: a function for each of its stages.

A call does one stage over the planes and columns that it is given. No size of the grid appears in the text.
Extents, origins, strides and far offsets are read from tables, so another grid of the same structure, and
every tiling, has the same source, and therefore the same machine code.
"""

import itertools
from collections.abc import Collection, Mapping

from stencil_nb.compile.backends.numba.codegen.addressing import known_strides, memory_name
from stencil_nb.compile.backends.numba.codegen.expressions import Code, cells_of, type_name
from stencil_nb.compile.backends.numba.codegen.loop_nest import Nest
from stencil_nb.compile.backends.numba.support.table_layout import Record
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK, CpuStage
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way


class KernelSource:
    def __init__(
        self, kernel: CpuKernel, name: str, visible: Collection[ir.Symbol], settings: ScheduleSettings
    ) -> None:
        self.kernel, self.name = kernel, name
        self.partials: dict[ir.Var, ir.Buffer] = {}
        """For each reduction, a result for each of its planes or blocks."""
        taken = [
            [*walk.symbols(*s.accesses, s.statement.value), *self._partials_of(s)] for s in kernel.stages
        ]
        self.arguments: list[ir.Symbol] = list(dict.fromkeys(itertools.chain(*taken)))
        """What a launch puts into its record, in order."""
        sizes = (cells_of([symbol]) for symbol in self.arguments)
        *starts, self.first_shown = itertools.accumulate(sizes, initial=Record.ARGUMENTS)
        cells = dict(zip(self.arguments, starts, strict=True))
        self.shown = [buffer for buffer in kernel.folded if buffer in visible and buffer in cells]
        """The folded temporaries that the final iteration also stores whole."""
        self.stages = [
            StageSource(self, stage, f"{name}_stage_{number}", {s: cells[s] for s in symbols}, settings)
            for number, (stage, symbols) in enumerate(zip(kernel.stages, taken, strict=True))
        ]

    def _partials_of(self, stage: CpuStage) -> list[ir.Buffer]:
        if not (result := stage.scalar_result):
            return []
        planes = stage.maps[STREAMING].count
        count = -(-planes // SUM_BLOCK) if stage.is_1d_reduction else planes
        self.partials[result] = ir.Buffer("partials", result.dtype, (count,), (1,))
        return [self.partials[result]]


class StageSource:
    def __init__(
        self,
        kernel: KernelSource,
        stage: CpuStage,
        name: str,
        arguments: Mapping[ir.Symbol, int],
        settings: ScheduleSettings,
    ) -> None:
        """`arguments` has the cell of the kernel's record in which each lies."""
        give_way()
        self.sizes = list(arguments.values())
        code = Code()
        formals = [_formal(code, symbol) for symbol in arguments]
        code.add('start, stop, left, right, wavefront = read(part, 0, "qqqqq")')
        Nest(code, kernel.kernel, stage, self.sizes, kernel.partials, settings).write()
        head = [f"def {name}(", "    task: Table, sizes: Table, part: Table, *,", *formals, "):"]
        self.source = code.names.resolve("\n".join([*head, *code.lines, ""]))


def _formal(code: Code, symbol: ir.Symbol) -> str:
    if isinstance(symbol, ir.Var):
        return f"    {code.name(symbol)}: {type_name(symbol.dtype)},"
    strides = "".join(f", {stride}" for stride in known_strides(symbol))
    return f"    {memory_name(code, symbol)}: Memory({type_name(symbol.dtype)}{strides}),"
