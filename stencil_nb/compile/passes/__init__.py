"""Pure functions from programs to programs."""

from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.axes import order_axes
from stencil_nb.compile.passes.final_trip import defer_to_final_trip
from stencil_nb.compile.passes.forward import forward_temporaries
from stencil_nb.compile.passes.inline_scalars import inline_scalars
from stencil_nb.compile.passes.overwrites import rename_overwrites
from stencil_nb.compile.passes.prune import prune
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.compile.passes.shorten import shorten_selections
from stencil_nb.compile.passes.snapshots import require_cheap_snapshots
from stencil_nb.compile.passes.vectorise import vectorise_loops


def optimise(program: Program) -> Program:
    """Raise Decline where the result would pass the bound in `ir/growth.py`."""
    program = prune(vectorise_loops(prune(program)))
    program = prune(forward_temporaries(prune(rename_overwrites(program))))
    require_cheap_snapshots(program)
    program = prune(shorten_selections(program))
    program = separate_self_overlap(order_axes(inline_scalars(program)))
    return defer_to_final_trip(program)
