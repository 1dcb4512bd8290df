"""What a GPU does for one cell, counted in instructions."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_costly, is_rounded_differently
from stencil_nb.compile.schedule.gpu.cards import Properties
from stencil_nb.compile.schedule.gpu.fusion import GpuKernel

_QUOTIENT, _FUNCTION = 10, 25
"""About the instructions in a correctly rounded division or root, and in an `exp` or the like."""
_FLOAT32_LATENCY = 4


class Arithmetic(NamedTuple):
    single: float = 0
    """Instructions on 32 bits."""
    double: float = 0
    longest_single: float = 0
    """Those of each kind along the longest chain, in which each waits for the one before."""
    longest_double: float = 0

    def cycles(self, card: Properties) -> float:
        """That a multiprocessor spends on it."""
        return max(self.single / card.float32_rate, self.double / card.float64_rate)

    def latency(self, card: Properties) -> float:
        return self.longest_single * _FLOAT32_LATENCY + self.longest_double * card.float64_latency


def total(parts: Iterable[Arithmetic]) -> Arithmetic:
    """Of one after the other."""
    return Arithmetic(*map(sum, zip(*parts, strict=True)))


def _own(op: ir.Op) -> tuple[int, int]:
    dtype = max((op.dtype, *(argument.dtype for argument in op.args)), key=lambda dtype: dtype.itemsize)
    count = 1 if not is_costly(op) else _FUNCTION if is_rounded_differently(op) else _QUOTIENT
    if dtype.kind == "c":
        count *= 2 if op.name in ("add", "subtract") else 6
    if dtype.kind in "fc" and op.name != "where":
        return (0, count) if dtype.itemsize == 8 * (1 + (dtype.kind == "c")) else (count, 0)
    return count * -(-dtype.itemsize // 4), 0


@functools.lru_cache(maxsize=256)
def arithmetic_of(value: ir.Expr) -> Arithmetic:
    """Without what is the same for every cell, which a compiler does once."""
    chains: dict[ir.Expr, tuple[int, int]] = {}
    single = double = 0
    for part in walk.subexpressions(value):
        if isinstance(part, ir.Access | ir.Position):
            chains[part] = 0, 0
        elif isinstance(part, ir.Op) and (before := [chains[a] for a in part.args if a in chains]):
            own, longest = _own(part), max(before, key=sum)
            chains[part] = longest[0] + own[0], longest[1] + own[1]
            single, double = single + own[0], double + own[1]
    return Arithmetic(single, double, *chains.get(value, (0, 0)))


def bytes_moved(kernel: GpuKernel) -> int:
    """By a kernel of a single pass, if the cache serves every element after the first time."""
    local = {buffer for part in kernel.parts for buffer in part.local}
    moved: dict[tuple[ir.Buffer, bool], int] = {}
    made: set[ir.Access] = set()
    for stage in kernel.stages:
        statement = stage.statement
        if isinstance(statement, ir.Assign) and statement.final_only:
            continue
        target = walk.target_of(statement)
        loads = [load for load in walk.loads(statement.value) if stage.placed(load) not in made]
        for access, is_store in [*((load, False) for load in loads), *([(target, True)] if target else [])]:
            if access.buffer not in local:
                key = access.buffer, is_store
                moved[key] = max(moved.get(key, 0), _bytes_spanned(access, statement.shape))
        made.update([stage.placed(target)] if target else [])
    return sum(moved.values())


def _bytes_spanned(access: ir.Access, shape: ir.Shape) -> int:
    """Memory moves in sectors of 32 bytes, so the elements that a short stride steps over count too."""
    strides = {axis: abs(stride) for axis in range(len(shape)) if (stride := access.stride(axis))}
    size = access.dtype.itemsize
    each = min(size * min(strides.values(), default=1), max(size, 32))
    return min(math.prod(shape[axis] for axis in strides) * each, access.buffer.nbytes)
