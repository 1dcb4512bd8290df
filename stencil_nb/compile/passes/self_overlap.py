"""Split a statement that reads what it overwrites into "compute" and "store".

Afterwards the elements of every statement are independent. The schedule folds the new temporary to a few
planes where the overlap is near, so that this is no copy of the whole array.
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
    target, shape = statement.target, statement.shape
    old, strides = target.buffer, ir.dense_strides(shape, range(len(shape)))
    buffer = ir.Buffer(f"new_{old.name}", old.dtype, shape, strides, stands_for=old.users_name)
    new = ir.Access(buffer, ir.identity(len(shape)))
    return ir.Allocate(buffer), replace(statement, target=new), replace(statement, value=new)
