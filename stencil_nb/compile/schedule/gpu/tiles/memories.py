"""What a pass has to store, and which arrays must not be the same for it to be right.

Tiles read each other's cells, so a pass cannot store in place. Each *stored* name has a spare memory, and
passes go to the spares and back in turn. An iteration without tiles always follows, with everything back in
its own memory. So a pass need not store what that iteration overwrites before it reads it:

    T2[1:-1] = T[2:] + T[:-2]; T, T2 = T2, T        T is stored, but not T2, whose ends never change

Right because a step's values are right if no other name sees what it writes in place, which the control
kernel tests, and because a cell that is left stale is overwritten before anything reads it.
"""

import itertools

from stencil_nb.compile.boxes import is_covered
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.passes.lowering.double_buffering import plain_slices
from stencil_nb.compile.schedule.gpu.tiles.step import Step
from stencil_nb.compile.schedule.obstacles import Obstacle


class Memories:
    def __init__(self, step: Step, program: ir.Program) -> None:
        """Raises Obstacle."""
        self._step, loop = step, step.loop
        self._stores = [s for s in walk.statements(step.path) if isinstance(s, ir.Assign)]
        changed = [name for name in step.following if step.is_changing(name)]
        for name in changed:
            if program.on_device and (name in program.shared or name.strides != name.packed_strides):
                raise Obstacle(f"{name.label} is a view of a larger array")
        self.stored = [name for name in changed if not self._is_overwritten(name)]
        if not self.stored:
            raise Obstacle("no array passes from one iteration to the next")
        touched = [access.buffer for stage in step.stages for access in walk.accesses(stage.statement)]
        touched += [*filter(None, (stage.previous for stage in step.stages)), *step.following.values()]
        self.sources = [name for name in dict.fromkeys(touched) if name not in step.made]
        """The names whose memory a pass may read, or a probe write."""
        carried = [carry.symbol for carry in loop.carries]
        self.may_be_unset = [name for name in self.sources if name in carried]
        self.distinct = self._distinct_pairs(program)

    def _is_overwritten(self, name: ir.Buffer) -> bool:
        """Whether every iteration sets all that may have changed of it before it reads any of it."""
        step, covering = self._step, list[Box]()
        for statement in step.loop.body:
            if name in walk.readers((statement,)):
                break
            if (
                isinstance(statement, ir.Assign)
                and statement.target.buffer is name
                and not statement.final_only
            ):
                covering += [tuple(box)] if (box := plain_slices(statement)) else []
        family = step.class_of(name)
        if any(step.class_of(buffer) is family for buffer in walk.allocated(step.path)):
            return False
        stores = [store for store in self._stores if step.class_of(store.target.buffer) is family]
        return all(is_covered(_hull(store), covering) for store in stores)

    def _distinct_pairs(self, program: ir.Program) -> list[tuple[ir.Symbol, ir.Symbol]]:
        """The pairs of names of which one is written in place, and that might hold one memory."""
        step, loop = self._step, self._step.loop
        inside = walk.statements(loop.body)
        binding = (each for each in inside if not isinstance(each, ir.ArrayStatement | ir.Communicate))
        bound = {symbol for each in binding for symbol in walk.writes(each)}
        in_place = {step.memory_of(store.target.buffer) for store in self._stores} - bound
        families = {step.class_of(name) for name in in_place}
        mentioned = [symbol for each in inside for symbol in (*walk.reads(each), *walk.writes(each))]
        mentioned += [symbol for carry in loop.carries for symbol in (carry.symbol, carry.following)]
        names = [name for name in dict.fromkeys(mentioned) if name not in bound]
        written = [name for name in names if step.class_of(name) in families]
        following = [step.following.get(name, name) for name in written if isinstance(name, ir.Buffer)]
        for value in following:
            if following.count(value) > 1:
                raise Obstacle(f"{value.label} has two names, and is written in place")
        classes = walk.alias_classes(program.body)
        if any(step.class_of(buffer) in families for buffer in walk.allocated(step.path)):
            # A pass would drop the writes to a memory that the loop lets go of, so no one else may have it.
            names += [name for name in classes if name not in bound and name not in names]
        return [
            (first, second)
            for first, second in itertools.combinations(names, 2)
            if (first in written or second in written) and classes.get(first, first) is classes.get(second)
        ]


def _hull(store: ir.Assign) -> Box:
    sides = zip(store.target.indices, store.target.buffer.shape, strict=True)
    reaches = [reach(index, store.shape) or range(length) for index, length in sides]
    return tuple(range(cells.start, cells.stop) for cells in reaches)
