"""The sharding plan: which arrays are split over the devices, and which programs are better off on one.

    301 planes on 4 devices      ->      slabs of height 76, of which the last has 3 planes of padding

A large array is split along its outermost long axis, and a small one is replicated. The split depends only on
the shape. So arrays that swap are split alike, and an array that one launch leaves on the devices suits the
next. An array that passes between sharded code and code for one device goes through the host.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.xla.codegen.indexing import Run, axes_of, run_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_FEWEST_ELEMENTS = 1 << 16
_FEWEST_PLANES = 32
"""A shorter axis, such as that of a vector's components, is passed over for a longer one."""
_MOST_SERIAL_ITERATIONS = 32


class Split(NamedTuple):
    axis: int
    """Counted in memory order, which is the order of the axes on a device."""
    height: int
    """The planes in each slab, padding included."""

    def of(self, shape: ir.Shape, slabs: int = 1) -> ir.Shape:
        """The shape of that many slabs."""
        return (*shape[: self.axis], self.height * slabs, *shape[self.axis + 1 :])


def is_large(shape: ir.Shape) -> bool:
    return math.prod(shape) >= _FEWEST_ELEMENTS


def split_of(shape: ir.Shape, devices: int) -> Split | None:
    """None where every device holds the whole array."""
    if devices == 1 or not is_large(shape):
        return None
    axis = next(k for k, length in enumerate(shape) if length >= min(_FEWEST_PLANES, max(shape)))
    return Split(axis, math.ceil(shape[axis] / devices))


@dataclass(frozen=True)
class ShardingPlan:
    devices: int = 1
    refusal: str = ""
    """Why the program keeps to one device, though there are several."""

    def split(self, buffer: ir.Buffer) -> Split | None:
        return split_of(device_shape(buffer), self.devices)

    def plane(self, access: ir.Access) -> ir.Index:
        """The index of an access along the split axis."""
        split = self.split(access.buffer)
        assert split is not None
        return access.indices[ir.memory_order(access.buffer)[split.axis]]

    def run(self, access: ir.Access, shape: ir.Shape) -> Run | None:
        """The planes of a split array that an access touches, if they are evenly spaced and static."""
        run = run_of(self.plane(access), shape) if self.split(access.buffer) and all(shape) else None
        return None if run is None or run.first.terms else run

    def target_run(self, target: ir.Access, shape: ir.Shape) -> Run | None:
        """The planes of a target, if the devices can divide the statement by them."""
        run = self.run(target, shape)
        if run is None or run.axis is None or run.period:
            return None
        is_diagonal = sum(run.axis in axes_of(ir.Position(index)) for index in target.indices) > 1
        return None if is_diagonal and run.step > 1 else run

    def load_runs(self, statement: ir.Reduce) -> dict[ir.Access, Run]:
        """The loads by whose planes the devices can divide a reduction."""
        runs = {load: self.run(load, statement.shape) for load in walk.loads(statement.value)}
        return {load: run for load, run in runs.items() if run and run.axis is not None}

    def divides(self, statement: ir.Statement) -> bool:
        if isinstance(statement, ir.Reduce) and self.load_runs(statement):
            return True
        target = walk.target_of(statement)
        return bool(target and self.target_run(target, walk.shape_of(statement)))

    def describe(self, program: ir.Program) -> list[str]:
        if self.devices == 1:
            return [f"on one device, because {self.refusal}"] if self.refusal else []
        groups: dict[str, dict[str, None]] = {}
        for buffer in _buffers(program.body):
            how = f"whole on each device, with under {_FEWEST_ELEMENTS:,} elements"
            if split := self.split(buffer):
                axis = ir.memory_order(buffer)[split.axis]
                planes = range(buffer.shape[axis])
                heights = (len(planes[k * split.height :][: split.height]) for k in range(self.devices))
                how = f"cut along axis {axis} into slabs of {' + '.join(map(str, heights))}"
            groups.setdefault(how, {})[buffer.name] = None
        return [f"{', '.join(names)}: {how}" for how, names in groups.items()]


def plan_sharding(program: ir.Program, devices: int) -> ShardingPlan:
    plan = ShardingPlan(devices)
    if devices == 1:
        return plan
    if not any(map(plan.split, _buffers(program.body))):
        return ShardingPlan(1, f"no array has {_FEWEST_ELEMENTS:,} elements")
    for call in walk.calls(program.body):
        return ShardingPlan(1, f"{call.routine.name} on line {call.spans[-1].line} needs whole arrays")
    if loop := _serial_loop(program, plan):
        reason = "takes large arrays an element or a plane at a time, or in no regular order"
        return ShardingPlan(1, f"the loop on line {loop.span.line} {reason}")
    return plan


def _buffers(block: ir.Block) -> list[ir.Buffer]:
    return list(dict.fromkeys(a.buffer for s in walk.statements(block) for a in walk.accesses(s)))


def _serial_loop(program: ir.Program, plan: ShardingPlan) -> ir.Loop | None:
    """A long loop in which the devices would communicate on every iteration, with no work to divide."""

    def iterations(block: ir.Block) -> int:
        loops = (s for s in walk.statements(block) if isinstance(s, ir.Loop))
        return max((loop.expected_iterations * iterations(loop.body) for loop in loops), default=1)

    for loop in walk.statements(program.body):
        if (
            isinstance(loop, ir.Loop)
            and (loop is program.loop or iterations((loop,)) > _MOST_SERIAL_ITERATIONS)
            and any(map(plan.split, _buffers(loop.body)))
            and not any(map(plan.divides, walk.statements(loop.body)))
        ):
            return loop
    return None
