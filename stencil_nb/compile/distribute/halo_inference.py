"""Bounds inference for one rank: find the rows that it computes, and the halos that it has to receive.

Halos are exchanged at the top of a loop, once in every few iterations, and after the loop. Just before an
exchange, a rank requires only the block that it owns. The analysis of `schedule/bounds.py` goes back from
there to the previous exchange. With two iterations between those, a rank that owns 24:48 of
`u[1:-1] = u[2:] + u[:-2]` receives 22:24 and 48:50, and computes first 23:49 and then 24:48.

A statement then computes the union of its rows on every iteration, here 23:49, so that the loop keeps one
body and temporal blocking still applies. With several cuts, its rows are found along each row axis, and it
computes their product. Along an axis that is not cut, a region is exact only where the index is a constant.
That is enough for a lattice to send only the populations that cross a face.

A statement is *divided* among the ranks if it is owner-computed or a partial reduction. Every rank runs the
whole of any other statement.

Needs: a program from `insert_collectives`, so that a divided statement reads only planes with static indices.
Right because every required element is received, or is computed from required elements. On later iterations
the outer rows are computed from stale elements, but nothing requires those rows.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import assert_never

from stencil_nb.compile.distribute.collectives import is_owner_computed
from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG, tag_at
from stencil_nb.compile.distribute.intervals import Rows
from stencil_nb.compile.distribute.local_layout import AxisLayout, LocalLayout
from stencil_nb.compile.distribute.partition import Partition, buffers_among
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.boundary_copies import Edges
from stencil_nb.compile.passes.lowering.double_buffering import plain_slices
from stencil_nb.compile.schedule import bounds
from stencil_nb.compile.schedule.regions import EMPTY, NOWHERE, IntervalSet, Region

Required = bounds.Required[ir.Buffer]

_ONE_ROW = IntervalSet.of(range(1))


class RankBounds:
    """A statement is known here by its position in `walk.statements(program.body)`."""

    def __init__(
        self, program: ir.Program, partition: Partition, depths: Mapping[ir.Var, int], rank: int
    ) -> None:
        """`depths` has the number of iterations between two exchanges, by the counter of each loop."""
        self.partition, self.depths, self.rank = partition, depths, rank
        inputs = list(filter(partition.is_split, buffers_among(program.inputs)))
        outputs = list(filter(partition.is_split, buffers_among(program.outputs)))
        self._kept_current = set(map(partition.memory, inputs + outputs))
        """The memories whose owned planes are computed even if no later statement requires them."""
        self._killing = _killing_writes(program, partition)
        self.rows: dict[int, Rows | None] = {}
        """What the rank computes of each divided statement, if anything."""
        self.halos: dict[int, Required] = defaultdict(Required)
        """What the rank receives, by the tag of each exchange."""
        self._block(program.body, 0, Required(self._blocks(outputs)))
        self._layouts = self._lay_out(program, inputs + outputs)
        held = {buffer: Region.product(axis.held for axis in self.layout(buffer).axes) for buffer in inputs}
        self._exchange(INITIAL_TAG, Required(held), inputs)

    def layout(self, buffer: ir.Buffer) -> LocalLayout:
        return self._layouts[self.partition.memory(buffer)]

    def _owned(self, buffer: ir.Buffer) -> Region:
        return Region.of(self.partition.owned(buffer, self.rank))

    def _blocks(self, buffers: Iterable[ir.Buffer]) -> list[tuple[ir.Buffer, Region]]:
        return [(buffer, self._owned(buffer)) for buffer in buffers]

    def _exchange(self, tag: int, after: Required, buffers: Container[ir.Buffer]) -> Required:
        """Receive the halos of these buffers. Before that, only their blocks are required."""
        blocks = self._blocks(buffer for buffer in after if buffer in buffers)
        self.halos[tag].add((buffer, after[buffer] - block) for buffer, block in blocks)
        return Required([*after.items(), *blocks])

    def _touched(self, access: ir.Access, shape: ir.Shape, rows: Rows | None) -> Region:
        if rows is None:
            return NOWHERE
        sides = [
            IntervalSet((range(length) if index.terms else range(index.offset, index.offset + 1),))
            for index, length in zip(access.indices, access.buffer.shape, strict=True)
        ]
        for cut, footprint in self.partition.footprints(access, shape, tuple(rows)).items():
            sides[cut.axis] = footprint.image(
                _ONE_ROW if footprint.row_axis is None else rows[footprint.row_axis]
            )
        return Region.product(sides)

    def _touching(self, guide: ir.Access, shape: ir.Shape, region: Region, is_partial: bool) -> Rows | None:
        """The rows at which `guide` touches a region. A partial reduction counts a row's first element."""
        row_axes, found = self.partition.row_axes(guide, shape), None
        footprints = self.partition.footprints(guide, shape, row_axes)
        for box in region.parts:
            rows: dict[int | None, IntervalSet] = {}
            for cut, footprint in footprints.items():
                axis, counted = footprint.row_axis, footprint.of_first_planes if is_partial else footprint
                own = counted.preimage(IntervalSet.of(box[cut.axis]), 1 if axis is None else shape[axis])
                rows[axis] = rows[axis] & own if axis in rows else own
            pairs = zip(guide.indices, box, strict=True)
            if all(rows.values()) and all(index.terms or index.offset in side for index, side in pairs):
                found = _either(found, {axis: rows[axis] for axis in row_axes})
        return found

    def _block(self, block: ir.Block, first: int, after: Required) -> Required:
        """What is required before a block whose first statement is at position `first`."""
        required, position = Required(after), first + _size(block)
        for statement in reversed(block):
            position -= _size((statement,))
            match statement:
                case ir.Allocate(buffer):
                    required.pop(buffer, None)
                case ir.Alias():
                    required = required.before_moves(walk.moves(statement))
                case ir.If(_, then, otherwise):
                    if_true = self._block(then, position + 1, required)
                    required = if_true.union(self._block(otherwise, position + 1 + _size(then), required))
                case ir.Loop():
                    required = self._loop(statement, position, required)
                case ir.Assign() | ir.Reduce() | ir.Fetch() | ir.PartialReduce():
                    self._array_statement(statement, position, required)
                case ir.Let() | ir.Check() | ir.AllReduce():
                    pass  # They read only replicated arrays.
                case ir.Call():
                    self._call(statement, position, required)
                case ir.TargetSpecific():
                    raise ir.Unexpected(statement)
                case _:
                    assert_never(statement)
        return required

    def _array_statement(self, statement: ir.ArrayStatement, position: int, required: Required) -> None:
        partition, shape = self.partition, statement.shape
        if not (isinstance(statement, ir.PartialReduce) or is_owner_computed(statement, partition)):
            for load in partition.split_loads(statement):
                required[load.buffer] |= (
                    self._owned(load.buffer) if isinstance(statement, ir.Fetch) else NOWHERE
                )
                self._kept_current.add(partition.memory(load.buffer))
            return
        guide = statement.guide if isinstance(statement, ir.PartialReduce) else walk.target_of(statement)
        assert guide
        memory = partition.memory(guide.buffer)
        if isinstance(statement, ir.PartialReduce):
            region = (
                self._owned(memory) if partition.distribution(memory).is_first_owner(self.rank) else NOWHERE
            )
        else:
            region = self._owned(memory) if memory in self._kept_current else NOWHERE
            for name in (name for name in required if partition.memory(name) is memory):
                region |= required[name]
            if position in self._killing and guide.buffer in required:
                required[guide.buffer] = NOWHERE
        rows = self._touching(guide, shape, region, isinstance(statement, ir.PartialReduce))
        self.rows[position] = _either(self.rows.get(position), rows)
        required.add(
            (load.buffer, self._touched(load, shape, rows)) for load in partition.split_loads(statement)
        )

    def _call(self, call: ir.Call, position: int, required: Required) -> None:
        """A collective call reads and writes only blocks, so an exchange follows for the result's halo."""
        self._exchange(tag_at(position, is_after=True), required, [call.result])
        required.add(self._blocks(filter(self.partition.is_split, call.buffers[1:])))

    def _loop(self, loop: ir.Loop, position: int, after: Required) -> Required:
        """The analysis repeats until no further buffer is required at the top of the loop."""
        changing = set(map(self.partition.memory, buffers_among(walk.written((loop,)))))

        def before_exchange(required: Required, tag: int) -> Required:
            """A buffer that the loop does not change is left to an exchange before the loop."""
            return self._exchange(
                tag, required, [b for b in required if self.partition.memory(b) in changing]
            )

        at_end, at_top = before_exchange(after, tag_at(position, is_after=True)), Required()
        carried = [(carry.symbol, carry.following) for carry in loop.carries]
        while True:
            needed = at_top
            for _ in range(self.depths.get(loop.counter, 1)):
                needed = self._block(loop.body, position + 1, at_end.union(needed.before_moves(carried)))
            is_settled = needed.keys() <= at_top.keys()
            at_top = at_top.union(before_exchange(needed, tag_at(position)))
            if is_settled:
                return at_top.before_moves((carry.symbol, carry.initial) for carry in loop.carries)

    def _lay_out(self, program: ir.Program, interface: list[ir.Buffer]) -> dict[ir.Buffer, LocalLayout]:
        """A rank holds the planes that it touches or receives, and its block if others can see that."""
        partition, looked_up = self.partition, set()
        held = dict.fromkeys(partition.distributions, NOWHERE)
        for position, statement in enumerate(walk.statements(program.body)):
            for access in filter(partition.indices, walk.accesses(statement)):
                memory = partition.memory(access.buffer)
                if position in self.rows:
                    held[memory] |= self._touched(access, walk.shape_of(statement), self.rows[position])
                else:
                    looked_up.add(memory)
        seen = {*map(partition.memory, interface), *looked_up, *partition.in_calls}
        for halos in self.halos.values():
            for buffer, region in halos.items():
                held[partition.memory(buffer)] |= region
                seen.add(partition.memory(buffer))

        def along(memory: ir.Buffer, axis: int, owned: range) -> AxisLayout:
            is_cut = axis in partition.distribution(memory).axes
            block = IntervalSet.of(owned) if memory in seen or not is_cut else EMPTY
            return AxisLayout(
                memory.shape[axis], held[memory].planes(axis) | block, owned, is_cut and memory in looked_up
            )

        return {
            m: LocalLayout(tuple(along(m, *side) for side in enumerate(partition.owned(m, self.rank))))
            for m in held
        }


def _either(one: Rows | None, other: Rows | None) -> Rows | None:
    if one is None or other is None:
        return other if one is None else one
    return {axis: one[axis] | other[axis] for axis in one}


def _size(block: ir.Block) -> int:
    return sum(1 for _ in walk.statements(block))


def _killing_writes(program: ir.Program, partition: Partition) -> set[int]:
    """The positions of the statements that make the old contents of their buffer dead.

    Such a statement may leave out edges that are set next, or that never change and so are right from the
    initial exchange. That is why the second array of a swap is not exchanged.
    """
    writers: dict[ir.Buffer, dict[int, ir.Statement]] = defaultdict(dict)
    for position, statement in enumerate(walk.statements(program.body)):
        if (target := walk.target_of(statement)) and partition.is_split(target.buffer):
            writers[partition.memory(target.buffer)][position] = statement
    for call in walk.calls(program.body):
        writers.pop(partition.memory(call.result), None)
    edges = Edges(program.body)
    return {
        position
        for group in writers.values()
        if len({walk.writes(s)[0] for s in group.values()}) == 1
        and all(is_owner_computed(s, partition) for s in group.values())
        for position, s in group.items()
        if isinstance(s, ir.Assign) and plain_slices(s) and edges.are_steady(s)
    }
