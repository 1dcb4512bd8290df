"""Localise a program: give one rank its rows of each statement, on buffers that hold only the rank's planes.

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

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, assert_never

from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, ExchangePlan, tag_at
from stencil_nb.compile.distribute.halo_inference import RankBounds, row_axis_of
from stencil_nb.compile.distribute.intervals import EMPTY, IntervalSet
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


class Localiser:
    def __init__(self, program: ir.Program, bounds: RankBounds, plan: Callable[[int], ExchangePlan]) -> None:
        """`plan` gives the exchange that has a tag."""
        self._program, self._bounds, self._partition, self._plan = program, bounds, bounds.partition, plan
        self._layout = bounds.layout
        self._positions = itertools.count()
        self._buffers: dict[ir.Buffer, ir.Buffer] = {}
        self._others_rows: dict[ir.Buffer, IntervalSet] = {}
        """The rows of each buffer of partial results that the rank leaves to other ranks."""
        self.tables: dict[ir.Buffer, ir.Buffer] = {}
        """For each memory that is indexed at run time, the new input that holds its translation table."""
        self.messages: dict[ir.Communicate, ExchangePlan | AllReducePlan] = {}

    def local(self, symbol: Any) -> Any:
        """The rank's own symbol. A local buffer has its split axis outermost, so planes are contiguous."""
        if not isinstance(symbol, ir.Buffer):
            return symbol
        if symbol not in self._buffers:
            axis, shape, order = self._partition.axis(symbol), list(symbol.shape), ir.memory_order(symbol)
            if axis is not None:
                shape[axis], order = self._layout(symbol).size, [axis, *(k for k in order if k != axis)]
            dense = ir.Buffer(symbol.name, symbol.dtype, tuple(shape), ir.dense_strides(tuple(shape), order))
            self._buffers[symbol] = symbol if axis is None and self._program.sharded else dense
        return self._buffers[symbol]

    def localise(self) -> ir.Program:
        program, partition = self._program, self._partition
        body = self._block(program.body)
        exchanges = (plan for plan in self.messages.values() if isinstance(plan, ExchangePlan))
        received = {segment.buffer for plan in exchanges for segment in plan.receives}
        with_halos = {partition.memory(buffer) for buffer, own in self._buffers.items() if own in received}
        return replace(
            program,
            inputs=(*map(self.local, program.inputs), *self.tables.values()),
            body=body,
            outputs=tuple(map(self.local, program.outputs)),
            shared=frozenset(buffer for buffer in program.shared if self.local(buffer) is buffer),
            sharded={},
            owned=tuple(
                ir.Owned(own, partition.axes[memory], self._layout(memory).local_slab)
                for buffer, own in self._buffers.items()
                if (memory := partition.memory(buffer)) in with_halos
            ),
        )

    def _block(self, block: ir.Block) -> ir.Block:
        """Blocks are visited in the order of the text, so that the positions are those of the bounds."""
        return tuple(part for each in block for part in self._statement(each, next(self._positions)))

    def _statement(self, statement: ir.Statement, position: int) -> Iterator[ir.Statement]:
        match statement:
            case ir.Allocate(buffer):
                yield ir.Allocate(self.local(buffer))
            case ir.Alias(buffer, source):
                yield ir.Alias(self.local(buffer), self.local(source))
            case ir.AllReduce(buffer, spans):
                message = ir.Communicate((self.local(buffer),), spans)
                self.messages[message] = AllReducePlan(tag_at(position), self._others_rows.get(buffer, EMPTY))
                yield message
            case ir.Fetch():
                yield self._fetch(statement)
            case ir.Assign() | ir.Reduce() | ir.PartialReduce() if position in self._bounds.rows:
                yield from self._own_rows(statement, self._bounds.rows[position])
            case ir.Assign() | ir.Reduce() | ir.Let() | ir.Check() | ir.If():
                yield walk.map_accesses(walk.map_inner(statement, self._block), self._through_table)
            case ir.Loop():
                yield from self._loop(statement, position)
            case ir.Call() | ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    def _loop(self, loop: ir.Loop, position: int) -> Iterator[ir.Statement]:
        def exchange(tag: int, iterations: int = 1) -> ir.Communicate | None:
            plan = self._plan(tag)
            buffers = tuple(dict.fromkeys(segment.buffer for segment in (*plan.sends, *plan.receives)))
            if not buffers:
                return None
            message = ir.Communicate(buffers, (loop.span,), iterations)
            self.messages[message] = plan
            return message

        carries = tuple(ir.Carry(*map(self.local, (c.symbol, c.initial, c.following))) for c in loop.carries)
        refresh = exchange(tag_at(position), self._bounds.depths.get(loop.counter, 1))
        own = replace(loop, carries=carries, refresh=refresh, body=self._block(loop.body))
        yield walk.map_loads(own, self._through_table)
        if after := exchange(tag_at(position, is_after=True)):
            yield after

    def _local_plane(self, access: ir.Access) -> ir.Access:
        """The entry of the translation table for the plane that an access names."""
        memory = self._partition.memory(access.buffer)
        index = access.indices[self._partition.axes[memory]]
        table = ir.Buffer(f"{memory.name}_places", ir.INT, (self._partition.length(memory),), (1,))
        return ir.Access(self.tables.setdefault(memory, table), (index,))

    def _through_table(self, access: ir.Access) -> ir.Access:
        if self._partition.is_split(access.buffer):
            lookup = ir.Lookup(self._local_plane(access), self._layout(access.buffer).size)
            access = self._partition.with_index(access, ir.Index.of(lookup))
        return ir.Access(self.local(access.buffer), access.indices)

    def _fetch(self, fetch: ir.Fetch) -> ir.Assign:
        """Store `where(the plane is owned, the element, 0)`."""
        copy = ir.Assign(fetch.target, fetch.value, fetch.shape, fetch.spans)
        own = walk.map_accesses(copy, self._through_table)
        assert isinstance(fetch.value, ir.Access) and isinstance(own.value, ir.Access)
        memory, dtype = self._partition.memory(fetch.value.buffer), fetch.value.dtype
        *_, plane = walk.index_operands(ir.Position(own.value.indices[self._partition.axes[memory]]))
        slab = self._layout(memory).local_slab
        edges = {"greater_equal": slab.start, "less": slab.stop}
        tests = tuple(ir.Op(name, (plane, ir.Const(edge, ir.INT)), ir.BOOL) for name, edge in edges.items())
        is_owned, zero = ir.Op("bitwise_and", tests, ir.BOOL), ir.cast(ir.Const(0.0, ir.FLOAT), dtype)
        return replace(own, value=ir.Op("where", (is_owned, own.value, zero), dtype))

    def _own_rows(self, statement: ir.ArrayStatement, rows: IntervalSet) -> list[ir.ArrayStatement]:
        """One piece for each stretch of rows in which no index wraps.

        Pieces that follow each other in local memory are joined again, as they do across a periodic halo.
        """
        partition, row_axis = self._partition, row_axis_of(statement, self._partition)
        target, *_ = accesses = walk.accesses(statement)
        if isinstance(statement, ir.PartialReduce):
            first = target.indices[0].offset
            done = IntervalSet.of(*(range(first + part.start, first + part.stop) for part in rows.ranges))
            every_row = IntervalSet.of(range(target.buffer.shape[0]))
            self._others_rows[target.buffer] = self._others_rows.get(target.buffer, every_row) - done
            op, value, shape, spans = statement.op, statement.value, statement.shape, statement.spans
            statement = ir.Reduce(target, op, value, shape, spans, statement.kept)
        parts = partition.between_wraps(accesses, statement.shape, row_axis, rows)
        pieces = [self._piece(statement, row_axis, part) for part in parts]
        axis = partition.axis(target.buffer) or 0
        pieces.sort(key=lambda piece: walk.accesses(piece)[0].indices[axis].offset)
        joined = pieces[:1]
        for piece in pieces[1:]:
            assert row_axis is not None
            start = joined[-1].shape[row_axis]
            stop = start + piece.shape[row_axis]
            if _over_rows(joined[-1], row_axis, range(start, stop)) == piece:
                joined[-1] = _over_rows(joined[-1], row_axis, range(stop))
            else:
                joined.append(piece)
        return joined

    def _piece(self, statement: ir.ArrayStatement, row_axis: int | None, rows: range) -> ir.ArrayStatement:
        def shifted(access: ir.Access) -> ir.Access:
            partition, shape = self._partition, statement.shape
            if index := partition.index(partition.unwrapped(access, shape, row_axis, rows)):
                planes = partition.footprint(access, shape, row_axis).planes(rows)
                access = partition.with_index(access, index + self._layout(access.buffer).shift(planes))
            return ir.Access(self.local(access.buffer), access.indices)

        piece = walk.map_accesses(statement, shifted)
        return piece if row_axis is None else _over_rows(piece, row_axis, rows)


def _over_rows(statement: ir.ArrayStatement, row_axis: int, rows: range) -> ir.ArrayStatement:
    """The statement over only these rows, which its box counts from zero."""
    axes, shape = list(ir.identity(len(statement.shape))), list(statement.shape)
    axes[row_axis], shape[row_axis] = axes[row_axis] + rows.start, len(rows)
    moved = replace(statement, value=walk.reindex(statement.value, tuple(axes)), shape=tuple(shape))
    if isinstance(moved, ir.Store):
        return replace(moved, target=moved.target.substitute(tuple(axes)))
    assert isinstance(moved.result, ir.Access)
    return replace(moved, result=moved.result.substitute(tuple(axes)))
