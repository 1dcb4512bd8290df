"""Partial dead store elimination: fill only the edges of an array whose inside is overwritten next.

    new = u.copy(); new[1:-1] += f(u)      ->      new[0] = u[0]; new[-1] = u[-1]; new[1:-1] = u[1:-1] + f(u)

A *fill* is a copy or a constant, as from `np.zeros_like`.

Needs: nothing. It comes after the passes that look for whole copies.
Right because no statement sees the inside between the two stores, and a fill raises no floating-point error.
"""

import math
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.inline_temporaries import substituted
from stencil_nb.compile.passes.lowering.double_buffering import edges_of, plain_slices
from stencil_nb.system.machine import is_large

_LEAST_SHARE = 0.75
_MOST_STATEMENTS = 48
"""Many more would not fit in one kernel."""


def trim_fills(program: ir.Program) -> ir.Program:
    def trim(block: ir.Block) -> ir.Block:
        slots: list[ir.Block] = [(statement,) for statement in block]
        count = sum(isinstance(statement, ir.Assign) for statement in block)
        for position, fill in enumerate(block):
            if not (isinstance(fill, ir.Assign) and _is_fill(fill) and slots[position] == (fill,)):
                continue
            if (later := _next_use(block, position, fill)) and (store := _instead(fill, slots[later][0])):
                edges = order_axes(ir.Program((), tuple(edges_of(fill, store)), ())).body
                if (count := count + len(edges) - 1) > _MOST_STATEMENTS:
                    break
                slots[position], slots[later] = edges, (store,)
        return tuple(statement for slot in slots for statement in slot)

    return replace(program, body=walk.map_blocks(program.body, trim))


def _is_fill(statement: ir.Assign) -> bool:
    return (
        statement.covers_target
        and not (statement.final_only or isinstance(statement.value, ir.Op))
        and not any(map(walk.index_operands, walk.accesses(statement)))
        and is_large(statement.target.buffer.nbytes)
    )


def _next_use(block: ir.Block, position: int, fill: ir.Assign) -> int | None:
    """The next statement to mention the array, if the fill's source is unchanged until then."""
    for later, statement in enumerate(block[position + 1 :], position + 1):
        if not isinstance(statement, ir.Assign | ir.Reduce | ir.Let | ir.Allocate):
            break
        if not set(walk.reads(fill)).isdisjoint(walk.writes(statement)):
            break
        if fill.target.buffer in (*walk.reads(statement), *walk.writes(statement)):
            return later
    return None


def _instead(fill: ir.Assign, store: ir.Statement) -> ir.Assign | None:
    """A store to most of the filled array, in a form that does not read the fill's result."""
    buffer = fill.target.buffer
    if not isinstance(store, ir.Assign) or store.target.buffer is not buffer or store.final_only:
        return None
    is_most = plain_slices(store) is not None and math.prod(store.shape) >= _LEAST_SHARE * buffer.size
    if not is_most or buffer in walk.in_indices((store,)):
        return None
    return substituted(fill, store) if buffer in walk.reads(store) else store
