"""Ghost cells: copy a periodic row with its ends repeated, where a statement reads it at many shifts.

    v[i, j] = u[i, (j - 2) % 64] + ... + u[i, (j + 2) % 64]

        ->      over [n, 68]: row[i, j] = u[i, (j - 2) % 64]; v[i, j] = row[i, j] + ... + row[i, j + 4]

The CPU's code cuts a row into pieces wherever an index wraps, so a wide stencil spends most of a short row on
pieces of one element. The copy has three pieces, and storage folding keeps it in cache.

Needs: the last axis of each statement is the innermost in memory.
Right because the copy comes just before the statement, and each load gets the element that it got before.
"""

from collections import defaultdict
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_LEAST_SHIFTS, _WIDEST = 4, 32
_LONGEST_ROW = 1024
"""In a longer row the pieces cost less than the copy."""


def pad_periodic_rows(program: ir.Program) -> ir.Program:
    return walk.expand(program, _with_padded_rows)


def _with_padded_rows(statement: ir.Statement) -> ir.Block:
    if not isinstance(statement, ir.Assign) or statement.final_only or statement.only:
        return (statement,)
    shape = statement.shape
    if len(shape) < 2 or shape[-1] > _LONGEST_ROW:
        return (statement,)
    rows: defaultdict[ir.Access, dict[ir.Expr, int]] = defaultdict(dict)
    for load in walk.loads(statement.value):
        if found := _row_and_shift(load, ir.Axis(len(shape) - 1)):
            rows[found[0]][load] = found[1]
    shifts = {shift for loads in rows.values() for shift in loads.values()}
    if len(shifts) < _LEAST_SHIFTS or max(shifts) - min(shifts) > _WIDEST:
        return (statement,)
    *outer, along = ir.identity(len(shape))
    copies: list[ir.Statement] = []
    padded_loads: dict[ir.Expr, ir.Expr] = {}
    for row, loads in rows.items():
        low, high = min(loads.values()), max(loads.values())
        box = (*shape[:-1], shape[-1] + high - low)
        padded = ir.dense_buffer(f"padded_{row.buffer.name}", row.dtype, box, row.buffer.users_name)
        source = row.substitute((*outer, along + low))
        copies += (
            ir.Allocate(padded),
            ir.Assign(ir.Access(padded, (*outer, along)), source, box, statement.spans),
        )
        padded_loads |= {load: ir.Access(padded, (*outer, along + (k - low))) for load, k in loads.items()}
    value = walk.rewrite(statement.value, lambda leaf: padded_loads.get(leaf, leaf))
    return *copies, replace(statement, value=value)


def _row_and_shift(load: ir.Access, along: ir.Axis) -> tuple[ir.Access, int] | None:
    """The load without its shift, and the shift, if it goes along the axis only by one plain wrap."""
    moving = [axis for axis, index in enumerate(load.indices) if along in index.atoms()]
    if len(moving) != 1 or load.is_indirect:
        return None
    match load.indices[axis := moving[0]]:
        case ir.Index(start, ((ir.Wrap(ir.Index(shift, ((ir.Axis(), 1),)), period), 1),)):
            unshifted = ir.Index.of(ir.Wrap(ir.Index.of(along), period)) + start
            return ir.Access(load.buffer, (*load.indices[:axis], unshifted, *load.indices[axis + 1 :])), shift
    return None
