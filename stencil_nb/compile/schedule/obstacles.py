"""What keeps statements out of one kernel, on a CPU and on a GPU alike.

Both fusers go through a block in order, and collect array statements in an open kernel. A scalar statement
runs ahead of the open kernel if it can. An `Obstacle` closes the kernel, and the report shows its message:

    u += 1
    k = 2 * dt          runs ahead
    v += k * u          joins the kernel
    top = u[5, 5]       "an element of u is read between"
"""

from collections.abc import Sequence

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap

MAX_DISTANCE = 6
"""Offsets up to this are part of a stencil's shape. Larger ones come from the size of the grid."""


class Obstacle(Exception):
    """Why statements cannot share a kernel, or iterations a pass over memory. The message is for the user."""


def lies_between(statement: ir.If | ir.AnyLoop) -> str:
    kind = "branch" if isinstance(statement, ir.If) else "loop"
    return f"a {kind} on line {statement.span.line} lies between"


def between_iterations(statement: ir.ArrayStatement | ir.Call | ir.Communicate | ir.AnyLoop) -> Obstacle:
    """What a reduction, a call, a message or an inner loop does to temporal blocking."""
    if isinstance(statement, ir.Communicate):
        return Obstacle("the ranks exchange data in each iteration")
    if isinstance(statement, ir.AnyLoop):
        return Obstacle(f"the loop on line {statement.span.line} lies between its iterations")
    awaited = statement.routine.name if isinstance(statement, ir.Call) else "the reduction"
    return Obstacle(f"each iteration waits for {awaited} on line {statement.spans[-1].line}")


def require_room(fused: Sequence[ir.ArrayStatement], most: int) -> None:
    if len(fused) == most:
        raise Obstacle(f"a kernel holds at most {most} statements")


def require_no_pending_reduction(statement: ir.Statement, fused: Sequence[ir.ArrayStatement]) -> None:
    """A reduction has no result until its whole kernel has run."""
    needed = [*walk.reads(statement), *walk.symbols(*walk.accesses(statement))]
    for earlier in fused:
        if isinstance(earlier, ir.Reduce) and earlier.result in needed:
            raise Obstacle(f"the reduction on line {earlier.spans[-1].line} has to finish first")


def require_can_run_ahead(statement: ir.Statement, fused: Sequence[ir.ArrayStatement]) -> None:
    """`statement` is no array statement, and follows the `fused` ones in the program."""
    if isinstance(statement, ir.If | ir.AnyLoop):
        raise Obstacle(lies_between(statement))
    if isinstance(statement, ir.Communicate):
        raise Obstacle("the ranks exchange data between")
    if isinstance(statement, ir.Call):
        raise Obstacle(
            f"the call of {statement.routine.name} on line {statement.spans[-1].line} lies between"
        )
    if isinstance(statement, ir.Swap):
        raise Obstacle(f"{statement.buffer.label} changes memory between")
    for load in walk.accesses(statement):
        if any((target := walk.target_of(s)) and may_overlap(load, (), target, s.shape) for s in fused):
            raise Obstacle(f"an element of {load.buffer.label} is read between")
    require_no_pending_reduction(statement, fused)
