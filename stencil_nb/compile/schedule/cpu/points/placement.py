"""Place sources and receivers on the grid, so that they can share a sweep with the stencil.

A gather, a scatter or a source that moves has no affine schedule, and would keep its loop from being blocked.
Here each element gets the position that its index gives it at run time. The stage then covers the whole grid,
and at each step of the wavefront it does those elements that the wavefront has reached:

    values = u[i]       ->      for k in range(len(i)):
                                    if start <= i[k] < stop: values[k] = u[i[k]]
    u[at] += pulse      ->      if start <= at < stop: u[at] += pulse

Where there are many points, `prologue.py` has listed those of each plane, and only those are looked at.
A strided receiver, such as `u[::4]`, simply takes the positions of the elements that it reads.

Needs: index arrays that no placed statement writes. A variable may change, since each launch records it.

Right because a point is then skewed like any other access to its plane. Points on one element keep their
order, since they have the same position.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import counters_as_axes, may_overlap
from stencil_nb.compile.schedule.cpu.stages import AffineMap, CpuStage, affine_map, grid_axes, stage_of
from stencil_nb.system.pacing import give_way

_MOST_TESTS = 512
"""Of a place, at each step of the wavefront."""
_Maps = tuple[AffineMap, AffineMap]


def are_few(shape: ir.Shape, field: ir.Buffer) -> bool:
    """Whether a box is small enough to be placed, after which it is not vectorised."""
    return math.prod(shape) <= max(_MOST_TESTS, field.size // 4)


def as_one_scatter(statement: ir.Statement) -> ir.Assign | None:
    """Loops around one store, as `np.add.at` makes. Only a placed stage keeps the elements in their order."""
    extents = {}
    while isinstance(loop := statement, ir.Loop) and loop.is_one_call and loop.extent and not loop.carries:
        extents[loop.counter], statement = loop.extent, loop.body[0]
        if loop.body[1:]:
            return None
    if not (extents and isinstance(statement, ir.Assign)) or statement.shape:
        return None
    as_axis, target = counters_as_axes(extents, 0), statement.target

    def widened(leaf: ir.Expr) -> ir.Expr:
        if isinstance(leaf, ir.Var) and leaf in extents:
            return ir.Position(as_axis(leaf))
        if isinstance(leaf, ir.Position):
            return ir.Position(leaf.index.map(as_axis))
        return leaf.map(as_axis) if isinstance(leaf, ir.Access) else leaf

    if any(access.buffer is target.buffer and access != target for access in walk.accesses(statement)):
        return None
    shape, value = tuple(map(len, extents.values())), walk.rewrite(statement.value, widened)
    return replace(statement, target=target.map(as_axis), value=value, shape=shape)


class Fields:
    """The arrays that an innermost loop goes over in slices, and that the program changes."""

    def __init__(self, program: ir.Program) -> None:
        self.memories = walk.alias_classes(program.body)
        changed = walk.written(program.body).union(self.memories)
        swept = {buffer for buffer in _swept(program.body) if buffer in changed}
        self._found = {self.memories.get(buffer, buffer) for buffer in swept}
        self._ndim = max((len(grid_axes(buffer)) for buffer in swept), default=0)

    def __contains__(self, buffer: ir.Buffer) -> bool:
        return self.memories.get(buffer, buffer) in self._found

    def touched_by(self, statement: ir.Statement, ndim: int) -> list[ir.Access]:
        """`ndim` is that of the loop's largest box, which may count components too."""
        ndim = min(ndim, self._ndim)
        return [a for a in walk.accesses(statement) if a.buffer in self and len(grid_axes(a.buffer)) >= ndim]


def _swept(block: ir.Block) -> Iterator[ir.Buffer]:
    for loop in (s for s in walk.statements(block) if isinstance(s, ir.AnyLoop)):
        body = walk.statements(loop.body)
        if not any(isinstance(s, ir.Loop) and any(map(walk.shape_of, walk.statements(s.body))) for s in body):
            for access in dict.fromkeys(a for s in body if walk.shape_of(s) for a in walk.accesses(s)):
                give_way()
                indices = [access.indices[axis] for axis in grid_axes(access.buffer)]
                if indices and all(index.terms for index in indices) and not walk.index_operands(access):
                    yield access.buffer


def _has_gaps(access: ir.Access) -> bool:
    return any(step > 1 for index in access.indices for _, step in index.terms)


def _is_dense(access: ir.Access) -> bool:
    return not (walk.index_operands(access) or _has_gaps(access))


class Placement:
    """Gives the statements of a program's loops their maps onto the grid."""

    def __init__(self, program: ir.Program) -> None:
        self._program = program

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self._program)

    @cached_property
    def _unread(self) -> set[ir.Symbol]:
        return walk.written(self._program.body).difference(walk.readers(self._program.body))

    def stages(self, block: ir.Block, ndim: int) -> list[CpuStage | None]:
        """One for each array statement. Those that share a list of values with points are placed alike."""
        stages = [self._stage(statement, ndim) for statement in block]
        pending = [stage for stage in stages if stage and stage.is_at_points and stage.statement.shape]
        targets = (stage.target.buffer for stage in stages if pending and stage and stage.target)
        lists = walk.allocated(block).union(buffer for buffer in targets if buffer not in self._fields)
        lists -= walk.in_indices(block) if pending else set()
        for placed in pending:
            shape = placed.statement.shape
            shared = {a for a in placed.accesses if a.buffer in lists}
            places = walk.symbols(*(ir.Position(affine.place) for affine in placed.maps if affine.place))
            variables = {symbol for symbol in places if isinstance(symbol, ir.Var)}
            for number, stage in enumerate(stages):
                if not stage or stage.is_at_points or shared.isdisjoint(stage.accesses):
                    continue
                if not variables.issubset(walk.symbols(*stage.accesses, stage.statement.value)):
                    continue  # It is not given the others, which may not even be set before it.
                if isinstance(other := stage.statement, ir.Assign) and other.shape == shape:
                    if other.target.is_indirect or other.target.buffer in walk.in_indices(self._program.body):
                        continue
                    stages[number] = follower = self._with_maps(other, placed.maps)
                    pending.append(follower)
        return stages

    def _stage(self, statement: ir.Statement, ndim: int) -> CpuStage | None:
        give_way()
        if scatter := as_one_scatter(statement):
            stage = self._stage(scatter, ndim)
            return stage if stage and stage.is_at_points and scatter.target.is_indirect else None
        if isinstance(statement, ir.Assign) and not all(map(_is_dense, walk.accesses(statement))):
            target = statement.target
            for access in self._fields.touched_by(statement, ndim):
                is_strided = target.buffer in self._unread and _has_gaps(access)
                may_guide = access == target or not target.is_indirect
                if not (may_guide and (is_strided or walk.index_operands(access))):
                    continue
                maps = self._maps(access, statement.shape, ndim, access == target)
                if maps and (is_strided or any(affine.place for affine in maps)):
                    return self._with_maps(statement, maps)
        return stage_of(statement, ndim) if isinstance(statement, ir.Assign | ir.Reduce) else None

    def _with_maps(self, statement: ir.Assign, maps: _Maps) -> CpuStage:
        tables = walk.loads(*(ir.Position(affine.place) for affine in maps if affine.place))
        tables += [ir.Access(buffer, (ir.Index(),)) for buffer in maps[0].chains or ()]
        stage = CpuStage(statement, maps, tuple(dict.fromkeys([*walk.accesses(statement), *tables])))
        stage.only_records = self._is_a_record(statement.target.buffer)
        return stage

    def _maps(self, access: ir.Access, shape: ir.Shape, ndim: int, is_target: bool) -> _Maps | None:
        """Those that follow an access."""
        maps = [AffineMap(), AffineMap()]
        for direction, axis in enumerate(grid_axes(access.buffer)[:2]):
            index = access.indices[axis]
            is_offset = len(index.terms) == 2 and isinstance(index.terms[1][0], ir.Lookup | ir.Wrap)
            if is_offset and not (is_target and shape):
                index = ir.Index(index.offset, index.terms[:1])  # Leave out a neighbour's small offset.
            if not walk.symbols(place := ir.Position(index)):
                affine = affine_map(index, shape)
            elif are_few(shape, access.buffer) and not self._follows_a_field(place, ndim):
                affine = AffineMap(count=access.buffer.shape[axis], place=index)
                tests = math.prod(shape[: affine.last_axis + 1]) if walk.loads(place) else 1
                affine = affine if direction or affine.chains or tests <= _MOST_TESTS else None
            else:
                affine = None
            if not affine:
                return None
            maps[direction] = affine
        streaming, tiled = maps
        if streaming.chains and tiled.axis is not None and tiled.axis <= streaming.last_axis:
            return None  # A chain goes through the whole of that axis.
        return None if streaming.axis == tiled.axis is not None else (streaming, tiled)

    def _follows_a_field(self, place: ir.Position, ndim: int) -> bool:
        """Whether a statement that could itself be placed may write its index arrays."""
        tables = {load.buffer for load in walk.loads(place)}
        writers = (s for s in walk.statements(self._program.body) if tables.intersection(walk.writes(s)))
        return bool(tables) and (
            not tables.isdisjoint(self._fields.memories)
            or any(walk.index_operands(a) for s in writers for a in self._fields.touched_by(s, ndim))
        )

    def _is_a_record(self, buffer: ir.Buffer) -> bool:
        """A tape, or an array in which each step of the outermost loop fills a row of its own."""
        loop = self._program.loop
        if buffer.is_tape or not loop or buffer not in self._unread or buffer in self._fields.memories:
            return buffer.is_tape
        stores = [s for s in walk.statements(loop.body) if buffer in walk.writes(s)]
        in_loops = walk.written(tuple(s for s in walk.statements(loop.body) if isinstance(s, ir.AnyLoop)))
        boxes = [(s.target, s.shape) for s in stores if isinstance(s, ir.Assign) and not s.target.is_indirect]
        rows = (set(indices) for indices in zip(*(target.indices for target, _ in boxes), strict=True))
        return (
            len(boxes) == len(stores)
            and buffer not in in_loops
            and any(len(row) == 1 and row.pop().terms == ((loop.counter, 1),) for row in rows)
            and not any(may_overlap(*one, *other) for one, other in itertools.combinations(boxes, 2))
        )
