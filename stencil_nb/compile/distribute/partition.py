"""Partition the arrays: choose which are split, along which axis, and which rank owns each plane.

    u[1:] += v[:-1] * k          u and v: split along axis 0          k, a single row: replicated

The largest array that is written is split along the axis that the CPU scheduler streams through. The others
are *aligned* with it: an array is split along the axis whose index moves in step with the split axis of
another array in the same statement. Each array is divided evenly by itself, so the slabs of staggered arrays
differ by a plane here and there, and halos make up the difference.

An array is *major* if it has as many axes as the grid, or nearly its size, and otherwise *minor*. A minor
array is replicated where every rank would need all of it anyway.

Needs: no short cuts in the program, since they would count as uses of the arrays.
Right because the later stages give NumPy's result for any partition, or refuse it. Only speed depends on it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from stencil_nb.compile.distribute.intervals import Footprint, IntervalSet, dominant_axis, is_static
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import grid_axes

_MINOR_SHARE = 4
"""An array with fewer axes than the grid, or only one, is minor if the grid is this much larger."""


class NotDistributable(Exception):
    """The message completes "It cannot be distributed, because"."""


def owned_range(length: int, rank: int, ranks: int) -> range:
    """The block distribution: 10 planes on 3 ranks are 0:3, 3:6 and 6:10."""
    return range(rank * length // ranks, (rank + 1) * length // ranks)


def default_split_axis(buffer: ir.Buffer) -> int:
    """For an array that no program has used yet."""
    return next(iter(grid_axes(buffer)), 0)


def buffers_among(symbols: Iterable[ir.Symbol], block: ir.Block = ()) -> list[ir.Buffer]:
    """The buffers among the symbols and then those of the block, each once, in one order on every rank."""
    mentioned = (s for each in walk.statements(block) for s in (*walk.reads(each), *walk.writes(each)))
    return [symbol for symbol in dict.fromkeys([*symbols, *mentioned]) if isinstance(symbol, ir.Buffer)]


class Partition:
    def __init__(self, program: ir.Program, ranks: int) -> None:
        """Raise NotDistributable if no array can be split."""
        for call in walk.calls(program.body):
            raise NotDistributable(f"{call.routine.name} on line {call.spans[-1].line} needs whole arrays")
        self.ranks = ranks
        self._alias_classes = walk.alias_classes(program.body)
        self._statements = [s for s in walk.statements(program.body) if isinstance(s, ir.ArrayStatement)]
        buffers = *buffers_among((), program.body), *buffers_among(program.outputs)
        self._uses = {self.memory(buffer): list[tuple[ir.Access, ir.Statement]]() for buffer in buffers}
        for statement in walk.statements(program.body):
            for access in walk.accesses(statement):
                self._uses[self.memory(access.buffer)].append((access, statement))
        self._written = {self.memory(t.buffer) for t in map(walk.target_of, self._statements) if t}

        self.axes = {self.memory(buffer): axis for buffer, axis in program.sharded.items()}
        """The split axis of each memory that has one. Those of distributed arrays are given."""
        sharded, numpy_inputs = set(self.axes), self._numpy_inputs(program)
        grids = {m: axes for m in self._uses if (axes := self._possible_axes(m, bool(program.loop)))}
        grids |= {memory: grid_axes(memory) for memory in self.axes}
        sizes = {memory: math.prod(memory.shape[k] for k in axes) for memory, axes in grids.items()}
        self.grid_size = max(sizes.values(), default=0)
        ndim = max(map(len, grids.values()), default=0)
        major = {m for m in grids if len(grids[m]) == ndim > 1 or sizes[m] * _MINOR_SHARE > self.grid_size}
        candidates = [m for m in grids if m not in numpy_inputs and (m in major or not self._all_need(m))]

        def precedence(memory: ir.Buffer) -> tuple[bool, bool, bool, int]:
            is_constrained = grids[memory] != grid_axes(memory)
            return memory in major, is_constrained, memory in self._written, memory.size

        self._align(set(candidates))
        for seed in sorted(candidates, key=precedence, reverse=True):
            if seed not in self.axes:
                self.axes[seed] = grids[seed][0]
                self._align(set(candidates))
        for memory in self._read_by_all_slabs(major) & (set(candidates) - major - sharded):
            del self.axes[memory]
        if not self.axes:
            raise NotDistributable("no statement works on many planes of an array at once")

    def memory(self, buffer: ir.Buffer) -> ir.Buffer:
        """The one buffer that stands for an alias class, whose members are all partitioned alike."""
        found = self._alias_classes.get(buffer, buffer)
        assert isinstance(found, ir.Buffer)
        return found

    def is_written(self, buffer: ir.Buffer) -> bool:
        return self.memory(buffer) in self._written

    def is_split(self, buffer: ir.Buffer) -> bool:
        return self.memory(buffer) in self.axes

    def axis(self, buffer: ir.Buffer) -> int | None:
        """None for a replicated array."""
        return self.axes.get(self.memory(buffer))

    def length(self, buffer: ir.Buffer) -> int:
        """The number of planes in a split array."""
        return buffer.shape[self.axes[self.memory(buffer)]]

    def owned(self, buffer: ir.Buffer, rank: int) -> IntervalSet:
        return IntervalSet.of(owned_range(self.length(buffer), rank, self.ranks))

    def index(self, access: ir.Access | None) -> ir.Index | None:
        """The index along the split axis, or None for a replicated array."""
        axis = self.axis(access.buffer) if access else None
        return access.indices[axis] if access and axis is not None else None

    def with_index(self, access: ir.Access, index: ir.Index) -> ir.Access:
        """The access, with another index along the split axis."""
        axis = self.axis(access.buffer)
        return access._replace(indices=tuple(index if k == axis else i for k, i in enumerate(access.indices)))

    def split_loads(self, statement: ir.Statement) -> list[ir.Access]:
        return [load for load in walk.loads(*walk.operands(statement)) if self.is_split(load.buffer)]

    def dominant_axis(self, access: ir.Access | None, shape: ir.Shape) -> int | None:
        """The axis of the box that moves the access from plane to plane, if any."""
        index = self.index(access)
        return dominant_axis(index, shape) if index else None

    def footprint(self, access: ir.Access, shape: ir.Shape, row_axis: int | None) -> Footprint:
        return Footprint.of(access.indices[self.axes[self.memory(access.buffer)]], shape, row_axis)

    def between_wraps(
        self, accesses: Sequence[ir.Access], shape: ir.Shape, row_axis: int | None, rows: IntervalSet
    ) -> list[range]:
        """The rows, in parts within which no access wraps round its split axis."""
        parts = list(rows.ranges)
        for footprint in (self.footprint(a, shape, row_axis) for a in accesses if self.is_split(a.buffer)):
            parts = [smaller for part in parts for smaller in footprint.split_at_wraps(part)]
        return parts

    def unwrapped(self, access: ir.Access, shape: ir.Shape, row_axis: int | None, rows: range) -> ir.Access:
        """The access without a periodic index, for rows within which the index does not wrap."""
        footprint = self.footprint(access, shape, row_axis) if self.is_split(access.buffer) else None
        if row_axis is None or not (footprint and footprint.period):
            return access
        index = ir.Index(footprint.low + footprint.shift(rows), ((ir.Axis(row_axis), footprint.stride),))
        return self.with_index(access, index)

    def reaches_across(self, access: ir.Access, shape: ir.Shape, row_axis: int | None) -> bool:
        """Whether a single row of a statement touches most of the planes."""
        footprint = self.footprint(access, shape, row_axis)
        return 2 * (footprint.high - footprint.low) > self.length(access.buffer)

    def _numpy_inputs(self, program: ir.Program) -> set[ir.Buffer]:
        """The NumPy arrays of a program on distributed arrays. Each rank already has its own copy of them."""
        for buffer, axis in program.sharded.items():
            if self.axis(buffer) != axis:
                raise NotDistributable(
                    f"{buffer.name} shares a name with an array that is split along another axis"
                )
        found = [b for b in buffers_among(program.inputs) if program.sharded and b not in program.sharded]
        for buffer in filter(self.is_split, found):
            raise NotDistributable(f"the NumPy array {buffer.name} shares a name with a distributed one")
        return set(map(self.memory, found))

    def _possible_axes(self, memory: ir.Buffer, is_in_a_loop: bool) -> list[int]:
        """The axes along which an array could be split, the best first. An axis of time steps is none."""
        uses, axes = self._uses[memory], range(len(memory.shape) if memory.size else 0)
        swept = [k for k in axes if any(_sweeping_axis(a.indices[k], s) is not None for a, s in uses)]
        if not swept and is_in_a_loop and any(walk.index_operands(access) for access, _ in uses):
            return []
        found = grid_axes(memory, [k for k in axes if k in swept or not self._is_stepped_through(memory, k)])
        return sorted(found, key=lambda axis: self._is_stepped_through(memory, axis))

    def _is_stepped_through(self, memory: ir.Buffer, axis: int) -> bool:
        """Whether a variable picks whole planes along the axis, as `n` does in `frames[n] = u`."""
        return any(
            isinstance(atom, ir.Var)
            and _MINOR_SHARE * math.prod(walk.shape_of(statement) or [0]) * memory.shape[axis] > memory.size
            for access, statement in self._uses[memory]
            for atom in access.indices[axis].atoms()
        )

    def _all_need(self, memory: ir.Buffer) -> bool:
        """Whether a minor array is best replicated: it is only read, or is used with scalars or lookups."""
        return memory not in self._written or any(
            not isinstance(statement, ir.ArrayStatement)
            or any(a.is_indirect for a in walk.accesses(statement))
            for _, statement in self._uses[memory]
        )

    def _read_by_all_slabs(self, major: set[ir.Buffer]) -> set[ir.Buffer]:
        """The arrays that are computed from the slabs, and that every slab then reads most of.

        An example is `x` in `x = u.max(axis=1); u += x`. If `x` were split, each rank would compute all of
        `x` as its halo, and so would hold all of `u`.
        """
        derived, count = set(major), 0
        while len(derived) > count:
            count = len(derived)
            for statement in self._statements:
                target = walk.target_of(statement)
                if target and any(self.memory(a.buffer) in derived for a in self.split_loads(statement)):
                    derived.add(self.memory(target.buffer))
        found = set()
        for statement in self._statements:
            static = [a for a in walk.accesses(statement) if (index := self.index(a)) and is_static(index)]
            if lead := next((a for a in static if self.memory(a.buffer) in major), None):
                shape, row_axis = statement.shape, self.dominant_axis(lead, statement.shape)
                found |= {self.memory(a.buffer) for a in static if self.reaches_across(a, shape, row_axis)}
        return found & derived

    def _align(self, candidates: set[ir.Buffer]) -> None:
        """Split each candidate that moves in step with an array that is split already."""
        while found := next(self._in_step(candidates - self.axes.keys()), None):
            self.axes[found[0]] = found[1]

    def _in_step(self, candidates: set[ir.Buffer]) -> Iterator[tuple[ir.Buffer, int]]:
        for statement in self._statements if candidates else ():
            accesses = walk.accesses(statement)
            sweeps = (_sweeping_axis(index, statement) for index in map(self.index, accesses) if index)
            row_axis = next((axis for axis in sweeps if axis is not None), None)
            for access in accesses if row_axis is not None else ():
                memory = self.memory(access.buffer)
                for axis, index in enumerate(access.indices):
                    if memory in candidates and _sweeping_axis(index, statement) == row_axis:
                        yield memory, axis


def _sweeping_axis(index: ir.Index, statement: ir.Statement) -> int | None:
    """The dominant axis of an index, if the index is static."""
    return dominant_axis(index, walk.shape_of(statement)) if is_static(index) else None
