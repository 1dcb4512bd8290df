"""Split a statement that reads what it overwrites into "compute" and "store".

Afterwards the elements of every statement are independent. The schedule folds the new temporary to a few
planes where the overlap is near, so that this is no copy of the whole array.
"""

from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import (
    Access,
    Allocate,
    Assign,
    Block,
    Buffer,
    Program,
    Statement,
    dense_strides,
    identity,
)
from stencil_nb.compile.ir.overlap import reads_what_it_overwrites


def separate_self_overlap(program: Program) -> Program:
    def separate(block: Block) -> Block:
        return tuple(part for statement in block for part in _separated(statement))

    return replace(program, body=walk.map_blocks(program.body, separate))


def _separated(statement: Statement) -> Block:
    if not isinstance(statement, Assign) or not reads_what_it_overwrites(statement):
        return (statement,)
    target, shape = statement.target, statement.shape
    old, strides = target.buffer, dense_strides(shape, range(len(shape)))
    buffer = Buffer(f"new_{old.name}", old.dtype, shape, strides, stands_for=old.users_name)
    new = Access(buffer, identity(len(shape)))
    return Allocate(buffer), replace(statement, target=new), replace(statement, value=new)
