"""Double buffering on the CPU, for arrays that fit in cache.

    for n: new_u = u[1:-1] + u[2:]; u[1:-1] = new_u      ->      for n: back[1:-1] = u[1:-1] + u[2:]; swap

Storing the temporary back takes a third of the time once the data is in cache. A back buffer saves that, and
at such sizes its memory is no loss. Here it starts as a copy of the array, so steady edges are never copied.

Needs: an optimised program, and a back end that fills each back buffer before the loop.
Right because of what `double_buffering.py` and `boundary_copies.py` show. Only an input without gaps, on
which no other array lies, gets a back buffer.
"""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.lowering.boundary_copies import Edges
from stencil_nb.compile.passes.lowering.double_buffering import back_buffers, double_buffer, pays_to_swap
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates
from stencil_nb.compile.passes.self_overlap import separate_self_overlap


def give_back_buffers(program: ir.Program) -> ir.Program:
    inputs = [symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer)]
    dense = {b for b in inputs if b.strides == b.packed_strides} - program.shared
    joined = rejoin_updates(program)
    edges = Edges(joined.body)
    swapped = double_buffer(joined, dense, {b for b in dense if _has_changing_edges(b, edges)})
    return separate_self_overlap(order_axes(swapped)) if back_buffers(swapped) else program


def _has_changing_edges(buffer: ir.Buffer, edges: Edges) -> bool:
    updates = [s for s in edges.writers_of(buffer) if isinstance(s, ir.Assign) and pays_to_swap(s)]
    return len(updates) != 1 or not edges.are_steady(updates[0])
