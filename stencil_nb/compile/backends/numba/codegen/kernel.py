"""Source for a fused kernel, or a part of a long one: its arguments, and a branch for each stage.

A call does one stage over the planes and columns that it is given. No size of the grid appears in the text.
Extents, origins, strides and far offsets are read from tables, so another grid of the same structure, and
every tiling, has the same source, and therefore the same machine code.
"""

from collections.abc import Collection

from stencil_nb.compile.backends.numba.codegen.addressing import known_strides, memory_name
from stencil_nb.compile.backends.numba.codegen.expressions import Code, type_name
from stencil_nb.compile.backends.numba.codegen.loop_nest import Nest
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK, CpuStage
from stencil_nb.compile.schedule_settings import ScheduleSettings

STAGES_PER_FUNCTION = 16
"""Numba's compile time grows faster than the length of a function."""


class KernelSource:
    def __init__(
        self,
        kernel: CpuKernel,
        stages: list[CpuStage],
        name: str,
        visible: Collection[ir.Symbol],
        settings: ScheduleSettings,
    ) -> None:
        self.kernel, self.stages, self.name = kernel, stages, name
        self.sizes: list[int] = []
        self.partials: dict[ir.Var, ir.Buffer] = {}
        """For each reduction, a result for each of its planes or blocks."""
        for stage in stages:
            if result := stage.scalar_result:
                planes = stage.maps[STREAMING].count
                count = -(-planes // SUM_BLOCK) if stage.is_1d_reduction else planes
                self.partials[result] = ir.Buffer("partials", result.dtype, (count,), (1,))
        used = walk.symbols(*(e for stage in stages for e in (*stage.accesses, stage.statement.value)))
        self.arguments: list[ir.Symbol] = [*used, *self.partials.values()]
        self.shown = [buffer for buffer in kernel.folded if buffer in visible and buffer in used]
        """The folded temporaries that the final iteration also stores whole."""
        self.code = code = Code()
        for symbol in self.arguments:
            code.name(symbol)
        code.add("stage = task[0]")
        code.add('start, stop, left, right, wavefront = read(part, 0, "qqqqq")')
        for number, stage in enumerate(stages):
            with code.under(f"{'elif' if number else 'if'} stage == {number}"):
                Nest(code, kernel, stage, self.sizes, self.partials, settings).write()
        formals = ["task: Table", "sizes: Table", "part: Table", *map(self._formal, self.arguments)]
        self.source = code.names.resolve(
            "\n".join([f"def {name}(", *(f"    {formal}," for formal in formals), "):", *code.lines, ""])
        )

    def _formal(self, symbol: ir.Symbol) -> str:
        if isinstance(symbol, ir.Var):
            return f"{self.code.name(symbol)}: {type_name(symbol.dtype)}"
        strides = "".join(f", {stride}" for stride in known_strides(symbol))
        return f"{memory_name(self.code, symbol)}: Memory({type_name(symbol.dtype)}{strides})"
