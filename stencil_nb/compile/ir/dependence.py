"""Dependence analysis for loop distribution: may each statement run all its iterations at once?

It may if every two accesses to one element, at least one of them a store, stay in order. They do if they
belong to one iteration, or if the earlier iteration's access is also the earlier in the text:

    for i: u[i] = u[i + 1]      yes: each element is loaded before it is stored, as in `u[:-1] = u[1:]`
    for i: u[i] = u[i - 1]      no: an iteration loads what the one before it stored
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import counters_as_axes, may_overlap


@dataclass(frozen=True)
class _Touch:
    access: ir.Access
    shape: ir.Shape
    stores: bool
    loops: tuple[ir.Loop, ...]
    """The inner loops around the access, the outermost first."""


def iterations_are_independent(loop: ir.Loop, private: set[ir.Symbol]) -> bool:
    """Each iteration has its own copy of the `private` buffers."""
    changing = walk.written((loop,))
    touches = [
        t for t in _touches(loop.body, ()) if t.access.buffer in changing and t.access.buffer not in private
    ]
    return all(
        _stay_in_order(first, second, loop, changing)
        for first, second in itertools.combinations_with_replacement(touches, 2)
        if first.access.buffer is second.access.buffer and (first.stores or second.stores)
    )


def _touches(block: ir.Block, loops: tuple[ir.Loop, ...]) -> Iterator[_Touch]:
    """In the order of the text, a statement's loads before its store."""
    for statement in block:
        shape = walk.shape_of(statement)
        yield from (_Touch(load, shape, False, loops) for load in walk.loads(*walk.operands(statement)))
        if target := walk.target_of(statement):
            yield _Touch(target, shape, True, loops)
        for inner in walk.blocks(statement):
            yield from _touches(inner, (*loops, statement) if isinstance(statement, ir.Loop) else loops)


def _stay_in_order(first: _Touch, second: _Touch, loop: ir.Loop, changing: set[ir.Symbol]) -> bool:
    assert loop.extent is not None

    def movement(index: ir.Index) -> int:
        """How far the index moves in an iteration, if the counter is all that moves it."""
        others = [atom for atom, _ in index.terms if atom is not loop.counter]
        fixed = all(isinstance(atom, ir.Var) and atom not in changing for atom in others)
        return dict(index.terms).get(loop.counter, 0) * loop.step * fixed

    share_a_loop = bool(first.loops and second.loops and first.loops[0].counter is second.loops[0].counter)
    for one, other in zip(first.access.indices, second.access.indices, strict=True):
        gap = one - other
        if gap.terms:
            continue
        if step := movement(one):
            later_by, rest = divmod(gap.offset, step)
            if rest or later_by == 0 or (later_by > 0 and not share_a_loop):
                return True
        match one.terms:
            case ((ir.Wrap(inner, period), _),) if (
                not gap.offset and 0 < abs(movement(inner)) * len(loop.extent) <= period
            ):
                return True
    return not may_overlap(
        *_on_all_iterations(first, loop, changing), *_on_all_iterations(second, loop, changing)
    )


def _on_all_iterations(touch: _Touch, loop: ir.Loop, changing: set[ir.Symbol]) -> tuple[ir.Access, ir.Shape]:
    """The access with an axis for each counter. Other changing variables become unknowns of its own."""
    extents = {each.counter: each.extent for each in (loop, *touch.loops) if each.extent}
    unknowns = changing.difference(extents)
    access = touch.access.map(lambda a: ir.Index.of(ir.Var("unknown", ir.INT) if a in unknowns else a))
    shape = (*touch.shape, *map(len, extents.values()))
    return access.map(counters_as_axes(extents, len(touch.shape))), shape
