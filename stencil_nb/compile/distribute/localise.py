"""Localise a program: give one rank its rows of each statement, on buffers that hold only the rank's part.

For a rank that owns planes 24:48 of 96, and holds 23:49 as its local planes 0:26:

    loop n:                                             loop n:
                                                ->          exchange u
        over [94]: v[i0 + 1] = u[i0 + 2] + u[i0]            over [24]: v[i0] = u[i0 + 2] + u[i0]

A static index is shifted to its local plane. An index that is known only at run time goes through a
translation table, which sends the planes that the rank does not hold to a dummy plane. The collectives become
ordinary statements and `Communicate`.

Needs: a program from `insert_collectives`, and the rank's bounds for that program.
Right because the local layout holds every plane that the rank's rows touch, and no result is taken from a
dummy plane.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, assert_never

from stencil_nb.compile import boxes
from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, CallPlan, ExchangePlan, Operand, tag_at
from stencil_nb.compile.distribute.halo_inference import RankBounds
from stencil_nb.compile.distribute.intervals import Rows
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.routines import Collective
from stencil_nb.compile.schedule.regions import NOWHERE, IntervalSet, Region


class Localiser:
    def __init__(self, program: ir.Program, bounds: RankBounds, plan: Callable[[int], ExchangePlan]) -> None:
        """`plan` gives the exchange that has a tag."""
        self._program, self._bounds, self._partition, self._plan = program, bounds, bounds.partition, plan
        self._layout = bounds.layout
        self._positions = itertools.count()
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}
        self._others_parts: dict[ir.Buffer, Region] = {}
        """What the rank leaves to other ranks, of each buffer of partial results."""
        self.tables: dict[tuple[ir.Buffer, int], ir.Buffer] = {}
        """For each memory and axis that is indexed at run time, the new input with its translation table."""
        self.messages: dict[ir.Communicate, ExchangePlan | AllReducePlan] = {}
        self.calls: dict[ir.Var, CallPlan] = {}
        """By the new input that stands for each collective call's function."""

    def local(self, symbol: Any) -> Any:
        """The rank's own symbol. A local buffer is dense, and has its axes in the whole array's order."""
        if not isinstance(symbol, ir.Buffer):
            return symbol
        if symbol not in self._buffers:
            is_split = self._partition.is_split(symbol)
            shape = self._layout(symbol).shape if is_split else symbol.shape
            dense = ir.Buffer(
                symbol.name, symbol.dtype, shape, ir.dense_strides(shape, ir.memory_order(symbol))
            )
            dense.is_tape = symbol.is_tape
            self._buffers[symbol] = symbol if self._program.sharded and not is_split else dense
        return self._buffers[symbol]

    def localise(self) -> ir.Program:
        program, partition = self._program, self._partition
        body = self._block(program.body)
        exchanges = (plan for plan in self.messages.values() if isinstance(plan, ExchangePlan))
        received = {segment.buffer for plan in exchanges for segment in plan.receives}
        with_halos = {partition.memory(buffer) for buffer, own in self._buffers.items() if own in received}
        return replace(
            program,
            inputs=(*map(self.local, program.inputs), *self.tables.values(), *self.calls),
            body=body,
            outputs=tuple(map(self.local, program.outputs)),
            shared=frozenset(buffer for buffer in program.shared if self.local(buffer) is buffer),
            sharded={},
            owned=tuple(
                ir.Owned(own, self._layout(buffer).local_block)
                for buffer, own in self._buffers.items()
                if partition.memory(buffer) in with_halos
            ),
        )

    def replicated(self, program: ir.Program) -> ir.Program:
        """Another program on the same symbols, which touches no array that is split."""
        own = walk.expand(program, lambda statement: [walk.map_accesses(statement, self._through_table)])
        return replace(own, inputs=tuple(map(self.local, program.inputs)))

    def _block(self, block: ir.Block) -> ir.Block:
        """Blocks are visited in the order of the text, so that the positions are those of the bounds."""
        return tuple(part for each in block for part in self._statement(each, next(self._positions)))

    def _statement(self, statement: ir.Statement, position: int) -> Iterator[ir.Statement]:
        match statement:
            case ir.Allocate(buffer):
                yield ir.Allocate(self.local(buffer))
            case ir.Alias(buffer, source):
                yield ir.Alias(self.local(buffer), self.local(source))
            case ir.AllReduce(buffers, spans):
                message = ir.Communicate(tuple(map(self.local, buffers)), spans)
                others = [
                    (self.local(b), box) for b in buffers for box in self._others_parts.get(b, NOWHERE).parts
                ]
                self.messages[message] = AllReducePlan(tag_at(position), others)
                yield message
            case ir.Fetch():
                yield self._fetch(statement)
            case ir.PartialReduce():
                yield from self._partial_reductions(statement, self._bounds.rows[position])
            case ir.Assign() | ir.Reduce() if position in self._bounds.rows:
                yield from self._own_rows(statement, self._bounds.rows[position])
            case ir.Assign() | ir.Reduce() | ir.Let() | ir.Check() | ir.If():
                yield walk.map_accesses(walk.map_inner(statement, self._block), self._through_table)
            case ir.Loop():
                yield from self._loop(statement, position)
            case ir.Call():
                yield self._call(statement)
                yield from filter(None, [self._exchange(tag_at(position, is_after=True), statement.spans)])
            case ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    def _exchange(self, tag: int, spans: tuple[Span, ...], iterations: int = 1) -> ir.Communicate | None:
        plan = self._plan(tag)
        buffers = tuple(dict.fromkeys(segment.buffer for segment in (*plan.sends, *plan.receives)))
        if not buffers:
            return None
        message = ir.Communicate(buffers, spans, iterations)
        self.messages[message] = plan
        return message

    def _loop(self, loop: ir.Loop, position: int) -> Iterator[ir.Statement]:
        carries = tuple(ir.Carry(*map(self.local, (c.symbol, c.initial, c.following))) for c in loop.carries)
        refresh = self._exchange(tag_at(position), (loop.span,), self._bounds.depths.get(loop.counter, 1))
        own = replace(loop, carries=carries, refresh=refresh, body=self._block(loop.body))
        yield walk.map_loads(own, self._through_table)
        if after := self._exchange(tag_at(position, is_after=True), (loop.span,)):
            yield after

    def _call(self, call: ir.Call) -> ir.Call:
        def operand(buffer: ir.Buffer) -> Operand:
            distribution = self._partition.distribution(buffer)
            block = self._layout(buffer).local_block if distribution else boxes.whole(buffer.shape)
            return Operand(buffer.shape, buffer.dtype, distribution, block)

        function, whole = ir.Var("collective", ir.INT), call.routine
        objects = tuple(argument for argument in call.arguments if isinstance(argument, ir.Var))
        self.calls[function] = CallPlan(whole, tuple(map(operand, call.buffers)), objects)
        routine = replace(whole, work=whole.work // self._partition.ranks, meaning=Collective())
        result, *arrays = map(self.local, call.buffers)
        return ir.Call(result, routine, (function, *arrays), None, call.spans)

    def _through_table(self, access: ir.Access) -> ir.Access:
        memory, indices = self._partition.memory(access.buffer), list(access.indices)
        for axis in self._partition.distribution(memory).axes:
            layout, index = self._layout(memory).axes[axis], indices[axis]
            if index.terms:
                table = ir.Buffer(f"{memory.name}_places", ir.INT, (layout.length,), (1,))
                entry = ir.Access(self.tables.setdefault((memory, axis), table), (index,))
                indices[axis] = ir.Index.of(ir.Lookup(entry, layout.size))
            else:
                plane = range(index.offset, index.offset + 1)
                indices[axis] = ir.Index(
                    layout.local(plane).start if layout.held & IntervalSet.of(plane) else 0
                )
        return ir.Access(self.local(access.buffer), tuple(indices))

    def _fetch(self, fetch: ir.Fetch) -> ir.Assign:
        """Store `where(the element is owned, the value, 0)`."""
        own = walk.map_accesses(
            ir.Assign(fetch.target, fetch.value, fetch.shape, fetch.spans), self._through_table
        )
        sources = {self.local(load.buffer): load.buffer for load in self._partition.split_loads(fetch)}
        loads = [load for load in walk.loads(own.value) if load.buffer in sources]
        source, tests = sources[loads[0].buffer], list[ir.Expr]()
        for axis in self._partition.distribution(source).axes:
            index, side = loads[0].indices[axis], self._layout(source).local_block[axis]
            if index.terms:
                *_, plane = walk.index_operands(ir.Position(index))
                edges = {"greater_equal": side.start, "less": side.stop}
                tests += [
                    ir.Op(name, (plane, ir.Const(edge, ir.INT)), ir.BOOL) for name, edge in edges.items()
                ]
            elif index.offset not in side:
                return replace(own, value=_zero(own.value))
        if not tests:
            return own
        is_owned = functools.reduce(lambda *both: ir.Op("bitwise_and", both, ir.BOOL), tests)

        def masked(value: ir.Expr) -> ir.Expr:
            return ir.Op("where", (is_owned, value, _zero(value)), value.dtype)

        value = walk.rewrite(own.value, lambda leaf: masked(leaf) if leaf in loads else leaf)
        return replace(own, value=value if own.value in loads else masked(value))

    def _partial_reductions(self, partial: ir.PartialReduce, rows: Rows | None) -> Iterator[ir.Statement]:
        """One reduction for each combination of stretches that the rank owns."""
        assert isinstance(partial.result, ir.Access)
        buffer, kept = partial.result.buffer, ir.identity(partial.kept)
        slot = partial.result.indices[: -1 - partial.kept]  # In a ring of the epilogue's.
        self._others_parts[buffer] = Region.of(boxes.whole(buffer.shape[len(slot) :]))
        if rows is None:
            return
        choices = ([(axis, IntervalSet((part,))) for part in parts] for axis, parts in partial.stretches)
        for number, chosen in enumerate(itertools.product(*choices)):
            if not all(rows[axis] & part for axis, part in chosen):
                continue
            sides = (rows.get(k, IntervalSet.of(range(partial.shape[k]))) for k in range(partial.kept))
            self._others_parts[buffer] -= Region.product([IntervalSet.of(range(number, number + 1)), *sides])
            target = ir.Access(buffer, (*slot, ir.Index(number), *kept))
            result = target if kept else ir.Var("partial", buffer.dtype)
            reduction = ir.Reduce(
                result, partial.op, partial.value, partial.shape, partial.spans, partial.kept
            )
            yield from self._own_rows(reduction, rows | dict(chosen))
            if not kept:
                yield ir.Assign(target._replace(buffer=self.local(buffer)), result, (), partial.spans)

    def _own_rows(self, statement: ir.ArrayStatement, rows: Rows | None) -> list[ir.ArrayStatement]:
        """One piece for each box of rows in which no index wraps.

        Pieces that follow each other in local memory are joined again, as they do across a periodic halo.
        """
        if rows is None:
            return []
        parts = (self._partition.between_wraps(statement, tuple(rows), axis, rows[axis]) for axis in rows)
        pieces = [
            self._piece(statement, dict(zip(rows, box, strict=True))) for box in itertools.product(*parts)
        ]
        for row_axis in rows if len(pieces) > 1 else ():
            pieces = _joined(pieces, row_axis)
        return pieces

    def _piece(self, statement: ir.ArrayStatement, rows: dict[int, range]) -> ir.ArrayStatement:
        def shifted(access: ir.Access) -> ir.Access:
            indices = list(access.indices)
            for cut, footprint in self._partition.footprints(access, statement.shape, tuple(rows)).items():
                part = range(1) if footprint.row_axis is None else rows[footprint.row_axis]
                if footprint.period and footprint.row_axis is not None:
                    steps = ir.Index.of(ir.Axis(footprint.row_axis)) * footprint.stride
                    indices[cut.axis] = steps + footprint.low + footprint.shift(part)
                indices[cut.axis] += self._layout(access.buffer).axes[cut.axis].shift(footprint.planes(part))
            return ir.Access(self.local(access.buffer), tuple(indices))

        return _over_rows(walk.map_accesses(statement, shifted), rows)


def _zero(like: ir.Expr) -> ir.Expr:
    return ir.cast(ir.Const(0.0, ir.FLOAT), like.dtype)


def _joined(pieces: list[ir.ArrayStatement], row_axis: int) -> list[ir.ArrayStatement]:
    def place(piece: ir.ArrayStatement) -> list[tuple[bool, int]]:
        """Where its target starts. The indices that move along the row axis count last."""
        starts = [(bool(index.slope(row_axis)), index.offset) for index in walk.accesses(piece)[0].indices]
        return sorted(starts, key=lambda start: start[0])

    first, *others = sorted(pieces, key=place)
    joined = [first]
    for piece in others:
        start = joined[-1].shape[row_axis]
        stop = start + piece.shape[row_axis]
        if _over_rows(joined[-1], {row_axis: range(start, stop)}) == piece:
            joined[-1] = _over_rows(joined[-1], {row_axis: range(stop)})
        else:
            joined.append(piece)
    return joined


def _over_rows(statement: ir.ArrayStatement, rows: dict[int, range]) -> ir.ArrayStatement:
    """The statement over only these rows, which its box counts from zero."""
    sides = [rows.get(axis, range(length)) for axis, length in enumerate(statement.shape)]
    axes = tuple(ir.Index.of(ir.Axis(axis)) + side.start for axis, side in enumerate(sides))
    moved = replace(statement, value=walk.reindex(statement.value, axes), shape=tuple(map(len, sides)))
    if isinstance(moved, ir.Store):
        return replace(moved, target=moved.target.substitute(axes))
    return (
        replace(moved, result=moved.result.substitute(axes)) if isinstance(moved.result, ir.Access) else moved
    )
