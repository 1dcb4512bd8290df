"""One rank's own program: its rows of each statement, on buffers that hold only its planes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, assert_never

from stencil_nb.compile.distribute.halo_inference import Needs, Site, is_shared, rows_of
from stencil_nb.compile.distribute.intervals import Footprint, Planes, between_wraps
from stencil_nb.compile.distribute.local_layout import Room
from stencil_nb.compile.distribute.partition import Splitting, share
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


@dataclass(frozen=True)
class Parcel:
    """Planes of a rank's own buffer that it sends to another rank, or receives from one."""

    peer: int
    buffer: ir.Buffer
    places: range
    planes: range
    """Their numbers in the whole array."""


@dataclass(frozen=True)
class Route:
    """The messages of one exchange. Both ends list the parcels between them in the same order."""

    tag: int
    sends: list[Parcel]
    receives: list[Parcel]


@dataclass(frozen=True)
class Contribution:
    """A rank's part in a merge."""

    tag: int
    blank: Planes
    """The rows of the first axis that it has not computed."""


class Localiser:
    def __init__(
        self,
        program: ir.Program,
        splitting: Splitting,
        rank: int,
        needs: Needs,
        depths: Mapping[ir.Var, int],
    ) -> None:
        self._program, self._splitting, self._rank = program, splitting, rank
        self._needs, self._depths = needs, depths
        self._with_bins = {
            splitting.memory(access.buffer)
            for statement in walk.statements(program.body)
            if not is_shared(statement, splitting)
            for access in walk.accesses(statement)
        }
        self._rooms: dict[ir.Buffer, Room] = {}
        self._names: dict[ir.Buffer, ir.Buffer] = {}
        self._tables: dict[ir.Buffer, ir.Buffer] = {}
        self._computed: dict[ir.Buffer, Planes] = {}
        self.tables: dict[ir.Buffer, Room] = {}
        """The inputs that say where a room has each plane."""
        self.messages: dict[ir.Communicate, Route | Contribution] = {}

    def room(self, buffer: ir.Buffer) -> Room:
        splitting, memory = self._splitting, self._splitting.memory(buffer)
        if memory not in self._rooms:
            length = splitting.length(memory)
            owned, held = share(length, self._rank, splitting.ranks), self._needs.held[memory]
            has_bin = memory in self._with_bins
            self._rooms[memory] = Room(length, held | Planes.of(*[owned] * has_bin), owned, has_bin)
        return self._rooms[memory]

    def name(self, symbol: Any) -> Any:
        """The rank's own symbol. A slab's planes are contiguous, whichever axis is split."""
        if not isinstance(symbol, ir.Buffer):
            return symbol
        if symbol not in self._names:
            axis, shape, order = self._splitting.axis(symbol), list(symbol.shape), ir.memory_order(symbol)
            if axis is not None:
                shape[axis], order = self.room(symbol).size, [axis, *(k for k in order if k != axis)]
            dense = ir.Buffer(symbol.name, symbol.dtype, tuple(shape), ir.dense_strides(tuple(shape), order))
            self._names[symbol] = symbol if axis is None and self._program.sharded else dense
        return self._names[symbol]

    def localise(self, route: Callable[[Site], Route]) -> ir.Program:
        self._route, program = route, self._program
        self._tags = {id(s): tag for tag, s in enumerate(walk.statements(program.body))}
        body = self._block(program.body)
        arriving = {p.buffer for m in self.messages.values() if isinstance(m, Route) for p in m.receives}
        memories = {self._splitting.memory(buffer) for buffer, own in self._names.items() if own in arriving}
        return replace(
            program,
            inputs=(*map(self.name, program.inputs), *self.tables),
            body=body,
            outputs=tuple(map(self.name, program.outputs)),
            shared=frozenset(buffer for buffer in program.shared if self.name(buffer) is buffer),
            sharded={},
            owned=tuple(
                ir.Owned(own, axis, self.room(buffer).place(self.room(buffer).owned))
                for buffer, own in self._names.items()
                if self._splitting.memory(buffer) in memories
                and (axis := self._splitting.axis(buffer)) is not None
            ),
        )

    def _block(self, block: ir.Block) -> ir.Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        match statement:
            case ir.Allocate(buffer):
                yield ir.Allocate(self.name(buffer))
            case ir.Alias(buffer, source):
                yield ir.Alias(self.name(buffer), self.name(source))
            case ir.AllReduce(buffer, spans):
                merge, rows = (
                    ir.Communicate((self.name(buffer),), spans),
                    Planes.of(range(sum(buffer.shape[:1]))),
                )
                self.messages[merge] = Contribution(
                    self._tags[id(statement)], rows - self._computed.get(buffer, rows)
                )
                yield merge
            case ir.Fetch():
                yield self._fetch(statement)
            case ir.Assign() | ir.Reduce() | ir.PartialReduce() if is_shared(statement, self._splitting):
                yield from self._pieces(statement)
            case ir.If(_, then, otherwise):
                branch = replace(statement, then=self._block(then), otherwise=self._block(otherwise))
                yield walk.map_loads(branch, self._through_table)
            case ir.Loop():
                yield from self._loop(statement)
            case ir.Assign() | ir.Reduce() | ir.Let() | ir.Check():
                yield walk.map_accesses(statement, self._through_table)
            case ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    def _loop(self, loop: ir.Loop) -> Iterator[ir.Statement]:
        def exchange(is_after: bool) -> ir.Communicate | None:
            route = self._route((loop.counter, is_after))
            buffers = tuple(dict.fromkeys(parcel.buffer for parcel in (*route.sends, *route.receives)))
            if not buffers:
                return None
            statement = ir.Communicate(
                buffers, (loop.span,), 1 if is_after else self._depths.get(loop.counter, 1)
            )
            self.messages[statement] = route
            return statement

        carries = tuple(ir.Carry(*map(self.name, (c.symbol, c.initial, c.following))) for c in loop.carries)
        own = replace(loop, carries=carries, refresh=exchange(False), body=self._block(loop.body))
        yield walk.map_loads(own, self._through_table)
        if after := exchange(True):
            yield after

    def _place(self, access: ir.Access) -> ir.Access:
        """Where the rank has the plane of an access, or 0."""
        memory, index = self._splitting.memory(access.buffer), self._splitting.index(access)
        assert index
        if memory not in self._tables:
            self._tables[memory] = ir.Buffer(
                f"{memory.name}_places", ir.INT, (self.room(memory).length,), (1,)
            )
            self.tables[self._tables[memory]] = self.room(memory)
        return ir.Access(self._tables[memory], (index,))

    def _at(self, access: ir.Access, index: ir.Index | None) -> ir.Access:
        axis = self._splitting.axis(access.buffer)
        indices = tuple(index if index and k == axis else old for k, old in enumerate(access.indices))
        return ir.Access(self.name(access.buffer), indices)

    def _through_table(self, access: ir.Access) -> ir.Access:
        if self._splitting.axis(access.buffer) is None:
            return self._at(access, None)
        return self._at(access, ir.Index.of(ir.Lookup(self._place(access), self.room(access.buffer).size)))

    def _fetch(self, fetch: ir.Fetch) -> ir.Assign:
        assert isinstance(fetch.value, ir.Access)
        own = walk.map_accesses(
            ir.Assign(fetch.target, fetch.value, fetch.shape, fetch.spans), self._through_table
        )
        axis, room = self._splitting.axis(fetch.value.buffer), self.room(fetch.value.buffer)
        assert isinstance(own.value, ir.Access) and axis is not None
        lookup, owned, dtype = own.value.indices[axis].atoms()[-1], room.place(room.owned), own.value.dtype
        assert isinstance(lookup, ir.Lookup)
        tests = (
            ir.Op(name, (lookup.source, ir.Const(edge, ir.INT)), ir.BOOL)
            for name, edge in (("greater_equal", owned.start), ("less", owned.stop))
        )
        is_owned, zero = ir.Op("bitwise_and", tuple(tests), ir.BOOL), ir.cast(ir.Const(0.0, ir.FLOAT), dtype)
        return replace(own, value=ir.Op("where", (is_owned, own.value, zero), dtype))

    def _pieces(self, statement: ir.ArrayStatement) -> list[ir.ArrayStatement]:
        """A piece ends where an index wraps, unless the rank's own planes run on there."""
        driver, _ = rows_of(statement, self._splitting)
        rows = self._needs.rows[id(statement)]
        indices = filter(None, map(self._splitting.index, walk.accesses(statement)))
        parts = between_wraps((Footprint.of(index, statement.shape, driver) for index in indices), rows)
        target = walk.target_of(statement)
        assert target
        axis = self._splitting.axis(target.buffer)
        if axis is None:
            first = target.indices[0].offset
            done = Planes.of(*(range(first + run.start, first + run.stop) for run in rows.runs))
            self._computed[target.buffer] = self._computed.get(target.buffer, Planes()) | done
        found = [self._piece(statement, driver, part) for part in parts]
        found.sort(key=lambda piece: walk.accesses(piece)[0].indices[axis or 0].offset)
        joined = found[:1]
        for piece in found[1:]:
            assert driver is not None
            done_so_far = joined[-1].shape[driver]
            if _moved(joined[-1], driver, range(done_so_far, done_so_far + piece.shape[driver])) == piece:
                joined[-1] = _moved(joined[-1], driver, range(done_so_far + piece.shape[driver]))
            else:
                joined.append(piece)
        return joined

    def _piece(self, statement: ir.ArrayStatement, driver: int | None, rows: range) -> ir.ArrayStatement:
        def own(access: ir.Access) -> ir.Access:
            index = self._splitting.index(access)
            if index:
                footprint = Footprint.of(index, statement.shape, driver)
                if footprint.period:
                    index = footprint.unwrapped(driver or 0, rows)
                index += self.room(access.buffer).shift(footprint.span(rows))
            return self._at(access, index)

        if isinstance(statement, ir.PartialReduce):
            statement = ir.Reduce(
                statement.result,
                statement.op,
                statement.value,
                statement.shape,
                statement.spans,
                statement.kept,
            )
        piece = walk.map_accesses(statement, own)
        return piece if driver is None else _moved(piece, driver, rows)


def _moved(statement: ir.ArrayStatement, driver: int, rows: range) -> ir.ArrayStatement:
    """The statement over these rows, counted from the first of them."""
    axes = tuple(
        index + rows.start * (k == driver) for k, index in enumerate(ir.identity(len(statement.shape)))
    )
    shape = tuple(len(rows) if k == driver else length for k, length in enumerate(statement.shape))
    moved = replace(statement, value=walk.reindex(statement.value, axes), shape=shape)
    if isinstance(moved, ir.Store):
        return replace(moved, target=moved.target.substitute(axes))
    assert isinstance(moved.result, ir.Access)
    return replace(moved, result=moved.result.substitute(axes))
