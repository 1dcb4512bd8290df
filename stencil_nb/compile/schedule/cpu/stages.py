"""Where an array statement's elements lie along the two directions of a schedule.

A kernel *marches* along the axis of largest stride, and may be cut into tiles *across* the next.
"""

import math
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

MARCH, ACROSS = DIRECTIONS = 0, 1
SUM_BLOCK = 256
"""Reductions combine this many neighbours at a time, whatever the number of threads."""


@dataclass(frozen=True)
class Track:
    """Along one direction, index `p` of the statement's `axis` has the position `origin + pace * p`."""

    axis: int | None = None
    """Without this or a lookup, the statement has a single position."""
    pace: int = 1
    origin: int = 0
    count: int = 1
    lookup: ir.Lookup | None = None
    """In place of an axis: each element says in an array of indices what its `p` is."""

    @property
    def moving(self) -> ir.Index:
        """A position minus the origin."""
        atom = self.lookup or (None if self.axis is None else ir.Axis(self.axis))
        return ir.Index.of(atom) * self.pace if atom else ir.Index()

    @property
    def end(self) -> int:
        return self.origin + self.pace * (self.count - 1) + 1

    def shift(self, index: ir.Index) -> tuple[int, int | None] | None:
        """An index minus the position, if that is fixed, and the period up to which it is."""
        expected = self.moving.terms
        match index.terms:
            case ((ir.Wrap(inner, period), 1),) if inner.terms == expected:
                return index.offset + inner.offset - self.origin, period
        return (index.offset - self.origin, None) if index.terms == expected else None

    def first_from(self, position: int) -> int:
        """The first index at or past a position."""
        return min(max(-((self.origin - position) // self.pace), 0), self.count)


@dataclass(frozen=True, eq=False)
class Stage:
    statement: ir.Assign | ir.Reduce
    tracks: tuple[Track, Track]
    accesses: tuple[ir.Access, ...]
    """The target first."""

    @property
    def target(self) -> ir.Access | None:
        return walk.target_of(self.statement)

    @property
    def is_final_only(self) -> bool:
        return isinstance(self.statement, ir.Assign) and self.statement.final_only

    @property
    def is_at_points(self) -> bool:
        return any(track.lookup for track in self.tracks)

    @property
    def scalar_result(self) -> ir.Var | None:
        result = self.statement.result if isinstance(self.statement, ir.Reduce) else None
        return result if isinstance(result, ir.Var) else None

    @property
    def is_blocked(self) -> bool:
        """A reduction along the march itself, which can be cut only between its blocks."""
        return isinstance(self.statement, ir.Reduce) and len(self.statement.shape) == 1


def grid_axes(buffer: ir.Buffer, among: list[int] | None = None) -> list[int]:
    """The axes by falling stride, passing over short outer ones that only count components."""
    axes = [k for k in ir.memory_order(buffer) if buffer.shape[k] > 1 and (among is None or k in among)]
    for position, axis in enumerate(axes):
        length, inner = buffer.shape[axis], [buffer.shape[k] for k in axes[position + 1 :]]
        if length >= max(inner, default=0) or not (length <= 4 or (length < 16 and math.prod(inner) >= 4096)):
            return axes[position:]
    return []


def stage_of(statement: ir.Assign | ir.Reduce, ndim: int) -> Stage:
    """`ndim` is that of the grid, of which the statement may cover only a face or a point."""
    accesses, target, shape = tuple(walk.accesses(statement)), walk.target_of(statement), statement.shape
    if target and target.is_indirect:  # One thread keeps a scatter in order.
        return Stage(statement, (Track(), Track()), accesses)
    guide = _grid_indices(target) if target else []
    if isinstance(statement, ir.Assign) and max(len(guide), len(shape)) < ndim:
        guide = next((found for found in map(_grid_indices, accesses) if len(found) >= ndim), guide)
    march, across = (_track(guide[k], shape) if k < len(guide) else None for k in DIRECTIONS)
    march = march or (Track(0, count=shape[0]) if shape else Track())
    if not across or isinstance(statement, ir.Reduce) or (across.axis == march.axis is not None):
        across = Track()
    return Stage(statement, (march, across), accesses)


def _grid_indices(access: ir.Access) -> list[ir.Index]:
    """An axis that a variable picks from counts steps or records, and is no part of the grid."""
    spatial = [
        axis
        for axis, index in enumerate(access.indices)
        if not index.terms or any(isinstance(atom, ir.Axis) for atom in index.atoms())
    ]
    return [access.indices[axis] for axis in grid_axes(access.buffer, spatial)]


def _track(index: ir.Index, shape: ir.Shape) -> Track | None:
    match index.terms:
        case ():
            return Track(origin=index.offset)
        case ((ir.Axis(number), pace),) if pace > 0:
            return Track(number, pace, index.offset, shape[number])
    return None


def plane_of(access: ir.Access) -> tuple[ir.Buffer, ir.Index | None]:
    return access.buffer, next((access.indices[axis] for axis in grid_axes(access.buffer)), None)
