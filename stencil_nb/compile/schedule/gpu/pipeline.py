"""The passes that shape a program for a GPU, before its statements are fused into kernels."""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.lowering.double_buffering import double_buffer
from stencil_nb.compile.passes.lowering.ordered_scatters import order_scatters
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.compile.schedule.gpu.boundaries import untangle_boundaries

PASSES = (
    Pass(rejoin_updates),
    Pass(double_buffer, makes=(ir.Swap,)),
    Pass(order_axes),
    Pass(separate_self_overlap),
    Pass(order_scatters, makes=(ir.AtomicMax, ir.AssignIf)),
    Pass(untangle_boundaries),
)
