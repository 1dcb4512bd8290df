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
from dataclasses import replace
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.gpu.tiles.grid import Grid
from stencil_nb.compile.schedule.gpu.tiles.stages import Conditions, Stage, axes_from_elements, stages_of
from stencil_nb.compile.schedule.obstacles import Obstacle

_MOST_STAGES = 48
_ANY_INPUT = ir.Var("input", ir.INT)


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
        self._formulas: dict[ir.Symbol, ir.Expr] = {}
        """For the scalars and small temporaries that are put into their readers."""
        self._unknown: dict[ir.Symbol, ir.Buffer] = {}
        """Those that only a branch has set, each with the array that it comes from."""
        self._definitions: dict[ir.Var, ir.Expr] = {}
        """Of the other scalars."""
        self.made: set[ir.Buffer] = set()
        self.stages: list[Stage] = []
        self.scalars = self._visit(path, ())
        """What the control kernel runs for each step. A failed check ends the pass."""
        self._keep_coefficients_in_registers()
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
                        self._definitions[variable] = value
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
                    scalars += self._assign(statement, conditions)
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

    def _assign(self, statement: ir.Assign, conditions: Conditions) -> list[ir.Check]:
        """Returns what the control code has to test for it."""
        self._require_steady_indices(statement.target)
        target = walk.rename(statement.target, self._memories)
        memory, is_temporary = target.buffer, target.buffer in self._allocated
        if (statement.final_only and is_temporary) or not math.prod(statement.shape):
            return []
        value, is_field = self._resolved(statement.value), self.grid.is_field(memory)
        if is_temporary and not is_field:
            if (in_elements := axes_from_elements(statement)) is None:
                raise Obstacle(f"{memory.label} has not the grid's shape, and is set in parts")
            self._formulas[memory] = walk.reindex(value, in_elements)
            return []
        is_probe = not is_temporary and memory not in self._classes and memory not in self._read
        is_probe &= not is_field or bool(walk.index_operands(target))
        if not (is_probe or is_field):
            raise Obstacle(f"{memory.label} changes from step to step, and has not the grid's shape")
        value, checks = self._with_twins_merged(value, target)
        statement = replace(statement, target=target, value=value)
        for stage in stages_of(statement, self.grid, self._changing_loads, conditions, is_probe):
            self._require_one_writer(stage)
            self.stages.append(stage if is_probe else self._with_a_new_value(stage))
        if len(self.stages) > _MOST_STAGES:
            raise Obstacle(f"an iteration has more than {_MOST_STAGES} statements")
        return [ir.Check(condition, "", statement.spans[-1]) for condition in checks]

    def _with_a_new_value(self, stage: Stage) -> Stage:
        memory, indices = stage.statement.target
        made = ir.Buffer(memory.name, *memory.layout, stands_for=memory.users_name)
        previous = self._values.get(memory, None if memory in self._allocated else memory)
        is_whole = axes_from_elements(stage.statement) is not None and not stage.conditions
        self._values[memory] = made
        self.made.add(made)
        statement = replace(stage.statement, target=ir.Access(made, indices))
        return replace(stage, statement=statement, previous=None if is_whole else previous)

    def _with_twins_merged(self, value: ir.Expr, target: ir.Access) -> tuple[ir.Expr, list[ir.Expr]]:
        """In `u[k] += 1`, the load and the store each have their own `k + n if k < 0 else k`.

        The two `n` are inputs, so only the control code can tell that they are equal. These are its tests.
        """

        def outline(variable: ir.Var) -> ir.Expr:
            return walk.rewrite(
                self._definitions.get(variable, variable),
                lambda leaf: _ANY_INPUT if isinstance(leaf, ir.Var) and leaf not in self.varying else leaf,
            )

        twins: dict[ir.Var, ir.Var] = {}
        for load in self._changing_loads(value):
            for ours, theirs in zip(walk.index_operands(load), walk.index_operands(target), strict=False):
                are_defined = ours in self._definitions and theirs in self._definitions and ours is not theirs
                if isinstance(ours, ir.Var) and isinstance(theirs, ir.Var) and are_defined:
                    twins |= {ours: theirs} if outline(ours) == outline(theirs) else {}
        merged = walk.rename(value, dict[ir.Symbol, ir.Symbol](twins.items()))
        return merged, [ir.Op("equal", pair, ir.BOOL) for pair in twins.items()]

    def _keep_coefficients_in_registers(self) -> None:
        """One load of a field that never changes then serves every step."""
        found = []
        for stage in (stage for stage in self.stages if stage.is_bulk):
            accesses = walk.accesses(stage.statement)
            in_indices = {operand for access in accesses for operand in walk.index_operands(access)}
            for load in walk.loads(stage.statement.value):
                is_apart = load in stage.reads or load in in_indices or load.buffer in self._program.shared
                if not is_apart and self.grid.is_field(load.buffer):
                    found.append((stage, load, self.grid.offset(load, stage.place)))
        for stage, load, offset in found:
            if offset is not None and self.grid.holds(load.buffer):
                stage.reads[load] = offset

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
