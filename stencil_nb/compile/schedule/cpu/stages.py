"""Give each array statement an affine schedule: a *position* for each element, in two dimensions.

A kernel advances along the *streaming* dimension, the grid's axis of largest stride. The *tiled* dimension is
the next axis, which may be cut into tiles. A *plane* is all that has one streaming position, and a *column*
all that has one tiled position. An element's position starts as the index that it is stored to:

    v[1::2, 3:] = ...       element (i, j) is at streaming position 1 + 2 * i, and tiled position 3 + j
    v[0, :] = ...           every element is at streaming position 0

`skewing.py` may then move a stage's origin, to bring it close to the stages that it depends on.
"""

import functools
import math
from dataclasses import dataclass, field

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

STREAMING, TILED = DIRECTIONS = 0, 1
SUM_BLOCK = 256
"""Reductions combine this many neighbours at a time, whatever the number of threads."""
_MOST_DIRECTIONS = 27
"""Of a lattice in three dimensions."""


@dataclass(frozen=True)
class AffineMap:
    """Along one dimension, index `p` of the statement's `axis` has the position `origin + slope * p`."""

    axis: int | None = None
    """Without this or a `place`, the statement has a single position."""
    slope: int = 1
    origin: int = 0
    count: int = 1
    place: ir.Index | None = None
    """For want of an axis: each element's `p`, which variables or arrays of indices decide at run time."""
    moving: ir.Index = field(init=False, repr=False, compare=False)
    """A position minus the origin."""
    end: int = field(init=False, repr=False, compare=False)
    """One past the last position."""

    def __post_init__(self) -> None:
        along = ir.Index() if self.axis is None else ir.Index.of(ir.Axis(self.axis)) * self.slope
        object.__setattr__(self, "moving", self.place or along)
        object.__setattr__(self, "end", self.origin + self.slope * (self.count - 1) + 1)

    @property
    def last_axis(self) -> int:
        """The innermost axis of the box that moves it, or -1."""
        return max((atom.number for atom in self.moving.atoms() if isinstance(atom, ir.Axis)), default=-1)

    @property
    def chains(self) -> tuple[ir.Buffer, ir.Buffer] | None:
        """Those that list the elements at each position."""
        atom = self.moving.terms[0][0] if self.moving.terms else None
        return atom.source.buffer.chains if isinstance(atom, ir.Lookup) else None

    def shift(self, index: ir.Index) -> tuple[int, int | None] | None:
        """An index minus the position, if that is constant, and the period of any wrap in the index."""
        expected, origin = self.moving.terms, self.origin + self.moving.offset
        if index.terms == expected:
            return index.offset - origin, None
        match index.terms:
            case ((ir.Wrap(inner, period), 1),) if inner.terms == expected:
                return index.offset + inner.offset - origin, period
        return None

    def first_from(self, position: int) -> int:
        """The first index at or past a position."""
        first = -((self.origin - position) // self.slope)
        return 0 if first < 0 else first if first < self.count else self.count


class CpuStage:
    """An array statement, with its maps onto the streaming and the tiled dimension."""

    def __init__(
        self,
        statement: ir.Assign | ir.Reduce,
        maps: tuple[AffineMap, AffineMap],
        accesses: tuple[ir.Access, ...],
    ) -> None:
        self.statement, self.maps = statement, maps
        self.is_by_planes = isinstance(statement, ir.Reduce) and statement.by_planes
        self.target = None if self.is_by_planes else walk.target_of(statement)
        """What it stores that a stage may depend on."""
        self.accesses = accesses
        """The target first."""
        self.only_records = False
        """Nothing reads the elements that it stores, and nothing stores them again."""
        self.by_buffer: dict[ir.Buffer, list[ir.Access]] = {}
        for access in accesses:
            self.by_buffer.setdefault(access.buffer, []).append(access)

    @property
    def is_final_only(self) -> bool:
        return isinstance(self.statement, ir.Assign) and self.statement.final_only

    @property
    def is_at_points(self) -> bool:
        """Whether its elements are placed at run time. See `points/placement.py`."""
        return any(affine.place for affine in self.maps)

    @property
    def scalar_result(self) -> ir.Var | None:
        result = self.statement.result if isinstance(self.statement, ir.Reduce) else None
        return result if isinstance(result, ir.Var) else None

    @property
    def is_1d_reduction(self) -> bool:
        """A reduction along the streaming dimension itself can be cut only at multiples of `SUM_BLOCK`."""
        return (
            isinstance(self.statement, ir.Reduce) and len(self.statement.shape) == 1 and not self.is_by_planes
        )


def grid_axes(buffer: ir.Buffer, among: list[int] | None = None) -> list[int]:
    """The axes by falling stride, passing over short outer ones that only count components."""
    return list(_grid_axes(buffer, None if among is None else tuple(among)))


@functools.lru_cache(maxsize=1024)
def _grid_axes(buffer: ir.Buffer, among: tuple[int, ...] | None) -> tuple[int, ...]:
    axes = [k for k in ir.memory_order(buffer) if buffer.shape[k] > 1 and (among is None or k in among)]
    for position, axis in enumerate(axes):
        length, inner = buffer.shape[axis], [buffer.shape[k] for k in axes[position + 1 :]]
        most = 4 if math.prod(inner) < 4096 else 15 if len(inner) < 3 else _MOST_DIRECTIONS
        if length > most or (length >= max(inner, default=0) and most < _MOST_DIRECTIONS):
            return tuple(axes[position:])
    return ()


def stage_of(statement: ir.Assign | ir.Reduce, ndim: int) -> CpuStage:
    """`ndim` is that of the grid, of which the statement may cover only a face or a point."""
    accesses, target, shape = tuple(walk.accesses(statement)), walk.target_of(statement), statement.shape
    if isinstance(statement, ir.Reduce) and statement.by_planes:
        # A tile may go on from the last one's result, but cutting a row would change a sum's rounding.
        has_tiles = len(shape) > 2 or statement.op != "add" or statement.value.dtype.kind != "f"
        columns = AffineMap(1, count=shape[1]) if has_tiles and shape[1:] else AffineMap()
        return CpuStage(statement, (AffineMap(0, count=shape[0]), columns), accesses)
    if target and target.is_indirect:  # One thread keeps a scatter in order.
        return CpuStage(statement, (AffineMap(), AffineMap()), accesses)
    guide = _grid_indices(target) if target else []
    if isinstance(statement, ir.Assign) and max(len(guide), len(shape)) < ndim:
        guide = next((found for found in map(_grid_indices, accesses) if len(found) >= ndim), guide)
    streaming, tiled = (affine_map(guide[k], shape) if k < len(guide) else None for k in DIRECTIONS)
    streaming = streaming or (AffineMap(0, count=shape[0]) if shape else AffineMap())
    if not tiled or isinstance(statement, ir.Reduce) or (tiled.axis == streaming.axis is not None):
        tiled = AffineMap()
    return CpuStage(statement, (streaming, tiled), accesses)


def _grid_indices(access: ir.Access) -> list[ir.Index]:
    """An axis that a variable picks from counts steps or records, and is no part of the grid."""
    spatial = [
        axis
        for axis, index in enumerate(access.indices)
        if not index.terms or any(isinstance(atom, ir.Axis) for atom in index.atoms())
    ]
    return [access.indices[axis] for axis in grid_axes(access.buffer, spatial)]


def affine_map(index: ir.Index, shape: ir.Shape) -> AffineMap | None:
    match index.terms:
        case ():
            return AffineMap(origin=index.offset)
        case ((ir.Axis(number), slope),) if slope > 0:
            return AffineMap(number, slope, index.offset, shape[number])
    return None


def plane_of(access: ir.Access) -> tuple[ir.Buffer, ir.Index | None]:
    """The buffer and its index along the streaming axis. Accesses to one plane have the same."""
    axes = _grid_axes(access.buffer, None)
    return access.buffer, access.indices[axes[0]] if axes else None
