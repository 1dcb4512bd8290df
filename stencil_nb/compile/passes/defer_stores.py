"""Store a temporary that only the user reads on the final iteration alone.

Right because each iteration allocates it anew, and the user can look only after an iteration marked as final.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def defer_stores(program: ir.Program) -> ir.Program:
    if not program.has_final_iteration:
        return program
    unread = walk.allocated(program.body).difference(walk.readers(program.body))

    def deferred(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Assign) and statement.target.buffer in unread:
            return (replace(statement, final_only=True),)
        return (statement,)

    return walk.expand(program, deferred)
