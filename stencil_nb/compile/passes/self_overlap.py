"""Break an antidependence: split a statement that reads what it overwrites into "compute" and "store".

    u[1:] += u[:-1]      ->      new_u = u[1:] + u[:-1]; u[1:] = new_u

Afterwards the elements of every statement are independent, so threads may take them in any order. Where the
overlap is near, storage folding later cuts the temporary down to a few planes.

Needs: nothing. Run after `order_axes`, it lays the temporary out as the target is.
Right because a statement reads all before it writes, and the two statements do just that.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import reads_what_it_overwrites


def separate_self_overlap(program: ir.Program) -> ir.Program:
    return walk.expand(program, _separated)


def _separated(statement: ir.Statement) -> ir.Block:
    if not isinstance(statement, ir.Assign) or not reads_what_it_overwrites(statement):
        return (statement,)
    old, shape = statement.target.buffer, statement.shape
    buffer = ir.dense_buffer(f"new_{old.name}", old.dtype, shape, old.users_name)
    new = ir.Access(buffer, ir.identity(len(shape)))
    return ir.Allocate(buffer), replace(statement, target=new), replace(statement, value=new)
