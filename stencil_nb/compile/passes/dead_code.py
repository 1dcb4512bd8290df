"""Dead code elimination: remove the statements, carries and inputs whose values nothing needs.

    allocate t; t = v + w; u = 0      ->      u = 0

The analysis is by symbol, and ignores order: a symbol is needed if it is an output, or if any statement that
stays reads it. Other passes leave their unused statements for this one to remove.

Needs: no target-specific statements.
Right because all that the user could notice stays: a check, a store to memory that is the user's or has
another name, a loop that may never end, and the outermost loop, whose iterations the host counts.
"""

from dataclasses import replace
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.system.pacing import give_way


def eliminate_dead_code(program: ir.Program) -> ir.Program:
    private = walk.allocated(program.body) - walk.moved_symbols(program.body)
    needed: set[ir.Symbol] = set(program.outputs)
    dropped: set[ir.Symbol] = set()
    outermost = program.loop and program.loop.counter

    def sweep(block: ir.Block) -> ir.Block:
        live = []
        for statement in reversed(block):
            give_way()
            if isinstance(statement, (ir.If, ir.Loop)):
                statement = walk.map_inner(statement, sweep)
            if isinstance(statement, ir.Loop):
                dropped.update(carry.symbol for carry in statement.carries if carry.symbol not in needed)
                carries = tuple(carry for carry in statement.carries if carry.symbol in needed)
                statement = replace(statement, carries=carries)
            written = walk.writes(statement)
            if has_effect(statement) or not needed.isdisjoint(written):
                needed.update(walk.reads(statement))
                if isinstance(statement, ir.Assign | ir.Call):
                    needed.update(written)  # So that its `Allocate` stays too.
                live.append(statement)
            else:
                dropped.update(written)
        return tuple(reversed(live))

    def has_effect(statement: ir.Statement) -> bool:
        """Whether a statement, whose own blocks have been swept, matters even if nothing reads its result."""
        match statement:
            case ir.Assign():
                return statement.target.buffer not in private
            case ir.Allocate() | ir.Alias() | ir.Let() | ir.Reduce() | ir.Call():
                return False
            case ir.Check():
                return True
            case ir.Loop(counter, stop=stop, body=body):
                return bool(body) or stop is None or counter is outermost
            case ir.If(then=then, otherwise=otherwise):
                return bool(then or otherwise)
            case ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    # An iteration may need what the one before wrote further down, so sweep until nothing dropped is needed.
    while True:
        dropped.clear()
        body = sweep(program.body)
        if dropped.isdisjoint(needed):
            return replace(program, inputs=tuple(s for s in program.inputs if s in needed), body=body)
