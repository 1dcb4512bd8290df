"""Multiversioning: cut a statement on a changing slice, or on masked rows, to about what it selects.

    over [100000] if i0 < count: ...    ->    if count <= 256: over [256]: ...
                                              elif count <= 1024: over [1024]: ...
                                              ...
                                              else: over [100000]: ...

Capture computes such an array at its greatest length: see `capture/objects/masked.py`. Every version has a
fixed shape, so no back end has to know of this pass. For a mask, the indices of the chosen rows are first
compacted to the front of a table, and the versions go through the table. A statement stays whole if its
iteration does about as much work anyway, because a branch would only split that iteration's kernels.

Needs: the `only` hints that capture has left on statements. Those of slices remain, for the CPU, which
exchanges the versions for loops: see `lowering/element_loops.py`.
Right because the statement itself still tests each element, so any version that is long enough will do.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.system.pacing import give_way

Selective = ir.Assign | ir.Reduce


def shorten_selections(program: ir.Program) -> ir.Program:
    return replace(program, body=_block(program.body, 0))


def without_short_cuts(program: ir.Program) -> ir.Program:
    """Every statement at its whole length again, for ranks, which split it evenly."""

    def whole(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.If) and statement.is_short_cut:
            return statement.otherwise
        return (replace(statement, only=()) if isinstance(statement, Selective) else statement,)

    return walk.expand(program, whole)


def _block(block: ir.Block, around: int) -> ir.Block:
    """`around` is the work that the rest of the iteration is sure to do."""
    sure = max(around, growth.least_work(block))
    result: list[ir.Statement] = []
    for statement in block:
        give_way()
        if isinstance(statement, Selective) and (only := statement.only):
            is_cheap = growth.elements(statement) <= growth.SLACK * sure
            statement = replace(statement, only=tuple(filter(growth.slice_hint, only)))
            result += _versions(statement, () if is_cheap else only, len(only))
        else:
            inside = 0 if isinstance(statement, ir.Loop) else sure
            result.append(walk.map_inner(statement, partial(_block, around=inside)))
    return tuple(result)


def _versions(statement: Selective, only: tuple[ir.Expr, ...], ndim: int) -> ir.Block:
    """With `ndim` selections the versions multiply, so each takes longer strides."""
    if len(only) == 1 and isinstance(only[0], ir.Access):
        return _on_chosen_rows(statement, only[0])
    if not (only and (hint := growth.slice_hint(only[0]))):
        return (statement,)
    axis, count = hint

    def cut_to(width: int) -> ir.Block:
        shape = (*statement.shape[:axis], width, *statement.shape[axis + 1 :])
        return _versions(replace(statement, shape=shape), only[1:], ndim)

    length = statement.shape[axis]
    return _choice(statement, count, _widths(statement, length, growth.SLACK**ndim), cut_to, cut_to(length))


def _widths(statement: Selective, length: int, ratio: int) -> list[int]:
    """The shortest is about as dear as a call to NumPy."""
    row = growth.elements(statement) // length
    powers = (ratio**k for k in range(length.bit_length()))
    return [width for width in powers if 1 < width <= length // 2 and width * row >= growth.ARRAY_CALL]


def _choice(
    statement: Selective,
    count: ir.Expr,
    widths: list[int],
    cut_to: Callable[[int], ir.Block],
    whole: ir.Block,
) -> ir.Block:
    for width in reversed(widths):
        fits = ir.Op("less_equal", (count, ir.Const(width, ir.INT)), ir.BOOL)
        whole = (ir.If(fits, cut_to(width), whole, statement.spans[-1], is_short_cut=True),)
    return whole


def _on_chosen_rows(statement: Selective, mask: ir.Access) -> ir.Block:
    axes = sorted({atom.number for atom in mask.atoms() if isinstance(atom, ir.Axis)})
    lengths = tuple(statement.shape[axis] for axis in axes)
    widths = _widths(statement, math.prod(lengths), growth.SLACK)
    if not widths:
        return (statement,)

    def at(selected: tuple[ir.Index, ...]) -> tuple[ir.Index, ...]:
        return tuple(selected[axes.index(k)] if k in axes else other for k, other in enumerate(everywhere))

    everywhere = ir.identity(len(statement.shape))
    mask = mask.substitute(at(ir.identity(len(axes))))
    tables = [ir.Buffer("rows", ir.INT, (math.prod(lengths),), (1,), stands_for=ir.UNNAMED) for _ in axes]
    rows = tuple(
        ir.Index.of(ir.Lookup(ir.Access(table, (everywhere[axes[0]],)), length))
        for table, length in zip(tables, lengths, strict=True)
    )

    def cut_to(width: int) -> ir.Block:
        shape = tuple(width if k == axes[0] else 1 if k in axes else n for k, n in enumerate(statement.shape))
        cut = replace(statement, value=walk.reindex(statement.value, at(rows)), shape=shape)
        if isinstance(cut, ir.Assign):
            cut = replace(cut, target=cut.target.substitute(at(rows)))
        return (cut,)

    count = ir.Var("chosen", ir.INT)
    few = _choice(statement, count, widths[:-1], cut_to, cut_to(widths[-1]))
    compaction = _compaction(mask, lengths, tables, statement)
    return (
        ir.Reduce(count, "add", ir.cast(mask, ir.INT), lengths, statement.spans),
        *_choice(statement, count, widths[-1:], lambda _: (*compaction, *few), (statement,)),
    )


def _compaction(
    mask: ir.Access, lengths: ir.Shape, tables: list[ir.Buffer], statement: Selective
) -> ir.Block:
    """Fill the tables with each row's indices: chosen rows from the front, the others from the back."""
    names = "row", "found", "found_before", "none", "slot"
    row, found, before, none, slot = (ir.Var(name, ir.INT) for name in names)
    size, spans = math.prod(lengths), statement.spans
    indices = [ir.Var("at", ir.INT) for _ in lengths]
    body: list[ir.Statement] = []
    for axis, variable in enumerate(indices):
        pitch, length = (ir.Position(ir.Index(n)) for n in (math.prod(lengths[axis + 1 :]), lengths[axis]))
        index = ir.Op("remainder", (ir.Op("floor_divide", (row, pitch), ir.INT), length), ir.INT)
        body.append(ir.Let(variable, index if lengths[1:] else row, spans))
    is_chosen = mask.substitute(tuple(map(ir.Index.of, indices)))
    from_the_back = ir.Position(ir.Index(size - 1, ((row, -1), (before, 1))))
    body.append(ir.Let(slot, ir.Op("where", (is_chosen, before, from_the_back), ir.INT), spans))
    body += [
        ir.Assign(ir.Access(table, (ir.Index.of(slot),)), variable, (), spans)
        for table, variable in zip(tables, indices, strict=True)
    ]
    body.append(ir.Let(found, ir.Op("add", (before, ir.cast(is_chosen, ir.INT)), ir.INT), spans))
    zero, carries = ir.Const(0, ir.INT), (ir.Carry(before, none, found),)
    loop = ir.Loop(
        row, zero, ir.Position(ir.Index(size)), 1, carries, tuple(body), None, spans[-1], size, range(size)
    )
    return *map(ir.Allocate, tables), ir.Let(none, zero, spans), loop
