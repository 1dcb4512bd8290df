"""Store a temporary that only the user reads on the final iteration alone.

Right because each iteration allocates it anew, and the user can look only after an iteration marked as final.
"""

from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Assign, Block, Program


def defer_stores(program: Program) -> Program:
    if not program.has_final_iteration:
        return program
    unread = walk.allocated(program.body).difference(walk.readers(program.body))

    def defer(block: Block) -> Block:
        return tuple(
            replace(s, final_only=True) if isinstance(s, Assign) and s.target.buffer in unread else s
            for s in block
        )

    return replace(program, body=walk.map_blocks(program.body, defer))
