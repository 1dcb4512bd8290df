"""Rewrite a program so that it needs no jumps and no shared memory, neither of which JAX has."""

from dataclasses import replace

from stencil_nb.compile.backends.xla.passes import abort_flag
from stencil_nb.compile.backends.xla.passes.aliasing import refresh_aliases
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates

SERIAL = ir.Var("serial", ir.INT)
"""The identity of the memory that was allocated last."""


def prepared(program: ir.Program, tracked: set[ir.Buffer], pure: bool) -> ir.Program:
    def numbered(block: ir.Block) -> ir.Block:
        count = ir.Let(SERIAL, ir.Op("add", (SERIAL, ir.Const(1, ir.INT)), ir.INT))
        result: list[ir.Statement] = []
        for statement in block:
            is_tracked = isinstance(statement, ir.Allocate) and statement.buffer in tracked
            result += [count, statement] if is_tracked else [statement]
        return tuple(result)

    program = rejoin_updates(program)
    program = abort_flag.flag_checks(program) if pure else abort_flag.make_stoppable(program)
    program = replace(program, body=walk.map_blocks(program.body, numbered))
    read = (load.buffer for s in walk.statements(program.body) for load in walk.loads(*walk.operands(s)))
    program = refresh_aliases(program, {*program.outputs, *(read if pure else program.inputs)})
    if pure:
        return replace(program, outputs=tuple(s for s in program.outputs if s not in tracked))
    if loop := program.loop:  # The host needs to know how far the loop has come.
        return replace(program, outputs=(*program.outputs, loop.counter))
    return program
