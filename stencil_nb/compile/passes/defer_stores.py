"""Dead store elimination across iterations: store what only the user reads on the final iteration alone.

    for n: flux = 2 * u; v += 2 * u      ->      for n: (on the final iteration) flux = 2 * u; v += 2 * u

An iteration is *final* if the host reads the outputs after it: at the end of the loop, or of a batch.

Needs: `has_final_iteration`, from `hoist_checks.py`. It gains most once `inline_temporaries.py` has taken the
variable's readers away.
Right because each iteration allocates the array anew, no statement reads it, and the user can look only after
a final iteration.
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
