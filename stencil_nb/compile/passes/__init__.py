"""Pure functions from programs to programs."""

from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.defer_stores import defer_stores
from stencil_nb.compile.passes.inline_scalars import inline_scalars
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries
from stencil_nb.compile.passes.loops_to_arrays import loops_to_arrays
from stencil_nb.compile.passes.rename_temporaries import rename_temporaries
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.compile.passes.shorten import shorten_selections
from stencil_nb.compile.passes.view_copies import require_cheap_snapshots


def optimise(program: Program) -> Program:
    """Raise Decline where the result would pass the bound in `ir/growth.py`."""
    program = eliminate_dead_code(loops_to_arrays(eliminate_dead_code(program)))
    program = eliminate_dead_code(inline_temporaries(eliminate_dead_code(rename_temporaries(program))))
    require_cheap_snapshots(program)
    program = eliminate_dead_code(shorten_selections(program))
    program = separate_self_overlap(order_axes(inline_scalars(program)))
    return defer_stores(program)
