"""A program as Numba source, with all that the host needs to run it. `driver.generate` makes one."""

from collections.abc import Hashable
from dataclasses import dataclass

from stencil_nb.compile.backends.numba.codegen.kernel import KernelSource
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup

ABANDONED = ir.Var("abandoned", ir.BOOL)
"""The driver has left an iteration part way."""
SCRATCH = ir.Var("scratch", ir.INT)
"""The address of the memory that holds the folded temporaries."""


@dataclass(frozen=True)
class Module:
    program: ir.Program
    """After the CPU's passes."""
    groups: list[FusionGroup]
    back_buffers: dict[ir.Buffer, ir.Buffer]
    kernels: list[KernelSource]
    driver_source: str
    state: dict[Hashable, float]
    """What the driver reads at its start, in order. Each has the value that the program fixes, or 0."""
    results: list[ir.Symbol]
    """What the driver writes at its end, in order."""
    element_statements: list[ir.Assign]
    """The stores to single elements that the driver makes itself."""
    calls: dict[ir.Call, float]
    """Each with about how often it is made in one iteration of the outermost loop."""
    barriers: float
    """About how many barriers the threads pass in one iteration of the outermost loop."""
    most_shared: int
    """The most scalars that a thread passes to the others after running a loop alone."""

    @property
    def sources(self) -> list[str]:
        return [*(stage.source for kernel in self.kernels for stage in kernel.stages), self.driver_source]
