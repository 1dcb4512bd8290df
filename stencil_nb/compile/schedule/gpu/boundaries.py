"""Untangle boundary statements from their neighbours, so that they need no launch of their own.

Boundary statements follow each other round the corners: each reads and overwrites some of what the last
wrote, from other threads. This pass splits a statement where it meets an earlier one of the open kernel. The
piece that read the earlier result computes it again (*forward substitution*), and the earlier statement loses
the elements that are overwritten:

    v[0, :] = v[1, :]                       v[0, 1:] = v[1, 1:]
    v[:, 0] = v[:, 1]           ->          v[0, 0] = v[1, 1]
                                            v[1:, 0] = v[1:, 1]

Fusion then gives each piece to the thread that has just computed its source. Where no one thread has all its
sources, as in `v[0] = 2 * v[1] - v[2]`, the piece computes the whole stencil again. Where ghost cells are set
before the stencil, it is the stencil that is split, and its rim that computes them again.

Needs: `order_axes` and `separate_self_overlap`. A block is changed only if that saves a launch.
Right because a value is substituted only if nothing since has changed its operands, and a store is dropped
only if nothing reads it before it is overwritten. Whether threads would race is for fusion to say, as ever.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stencil_nb.compile import boxes
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import cost, work
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.overlap import may_overlap, without_shared_variables
from stencil_nb.compile.schedule import obstacles
from stencil_nb.compile.schedule.gpu.fusion import MOST_PIECES, GpuKernel, Staged, add_to_kernel
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE, Obstacle
from stencil_nb.system.pacing import give_way

_MOST_NEW_CODE = 400
"""Operations that one statement may add to the text of a kernel."""
_FREE_WORK, _FREE_SHARE = 100_000, 1 / 16
"""What may be computed again: as many additions as a launch costs, or this share of the kernel's."""


def untangle_boundaries(program: ir.Program) -> ir.Program:
    if program.keeps_unused_work:
        return program
    temporaries = walk.allocated(program.body) - walk.moved_symbols(program.body)
    largest = max(map(walk.shape_of, walk.statements(program.body)), key=math.prod, default=())

    def untangled(block: ir.Block) -> ir.Block:
        if not any(walk.shape_of(s) and _is_thin(walk.shape_of(s), largest) for s in block):
            return block
        whole_grids = {s.target.buffer for s in block if isinstance(s, ir.Assign)} - temporaries
        choices = (_Untangler(block, largest, may_split) for may_split in (None, set(), whole_grids))
        best = min(choices, key=lambda choice: choice.launches)
        return tuple(best.result) if best.has_changed else block

    return replace(program, body=walk.map_blocks(program.body, untangled))


def _is_thin(shape: ir.Shape, largest: ir.Shape) -> bool:
    """Whether it is a face, an edge or a few layers of a grid."""
    is_flat = len(shape) < len(largest) or min(shape, default=0) <= MAX_DISTANCE
    return is_flat and 2 * math.prod(shape) <= math.prod(largest)


class _Untangler:
    """Goes through a block as fusion will, and steps in where fusion would close a kernel."""

    def __init__(self, block: ir.Block, largest: ir.Shape, may_split: set[ir.Buffer] | None) -> None:
        """Besides thin statements, it splits those that store to `may_split`. With None, it only counts."""
        self._largest, self._may_split = largest, may_split
        self.result: list[ir.Statement] = []
        self.launches, self.has_changed = 0, False
        self._open: list[Staged] = []
        self._kernel = GpuKernel()
        for statement in block:
            give_way()
            self._take(statement)
        self._close()

    def _close(self) -> None:
        self.result += self._open
        self.launches += bool(self._open)
        self._open, self._kernel = [], GpuKernel()

    def _take(self, statement: ir.Statement) -> None:
        try:
            if isinstance(statement, Staged) and self._open:
                add_to_kernel(statement, self._kernel)
                return self._open.append(statement)
            obstacles.require_can_run_ahead(statement, self._open)
        except Obstacle:
            if isinstance(statement, ir.Assign) and self._join(statement):
                return None
            self._close()
        if isinstance(statement, Staged) and (statement.shape or isinstance(statement, ir.Reduce)):
            add_to_kernel(statement, self._kernel)
            return self._open.append(statement)
        return self.result.append(statement)

    def _join(self, statement: ir.Assign) -> bool:
        is_thin = _is_thin(statement.shape, self._largest)
        if self._may_split is None or not (is_thin or statement.target.buffer in self._may_split):
            return False
        if statement.final_only or statement.target.is_indirect:
            return False
        for recomputes_stencils in (False, True) if is_thin else (False,):
            try:
                pieces = self._forwarded(statement, recomputes_stencils)
                statements = [*self._without_overwritten(statement, pieces), *pieces]
                self._require_little_growth([*self._open, statement], statements)
                kernel = GpuKernel()
                for each in statements:
                    add_to_kernel(each, kernel)
            except Obstacle:
                continue
            self._open, self._kernel, self.has_changed = statements, kernel, True
            return True
        return False

    def _forwarded(self, statement: ir.Assign, recomputes_stencils: bool) -> list[ir.Assign]:
        """Its pieces, each of which computes for itself what it read of earlier statements."""
        sources = [
            (position, source)
            for position, source in enumerate(self._open)
            if isinstance(source, ir.Assign) and not source.final_only
            if recomputes_stencils or _is_thin(source.shape, self._largest)
        ]
        pieces, waiting = list[ir.Assign](), [statement]
        for _ in range(8 * MOST_PIECES):
            if not waiting:
                return pieces
            piece = waiting.pop()
            splits = (self._substituted(piece, statement, *source) for source in reversed(sources))
            if split := next(filter(None, splits), None):
                waiting += reversed(split)
            else:
                pieces.append(piece)
        raise Obstacle

    def _substituted(
        self, piece: ir.Assign, whole: ir.Assign, position: int, source: ir.Assign
    ) -> list[ir.Assign]:
        """The piece, split round a part in which one load has become the source's value. Or else nothing."""
        later = self._open[position + 1 :]
        for load in walk.loads(piece.value):
            box = _meeting(load, piece.shape, source.target, source.shape)
            if box is None or any(_in_an_index(load, part) for part in walk.subexpressions(piece.value)):
                continue
            inside, element = _restricted(piece, box), load.substitute(_axes_within(box))
            value = walk.reindex(source.value, _axes_that_store(element, source))
            if _writes_any(later, [element], inside.shape):
                continue
            if _writes_any([source, *later, whole], walk.loads(value), inside.shape):
                continue
            return [*_around(piece, box), replace(inside, value=_replaced(inside.value, element, value))]
        return []

    def _without_overwritten(self, statement: ir.Assign, pieces: Sequence[ir.Assign]) -> Iterator[Staged]:
        """The open kernel, less the stores that the statement overwrites before anything reads them."""
        for position, earlier in enumerate(self._open):
            target = walk.target_of(earlier)
            box = _meeting(target, earlier.shape, statement.target, statement.shape) if target else None
            if box is None or not isinstance(earlier, ir.Assign):
                yield earlier
                continue
            dropped, kept = _restricted(earlier, box), _around(earlier, box)
            readers = (*self._open[position + 1 :], *pieces)
            is_read = any(_writes_any([dropped], walk.loads(*walk.operands(s)), s.shape) for s in readers)
            stays_whole = len(kept) == 1 or _is_thin(earlier.shape, self._largest)
            yield from kept if stays_whole and not is_read else [earlier]

    @staticmethod
    def _require_little_growth(before: Sequence[Staged], after: Sequence[Staged]) -> None:
        old_work = sum(map(work, before))
        new_code = sum(cost(s.value) for s in after) - sum(cost(s.value) for s in before)
        new_work = sum(map(work, after)) - old_work
        if new_code > _MOST_NEW_CODE or new_work > max(_FREE_WORK, _FREE_SHARE * old_work):
            raise Obstacle


def _in_an_index(load: ir.Access, part: ir.Expr) -> bool:
    return isinstance(part, ir.Access | ir.Position) and load in walk.index_operands(part)


def _replaced(root: ir.Expr, load: ir.Access, value: ir.Expr) -> ir.Expr:
    return walk.rewrite(root, lambda leaf: value if leaf == load else leaf)


def _writes_any(statements: Sequence[Staged], loads: Sequence[ir.Access], shape: ir.Shape) -> bool:
    targets = ((target, s.shape) for s in statements if (target := walk.target_of(s)))
    return any(may_overlap(load, shape, *target) for target in targets for load in loads)


def _axis_of(index: ir.Index) -> tuple[int, int] | None:
    """The one axis that an index steps with, and the step."""
    match index.terms:
        case ((ir.Axis(number), step),):
            return number, step
    return None


def _meeting(access: ir.Access, shape: ir.Shape, target: ir.Access, target_shape: ir.Shape) -> Box | None:
    """The part of its box in which an access names the target's elements. None if it is empty or unknown."""
    if not may_overlap(access, shape, target, target_shape):
        return None
    box, stepping = list(map(range, shape)), list[int]()
    for ours, theirs in map(without_shared_variables, access.indices, target.indices):
        our_axis, their_axis = _axis_of(ours), _axis_of(theirs)
        if (ours.terms and not our_axis) or (theirs.terms and not (their_axis and their_axis[1] == 1)):
            return None
        stepping += their_axis[:1] if their_axis else ()
        low, high = theirs.offset, theirs.offset + (target_shape[their_axis[0]] if their_axis else 1)
        if our_axis:
            number, step = our_axis
            low, high = (low, high) if step > 0 else (1 - high, 1 - low)
            values = range(ours.offset, ours.offset + step * shape[number], step)
            rising = values if step > 0 else range(-values.start, -values.stop, -step)
            first, last, so_far = bisect_left(rising, low), bisect_left(rising, high), box[number]
            box[number] = range(max(first, so_far.start), min(last, so_far.stop))
        elif not low <= ours.offset < high:
            return None
    return tuple(box) if all(box) and sorted(stepping) == list(range(len(target_shape))) else None


def _axes_that_store(element: ir.Access, source: ir.Assign) -> tuple[ir.Index, ...]:
    """The place in the source's box that stores this element."""
    pairs = map(without_shared_variables, element.indices, source.target.indices)
    found = {axis[0]: ours + -theirs.offset for ours, theirs in pairs if (axis := _axis_of(theirs))}
    return tuple(found[number] for number in range(len(source.shape)))


def _axes_within(box: Box) -> tuple[ir.Index, ...]:
    """The axes of a box in terms of those of a part of it, which has none of length one."""
    axes = iter(ir.identity(len(box)))
    return tuple((next(axes) if len(side) > 1 else ir.Index()) + side.start for side in box)


def _restricted(statement: ir.Assign, box: Box) -> ir.Assign:
    axes, shape = _axes_within(box), tuple(len(side) for side in box if len(side) > 1)
    target, value = statement.target.substitute(axes), walk.reindex(statement.value, axes)
    return replace(statement, target=target, value=value, shape=shape, only=())


def _around(statement: ir.Assign, box: Box) -> list[ir.Assign]:
    """The statement over all of its box but this part."""
    return [_restricted(statement, part) for part in boxes.outside(boxes.whole(statement.shape), box)]
