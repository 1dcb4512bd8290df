"""Decline a program in which a view copy costs far more than the rest of its iteration.

A *view copy* stands in for a view that indices cannot express, such as `grid.ravel()`. NumPy makes the view
for nothing, but compiled code would copy the whole grid on each iteration:

    for n: u[0] = grid.ravel()[3]      ->      Decline

The host then makes the view, and compiled code takes it as an input.

Needs: forward substitution and dead code elimination, which remove the copies that cost nothing.
Right because the program is returned unchanged, or is left to Python.
"""

from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir

_RETURN_TO_PYTHON = 1 << 16
"""About what that costs, in elements."""


def require_cheap_view_copies(program: ir.Program) -> ir.Program:
    def visit(block: ir.Block, around: int) -> None:
        copies = [s for s in block if isinstance(s, ir.Assign) and s.target.buffer in program.view_copies]
        sure = max(around, growth.least_work(block) - sum(map(growth.elements, copies)))
        for copy in copies:
            if growth.elements(copy) > max(growth.SLACK * sure, _RETURN_TO_PYTHON):
                raise Decline("a reshaped or partial view would be copied for a few elements", copy.spans[-1])
        for statement in block:
            for inner in walk.blocks(statement):
                visit(inner, 0 if isinstance(statement, ir.Loop) else sure)

    if program.view_copies:
        visit(program.body, 0)
    return program
