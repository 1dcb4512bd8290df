"""A stage: a statement with its place in the grid, and with the neighbours that it reads.

    over [8, 5]: v[i0 + 1, 2 * i1] = u[i0, 2 * i1 + 1]          at (i0 + 1, 2 * i1), reads u at (-1, +1)

Each thread tests whether the statement's box holds its cell, so a boundary, a source and a list of points are
all stages as the stencil is.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.schedule.bounds import Box, Offset
from stencil_nb.compile.schedule.gpu.tiles.grid import AXES, Grid, Place
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle

_MOST_POINTS = 512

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


def stages_of(
    statement: ir.Assign,
    grid: Grid,
    changing_loads: Callable[[ir.Expr], list[ir.Access]],
    conditions: Conditions,
    is_probe: bool,
) -> list[Stage]:
    """One or, if its rows read at different distances, as in `u[:2] = u[3:1:-1]`, one for each row."""
    shape = statement.shape
    axes = tuple(ir.Index.of(ir.Axis(k)) * int(length > 1) for k, length in enumerate(shape))
    statement = _reindexed(statement, axes, shape)
    try:
        return [_placed(statement, grid, changing_loads(statement.value), conditions, is_probe)]
    except Obstacle:
        short = [axis for axis, length in enumerate(shape) if 1 < length <= MAX_DISTANCE]
        if not short or statement.target.is_indirect:
            raise
    axis = min(short, key=shape.__getitem__)
    row_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    rows = [(*axes[:axis], ir.Index(row), *axes[axis + 1 :]) for row in range(shape[axis])]
    pieces = [_reindexed(statement, row, row_shape) for row in rows]
    return [
        stage for piece in pieces for stage in stages_of(piece, grid, changing_loads, conditions, is_probe)
    ]


def _reindexed(statement: ir.Assign, axes: tuple[ir.Index, ...], shape: ir.Shape) -> ir.Assign:
    target, value = statement.target.substitute(axes), walk.reindex(statement.value, axes)
    return replace(statement, target=target, value=value, shape=shape)


def _placed(
    statement: ir.Assign, grid: Grid, changing: Sequence[ir.Access], conditions: Conditions, is_probe: bool
) -> Stage:
    shape, line = statement.shape, statement.spans[-1].line
    for load in changing:
        if not grid.is_field(load.buffer):
            raise Obstacle(f"{load.buffer.label} changes from step to step, and has not the grid's shape")
    anchors = changing if is_probe else [statement.target]
    place = grid.place(anchors[0]) if anchors else (ir.Index(),) * len(AXES)
    spread, reaches = _spread(place), [reach(index, shape) for index in place]
    box = tuple(cells or range(length) for cells, length in zip(reaches, grid.shape, strict=True))
    stage = Stage(statement, place, box, spread, {}, None, conditions, is_probe, is_bulk=False)
    if math.prod(shape[axis] for axis in stage.listed) > _MOST_POINTS:
        raise Obstacle(f"line {line} names more than {_MOST_POINTS} cells that form no box")
    for load in changing:
        if (offset := grid.offset(load, place)) is None:
            raise Obstacle(f"line {line} reads {load.buffer.label} at cells that are not near its own")
        stage.reads[load] = offset
    is_large = 2 * math.prod(cells.stop - cells.start for cells in box) > math.prod(grid.shape)
    is_plain = stage.is_fixed and len(spread) == len(grid.axes) and not (conditions or stage.listed)
    return replace(stage, is_bulk=is_large and is_plain)


def axes_from_elements(statement: ir.Assign) -> tuple[ir.Index, ...] | None:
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
