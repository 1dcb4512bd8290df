"""Spill live-out scalars: store in memory a scalar that a loop loads only for the user to see afterwards.

    for n: u += v; corner = u[7]      ->      for n: u += v; last_corner[()] = u[7]

A scalar is *live-out* if it is read after the loop. Index loops leave such values behind. A load into a
variable would make each iteration finish before the next one starts, which rules out temporal blocking. A
store to a one-element array is scheduled like any other. `Program.spilled` says where each value ends up.

Needs: a back end that reads `Program.spilled`.
Right because every iteration sets the scalar, and no statement reads it.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def spill_live_outs(program: ir.Program) -> ir.Program:
    mentions = walk.mentions(program.body)
    cells: dict[ir.Var, ir.Access] = {}

    def is_live_out_load(let: ir.Let) -> bool:
        is_only_mention = mentions[let.variable] == 1 and let.variable not in walk.symbols(let.value)
        return bool(is_only_mention and let.spans and walk.loads(let.value))

    def spill(block: ir.Block, in_a_loop: bool) -> ir.Block:
        has_arrays = in_a_loop and any(isinstance(s, ir.Assign) and s.shape for s in block)
        result: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.Let) and has_arrays and is_live_out_load(statement):
                variable = statement.variable
                buffer = ir.Buffer(f"last_{variable.name}", variable.dtype, (), ())
                cells[variable] = cell = ir.Access(buffer, ())
                result += ir.Allocate(buffer), ir.Assign(cell, statement.value, (), statement.spans)
            elif isinstance(statement, ir.Loop):
                result.append(replace(statement, body=spill(statement.body, True)))
            else:
                result.append(statement)
        return tuple(result)

    return replace(program, body=spill(program.body, False), spilled=cells)
