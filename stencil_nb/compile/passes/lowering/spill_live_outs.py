"""Keep in memory a scalar that a loop computes from array elements only for the user to see afterwards.

Index loops leave such values behind. Reading the elements would make every iteration wait for the one before,
but a store to a cell is a stage like any other. Right because every iteration sets the scalar, and nothing
else reads it.
"""

from collections import Counter
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def spill_live_outs(program: ir.Program) -> ir.Program:
    mentions = Counter(
        s for each in walk.statements(program.body) for s in (*walk.reads(each), *walk.writes(each))
    )
    cells: dict[ir.Var, ir.Access] = {}

    def park(block: ir.Block, in_a_loop: bool) -> ir.Block:
        has_arrays = in_a_loop and any(isinstance(s, ir.Assign) and s.shape for s in block)
        result: list[ir.Statement] = []
        for statement in block:
            match statement:
                case ir.Let(variable, value, spans) if (
                    has_arrays and spans and mentions[variable] == 1 and walk.loads(value)
                ):
                    cells[variable] = cell = ir.Access(
                        ir.Buffer(f"last_{variable.name}", variable.dtype, (), ()), ()
                    )
                    result += [ir.Allocate(cell.buffer), ir.Assign(cell, value, (), spans)]
                case ir.Loop():
                    result.append(replace(statement, body=park(statement.body, True)))
                case _:
                    result.append(statement)
        return tuple(result)

    return replace(program, body=park(program.body, False), spilled=cells)
