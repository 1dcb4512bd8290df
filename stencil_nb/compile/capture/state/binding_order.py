"""Keep the order in which a region first sets its globals and attributes, since their dict shows that order.

Capture puts a *mark*, a `Let` of a variable of its own, at each such write. Usually the order of the marks in
the text is the order of every run, and all are removed. Here it is not, because `b` may be set before `a`:

    for n in range(9):
        if u[n] > 0: a = n
        b = n

Such marks stay. Each notes the time of its first run, on a clock that the marks advance together.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.system.pacing import give_way

Marks = Collection[ir.Var]
Route = tuple[int, ...]
"""Names a block: for each loop or branch on the way in, its position and the number of the side."""


@dataclass(frozen=True)
class _Site:
    """A mark, with the loop bodies and the sides of branches that enclose it."""

    mark: ir.Var
    loops: frozenset[Route] = frozenset()
    branches: frozenset[Route] = frozenset()


def settle(block: ir.Block, marks: Marks, needless: Marks) -> tuple[ir.Block, list[ir.Var], list[ir.Var]]:
    """The block without its marks, their order in the text, and those that now hold the time instead.

    `needless` are the marks of names that exist already.
    """
    block = _firsts(
        walk.map_blocks(_without(block, needless), lambda inner: _hoisted(inner, marks)), marks, set()
    )
    sites = list(_sites(block, marks))
    order = list(dict.fromkeys(site.mark for site in sites))
    first = next((k for k, site in enumerate(sites) if site.branches), len(sites))
    in_loops = (site for site in sites[first:] if site.loops)
    later = [next(same) for _, same in itertools.groupby(in_loops, lambda site: (site.loops, site.branches))]
    if len(order) == len(sites) and all(_follows(*pair) for pair in itertools.combinations(later, 2)):
        return _without(block, marks), order, []
    timed, clock = order[first:], ir.Var("names_set", ir.INT)
    return _timed(_without(block, order[:first]), timed, clock), order, [*timed, clock]


def _mark(statement: ir.Statement, marks: Marks) -> ir.Var | None:
    return statement.variable if isinstance(statement, ir.Let) and statement.variable in marks else None


def _without(block: ir.Block, marks: Marks) -> ir.Block:
    return walk.map_blocks(block, lambda inner: tuple(s for s in inner if not _mark(s, marks)))


def _hoisted(block: ir.Block, marks: Marks) -> ir.Block:
    """Marks go ahead of a loop or a branch that always sets the same names in the same order."""
    result: list[ir.Statement] = []
    for statement in block:
        sides = [list(_sites(_firsts(inner, marks, set()), marks)) for inner in walk.blocks(statement)]
        if sides and all(side == [_Site(site.mark) for site in sides[0]] for side in sides):
            result += [mark_of(site.mark) for site in sides[0]]
            (statement,) = _without((statement,), marks) if sides[0] else (statement,)
        result.append(statement)
    return tuple(result)


def mark_of(variable: ir.Var) -> ir.Let:
    return ir.Let(variable, ir.Const(1, ir.INT))


def _firsts(block: ir.Block, marks: Marks, seen: set[ir.Var]) -> ir.Block:
    """Without the marks that are sure to come after another of the same name."""
    result: list[ir.Statement] = []
    for statement in block:
        give_way()
        if mark := _mark(statement, marks):
            if mark in seen:
                continue
            seen.add(mark)
        elif isinstance(statement, ir.Loop):
            statement = replace(statement, body=_firsts(statement.body, marks, seen))
        elif isinstance(statement, ir.If):
            one, other = set(seen), set(seen)
            then, otherwise = _firsts(statement.then, marks, one), _firsts(statement.otherwise, marks, other)
            statement = replace(statement, then=then, otherwise=otherwise)
            seen |= one & other
        result.append(statement)
    return tuple(result)


def _sites(block: ir.Block, marks: Marks, route: Route = ()) -> Iterator[_Site]:
    for position, statement in enumerate(block):
        give_way()
        if mark := _mark(statement, marks):
            yield _Site(mark)
        for side, inner in enumerate(walk.blocks(statement)):
            here = (*route, position, side)
            for site in _sites(inner, marks, here):
                if isinstance(statement, ir.If):
                    yield replace(site, branches=site.branches | {here})
                else:
                    yield replace(site, loops=site.loops | {here})


def _follows(earlier: _Site, later: _Site) -> bool:
    """Whether the later in the text cannot run first, as it could on an earlier iteration of a loop."""
    return earlier.loops.isdisjoint(later.loops) or earlier.branches <= later.branches


def _timed(block: ir.Block, marks: Marks, clock: ir.Var) -> ir.Block:
    def timed(statement: ir.Statement) -> ir.Block:
        if not (mark := _mark(statement, marks)):
            return (statement,)
        is_first = ir.Op("equal", (mark, ir.Const(0, ir.INT)), ir.BOOL)
        return (
            ir.Let(clock, ir.Op("add", (clock, ir.cast(is_first, ir.INT)), ir.INT)),
            ir.Let(mark, ir.Op("where", (is_first, clock, mark), ir.INT)),
        )

    return walk.map_blocks(block, lambda inner: tuple(part for s in inner for part in timed(s)))
