"""Register queues (2.5-D blocking): keep a thread's neighbours along the first axis in registers.

A thread takes several consecutive planes. What it loads for one plane, it can use again for the next:

    for i in first..last:                       a = u[first - 1]; b = u[first]
        v[i] = u[i - 1] + u[i + 1]      ->      for i in first..last:
                                                    c = u[i + 1]; v[i] = a + c; a = b; b = c

Needs: loads that step with the first axis by one, and differ only in that offset.

Right because only an array that the kernel never writes is read ahead.
"""

from dataclasses import dataclass

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, ascii_name
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.fusion import GpuKernel, Part
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

_MOST_REGISTERS = 24
"""More would leave room for fewer threads than it takes to hide the latency of memory."""


@dataclass(frozen=True)
class RegisterQueue:
    accesses: list[ir.Access]
    """The oldest first. Each is the element that the next access named one plane earlier."""
    names: list[str]

    @property
    def newest(self) -> ir.Access:
        return self.accesses[-1]


def register_queues(kernel: GpuKernel, part: Part, code: Code) -> list[list[RegisterQueue]]:
    """For each stage of a part, in order."""
    written = {symbol for statement in kernel.statements for symbol in walk.writes(statement)}
    found: list[list[RegisterQueue]] = [[] for _ in part.stages]
    room = _MOST_REGISTERS
    for stage, queues in zip(part.stages, found, strict=True):
        if stage.is_patch or (isinstance(stage.statement, ir.Assign) and stage.statement.final_only):
            continue
        columns: dict[tuple[ir.Access, int], list[int]] = {}
        for load in walk.loads(stage.statement.value):
            moving = [axis for axis, index in enumerate(load.indices) if ir.Axis(0) in index.atoms()]
            is_plain = len(moving) == 1 and load.indices[moving[0]].terms == ((ir.Axis(0), 1),)
            if is_plain and load.buffer not in written and not load.is_indirect:
                (axis,) = moving
                columns.setdefault((_at(load, axis, 0), axis), []).append(load.indices[axis].offset)
        for (column, axis), offsets in columns.items():
            places = range(min(offsets), max(offsets) + 1)
            if 1 < len(places) <= min(2 * MAX_DISTANCE, room):
                room -= len(places)
                hints = (ascii_name(f"{column.buffer.name}_plane{k}") for k in range(len(places)))
                accesses = [_at(column, axis, offset) for offset in places]
                queues.append(RegisterQueue(accesses, [code.names.fresh(hint) for hint in hints]))
    return found


def _at(access: ir.Access, axis: int, offset: int) -> ir.Access:
    indices = list(access.indices)
    indices[axis] = ir.Index(offset, indices[axis].terms)
    return ir.Access(access.buffer, tuple(indices))
