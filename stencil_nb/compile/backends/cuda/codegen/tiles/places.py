"""Source for where a stage lies: its box, the tests that keep a cell to it, and its statement's indices."""

import math
from collections.abc import Callable

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, Indices
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.bounds import Box
from stencil_nb.compile.schedule.gpu.tiles.grid import AXES, COLUMNS, PLANES, ROWS, Grid
from stencil_nb.compile.schedule.gpu.tiles.stages import Stage
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

SIDES, CELL = ("planes", "rows", "columns"), "ijk"


class Places:
    def __init__(self, code: Code, grid: Grid) -> None:
        self._code, self._grid = code, grid

    def length(self, axis: int) -> str:
        is_used = axis in self._grid.axes
        return self._code.lift(("length", axis), SIDES[axis], self._grid.shape[axis]) if is_used else "1"

    def _bound(self, axis: int, cell: int) -> str:
        """Without a size of the grid in the text."""
        from_end = self._grid.shape[axis] - cell
        if cell <= min(MAX_DISTANCE, from_end):
            return str(cell)
        if from_end <= MAX_DISTANCE:
            return self.length(axis) + f" - {from_end}" * bool(from_end)
        return self._code.lift(("bound", axis, cell), "at", cell)

    def fixed_box(self, box: Box) -> str:
        sides = (f"{{{self._bound(k, box[k].start)}, {self._bound(k, box[k].stop)}}}" for k in AXES)
        return f"{{{', '.join(sides)}}}"

    def box(self, stage: Stage) -> str:
        """In the present step and, if the stage goes through a list, at its present `point`."""
        shape, sides = stage.statement.shape, []
        indices = self._indices(stage, lambda axis: "0")
        for axis, index in enumerate(stage.place):
            size = stage.stride(axis) * (shape[stage.spread[axis]] - 1) + 1 if axis in stage.spread else 1
            if len(index.terms) == (axis in stage.spread):
                sides.append([self._bound(axis, index.offset), self._bound(axis, index.offset + size)])
            else:
                first = f"Index{indices.position(ir.Position(index))}"
                sides.append([first, f"{first} + {self._count(stage, axis, size)}"])
        return "{" + ", ".join(f"{{{first}, {last}}}" for first, last in sides) + "}"

    def _count(self, stage: Stage, key: object, count: int) -> str:
        return str(count) if count <= MAX_DISTANCE else self._code.lift((stage, key), "length", count)

    def points(self, stage: Stage) -> str:
        return self._count(stage, "points", math.prod(stage.statement.shape[axis] for axis in stage.listed))

    def cells(self, stage: Stage, box: str) -> str:
        """The mask of a thread's cells that are the stage's, in any of its planes."""
        steps = [self._stride(stage, axis) for axis in (ROWS, COLUMNS)]
        return f"tile.within({', '.join([box, *(steps if stage.has_gaps else ())])})"

    def plane_tests(self, stage: Stage, is_plain: bool) -> list[str]:
        """That the plane `i` is one of the stage's, whose box is `box`."""
        is_met = f"(i - box.planes.first) % {self._stride(stage, PLANES)} == 0"
        return [*["box.planes.has(i)"] * (not is_plain), *[is_met] * (stage.stride(PLANES) > 1)]

    def _stride(self, stage: Stage, axis: int) -> str:
        return self._count(stage, ("stride", axis), stage.stride(axis))

    def indices(self, stage: Stage) -> Indices:
        """Those of the statement, at the cell `i, j, k`."""

        def along(axis: int) -> str:
            distance = f"({CELL[axis]} - box.{SIDES[axis]}.first)"
            return distance if stage.stride(axis) == 1 else f"({distance} / {self._stride(stage, axis)})"

        return self._indices(stage, along)

    def _indices(self, stage: Stage, along: Callable[[int], str]) -> Indices:
        shape, rest = stage.statement.shape, "point"
        axes = ["0"] * len(shape)
        for axis, own in stage.spread.items():
            axes[own] = along(axis)
        for own in reversed(stage.listed[1:]):
            length = self._count(stage, ("listed", own), shape[own])
            axes[own], rest = f"({rest} % {length})", f"({rest} / {length})"
        for own in stage.listed[:1]:
            axes[own] = rest
        return Indices(self._code, axes, (0,) * len(shape), shape)
