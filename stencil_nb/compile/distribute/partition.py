"""Partition the arrays: choose which are split, and the distribution of each.

    u[1:] += v[:-1] * k          u and v: in 2x2 blocks          k, a single row: replicated

The largest array that is written is cut into the blocks that have the least surface. The others are *aligned*
with it: an array is cut along each axis whose index moves in step with a cut axis of another array in the
same statement. Each array is divided evenly by itself, so the blocks of staggered arrays differ by a plane
here and there, and halos make up the difference.

An array is *major* if it has as many axes as the grid, or nearly its size, and otherwise *minor*. A minor
array is replicated where every rank would need all of it anyway.

Needs: no short cuts in the program, since they would count as uses of the arrays.
Right because the later stages give NumPy's result for any partition, or refuse it. Only speed depends on it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from stencil_nb.compile.distribute.distribution import MOST_CUTS, REPLICATED, Cut, Distribution, RankGrid
from stencil_nb.compile.distribute.intervals import Footprint, dominant_axis, is_static
from stencil_nb.compile.distribute.numpy_arrays import products_of
from stencil_nb.compile.distribute.products import quiet_axes
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.routines import SparseProduct, Transposition
from stencil_nb.compile.passes.lowering.component_axes import component_axes
from stencil_nb.compile.schedule.cpu.stages import grid_axes
from stencil_nb.compile.schedule.regions import IntervalSet

_MINOR_SHARE = 4
"""An array with fewer axes than the grid, or only one, is minor if the grid is this much larger."""
_LARGEST_TABLE = 128
"""So is an array that is only read, and has no more elements than this."""
_LATTICES = 19, 27
"""The directions of those in three dimensions. Any other axis of 16 or more counts no components."""
_COLLECTIVE = SparseProduct, Contraction, Transposition
"""The meanings of the routines that ranks can call together."""


class NotDistributable(Exception):
    """The message completes "It cannot be distributed, because"."""


def default_distribution(buffer: ir.Buffer, ranks: int) -> Distribution:
    """The slabs in which a script sees an array, unless it asks for a grid."""
    stacks = [
        k for k in ir.memory_order(buffer) if buffer.shape[k] >= 16 and buffer.shape[k] not in _LATTICES
    ]
    axis = min([*stacks, *grid_axes(buffer)], key=ir.memory_order(buffer).index, default=0)
    return Distribution.in_blocks(buffer.shape, [axis], (ranks,))


def buffers_among(symbols: Iterable[ir.Symbol], block: ir.Block = ()) -> list[ir.Buffer]:
    """The buffers among the symbols and then those of the block, each once, in one order on every rank."""
    mentioned = (s for each in walk.statements(block) for s in (*walk.reads(each), *walk.writes(each)))
    return [symbol for symbol in dict.fromkeys([*symbols, *mentioned]) if isinstance(symbol, ir.Buffer)]


class Partition:
    def __init__(
        self,
        program: ir.Program,
        grid: RankGrid,
        allowed: Sequence[int] = range(MOST_CUTS),
        keeps_given: bool = False,
    ) -> None:
        """Raise NotDistributable if no array can be split.

        `allowed` says which of an array's axes may be cut, counting from the slowest. With `keeps_given`,
        the arrays that are distributed already stay as they are.
        """
        calls = walk.calls(program.body)
        for call in (call for call in calls if not isinstance(call.routine.meaning, _COLLECTIVE)):
            raise NotDistributable(f"{call.routine.name} on line {call.spans[-1].line} needs whole arrays")
        self.ranks = math.prod(grid)
        self._alias_classes = walk.alias_classes(program.body)
        self._statements = [s for s in walk.statements(program.body) if isinstance(s, ir.ArrayStatement)]
        buffers = *buffers_among((), program.body), *buffers_among(program.outputs)
        self._uses = {self.memory(buffer): list[tuple[ir.Access, ir.Statement]]() for buffer in buffers}
        for statement in walk.statements(program.body):
            for access in walk.accesses(statement):
                self._uses[self.memory(access.buffer)].append((access, statement))
        self._written = {self.memory(t.buffer) for t in map(walk.target_of, self._statements) if t}
        self._written |= {self.memory(call.result) for call in calls}
        self.in_calls = {self.memory(buffer) for call in calls for buffer in call.buffers}
        """The memories that collective calls read or write."""

        self._components = {self.memory(b): axes for b, axes in component_axes(program.body).items()}

        self.distributions = self._given(program) if keeps_given else {}
        """Of each memory that is split."""
        sharded = dict.fromkeys(map(self.memory, program.sharded))
        self.numpy_inputs = self._numpy_inputs(program)
        numpy_arrays = self.numpy_inputs | products_of(self.numpy_inputs, program, self.memory)
        grids = {m: axes for m in self._uses if (axes := self._possible_axes(m, bool(program.loop)))}
        grids |= {memory: grid_axes(memory) or [0] for memory in sharded if memory not in grids}
        sizes = {memory: math.prod(memory.shape[k] for k in axes) for memory, axes in grids.items()}
        self.grid_size = max(sizes.values(), default=0)
        ndim = max(map(len, grids.values()), default=0)
        tables = {m for m in grids if m not in self._written and m.size <= _LARGEST_TABLE}
        major = {m for m in grids if len(grids[m]) == ndim > 1 and m not in tables}
        major |= {m for m in grids if sizes[m] * _MINOR_SHARE > self.grid_size}
        candidates = [
            m
            for m in grids
            if m in sharded or (m not in numpy_arrays and (m in major or not self._all_need(m)))
        ]
        # No two ranks of a script own the same part of an array that the script sees.
        seen = buffers_among([*program.inputs, *program.outputs] if program.sharded else ())
        on_all_ranks = major | set(map(self.memory, seen))

        def precedence(memory: ir.Buffer) -> tuple[bool, bool, bool, int]:
            is_constrained = memory in grids and grids[memory] != grid_axes(memory)
            return memory in major, is_constrained, memory in self._written, memory.size

        self._seed_sparse_products(calls, set(candidates), numpy_arrays)
        self._align(set(candidates))
        for seed in sorted(candidates, key=precedence, reverse=True):
            if seed not in self.distributions:
                partly = [] if seed in on_all_ranks else [each for _, each in self._in_step({seed})]
                axes = self._axes_to_cut(seed, grids[seed])
                if len(grid) == 1 and seed in self.in_calls:
                    axes = quiet_axes(calls, {b for b in buffers if self.memory(b) is seed}, axes, self.ranks)
                own = Distribution.in_blocks(
                    seed.shape, [axes[k] for k in allowed if axes[k:]] or axes[:1], grid
                )
                self.distributions[seed] = max(partly, key=lambda each: each.blocks, default=own)
                self._align(set(candidates))
        for memory in self._read_by_all_blocks(major) & (set(candidates) - major - sharded.keys()):
            del self.distributions[memory]
        if not self.distributions:
            raise NotDistributable("no statement works on many planes of an array at once")
        self.middle_rank = self.distributions[max(self.distributions, key=precedence)].middle_rank

    def memory(self, buffer: ir.Buffer) -> ir.Buffer:
        """The one buffer that stands for an alias class, whose members are all partitioned alike."""
        found = self._alias_classes.get(buffer, buffer)
        assert isinstance(found, ir.Buffer)
        return found

    def is_written(self, buffer: ir.Buffer) -> bool:
        return self.memory(buffer) in self._written

    def is_split(self, buffer: ir.Buffer) -> bool:
        return self.memory(buffer) in self.distributions

    def distribution(self, buffer: ir.Buffer) -> Distribution:
        return self.distributions.get(self.memory(buffer), REPLICATED)

    def stored(self, buffer: ir.Buffer) -> Distribution:
        """The distribution with the axes in memory order, which is how arrays are kept between launches."""
        return self.distribution(buffer).transposed(ir.memory_order(buffer))

    def owned(self, buffer: ir.Buffer, rank: int) -> Box:
        return self.distribution(buffer).box(buffer.shape, rank)

    def indices(self, access: ir.Access | None) -> list[ir.Index]:
        """The indices along the axes that are cut. A replicated array has none."""
        return [access.indices[cut.axis] for cut in self.distribution(access.buffer).cuts] if access else []

    def is_static(self, access: ir.Access) -> bool:
        return all(map(is_static, self.indices(access)))

    def split_loads(self, statement: ir.Statement) -> list[ir.Access]:
        return [load for load in walk.loads(*walk.operands(statement)) if self.is_split(load.buffer)]

    def row_axes(self, access: ir.Access | None, shape: ir.Shape) -> tuple[int, ...]:
        """The axes of the box that move the access from block to block."""
        found = {dominant_axis(index, shape) for index in self.indices(access)}
        return tuple(sorted(axis for axis in found if axis is not None))

    def footprints(
        self, access: ir.Access, shape: ir.Shape, row_axes: tuple[int, ...]
    ) -> dict[Cut, Footprint]:
        cuts = self.distribution(access.buffer).cuts
        return {cut: Footprint.of(access.indices[cut.axis], shape, row_axes) for cut in cuts}

    def between_wraps(
        self, statement: ir.ArrayStatement, row_axes: tuple[int, ...], row_axis: int, rows: IntervalSet
    ) -> list[range]:
        """The rows along one axis, in parts within which no load wraps round an axis that is cut."""
        parts = list(rows.ranges)
        for load in self.split_loads(statement):
            for footprint in self.footprints(load, statement.shape, row_axes).values():
                if footprint.period and footprint.row_axis == row_axis:
                    parts = [smaller for part in parts for smaller in footprint.split_at_wraps(part)]
        return parts

    def reaches_across(self, access: ir.Access, guide: ir.Access, shape: ir.Shape) -> bool:
        """Whether the rows at one block of `guide` touch most planes along an axis, or a far block's."""
        row_axes = self.row_axes(guide, shape)
        along = {(f.row_axis, cut.dimension) for cut, f in self.footprints(guide, shape, row_axes).items()}
        return any(
            2 * (footprint.high - footprint.low) > access.buffer.shape[cut.axis]
            or (footprint.row_axis is not None and (footprint.row_axis, cut.dimension) not in along)
            for cut, footprint in self.footprints(access, shape, row_axes).items()
        )

    def _given(self, program: ir.Program) -> dict[ir.Buffer, Distribution]:
        """Of arrays that share a name, the last decides. The others move when the program is launched."""
        found = {}
        for buffer, stored in program.sharded.items():
            order = ir.memory_order(buffer)
            if stored.blocks == self.ranks:
                found[self.memory(buffer)] = stored.transposed([*map(order.index, range(len(order)))])
        return found

    def _seed_sparse_products(
        self, calls: list[ir.Call], candidates: set[ir.Buffer], numpy_arrays: set[ir.Buffer]
    ) -> None:
        """Their arrays lie in slabs. The heaviest matrix chooses the edges, for all that move in step."""
        for call in sorted(calls, key=lambda call: -call.routine.work):
            if isinstance(product := call.routine.meaning, SparseProduct):
                slabs = Distribution.balanced(product.shares, self.ranks)
                for memory in (m for m in map(self.memory, call.buffers) if m not in numpy_arrays):
                    if self.distribution(memory).axes != [0]:
                        self.distributions[memory] = slabs
                        self._align(candidates)
                    slabs = self.distributions[memory]

    def _numpy_inputs(self, program: ir.Program) -> set[ir.Buffer]:
        """The NumPy arrays of a program on distributed arrays. Each rank already has its own copy of them."""
        found = [b for b in buffers_among(program.inputs) if program.sharded and b not in program.sharded]
        for buffer in found:
            if self.memory(buffer) in map(self.memory, program.sharded):
                raise NotDistributable(f"the NumPy array {buffer.name} shares a name with a distributed one")
        return set(map(self.memory, found))

    def _axes_to_cut(self, memory: ir.Buffer, possible: list[int]) -> list[int]:
        """An axis that counts components, or that a loop steps through, is the last resort."""
        free = (k for k in possible if k not in self._components.get(memory, ()))
        return [k for k in free if not self._is_stepped_through(memory, k)] or possible[:1]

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
            for access, statement in self._uses.get(memory, ())
            for atom in access.indices[axis].atoms()
        )

    def _all_need(self, memory: ir.Buffer) -> bool:
        """Whether a minor array is best replicated: it is only read, or is used with scalars or lookups."""
        return memory not in self._written or any(
            not isinstance(statement, ir.ArrayStatement)
            or any(a.is_indirect for a in walk.accesses(statement))
            for _, statement in self._uses[memory]
        )

    def _read_by_all_blocks(self, major: set[ir.Buffer]) -> set[ir.Buffer]:
        """The arrays that are computed from the blocks, and that every block then reads most of.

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
            static = [a for a in walk.accesses(statement) if self.is_split(a.buffer) and self.is_static(a)]
            if lead := next((a for a in static if self.memory(a.buffer) in major), None):
                found |= {
                    self.memory(a.buffer) for a in static if self.reaches_across(a, lead, statement.shape)
                }
        return found & derived

    def _align(self, candidates: set[ir.Buffer]) -> None:
        """Split each candidate that moves in step with all cuts of an array that is split already."""
        while True:
            options = self._in_step(candidates - self.distributions.keys())
            if not (found := next((each for each in options if each[1].blocks == self.ranks), None)):
                return
            self.distributions[found[0]] = found[1]

    def _in_step(self, candidates: set[ir.Buffer]) -> Iterator[tuple[ir.Buffer, Distribution]]:
        """Each way in which a candidate can follow some cuts of another array."""
        for statement in self._statements if candidates else ():
            accesses = walk.accesses(statement)
            followers = [access for access in accesses if self.memory(access.buffer) in candidates]
            for lead in accesses if followers else ():
                cuts = self.distribution(lead.buffer).cuts
                along = {_sweeping_axis(lead.indices[cut.axis], statement): cut for cut in cuts}
                along.pop(None, None)
                for access in followers if along else ():
                    axes = {_sweeping_axis(index, statement): k for k, index in enumerate(access.indices)}
                    if own := sorted(cut._replace(axis=axes[k]) for k, cut in along.items() if k in axes):
                        yield self.memory(access.buffer), Distribution(tuple(own))


def _sweeping_axis(index: ir.Index, statement: ir.Statement) -> int | None:
    """The dominant axis of an index, if the index is static."""
    return dominant_axis(index, walk.shape_of(statement)) if is_static(index) else None
