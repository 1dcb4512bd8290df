"""Fuse the innermost loops of neighbouring stages that go in step, so that they share loads in registers.

    for j: a[j] = u[j] * v[j]                   for j:
    for j: b[j] = a[j] + u[j]           ->          t = u[j] * v[j]
    for j: top = max(top, b[j])                     a[j], b[j], top = t, t + u[j], max(top, t + u[j])

A load of what an earlier member stores becomes that member's value. A row loop then makes all its loads
before its stores. Only a reduction whose order does not matter may end one, so no sum is rounded differently.

Needs: stages of one shape, with the same positions and skews.
Right because the members touch a shared element only at the same turn of the loop.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_costly
from stencil_nb.compile.ir.footprint import masked_store
from stencil_nb.compile.ir.overlap import may_overlap
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.skewing import Dimension
from stencil_nb.compile.schedule.cpu.stages import CpuStage
from stencil_nb.compile.schedule_settings import MAX_DEPTH
from stencil_nb.system.machine import is_large
from stencil_nb.system.pacing import give_way

_ANY_ORDER = ("maximum", "minimum", "bitwise_or", "bitwise_and")
"""The reductions that may also take an element twice."""
_MOST_ROWS = 16
"""Each needs a register for its address."""
_FEW_LOADS = range(3, 8)
"""For each element. Heavier statements gain nothing from jamming."""


@dataclass(frozen=True)
class RowLoop:
    first: int
    """The number of its first member in the fusion group."""
    members: tuple[CpuStage, ...]
    statements: tuple[ir.Assign | ir.Reduce, ...]
    """The members', which no longer read each other's targets."""

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + len(self.members))

    def as_stage(self) -> CpuStage:
        """The last member, with the accesses of all."""
        if not self.members[1:]:
            return self.members[0]
        accesses = dict.fromkeys(access for each in self.statements for access in walk.accesses(each))
        return CpuStage(self.statements[-1], self.members[-1].maps, tuple(accesses))

    def jammed(self, folded: Container[ir.Buffer]) -> tuple[ir.Assign, ir.Assign] | None:
        """Unroll and jam: a light statement on two rows at once, where starting a row costs as much as it."""
        (stage, *others), shape = self.members, self.members[0].statement.shape
        if others or not isinstance(first := stage.statement, ir.Assign) or len(shape) != 2:
            return None
        is_light = len(stage.accesses) - 1 in _FEW_LOADS and not any(
            map(is_costly, walk.subexpressions(first.value))
        )
        is_whole = all(
            a.buffer not in folded and all(type(atom) is ir.Axis for atom in a.atoms())
            for a in stage.accesses
        )
        if not (is_light and is_whole and _is_plain(stage)) or is_large(first.target.buffer.nbytes):
            return None
        row, column = ir.identity(2)
        below = row + 1, column
        return first, replace(
            first, target=first.target.substitute(below), value=walk.reindex(first.value, below)
        )

    def member_with(self, access: ir.Access) -> int:
        return next(k for k, stage in enumerate(self.members, self.first) if access in stage.accesses)


def row_loops(kernels: Sequence[CpuKernel], dimensions: Sequence[Dimension]) -> Iterator[list[RowLoop]]:
    """For each kernel of a fusion group."""
    number = 0
    for kernel in kernels:
        loops: list[RowLoop] = []
        for stage in kernel.stages:
            give_way()
            joined = _joined(loops[-1], stage) if loops else None
            if joined and all(_go_in_step(dimension, number) for dimension in dimensions):
                loops[-1] = joined
            else:
                loops.append(RowLoop(number, (stage,), (stage.statement,)))
            number += 1
        yield loops


def _go_in_step(dimension: Dimension, number: int) -> bool:
    """Whether a stage has the same place as the one before, at any depth."""
    return dimension.maps[number - 1] == dimension.maps[number] and all(
        skews[number - 1] == skews[number] for sides in dimension.skews(MAX_DEPTH) for skews in sides
    )


def _is_plain(stage: CpuStage) -> bool:
    statement = stage.statement
    if stage.is_final_only or stage.is_at_points or walk.in_indices((statement,)):
        return False
    if isinstance(statement, ir.Reduce):
        return statement.op in _ANY_ORDER and not stage.target and not stage.is_1d_reduction
    is_straight = all(isinstance(atom, ir.Axis) for atom in statement.target.atoms())
    last = len(statement.shape) - 1
    return is_straight and statement.target.stride(last) == 1 and not masked_store(statement)


def _joined(loop: RowLoop, stage: CpuStage) -> RowLoop | None:
    statement, last = stage.statement, loop.statements[-1]
    shape = statement.shape
    if not isinstance(last, ir.Assign) or last.shape != shape or not shape:
        return None
    earlier = {access for member in loop.members for access in member.accesses}
    if earlier.isdisjoint(stage.accesses) or not (_is_plain(stage) and _is_plain(loop.members[-1])):
        return None
    # The widest type would set the lanes of both.
    if stage.target and stage.target.dtype != last.target.dtype:
        return None
    stored = {each.target: each.value for each in loop.statements if isinstance(each, ir.Assign)}
    if stage.target in stored:  # LLVM would drop the first value, and with it any floating-point error.
        return None
    pairs = [(target, access) for target in stored for access in stage.accesses]
    pairs += [(stage.target, access) for access in earlier] if stage.target else []
    if any(one != other and may_overlap(one, shape, other, shape) for one, other in pairs):
        return None
    if _count_rows(earlier.union(stage.accesses), len(shape) - 1) > _MOST_ROWS:
        return None
    value = walk.rewrite(
        statement.value, lambda leaf: stored.get(leaf, leaf) if type(leaf) is ir.Access else leaf
    )
    return RowLoop(loop.first, (*loop.members, stage), (*loop.statements, replace(statement, value=value)))


def _count_rows(accesses: Iterable[ir.Access], axis: int) -> int:
    along = ir.Index.of(ir.Axis(axis)).terms
    rows = (access for access in accesses if ir.Axis(axis) in access.atoms())
    return len({(row.buffer, *(index for index in row.indices if index.terms != along)) for row in rows})
