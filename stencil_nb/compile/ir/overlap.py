"""Whether two accesses can touch the same element."""

import functools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_POSITION, _SOURCE = operator.itemgetter(0), operator.itemgetter(1)


@functools.lru_cache(maxsize=4096)
def reach(index: ir.Index, shape: ir.Shape) -> range | None:
    """A range that holds every value of `index` over a box, or None if a variable decides."""
    low = high = index.offset
    step = 0
    for atom, coefficient in index.terms:
        match atom:
            case ir.Axis(number):
                length = shape[number]
            case ir.Wrap(period=period) | ir.Lookup(period=period):
                length = period
            case ir.Var():
                return None
            case _:
                assert_never(atom)
        far = coefficient * (length - 1)
        low, high, step = low + min(far, 0), high + max(far, 0), math.gcd(step, coefficient)
    return range(low, high + 1, step or 1)


@functools.lru_cache(maxsize=4096)
def reach_from_zero(index: ir.Index, shape: ir.Shape) -> range:
    """As `reach`, with every variable at zero. A variable only shifts the range, so its length holds."""
    found = reach(index.map(lambda a: ir.Index() if isinstance(a, ir.Var) else ir.Index.of(a)), shape)
    assert found is not None
    return found


def counters_as_axes(extents: Mapping[ir.Var, range], ndim: int) -> Callable[[ir.Axis | ir.Var], ir.Index]:
    """For `Index.map`: make each loop counter one more axis of a box that has `ndim` axes so far.

    With `n` in `range(2, 9)` and one axis, `i0 + n` becomes `i0 + i1 + 2`.
    """
    counters = list(extents)

    def as_axis(atom: ir.Axis | ir.Var) -> ir.Index:
        if not isinstance(atom, ir.Var) or atom not in extents:
            return ir.Index.of(atom)
        return ir.Index.of(ir.Axis(ndim + counters.index(atom))) * extents[atom].step + extents[atom].start

    return as_axis


def may_overlap(first: ir.Access, first_shape: ir.Shape, second: ir.Access, second_shape: ir.Shape) -> bool:
    """False only if the accesses share no element. Each axis gets a range test and a GCD test."""
    if first.buffer is not second.buffer:
        return False
    for one, other in zip(first.indices, second.indices, strict=True):
        if not _may_meet(one, first_shape, other, second_shape):
            return False
    return True


def without_shared_variables(one: ir.Index, other: ir.Index) -> tuple[ir.Index, ir.Index]:
    """A variable that shifts both alike, as the time level in `u[n + 1, 0]` does, cancels."""
    shared = ir.Index(0, tuple(t for t in one.terms if t in other.terms and isinstance(t[0], ir.Var)))
    return one - shared, other - shared


@functools.lru_cache(maxsize=4096)
def _may_meet(one: ir.Index, one_shape: ir.Shape, other: ir.Index, other_shape: ir.Shape) -> bool:
    one, other = without_shared_variables(one, other)
    first, second = reach(one, one_shape), reach(other, other_shape)
    if first is None or second is None:
        return True
    if first[-1] < second[0] or second[-1] < first[0]:
        return False
    step = math.gcd(*(span.step for span in (first, second) if len(span) > 1))
    return (first[0] - second[0]) % (step or 1) == 0


def reads_what_it_overwrites(statement: ir.Assign) -> bool:
    """Whether one element's store could spoil another element's load."""
    target, shape = statement.target, statement.shape
    if math.prod(shape) <= 1 or target.buffer not in walk.reads(statement):
        return False
    return any(
        (load != target or target.is_indirect) and may_overlap(load, shape, target, shape)
        for load in walk.loads(*walk.operands(statement))
        if load.buffer is target.buffer
    )


class Writes:
    """What each statement of a block may change."""

    def __init__(self, block: ir.Block) -> None:
        self._found: dict[ir.Symbol, list[tuple[int, ir.Statement]]] = {}
        for position, statement in enumerate(block):
            for inner in walk.statements((statement,)):
                # Memory that is passed on may be written under its new name.
                for symbol in (*walk.writes(inner), *map(_SOURCE, walk.moves(inner))):
                    self._found.setdefault(symbol, []).append((position, statement))

    def change(self, value: ir.Expr, shape: ir.Shape, after: int, before: int) -> bool:
        """Whether a statement strictly between two positions may change `value` over `shape`."""
        if before == after + 1:
            return False
        return any(
            not isinstance(writer, ir.Assign) or may_overlap(load, shape, writer.target, writer.shape)
            for load in walk.loads(value)
            for _, writer in self._between(load.buffer, after, before)
        )

    def _between(self, buffer: ir.Buffer, after: int, before: int) -> list[tuple[int, ir.Statement]]:
        found = self._found.get(buffer, [])
        return found[bisect_right(found, after, key=_POSITION) : bisect_left(found, before, key=_POSITION)]
