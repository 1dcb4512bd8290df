"""One iteration of a loop as a chain of stages, in static single assignment form.

Each statement makes a new *value* of its field, which differs from the one before only within the statement's
box. So nothing is overwritten, and a tile may keep each value in registers for as long as it is needed. A
swap only changes which value a name has in the next step. The scalars are set apart, for the control kernel:

    k = 2 * t                           scalars: k = 2 * t
    v[1:-1] = k * u[2:]                 v1 = k * u at +1 within 1:-1, else v
    x = v[5]                    ->
    trace[n] = x                        trace[n] = v1 at 0, by the thread that owns cell 5
    u, v = v, u                         following: u is v1, and v is u

A scalar or a small temporary that reads a field is put into the statements that use it.

Needs: a main path. Raises Obstacle where a stage would need a cell that is not near its own.
Right because a stage reads only earlier values, as a statement reads all before it writes.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap, reach
from stencil_nb.compile.schedule.bounds import Box, Offset
from stencil_nb.compile.schedule.gpu.tiles.grid import AXES, Grid, Place
from stencil_nb.compile.schedule.obstacles import Obstacle

_MOST_POINTS, _MOST_STAGES = 512, 48

Conditions = tuple[tuple[ir.Var, bool], ...]
"""Scalars, each with the value that it must have."""


@dataclass(frozen=True, eq=False)
class Stage:
    statement: ir.Assign
    """It reads values. Its target is the value that it makes, unless it is a probe."""
    place: Place
    box: Box
    """It holds every cell at which the stage may run."""
    spread: dict[int, int]
    """For each axis of the grid along which the stage extends, that axis of the statement."""
    reads: dict[ir.Access, Offset]
    """The loads that are neighbours. The others go to memory, which no stage changes."""
    previous: ir.Buffer | None
    conditions: Conditions
    is_probe: bool
    """It stores straight to an array that no stage reads, as in `trace[n] = u[5, 5]`."""
    is_bulk: bool
    """It covers most of the grid, in every step. The others are boundaries, sources and the like."""

    @property
    def listed(self) -> list[int]:
        """The statement's other axes, through which each thread goes in turn, as through a list of points."""
        shape = self.statement.shape
        return [axis for axis, length in enumerate(shape) if length > 1 and axis not in self.spread.values()]

    @property
    def in_memory(self) -> list[ir.Access]:
        """What it loads or stores itself, and not through registers."""
        target, *loads = walk.accesses(self.statement)
        return [*[target] * self.is_probe, *(load for load in loads if load not in self.reads)]

    @property
    def scalars(self) -> list[ir.Var]:
        symbols = walk.symbols(self.statement.value, self.statement.target, *dict(self.conditions))
        return [symbol for symbol in symbols if isinstance(symbol, ir.Var)]

    def stride(self, axis: int) -> int:
        return self.place[axis].slope(self.spread[axis]) if axis in self.spread else 1

    @property
    def is_fixed(self) -> bool:
        """Whether its box is known beforehand."""
        return all(len(index.terms) == (axis in self.spread) for axis, index in enumerate(self.place))

    @property
    def has_gaps(self) -> bool:
        return any(self.stride(axis) > 1 for axis in AXES)


class Step:
    """A value is a buffer: one that a stage has made, or a name's own for what it has as the step begins."""

    def __init__(self, loop: ir.Loop, path: ir.Block, program: ir.Program) -> None:
        self.loop, self.path, self._program = loop, path, program
        everything = walk.statements(path)
        self._classes = walk.alias_classes((replace(loop, body=path),))
        targets = [s.target.buffer for s in everything if isinstance(s, ir.Assign)]
        self._written = set(map(self.class_of, targets))
        loads = [load.buffer for s in everything for load in walk.loads(*walk.operands(s))]
        self._read = set(map(self.class_of, loads))
        self._allocated = walk.allocated(path)
        self.varying = {symbol for symbol in walk.written((loop,)) if isinstance(symbol, ir.Var)}
        carried = {self.class_of(carry.symbol) for carry in loop.carries}
        lasting = [b for b in targets if b not in self._allocated or self.class_of(b) in carried]
        updated = [buffer for buffer in lasting if self.class_of(buffer) in self._read]
        if not updated:
            raise Obstacle("no array passes from one iteration to the next")
        self.grid = Grid(max(updated, key=lambda buffer: buffer.size), targets)
        self._memories: dict[ir.Symbol, ir.Symbol] = {}
        """For each alias, the first name of its memory."""
        self._values: dict[ir.Buffer, ir.Buffer] = {}
        self._formulas: dict[ir.Symbol, ir.Expr | ir.Access] = {}
        """For the scalars and small temporaries that are put into their readers."""
        self._unknown: dict[ir.Symbol, ir.Buffer] = {}
        """Those that only a branch has set, each with the array that it comes from."""
        self.made: set[ir.Buffer] = set()
        self.stages: list[Stage] = []
        self.scalars = self._visit(path, ())
        """What the control kernel runs for each step. A failed check ends the pass."""
        for needed in filter(None, (loop.stop, loop.proceed, *(c.following for c in loop.carries))):
            if not isinstance(needed, ir.Buffer):
                self._scalar(needed)
        used = dict.fromkeys(scalar for stage in self.stages for scalar in stage.scalars)
        self.scalars_in_stages = [scalar for scalar in used if scalar in self.varying]
        """Those that differ from step to step."""
        self.scalars_for_all_steps = [scalar for scalar in used if scalar not in self.varying]
        self.following = self._following()
        """The value that each name has as the next step begins, where that is not the one that it has now."""

    def class_of(self, symbol: ir.Symbol) -> ir.Symbol:
        """One name for all that may hold the same memory, on the main path."""
        return self._classes.get(symbol, symbol)

    def is_changing(self, buffer: ir.Buffer) -> bool:
        return buffer in self.made or self.class_of(buffer) in self._written

    def memory_of(self, name: ir.Buffer) -> ir.Buffer:
        memory = self._memories.get(name, name)
        assert isinstance(memory, ir.Buffer)
        return memory

    def _visit(self, block: ir.Block, conditions: Conditions) -> ir.Block:
        scalars: list[ir.Statement] = []
        for statement in block:
            match statement:
                case ir.Allocate():
                    scalars.append(statement)
                case ir.Alias(buffer, source):
                    self._memories[buffer] = self.memory_of(source)
                    scalars.append(statement)
                case ir.Let(variable, value):
                    value = self._resolved(value)
                    if self._changing_loads(value):
                        self._formulas[variable] = value
                    else:
                        scalars.append(replace(statement, value=value))
                case ir.Check(condition):
                    scalars.append(replace(statement, condition=self._scalar(condition)))
                case ir.If(condition, then, otherwise):
                    taken = ir.Var("is_taken", ir.BOOL)
                    self.varying.add(taken)
                    scalars.append(ir.Let(taken, self._scalar(condition)))
                    then = self._branch(then, (*conditions, (taken, True)))
                    otherwise = self._branch(otherwise, (*conditions, (taken, False)))
                    if then or otherwise:
                        scalars.append(replace(statement, condition=taken, then=then, otherwise=otherwise))
                case ir.Assign():
                    self._assign(statement, conditions)
                case ir.Loop() | ir.Reduce() | ir.Call() | ir.TargetSpecific():
                    raise TypeError(f"a {type(statement).__name__} statement is on a main path")
                case _:
                    assert_never(statement)
        return tuple(scalars)

    def _branch(self, block: ir.Block, conditions: Conditions) -> ir.Block:
        before = dict(self._formulas)
        scalars = self._visit(block, conditions)
        for symbol, formula in self._formulas.items():
            if formula is not before.get(symbol):
                sources = [load.buffer for load in self._changing_loads(formula)]
                self._unknown[symbol] = symbol if isinstance(symbol, ir.Buffer) else sources[0]
        return scalars

    def _changing_loads(self, value: ir.Expr) -> list[ir.Access]:
        return [load for load in walk.loads(value) if self.is_changing(load.buffer)]

    def _scalar(self, value: ir.Expr) -> ir.Expr:
        value = self._resolved(value)
        for load in self._changing_loads(value):
            raise Obstacle(f"each iteration waits for an element of {load.buffer.label}")
        return value

    def _require_steady_indices(self, indexed: ir.Access | ir.Position) -> None:
        for symbol in walk.symbols(*walk.index_operands(indexed)):
            if symbol in self._formulas or (isinstance(symbol, ir.Buffer) and self.is_changing(symbol)):
                raise Obstacle("an index comes from an array that changes")

    def _resolved(self, value: ir.Expr) -> ir.Expr:
        """With values in the place of names, and formulas in the place of what they define."""

        def leaf(part: ir.Expr) -> ir.Expr:
            if isinstance(part, ir.Access | ir.Position):
                self._require_steady_indices(part)
            symbol = part.buffer if isinstance(part, ir.Access) else part
            if isinstance(symbol, ir.Var | ir.Buffer) and symbol in self._unknown:
                raise Obstacle(f"each iteration waits for an element of {self._unknown[symbol].label}")
            if isinstance(part, ir.Var):
                return self._formulas.get(part, part)
            if not isinstance(part, ir.Access):
                return part
            if part.buffer in self._formulas:
                return walk.reindex(self._formulas[part.buffer], part.indices)
            if part.buffer in self._allocated and part.buffer not in self._values:
                raise Obstacle(f"{part.buffer.label} is read before it is set")
            return ir.Access(self._values.get(part.buffer, part.buffer), part.indices)

        return walk.rewrite(walk.rename(value, self._memories), leaf)

    def _assign(self, statement: ir.Assign, conditions: Conditions) -> None:
        self._require_steady_indices(statement.target)
        target = walk.rename(statement.target, self._memories)
        memory, is_temporary = target.buffer, target.buffer in self._allocated
        if (statement.final_only and is_temporary) or not math.prod(statement.shape):
            return
        value, is_field = self._resolved(statement.value), self.grid.is_field(memory)
        if is_temporary and not is_field:
            if (in_elements := _axes_from_elements(statement)) is None:
                raise Obstacle(f"{memory.label} has not the grid's shape, and is set in parts")
            self._formulas[memory] = walk.reindex(value, in_elements)
            return
        is_probe = not is_temporary and memory not in self._classes and memory not in self._read
        is_probe &= not is_field or bool(walk.index_operands(target))
        if not (is_probe or is_field):
            raise Obstacle(f"{memory.label} changes from step to step, and has not the grid's shape")
        axes = tuple(ir.Index.of(ir.Axis(k)) * int(length > 1) for k, length in enumerate(statement.shape))
        statement = replace(statement, target=target.substitute(axes), value=walk.reindex(value, axes))
        stage = self._placed(statement, is_probe, conditions)
        self._require_one_writer(stage)
        if not is_probe:
            made = ir.Buffer(memory.name, *memory.layout, stands_for=memory.users_name)
            is_whole = _axes_from_elements(statement) is not None
            previous = self._values.get(memory, None if is_temporary else memory)
            stage = replace(
                stage,
                statement=replace(statement, target=ir.Access(made, statement.target.indices)),
                previous=None if is_whole and not conditions else previous,
            )
            self._values[memory] = made
            self.made.add(made)
        self.stages.append(stage)
        if len(self.stages) > _MOST_STAGES:
            raise Obstacle(f"an iteration has more than {_MOST_STAGES} statements")

    def _placed(self, statement: ir.Assign, is_probe: bool, conditions: Conditions) -> Stage:
        grid, shape, changing = self.grid, statement.shape, self._changing_loads(statement.value)
        for load in changing:
            if not grid.is_field(load.buffer):
                raise Obstacle(f"{load.buffer.label} changes from step to step, and has not the grid's shape")
        anchors = changing if is_probe else [statement.target]
        place = grid.place(anchors[0]) if anchors else (ir.Index(),) * len(AXES)
        spread = _spread(place)
        reaches = [reach(index, shape) for index in place]
        box = tuple(cells or range(length) for cells, length in zip(reaches, grid.shape, strict=True))
        is_bulk = all(reaches) and not conditions and len(spread) == len(grid.axes)
        is_bulk &= 2 * math.prod(cells.stop - cells.start for cells in box) > math.prod(grid.shape)
        stage = Stage(statement, place, box, spread, {}, None, conditions, is_probe, is_bulk)
        line = statement.spans[-1].line
        if math.prod(shape[axis] for axis in stage.listed) > _MOST_POINTS:
            raise Obstacle(f"line {line} names more than {_MOST_POINTS} cells that form no box")
        for load in changing:
            if (offset := grid.offset(load, place)) is None:
                raise Obstacle(f"line {line} reads {load.buffer.label} at cells that are not near its own")
            stage.reads[load] = offset
        for load in self._coefficients(statement) if is_bulk else ():
            if (offset := grid.offset(load, place)) is not None:
                stage.reads[load] = offset
        return replace(stage, is_bulk=is_bulk and not stage.listed)

    def _coefficients(self, statement: ir.Assign) -> list[ir.Access]:
        """Its loads from fields that never change. In registers, one load serves every step."""
        loads = walk.loads(statement.value)
        in_indices = {
            operand for access in walk.accesses(statement) for operand in walk.index_operands(access)
        }
        return [
            load
            for load in loads
            if not (
                self.is_changing(load.buffer) or load in in_indices or load.buffer in self._program.shared
            )
            and self.grid.is_field(load.buffer)
        ]

    def _require_one_writer(self, stage: Stage) -> None:
        """No element that a probe stores may be stored by another thread, in this step or a later one."""
        target, shape = stage.statement.target, stage.statement.shape
        probes = [s for s in self.stages if s.is_probe and s.statement.target.buffer is target.buffer]
        if not stage.is_probe:
            is_safe = not probes
        else:
            later = target.map(lambda a: ir.Index.of(a if isinstance(a, ir.Axis) else replace(a)))
            moving = [{type(atom) for atom in index.atoms()} for index in (*target.indices, *stage.place)]
            stays = not any({ir.Var, ir.Axis} <= kinds or ir.Wrap in kinds for kinds in moving)
            stays &= self.varying.isdisjoint(walk.symbols(*map(ir.Position, stage.place)))
            is_own_row = any([atom for atom, _ in i.terms] == [self.loop.counter] for i in target.indices)
            is_safe = (stays or is_own_row or target.buffer.is_tape) and not target.is_indirect
            is_safe &= target.buffer not in self._values and not any(
                may_overlap(later, shape, other.statement.target, other.statement.shape) for other in probes
            )
        if not is_safe:
            raise Obstacle(f"two threads might store to one element of {target.buffer.label}")

    def _following(self) -> dict[ir.Buffer, ir.Buffer]:
        memories = {name: name for name in self._values if name not in self._allocated}
        for carry in self.loop.carries:
            if isinstance(carry.symbol, ir.Buffer) and isinstance(carry.following, ir.Buffer):
                memories[carry.symbol] = self.memory_of(carry.following)
        following = {name: self._values.get(memory, memory) for name, memory in memories.items()}
        following = {name: value for name, value in following.items() if value is not name}
        from_memory = {access.buffer for stage in self.stages for access in stage.in_memory}
        for name, value in following.items():
            if not self.grid.is_field(name) or value in self._allocated or name in from_memory:
                raise Obstacle(f"{name.label} names another array in each step, and is not a field")
        return following


def _axes_from_elements(statement: ir.Assign) -> tuple[ir.Index, ...] | None:
    """The statement's axes in terms of its target's, if it sets each element of that once."""
    buffer, axes = statement.target.buffer, [ir.Index()] * len(statement.shape)
    for own, index in enumerate(statement.target.indices):
        match index:
            case ir.Index(0, ((ir.Axis(number), 1),)) if statement.shape[number] == buffer.shape[own]:
                axes[number] = ir.Index.of(ir.Axis(own))
            case _ if buffer.shape[own] > 1:
                return None
    return tuple(axes) if math.prod(statement.shape) == buffer.size else None


def _spread(place: Place) -> dict[int, int]:
    """A statement's axis runs along the grid's if it is there alone, forwards, and nowhere else."""
    uses = Counter(atom for index in place for atom in index.atoms() if isinstance(atom, ir.Axis))
    spread = {}
    for axis, index in enumerate(place):
        match [term for term in index.terms if not isinstance(term[0], ir.Var)]:
            case [(ir.Axis(number) as atom, stride)] if stride > 0 and uses[atom] == 1:
                spread[axis] = number
    return spread
