"""Software prefetching: the rows for which a stage asks ahead of time.

A stencil reads several rows of an array, but only the one furthest along is new to the cache. Arrays that
are small, or folded, are in the cache already.
"""

import operator
from collections.abc import Container

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.stages import CpuStage

_SMALLEST = 4 << 20
"""In bytes."""
_MOST_ROWS = 6
"""Each takes a load's turn, and the processor follows only so many misses at once."""


def leading_rows(stage: CpuStage, folded: Container[ir.Buffer]) -> list[ir.Access]:
    last = len(stage.statement.shape) - 1
    leading: dict[object, ir.Access] = {}
    for access in sorted(stage.accesses, key=_distance):
        is_straight = not any(isinstance(atom, ir.Wrap | ir.Lookup) for atom in access.atoms())
        is_large = access.buffer.nbytes >= _SMALLEST and access.buffer not in folded
        if is_straight and is_large and access.stride(last) in (1, 2):
            components = tuple(index.offset for index in access.indices if not index.terms)
            leading[access.buffer, components] = access
    return list(leading.values())[-_MOST_ROWS:]


def _distance(access: ir.Access) -> int:
    return sum(map(operator.mul, (index.offset for index in access.indices), access.buffer.strides))
