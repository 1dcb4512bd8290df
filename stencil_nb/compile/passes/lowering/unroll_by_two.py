"""Unroll a time loop by two, so that the field between the two steps is a temporary.

    for n:                              for n:
        u[1:] += u[:-1]        ->           while three or more iterations remain:
                                                between[0] = u[0]; between[1:] = u[1:] + u[:-1]
                                                u[1:] = between[1:] + between[:-1]
                                            u[1:] += u[:-1]

The scheduler fuses the two steps, which makes this unroll-and-jam, and folds `between` to a few planes. An
update in place then stores each element once. Of two arrays that swap names, only one is touched at all.
That also avoids cache conflicts between the two, at power-of-two sizes such as 256³.

This is not a `Pass`: the CPU's pipeline takes the `UnrolledLoop` only if the folding succeeds.

Needs: an optimised loop with a known end and a straight body. Any other gives None.
Right because two steps leave each array where it began, and one original iteration always follows. That
iteration brings up to date all else that the user can see, such as the older of two arrays that swap.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.lowering.boundary_copies import Edges
from stencil_nb.compile.passes.lowering.double_buffering import (
    copied_buffer,
    edge_copies,
    fills_most,
    pays_to_swap,
    plain_slices,
)
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates
from stencil_nb.compile.passes.self_overlap import separate_self_overlap

_MOST_STATEMENTS = 8
"""Three times as many have to be compiled."""


def unroll_by_two(loop: ir.Loop, program: ir.Program) -> ir.UnrolledLoop | None:
    is_straight = all(isinstance(s, ir.Allocate | ir.Assign | ir.Let) or _is_by_planes(s) for s in loop.body)
    if loop.proceed or not loop.stop or not is_straight or (loop.refresh and loop.refresh.iterations == 1):
        return None
    unread = walk.allocated(loop.body).difference(walk.readers(program.body))
    needed = tuple(s for s in loop.body if unread.isdisjoint(walk.writes(s)))
    body = rejoin_updates(ir.Program((), needed, tuple(carry.following for carry in loop.carries))).body
    arrays = [statement for statement in body if isinstance(statement, ir.Assign)]
    updates, swapped = _updates(loop, body), _swapped(loop, body)
    copies = _copies(loop, body, updates)
    refilled = [
        copy.target.buffer for copy in copies.values() if copy.target.buffer not in walk.allocated(body)
    ]
    # The iteration that follows the unrolled ones also has the statements that only the user reads.
    if (
        _swapped(loop, loop.body) is None
        or swapped is None
        or not (updates or swapped or refilled)
        or len(arrays) > _MOST_STATEMENTS
        or (swapped and loop.refresh and swapped[1] in loop.refresh.buffers)  # That one would be stale.
    ):
        return None

    fields = [*updates, *refilled, *swapped[1:]]
    between = {
        field: ir.Buffer(f"{field.name}_between", field.dtype, field.shape, field.packed_strides)
        for field in fields
    }
    result: list[ir.Statement] = [*map(ir.Allocate, between.values())]
    names: dict[ir.Symbol, ir.Symbol] = {}
    if swapped:
        newer = swapped[1]
        names[newer] = between[newer]
        first = next(s for s in arrays if s.target.buffer is newer)
        result += edge_copies(first, between[newer])
    there = {k: (between[field], True) for field, (k, _) in updates.items()}
    result += _iteration(body, names, there, copies, between)

    names |= {c.symbol: names.get(c.following, c.following) for c in loop.carries}
    names[loop.counter] = second = ir.Var(loop.counter.name, ir.INT)
    result.append(ir.Let(second, ir.Op("add", (loop.counter, ir.Const(loop.step, ir.INT)), ir.INT)))
    back = {k: (field, not Edges(body).are_steady(s)) for field, (k, s) in updates.items()}
    result += _iteration(body, names, back, copies, {field: field for field in between})

    scalars = [carry for carry in loop.carries if isinstance(carry.symbol, ir.Var)]
    carries = tuple(ir.Carry(c.symbol, c.symbol, names.get(c.following, c.following)) for c in scalars)
    pair = separate_self_overlap(order_axes(ir.Program((), tuple(result), ()))).body
    iterations = max(loop.expected_iterations - 1, 2) // 2
    return ir.UnrolledLoop(
        loop.counter,
        loop.counter,
        loop.stop,
        2 * loop.step,
        carries,
        pair,
        None,
        loop.span,
        iterations,
        refresh=loop.refresh,
        between=tuple(between.values()),
    )


def _updates(loop: ir.Loop, body: ir.Block) -> dict[ir.Buffer, tuple[int, ir.Assign]]:
    """For each lasting array with one name and one update from its neighbours: that update, by position."""
    renamed = walk.allocated(body) | {carry.symbol for carry in loop.carries}
    found: dict[ir.Buffer, list[tuple[int, ir.Assign]]] = {}
    for position, s in enumerate(body):
        if isinstance(s, ir.Assign) and pays_to_swap(s) and s.target.buffer not in renamed:
            found.setdefault(s.target.buffer, []).append((position, s))
    return {field: updates[0] for field, updates in found.items() if len(updates) == 1}


def _copies(
    loop: ir.Loop, body: ir.Block, updates: dict[ir.Buffer, tuple[int, ir.Assign]]
) -> dict[int, ir.Assign]:
    """By position, the whole copies that a second memory makes needless. They are of two kinds:

    old = u.copy(); u[1:] = f(old)          the store joins `updates`, and `old` is the memory that `u` left
    new = f(u); g(new, u); u[:] = new       `new` is made in the memory that `u` goes to
    """
    made, carried = walk.allocated(body), {carry.symbol for carry in loop.carries}
    found: dict[ir.Buffer, tuple[int, ir.Assign]] = {}
    for position, copy in enumerate(body):
        if not isinstance(copy, ir.Assign) or not (source := copied_buffer(copy)):
            continue
        target, later = copy.target.buffer, body[position + 1 :]
        field, temporary = (source, target) if target in made else (target, source)
        stores = ((k, s) for k, s in enumerate(later, position + 1) if field in walk.writes(s))
        k, store = next(stores, (0, None))
        is_needed = any(temporary in walk.symbols(held.value, held.target) for _, held in found.values())
        if temporary not in made or field in {*made, *carried, *found} or temporary in walk.written(later):
            continue
        if field is source and isinstance(store, ir.Assign) and fills_most(store) and not is_needed:
            updates[field], found[field] = (k, store), (position, copy)
        elif field is target and not (store or is_needed or field in updates):
            found[field] = position, copy
    return dict(found.values())


def _is_by_planes(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Reduce) and statement.by_planes


def _swapped(loop: ir.Loop, body: ir.Block) -> tuple[ir.Buffer, ...] | None:
    """The older and the newer of two arrays that swap names: one is read, and the other overwritten.

    Empty if the loop carries no arrays, and None if it carries them in any other way.
    """
    moves = {c.symbol: c.following for c in loop.carries if isinstance(c.symbol, ir.Buffer)}
    if not moves:
        return ()
    edges = Edges(body)
    written = [buffer for buffer in moves if edges.writers_of(buffer)]
    if len(moves) != 2 or len(written) != 1 or list(moves.values()) != [*reversed(moves)]:
        return None
    (newer,) = written
    first = next(s for s in body if newer in (*walk.reads(s), *walk.writes(s)))
    if not isinstance(first, ir.Assign) or newer in walk.reads(first) or not plain_slices(first):
        return None
    is_most = 2 * math.prod(first.shape) > newer.size
    (older,) = moves.keys() - {newer}
    return (older, newer) if is_most and edges.are_steady(first) else None


def _iteration(
    body: ir.Block,
    names: dict[ir.Symbol, ir.Symbol],
    diverted: dict[int, tuple[ir.Buffer, bool]],
    copies: dict[int, ir.Assign],
    destinations: dict[ir.Buffer, ir.Buffer],
) -> Iterator[ir.Statement]:
    """A copy of the body, with new names for all that it makes, which are added to `names`.

    `diverted` says, for the position of each update, where it writes, and whether the edges go there too.
    `destinations` has the memory in which this iteration leaves each field.
    """
    ends = [(copy.target.buffer, walk.loads(copy.value)[0].buffer) for copy in copies.values()]
    homes = {source: destinations[target] for target, source in ends if target in destinations}
    homes |= {target: target for target, _ in ends if target not in destinations}
    for position, statement in enumerate(body):
        match statement:
            case ir.Allocate(buffer) if buffer in homes:
                names[buffer] = homes[buffer]
            case ir.Assign(target, ir.Access(source)) if position in copies:
                names[target.buffer] = names.get(source, source)
            case ir.Reduce(ir.Access() as result, value=value):
                yield replace(statement, result=walk.rename(result, names), value=walk.rename(value, names))
            case ir.Allocate(buffer):
                names[buffer] = fresh = ir.Buffer(buffer.name, *buffer.layout)
                yield ir.Allocate(fresh)
            case ir.Let(variable, value, spans):
                is_tally, renamed = variable in walk.symbols(value), walk.rename(value, names)
                names[variable] = name = variable if is_tally else ir.Var(variable.name, variable.dtype)
                yield ir.Let(name, renamed, spans)
            case ir.Assign(target, value):
                copy = replace(statement, target=walk.rename(target, names), value=walk.rename(value, names))
                if position in diverted:
                    destination, with_edges = diverted[position]
                    names[target.buffer] = destination
                    yield from edge_copies(copy, destination) if with_edges else ()
                    copy = replace(copy, target=ir.Access(destination, copy.target.indices))
                yield copy
            case (
                ir.Reduce() | ir.Check() | ir.Call() | ir.Alias() | ir.If() | ir.Loop() | ir.TargetSpecific()
            ):
                raise AssertionError("only a straight body is unrolled")
            case _:
                assert_never(statement)
