"""Let a scatter run on many threads, and keep NumPy's rule that the last store to an element wins.

    u[at[i]] = v[i]      ->      turns[at[i]] = 0
                                 atomically: turns[at[i]] = max(turns[at[i]], i)
                                 if turns[at[i]] == i: u[at[i]] = v[i]

A store's *turn* is its number in C order. Each of the three statements ends before the next one starts.

Needs: `separate_self_overlap`, so that the scatter reads nothing that it writes.
Right because of all the stores to one element, only that with the latest turn is made.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def order_scatters(program: ir.Program) -> ir.Program:
    return walk.expand(program, _ordered)


def _ordered(statement: ir.Statement) -> ir.Block:
    if not (isinstance(statement, ir.Assign) and statement.shape and statement.target.is_indirect):
        return (statement,)
    buffer, ndim = statement.target.buffer, len(statement.shape)
    moving = [[atom for atom in i.atoms() if not isinstance(atom, ir.Var)] for i in statement.target.indices]
    if all([ir.Axis(axis)] in moving for axis in range(ndim)):  # No element is named twice.
        return (statement,)
    turns = ir.dense_buffer("turns", ir.INT, buffer.shape, buffer.users_name)
    latest = ir.Access(turns, statement.target.indices)
    steps = ir.dense_strides(statement.shape, range(ndim))
    turn = ir.Position(ir.Index(0, tuple((ir.Axis(axis), step) for axis, step in enumerate(steps))))
    wins = ir.Op("equal", (latest, turn), ir.BOOL)
    return (
        ir.Allocate(turns),
        replace(statement, target=latest, value=ir.Const(0, ir.INT), final_only=False),
        ir.AtomicMax(latest, turn, statement.shape, statement.spans),
        ir.AssignIf(statement.target, statement.value, statement.shape, statement.spans, wins),
    )
