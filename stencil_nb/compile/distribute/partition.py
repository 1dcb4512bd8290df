"""Which arrays are split, along which axis, and who owns each plane.

The largest array that is written is split along its marching axis, and the others follow it from statement to
statement. Each is split evenly by itself, so staggered arrays differ by a plane here and there, and the halos
make up for that. Every rank has a whole copy of the small arrays that all of them need.
"""

import math
from collections.abc import Iterator

from stencil_nb.compile.distribute.intervals import Footprint, Planes, driver_of, is_known
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import grid_axes

_MINOR_SHARE = 4
"""An array with fewer axes than the grid, or only one, is minor if the grid is this much larger."""


class NotDistributable(Exception):
    """Its text completes "It cannot be distributed, because"."""


def share(length: int, rank: int, ranks: int) -> range:
    return range(rank * length // ranks, (rank + 1) * length // ranks)


def marching_axis(buffer: ir.Buffer) -> int:
    return next(iter(grid_axes(buffer)), 0)


class Splitting:
    def __init__(self, program: ir.Program, ranks: int) -> None:
        self.ranks = ranks
        self._alias_classes = walk.alias_classes(program.body)
        self._statements = [s for s in walk.statements(program.body) if isinstance(s, ir.ArrayStatement)]
        mentioned = (
            s for each in walk.statements(program.body) for s in (*walk.reads(each), *walk.writes(each))
        )
        self._uses: dict[ir.Buffer, list[tuple[ir.Access, ir.Statement]]] = {
            self.memory(symbol): []
            for symbol in (*mentioned, *program.outputs)
            if isinstance(symbol, ir.Buffer)
        }
        for statement in walk.statements(program.body):
            for access in walk.accesses(statement):
                self._uses[self.memory(access.buffer)].append((access, statement))
        self._written = {self.memory(t.buffer) for t in map(walk.target_of, self._statements) if t}

        self._axes = {self.memory(buffer): axis for buffer, axis in program.sharded.items()}
        for buffer, axis in program.sharded.items():
            if self.axis(buffer) != axis:
                raise NotDistributable(
                    f"{buffer.name} shares a name with an array that is split along another axis"
                )
        grids = {
            memory: axes for memory in self._uses if (axes := self._grid_axes(memory, bool(program.loop)))
        }
        grids |= {memory: grid_axes(memory) for memory in self._axes}
        self._sizes = {memory: math.prod(memory.shape[k] for k in axes) for memory, axes in grids.items()}
        self.largest = max(self._sizes.values(), default=0)
        dimensions = max(map(len, grids.values()), default=0)
        major = {
            memory
            for memory, size in self._sizes.items()
            if len(grids[memory]) == dimensions > 1 or size * _MINOR_SHARE > self.largest
        }
        whole = self._in_place(program)
        candidates = [m for m in grids if m not in whole and (m in major or not self._all_need(m))]
        self._follow(set(candidates))

        def precedence(memory: ir.Buffer) -> tuple[bool, bool, bool, int]:
            is_constrained = grids[memory] != grid_axes(memory)
            return memory in major, is_constrained, memory in self._written, memory.size

        for seed in sorted(candidates, key=precedence, reverse=True):
            if seed not in self._axes:
                self._axes[seed] = grids[seed][0]
                self._follow(set(candidates))
        for memory in self._passed_round(
            major, set(candidates) - major - {*map(self.memory, program.sharded)}
        ):
            del self._axes[memory]
        if not self._axes:
            raise NotDistributable("no statement works on many planes of an array at once")

    def memory(self, buffer: ir.Buffer) -> ir.Buffer:
        """One name for all the buffers that may hold the same memory."""
        found = self._alias_classes.get(buffer, buffer)
        assert isinstance(found, ir.Buffer)
        return found

    def is_written(self, buffer: ir.Buffer) -> bool:
        return self.memory(buffer) in self._written

    def axis(self, buffer: ir.Buffer) -> int | None:
        """None where every rank has all of it."""
        return self._axes.get(self.memory(buffer))

    def index(self, access: ir.Access | None) -> ir.Index | None:
        """Its index along the axis that is split."""
        axis = self.axis(access.buffer) if access else None
        return access.indices[axis] if access and axis is not None else None

    def length(self, buffer: ir.Buffer) -> int:
        return buffer.shape[self._axes[self.memory(buffer)]]

    def owned(self, buffer: ir.Buffer, rank: int) -> Planes:
        return Planes.of(share(self.length(buffer), rank, self.ranks))

    def split_loads(self, statement: ir.Statement) -> Iterator[tuple[ir.Access, ir.Index]]:
        for load in walk.loads(*walk.operands(statement)):
            if (index := self.index(load)) is not None:
                yield load, index

    def reaches_across(self, access: ir.Access, shape: ir.Shape, driver: int | None) -> bool:
        """Whether one row of a statement touches most of the planes."""
        index = self.index(access)
        assert index
        footprint = Footprint.of(index, shape, driver)
        return 2 * (footprint.high - footprint.low) > self.length(access.buffer)

    def _in_place(self, program: ir.Program) -> set[ir.Buffer]:
        """Beside distributed arrays, each rank's own NumPy arrays stay as they are."""
        plain = [s for s in program.inputs if isinstance(s, ir.Buffer) and s not in program.sharded]
        for buffer in plain if program.sharded else ():
            if self.memory(buffer) in self._axes:
                raise NotDistributable(f"the NumPy array {buffer.name} shares a name with a distributed one")
        return set(map(self.memory, plain)) if program.sharded else set()

    def _grid_axes(self, memory: ir.Buffer, is_in_a_loop: bool) -> list[int]:
        """Those along which it could be split, the best first. One that counts steps or records is none."""
        uses, axes = self._uses[memory], range(len(memory.shape) if memory.size else 0)
        driven = [
            k for k in axes if any(_is_driven(access.indices[k], statement) for access, statement in uses)
        ]
        if not driven and is_in_a_loop and any(walk.index_operands(access) for access, _ in uses):
            return []
        found = grid_axes(memory, [k for k in axes if k in driven or not self._is_stepped_through(memory, k)])
        return sorted(found, key=lambda axis: self._is_stepped_through(memory, axis))

    def _is_stepped_through(self, memory: ir.Buffer, axis: int) -> bool:
        """Whether a variable picks whole planes along this axis."""
        return any(
            isinstance(atom, ir.Var)
            and _MINOR_SHARE * math.prod(walk.shape_of(statement) or [0]) * memory.shape[axis] > memory.size
            for access, statement in self._uses[memory]
            for atom in access.indices[axis].atoms()
        )

    def _all_need(self, memory: ir.Buffer) -> bool:
        """Whether a minor array is best kept whole: it is only read, or it goes with scalars or indices."""
        return memory not in self._written or any(
            not isinstance(statement, ir.ArrayStatement)
            or any(a.is_indirect for a in walk.accesses(statement))
            for _, statement in self._uses[memory]
        )

    def _passed_round(self, major: set[ir.Buffer], minor: set[ir.Buffer]) -> set[ir.Buffer]:
        """The minor arrays that are computed from the slabs, and that every slab then reads across.

        If one were split, each rank would compute all of it, and so would hold the whole grid.
        """
        derived, count = set(major), 0
        while len(derived) > count:
            count = len(derived)
            for statement in self._statements:
                target = walk.target_of(statement)
                if target and any(self.memory(a.buffer) in derived for a, _ in self.split_loads(statement)):
                    derived.add(self.memory(target.buffer))
        found = set()
        for statement in self._statements:
            indices = [(a, i) for a in walk.accesses(statement) if (i := self.index(a)) and is_known(i)]
            lead = next((index for access, index in indices if self.memory(access.buffer) in major), None)
            found |= {
                self.memory(access.buffer)
                for access, index in indices
                if lead and self.reaches_across(access, statement.shape, driver_of(lead, statement.shape))
            }
        return found & minor & derived

    def _follow(self, candidates: set[ir.Buffer]) -> None:
        """Split each array that moves in step with one that is split already, along the same axis."""
        while found := next(self._followers(candidates - self._axes.keys()), None):
            self._axes[found[0]] = found[1]

    def _followers(self, candidates: set[ir.Buffer]) -> Iterator[tuple[ir.Buffer, int]]:
        for statement in self._statements if candidates else ():
            accesses = walk.accesses(statement)
            indices = (index for index in map(self.index, accesses) if index and _is_driven(index, statement))
            driver = next((driver_of(index, statement.shape) for index in indices), None)
            for access in accesses if driver is not None else ():
                for axis, index in enumerate(access.indices):
                    is_in_step = is_known(index) and driver_of(index, statement.shape) == driver
                    if is_in_step and self.memory(access.buffer) in candidates:
                        yield self.memory(access.buffer), axis


def _is_driven(index: ir.Index, statement: ir.Statement) -> bool:
    return is_known(index) and driver_of(index, walk.shape_of(statement)) is not None
