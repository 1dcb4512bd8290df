"""Source for a fused kernel: a function for each of its stages, or for several that share a row loop.

A call does one stage over the planes and columns that it is given. No size of the grid appears in the text.
Extents, origins, strides and far offsets are read from tables, so another grid of the same structure, and
every tiling, has the same source, and therefore the same machine code.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

from stencil_nb.compile.backends.numba.codegen.addressing import folded_planes, known_strides, memory_name
from stencil_nb.compile.backends.numba.codegen.expressions import Code, cells_of, type_name
from stencil_nb.compile.backends.numba.codegen.loop_nest import Nest
from stencil_nb.compile.backends.numba.support.table_layout import Record
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.row_fusion import RowLoop
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK, CpuStage
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way


class KernelSource:
    def __init__(
        self,
        kernel: CpuKernel,
        loops: Sequence[RowLoop],
        name: str,
        visible: Collection[ir.Symbol],
        settings: ScheduleSettings,
        is_single_pass: bool,
    ) -> None:
        self.kernel, self.name = kernel, name
        self.is_single_pass = is_single_pass
        """It is in a loop, each of whose iterations goes over memory."""
        self.partials: dict[ir.Var, ir.Buffer] = {}
        """For each reduction, a result for each of its planes or blocks."""
        taken = [[symbol for stage in loop.members for symbol in self._taken_by(stage)] for loop in loops]
        self.arguments: list[ir.Symbol] = list(dict.fromkeys(itertools.chain(*taken)))
        """What a launch puts into its record, in order."""
        sizes = (cells_of([symbol]) for symbol in self.arguments)
        *starts, self.first_shown = itertools.accumulate(sizes, initial=Record.ARGUMENTS)
        cells = dict(zip(self.arguments, starts, strict=True))
        self.shown = [buffer for buffer in kernel.folded if buffer in visible and buffer in cells]
        """The folded temporaries that the final iteration also stores whole."""
        self.stages = [
            StageSource(self, loop, f"{name}_stage_{number}", {s: cells[s] for s in symbols}, settings)
            for number, (loop, symbols) in enumerate(zip(loops, taken, strict=True))
        ]

    def _taken_by(self, stage: CpuStage) -> list[ir.Symbol]:
        return [*walk.symbols(*stage.accesses, stage.statement.value), *self._partials_of(stage)]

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
        loop: RowLoop,
        name: str,
        arguments: Mapping[ir.Symbol, int],
        settings: ScheduleSettings,
    ) -> None:
        """`arguments` has the cell of the kernel's record in which each lies."""
        give_way()
        self.loop, self.sizes, stage = loop, list(arguments.values()), loop.as_stage()
        self.planes = [(loop.member_with(access), access) for access in folded_planes(kernel.kernel, stage)]
        """For each slot in a ring: the number of a stage that touches the plane, and how it does."""
        code = Code()
        formals = [_formal(code, symbol) for symbol in arguments]
        code.add('start, stop, left, right, wavefront = read(part, 0, "qqqqq")')
        Nest(code, kernel.kernel, loop, self.sizes, kernel.partials, settings).write(kernel.is_single_pass)
        head = [f"def {name}(", "    task: Table, sizes: Table, part: Table, *,", *formals, "):"]
        self.source = code.names.resolve("\n".join([*head, *code.lines, ""]))


def _formal(code: Code, symbol: ir.Symbol) -> str:
    if isinstance(symbol, ir.Var):
        return f"    {code.name(symbol)}: {type_name(symbol.dtype)},"
    strides = "".join(f", {stride}" for stride in known_strides(symbol))
    return f"    {memory_name(code, symbol)}: Memory({type_name(symbol.dtype)}{strides}),"
