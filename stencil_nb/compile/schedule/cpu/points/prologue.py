"""Do in a loop's first iteration all that its sources and receivers need, so that the others can be blocked.

    for n:                                  for n:
        below = i + 1                           if n == start:
        check all(below < len(u))                   below = i + 1; check all(below < len(u))
        trace[n] = u[i] + u[below]      ->          base = min(i, below); a = i - base; b = below - base
                                                    near = all(a < 3) and all(b < 3)
                                                if near: trace[n] = u[base + a] + u[base + b]
                                                else: trace[n] = u[i] + u[below]

- Index arrays and their checks move to this *prologue*, since a reduction stops temporal blocking.
- The points that one receiver interpolates between become small offsets from the lowest, which skewing
  can bound. If they turn out to be far apart, the statement runs as it was written, and flushes the sweep.
- Where there are many points, those of each plane are linked into a *chain*, in their order.
- A Python loop that stores to one point after another gets tables of indices, and becomes one scatter.

Needs: a back end on which a temporary keeps its contents from one iteration to the next.
Right because what moves reads nothing that the loop changes, and is the only writer of its result.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, repeat
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import counters_as_axes
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries
from stencil_nb.compile.schedule.cpu.points.placement import Fields, are_few, as_one_scatter
from stencil_nb.compile.schedule.cpu.stages import AffineMap, grid_axes
from stencil_nb.system.pacing import give_way

_FEWEST_CHAINED = 64
"""Fewer points are all looked at, at each step of the wavefront."""
_NARROWEST, _WIDEST = 3, 8
"""The planes that a receiver's points are expected to lie within: as many as its indices, but bounded."""


class _Unsuited(Exception):
    """An inner loop has to stay as it is."""


def prepare_points(program: ir.Program) -> ir.Program:
    everything = walk.statements(program.body)
    if not (walk.has_checks(program.body) or any(map(walk.index_operands, _accesses(everything)))):
        return program
    fields = Fields(program)
    if samples := {s.target.buffer for s in everything if isinstance(s, ir.Assign) and _samples(s, fields)}:
        # Named samples are read again where they are combined, so that one statement has a receiver's points.
        inlined = inline_temporaries(replace(program, outputs=()), walk.allocated(program.body) - samples)
        program = replace(program, body=inlined.body)
    return replace(program, body=walk.map_loops(program.body, lambda s: _Prologue(s, program, fields).loop()))


def _samples(statement: ir.Assign, fields: Fields) -> bool:
    gathers = (load for load in walk.loads(statement.value) if load.is_indirect and load.buffer in fields)
    return any(are_few(statement.shape, load.buffer) for load in gathers)


def _accesses(statements: Sequence[ir.Statement]) -> Iterator[ir.Access]:
    for statement in statements:
        give_way()
        yield from walk.accesses(statement)


def _number(value: int) -> ir.Expr:
    return ir.Position(ir.Index(value))


def _combined(name: str, values: Sequence[ir.Expr]) -> ir.Expr:
    return reduce(lambda a, b: ir.Op(name, (a, b), a.dtype), values)


def _in_turn(values: Sequence[ir.Expr], turn: int = 0) -> ir.Expr:
    """The value whose number is the index along the second axis."""
    if len(set(values)) == 1:
        return values[0]
    is_its_turn = ir.Op("equal", (ir.Position(ir.identity(2)[1]), ir.Const(turn, ir.INT)), ir.BOOL)
    return ir.Op("where", (is_its_turn, values[0], _in_turn(values[1:], turn + 1)), values[0].dtype)


class _Prologue:
    def __init__(self, loop: ir.Loop, program: ir.Program, fields: Fields) -> None:
        self._loop, self._program, self._fields = loop, program, fields
        arrays = [s for s in loop.body if isinstance(s, ir.Assign) and s.shape]
        self._ndim = max((len(s.shape) for s in arrays), default=0)
        swept = (a.buffer for s in arrays for a in walk.accesses(s) if a.buffer in fields)
        self._grid = max(swept, key=lambda buffer: buffer.size, default=None)
        self._changing = walk.written((loop,)).union(s for s in fields.memories if isinstance(s, ir.Buffer))
        self._added: list[ir.Statement] = []
        self._tables: dict[object, ir.Index] = {}

    def _is_fixed(self, *values: ir.Expr) -> bool:
        return self._changing.isdisjoint(walk.symbols(*values))

    def _is_small(self, statement: ir.Statement) -> bool:
        return self._grid is not None and are_few(walk.shape_of(statement), self._grid)

    def loop(self) -> ir.Loop:
        loop, fixed = self._loop, self._fixed_statements()
        rest = [
            new
            for position, statement in enumerate(loop.body)
            for new in ([statement] if position in fixed else self._rewritten(statement))
        ]
        needed = walk.in_indices(tuple(rest)).union(walk.readers(tuple(self._added)))
        moved: list[ir.Statement] = []
        for statement in (loop.body[position] for position in reversed(fixed)):
            if isinstance(statement, ir.Check) or not needed.isdisjoint(walk.writes(statement)):
                needed.update(walk.reads(statement))
                moved.insert(0, statement)
        if not (self._added or any(map(walk.shape_of, moved))):
            return replace(loop, body=tuple(rest))
        first = ir.Op("equal", (loop.counter, loop.start), ir.BOOL)
        # The checks of index arrays go last, so that the rest fuses. A bad index does no harm until then.
        body = [*moved, *self._added]
        verdicts = {s.result for s in body if isinstance(s, ir.Reduce) and s.op == "bitwise_and"}
        body.sort(key=lambda s: isinstance(s, ir.Check) and s.condition in verdicts)
        prologue = ir.If(first, tuple(body), (), loop.span, is_prologue=True)
        return replace(loop, body=(prologue, *(s for s in rest if not any(s is each for each in moved))))

    def _fixed_statements(self) -> list[int]:
        """The positions of those that do the same in every iteration, whose results then count as fixed."""
        body, found = self._loop.body, []
        writers = Counter(chain(*map(walk.writes, walk.statements((self._loop,)))))
        allocations = {s.buffer: k for k, s in enumerate(body) if isinstance(s, ir.Allocate)}
        for position, statement in enumerate(body):
            give_way()
            if not isinstance(statement, ir.Assign | ir.Reduce | ir.Let | ir.Check):
                continue
            if not self._is_fixed(*walk.operands(statement)):
                continue
            if target := walk.target_of(statement):
                buffer = target.buffer
                is_own = buffer in allocations and writers[buffer] == 2
                is_list = isinstance(statement, ir.Assign) and self._is_small(statement)
                if not (is_own and is_list) or buffer in self._fields.memories:
                    continue
                found.append(allocations[buffer])
            elif any(writers[variable] > 1 for variable in walk.writes(statement)):
                continue
            self._changing.difference_update(walk.writes(statement))
            found.append(position)
        return found

    def _rewritten(self, statement: ir.Statement) -> ir.Block:
        give_way()
        if not self._grid:
            return (statement,)
        if isinstance(statement, ir.Loop):
            return self._scatter(statement)
        if not (isinstance(statement, ir.Assign) and self._is_small(statement)):
            return (statement,)
        anchored, tests, before = self._with_anchors(statement)
        if not tests:
            return (anchored,)
        condition = _combined("bitwise_and", tests)
        if statement.shape:
            near = ir.Var("near", ir.BOOL)
            self._added.append(ir.Reduce(near, "bitwise_and", condition, statement.shape, statement.spans))
            condition = near
        return *before, ir.If(condition, (anchored,), (statement,), statement.spans[-1], is_short_cut=True)

    def _scatter(self, loop: ir.Loop) -> ir.Block:
        added, tables = list(self._added), dict(self._tables)
        try:
            plain = loop if loop.is_one_call else self._without_scalars(loop)
            scatter = as_one_scatter(plain)
            if not (loop.extent and scatter and scatter.target.is_indirect and self._is_small(scatter)):
                raise _Unsuited
        except _Unsuited:
            self._added, self._tables = added, tables
            return (loop,)
        last = ir.Let(loop.counter, _number(loop.extent[-1]))
        anchored, tests, _ = self._with_anchors(scatter)  # A loop has no second form for when a test fails.
        return self._looped([scatter if tests else anchored], scatter.shape), last

    def _with_anchors(self, statement: ir.Assign) -> tuple[ir.Assign, list[ir.Expr], list[ir.Statement]]:
        """The statement with its places taken from our tables, the tests that this needs, and its Lets."""
        points = [a for a in self._fields.touched_by(statement, self._ndim) if walk.index_operands(a)]
        new = {access: list(access.indices) for access in points}
        tests: list[ir.Expr] = []
        lets: list[ir.Statement] = []

        def stored(name: str, value: ir.Expr, length: int, shape: ir.Shape) -> ir.Index:
            if statement.shape:
                return self._table(name, value, length, shape, statement)
            lets.append(ir.Let(variable := ir.Var(name, ir.INT), value))  # A single point may move.
            return ir.Index.of(ir.Wrap(ir.Index.of(variable), length))

        for direction in range(min([2, *(len(grid_axes(a.buffer)) for a in points)]) if points else 0):
            axes = {access: grid_axes(access.buffer)[direction] for access in points}
            indices = tuple(dict.fromkeys(access.indices[axis] for access, axis in axes.items()))
            places, length = tuple(map(ir.Position, indices)), max(a.buffer.shape[k] for a, k in axes.items())
            shape = statement.shape[: 1 + max(AffineMap(place=index).last_axis for index in indices)]
            if not all(map(walk.symbols, places)) or (statement.shape and not self._is_fixed(*places)):
                continue
            is_spread = len({index.terms for index in indices}) > 1
            is_chained = (
                not direction and math.prod(shape) >= _FEWEST_CHAINED and all(map(walk.loads, places))
            )
            if not (is_spread or is_chained) or (
                indices[1:] and statement.shape and statement.target in points
            ):
                continue  # Two stores to one element keep their order only at one position.
            width = min(max(len(indices), _NARROWEST), _WIDEST)
            lowest = _combined("minimum", places)
            base = stored("base", lowest, length, shape)
            if is_chained:
                self._chain(base, length, statement)
            moved = {indices[0]: base}
            for index in indices if indices[1:] else ():
                offset = ir.Op("subtract", (ir.Position(index), ir.Position(base)), ir.INT)
                tests.append(ir.Op("less", (offset, ir.Const(width, ir.INT)), ir.BOOL))
                moved[index] = base + stored("offset", offset, width, shape)
            for access, axis in axes.items():
                new[access][axis] = moved[access.indices[axis]]
        if all(tuple(indices) == access.indices for access, indices in new.items()):
            return statement, [], []

        def change(access: ir.Access) -> ir.Access:
            return ir.Access(access.buffer, tuple(new.get(access, access.indices)))

        return walk.map_accesses(statement, change), tests, lets

    def _table(self, name: str, value: ir.Expr, length: int, shape: ir.Shape, user: ir.Assign) -> ir.Index:
        """An index below `length`, which the prologue stores."""
        if (key := (value, length, shape)) not in self._tables:
            table = ir.Access(ir.dense_buffer(name, ir.INT, shape), ir.identity(len(shape)))
            self._added += ir.Allocate(table.buffer), ir.Assign(table, value, shape, user.spans)
            self._tables[key] = ir.Index.of(ir.Lookup(table, length))
        return self._tables[key]

    def _chain(self, plane: ir.Index, length: int, user: ir.Assign) -> None:
        """From the last point to the first, put each at the head of its plane's chain."""
        (table,) = (load.buffer for load in walk.loads(ir.Position(plane)))
        if table.chains:
            return
        heads, links = (
            ir.dense_buffer("head", ir.INT, (length,)),
            ir.dense_buffer("link", ir.INT, (table.size,)),
        )
        table.chains, axes = (heads, links), ir.identity(len(table.shape))
        backwards = tuple(axis * -1 + (count - 1) for axis, count in zip(axes, table.shape, strict=True))
        flat = sum((axis * stride for axis, stride in zip(backwards, table.strides, strict=True)), ir.Index())
        head = ir.Access(heads, (plane.substitute(backwards),))
        linking = [
            ir.Assign(ir.Access(links, (flat,)), head, table.shape, user.spans),
            ir.Assign(head, ir.Position(flat), table.shape, user.spans),
        ]
        emptying = ir.Assign(ir.Access(heads, ir.identity(1)), ir.Const(-1, ir.INT), (length,), user.spans)
        self._added += ir.Allocate(heads), ir.Allocate(links)
        self._added += emptying, self._looped(linking, table.shape)

    def _without_scalars(self, loop: ir.Loop) -> ir.Loop:
        """A loop of the user's with a second axis, along which its stores take turns."""
        stores = [s for s in loop.body if isinstance(s, ir.Assign) and not s.shape]
        scalars = tuple(s for s in loop.body if isinstance(s, ir.Let | ir.Check))
        if loop.carries or loop.proceed or not (loop.extent and stores):
            raise _Unsuited
        field, shape = stores[0].target.buffer, (len(loop.extent), len(stores))[: 1 + bool(stores[1:])]
        is_plain = len(stores) + len(scalars) == len(loop.body) and len(stores) <= _WIDEST
        if not (is_plain and field in self._fields and all(s.target.buffer is field for s in stores)):
            raise _Unsuited
        own, readers = walk.written(scalars), walk.readers((loop,))
        everywhere = walk.readers(self._program.body) + Counter(self._program.outputs)
        read = walk.readers(scalars).keys() - own - {loop.counter}
        if not self._changing.isdisjoint(read) or any(everywhere[s] > readers[s] for s in own):
            raise _Unsuited
        as_axis = counters_as_axes({loop.counter: loop.extent}, 0)
        values: dict[ir.Expr, ir.Expr] = {loop.counter: ir.Position(as_axis(loop.counter))}

        def as_index(place: ir.Expr, length: int, box: ir.Shape) -> ir.Index:
            if isinstance(place, ir.Position):
                return place.index
            if not self._is_fixed(place):
                raise _Unsuited
            return self._table("index", place, length, box, stores[0])

        def widened(leaf: ir.Expr) -> ir.Expr:
            match leaf:
                case ir.Access(buffer, indices):
                    places = (widened(ir.Position(index)) for index in indices)
                    return ir.Access(buffer, tuple(map(as_index, places, buffer.shape, repeat(shape[:1]))))
                case ir.Position(index) if own.isdisjoint(index.atoms()):
                    return ir.Position(index.map(as_axis))
                case ir.Position(ir.Index(offset, ((ir.Var() as variable, 1),))):
                    return ir.Op("add", (values[variable], _number(offset)), ir.INT)
                case ir.Position():
                    raise _Unsuited
                case ir.Var() | ir.Const() | ir.Op():
                    return values.get(leaf, leaf)
                case _:
                    assert_never(leaf)

        for scalar in scalars:
            if isinstance(scalar, ir.Check):
                verdict, condition = ir.Var("checked", ir.BOOL), walk.rewrite(scalar.condition, widened)
                self._added.append(ir.Reduce(verdict, "bitwise_and", condition, shape[:1], stores[0].spans))
                self._added.append(replace(scalar, condition=verdict))
            elif scalar.variable in walk.symbols(scalar.value):
                raise _Unsuited
            else:
                values[scalar.variable] = walk.rewrite(scalar.value, widened)
        by_axis = zip(*(store.target.indices for store in stores), strict=True)
        places = (_in_turn([widened(ir.Position(index)) for index in indices]) for indices in by_axis)
        target = ir.Access(field, tuple(map(as_index, places, field.shape, repeat(shape))))

        def value_of(store: ir.Assign) -> ir.Expr:
            if any(load.buffer is field and load != store.target for load in walk.loads(store.value)):
                raise _Unsuited
            return walk.rewrite(store.value, lambda leaf: target if leaf == store.target else widened(leaf))

        spans = tuple(span for store in stores for span in store.spans)
        return self._looped([ir.Assign(target, _in_turn([*map(value_of, stores)]), shape, spans)], shape)

    def _looped(self, statements: list[ir.Assign], shape: ir.Shape) -> ir.Loop:
        """Loops over a box, which take these statements in turn at each element."""
        counters = [ir.Var("point", ir.INT) for _ in shape]
        at = tuple(map(ir.Index.of, counters))
        body: ir.Block = tuple(
            ir.Assign(s.target.substitute(at), walk.reindex(s.value, at), (), s.spans) for s in statements
        )
        zero, span = ir.Const(0, ir.INT), self._loop.span
        for counter, count in zip(counters[::-1], shape[::-1], strict=True):
            loop = ir.Loop(counter, zero, _number(count), 1, (), body, None, span, count, range(count))
            body = (loop := replace(loop, is_one_call=True),)
        return loop
