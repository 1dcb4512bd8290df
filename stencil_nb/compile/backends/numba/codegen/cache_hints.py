"""The rows that a stage prefetches, and the array that it may store past the cache.

A stencil reads several rows of an array, but only the one furthest along is new to the cache. Arrays that
are small or folded are in the cache already, and so are those that an earlier stage of the kernel touches.
"""

import math
import operator

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.stages import CpuStage
from stencil_nb.system.machine import is_large, own_caches

_MOST_ROWS = 6
"""Each takes a load's turn, and the processor follows only so many misses at once."""


def leading_rows(stage: CpuStage, kernel: CpuKernel, first: CpuStage) -> list[ir.Access]:
    """`stage` has the accesses of a row loop, whose `first` member is among the kernel's stages."""
    shape, last = stage.statement.shape, len(stage.statement.shape) - 1
    earlier = (each for each in kernel.stages[: kernel.stages.index(first)] if not each.is_final_only)
    as_large = (each for each in earlier if 2 * math.prod(each.statement.shape) > math.prod(shape))
    fetched = {_component(access) for each in as_large for access in each.accesses}
    leading: dict[object, ir.Access] = {}
    for access in sorted(stage.accesses, key=_distance):
        is_straight = not any(isinstance(atom, ir.Lookup) for atom in access.atoms())
        is_far = is_large(access.buffer.nbytes) and access.buffer not in kernel.folded
        if shape and is_straight and is_far and access.stride(last) in (1, 2):
            leading[_component(access)] = access
    return [access for key, access in leading.items() if key not in fetched][-_MOST_ROWS:]


def is_streamed(stage: CpuStage, kernel: CpuKernel) -> bool:
    """Whether a single pass only overwrites the target, which the next pass will not find in any cache.

    A streaming store then saves fetching the old contents.
    """
    if not stage.target or stage.target.buffer in kernel.folded or stage.is_final_only:
        return False
    buffer = stage.target.buffer
    large = [each for each in kernel.stages if 2 * math.prod(each.statement.shape) > buffer.size]
    uses = [each for each in large if buffer in (*walk.reads(each.statement), *walk.writes(each.statement))]
    return (
        uses == [stage]
        and buffer not in walk.reads(stage.statement)
        and buffer.nbytes >= own_caches()[-1].size
    )


def _component(access: ir.Access) -> object:
    """Each of an array lies apart from the others."""
    return access.buffer, *(index.offset for index in access.indices if not index.terms)


def _distance(access: ir.Access) -> int:
    return sum(map(operator.mul, map(_offset, access.indices), access.buffer.strides))


def _offset(index: ir.Index) -> int:
    wraps = [atom for atom in index.atoms() if isinstance(atom, ir.Wrap)]
    return index.offset + sum((w.index.offset + w.period // 2) % w.period - w.period // 2 for w in wraps)
