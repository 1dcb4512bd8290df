"""Whether two accesses can touch the same element."""

import math

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import (
    Access,
    Assign,
    Axis,
    Block,
    Expr,
    Index,
    Lookup,
    Shape,
    Statement,
    Symbol,
    Var,
    Wrap,
)


def reach(index: Index, shape: Shape) -> range | None:
    """A range that holds every value of `index` over a box, or None if a variable decides."""
    low = high = index.offset
    step = 0
    for atom, coefficient in index.terms:
        match atom:
            case Axis(number):
                length = shape[number]
            case Wrap(period=period) | Lookup(period=period):
                length = period
            case _:
                return None
        far = coefficient * (length - 1)
        low, high, step = low + min(far, 0), high + max(far, 0), math.gcd(step, coefficient)
    return range(low, high + 1, step or 1)


def may_overlap(first: Access, first_shape: Shape, second: Access, second_shape: Shape) -> bool:
    if first.buffer is not second.buffer:
        return False
    return all(
        _may_meet(one, first_shape, other, second_shape)
        for one, other in zip(first.indices, second.indices, strict=True)
    )


def _may_meet(one: Index, one_shape: Shape, other: Index, other_shape: Shape) -> bool:
    # A variable that shifts both alike cancels.
    shared = Index(0, tuple(t for t in one.terms if t in other.terms and isinstance(t[0], Var)))
    first, second = reach(one - shared, one_shape), reach(other - shared, other_shape)
    if first is None or second is None:
        return True
    if first[-1] < second[0] or second[-1] < first[0]:
        return False
    step = math.gcd(*(span.step for span in (first, second) if len(span) > 1))
    return (first[0] - second[0]) % (step or 1) == 0


def reads_what_it_overwrites(statement: Assign) -> bool:
    """Whether one element's store could spoil another element's load."""
    target, shape = statement.target, statement.shape
    return math.prod(shape) > 1 and any(
        (load != target or target.is_indirect) and may_overlap(load, shape, target, shape)
        for load in walk.loads(*walk.operands(statement))
    )


class Writes:
    """What each statement of a block may change."""

    def __init__(self, block: Block) -> None:
        self._found: dict[Symbol, list[tuple[int, Statement]]] = {}
        for position, statement in enumerate(block):
            for inner in walk.statements((statement,)):
                # Memory that is passed on may be written under its new name.
                for symbol in (*walk.writes(inner), *(source for _, source in walk.moves(inner))):
                    self._found.setdefault(symbol, []).append((position, statement))

    def change(self, value: Expr, shape: Shape, after: int, before: int) -> bool:
        """Whether a statement strictly between two positions may change `value` over `shape`."""
        if before == after + 1:
            return False
        return any(
            not isinstance(writer, Assign) or may_overlap(load, shape, writer.target, writer.shape)
            for load in walk.loads(value)
            for position, writer in self._found.get(load.buffer, ())
            if after < position < before
        )
