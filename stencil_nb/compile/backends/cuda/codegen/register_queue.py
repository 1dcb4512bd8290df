"""Neighbours along the marching axis, which a thread keeps in registers from one plane to the next."""

from dataclasses import dataclass

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, ascii_name
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.fusion import Kernel, Part
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

_MOST_REGISTERS = 24
"""More would leave room for fewer threads than it takes to hide the latency of memory."""


@dataclass(frozen=True)
class Window:
    accesses: list[ir.Access]
    """Each is what the one after it was a plane earlier."""
    names: list[str]

    @property
    def newest(self) -> ir.Access:
        return self.accesses[-1]


def windows_of(kernel: Kernel, part: Part, code: Code) -> list[list[Window]]:
    """For each stage of a part, in order."""
    written = {symbol for statement in kernel.statements for symbol in walk.writes(statement)}
    found: list[list[Window]] = [[] for _ in part.stages]
    room = _MOST_REGISTERS
    for stage, windows in zip(part.stages, found, strict=True):
        if isinstance(stage.statement, ir.Assign) and stage.statement.final_only:
            continue
        lines: dict[tuple[ir.Access, int], list[int]] = {}
        for load in walk.loads(stage.statement.value):
            moving = [axis for axis, index in enumerate(load.indices) if ir.Axis(0) in index.atoms()]
            is_plain = len(moving) == 1 and load.indices[moving[0]].terms == ((ir.Axis(0), 1),)
            if is_plain and load.buffer not in written and not load.is_indirect:
                (axis,) = moving
                lines.setdefault((_at(load, axis, 0), axis), []).append(load.indices[axis].offset)
        for (line, axis), offsets in lines.items():
            places = range(min(offsets), max(offsets) + 1)
            if 1 < len(places) <= min(2 * MAX_DISTANCE, room):
                room -= len(places)
                hints = (ascii_name(f"{line.buffer.name}_plane{k}") for k in range(len(places)))
                windows.append(Window([_at(line, axis, k) for k in places], [*map(code.names.fresh, hints)]))
    return found


def _at(access: ir.Access, axis: int, offset: int) -> ir.Access:
    indices = list(access.indices)
    indices[axis] = ir.Index(offset, indices[axis].terms)
    return ir.Access(access.buffer, tuple(indices))
