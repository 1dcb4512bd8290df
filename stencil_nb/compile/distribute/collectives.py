"""Insert collectives where every rank needs the answer: for reductions, and for indices from run time.

    total = u.sum()       ->      partial[i] = u[i].sum()  for the planes i that the rank owns
                                  allreduce partial
                                  total = partial.sum()

    x = u[n, 3]           ->      fetched = u[n, 3] if the rank owns plane n, else 0
                                  allreduce fetched
                                  x = fetched

Afterwards a statement that the ranks divide reads only planes with static indices, which halos can supply.
A program is refused if it would need a whole array on every rank, or would make the ranks work in turn.

Needs: no short cuts, and a partition of the same program.
Right because one rank computes each element of the small array and the others give zero, so a bitwise or is
exact. All ranks finish the work in one order, so their scalars stay equal and they take the same branches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from stencil_nb.compile.distribute.intervals import IntervalSet, is_static
from stencil_nb.compile.distribute.partition import NotDistributable, Partition
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.instrument.hoist_checks import without_data

_ALWAYS_SMALL = 4096
"""Any rank can afford to replicate this many elements, or a quarter of the grid if that is more."""
_FEW_POINTS = 256
_BLOCKS_PER_RANK, _LONGEST_BLOCK = 16, 4096


def is_owner_computed(statement: ir.Statement, partition: Partition) -> bool:
    """Whether the owner-computes rule applies: the planes of the target decide which rank does each row."""
    index = partition.index(walk.target_of(statement))
    return index is not None and all(isinstance(atom, ir.Axis) for atom in index.atoms())


def insert_collectives(program: ir.Program, partition_of: Callable[[ir.Program], Partition]) -> ir.Program:
    """Raise NotDistributable."""
    return replace(program, body=_Rewriter(program, partition_of(program)).block(program.body))


class _Rewriter:
    def __init__(self, program: ir.Program, partition: Partition) -> None:
        self._program, self._partition = program, partition
        self._outliving = {*program.inputs, *program.outputs, *walk.alias_classes(program.body)}
        self._most_replicated = max(_ALWAYS_SMALL, partition.grid_size // 4)

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        if isinstance(statement, ir.Loop):
            self._refuse_serial(statement)
        elif isinstance(statement, ir.Assign) and 0 in statement.shape:
            return
        original, partition = walk.map_inner(statement, self.block), self._partition
        is_by_owner, shape = is_owner_computed(original, partition), walk.shape_of(original)
        reads_halos = is_by_owner or isinstance(original, ir.Reduce)
        before: list[ir.Statement] = []

        @functools.cache
        def readable(load: ir.Access) -> ir.Access:
            index = partition.index(load)
            if index is None or (reads_halos and is_static(index)) or self._is_written_back(load, original):
                return load
            return self._fetch(load, original, before)

        statement = walk.map_loads(original, readable)
        yield from before
        if isinstance(statement, ir.Reduce) and (guide := self._guide(statement)):
            yield from self._partial_reductions(statement, guide)
            return
        target = walk.target_of(statement)
        if is_by_owner:
            self._refuse_far_reads(statement, partition.dominant_axis(target, shape))
        elif partition.index(target) and math.prod(shape) > self._most_replicated:
            raise NotDistributable(f"line {_line(statement)} writes to planes that are known only as it runs")
        yield statement

    def _refuse_serial(self, loop: ir.Loop) -> None:
        """Refuse a loop that writes plane after plane. One that only reads planes in turn can fetch each."""
        inner = list(walk.statements(loop.body))
        is_elementwise = not any(walk.shape_of(statement) for statement in inner)
        if is_elementwise and self._visits_a_few_points(loop):
            return
        touched = (walk.accesses(s) if is_elementwise else filter(None, [walk.target_of(s)]) for s in inner)
        for access in itertools.chain(*touched):
            index = self._partition.index(access)
            if index and (is_elementwise or (loop.extent and loop.counter in index.atoms())):
                raise NotDistributable(
                    f"the loop on line {loop.span.line} goes through {access.buffer.label} in order, "
                    "so each rank would wait for the one before"
                )

    def _visits_a_few_points(self, loop: ir.Loop) -> bool:
        """Whether the loop is short, and looks its planes up in a list. Each element can then be fetched."""
        inner, looked_up = list(walk.statements(loop.body)), set[ir.Symbol]()
        without_data(loop.body, looked_up)
        iterations = math.prod(s.expected_iterations for s in (loop, *inner) if isinstance(s, ir.Loop))
        indices = (self._partition.index(access) for each in inner for access in walk.accesses(each))
        return iterations <= _FEW_POINTS and all(
            any(isinstance(atom, ir.Lookup) or atom in looked_up for atom in index.atoms())
            for index in indices
            if index
        )

    def _refuse_far_reads(self, statement: ir.Statement, row_axis: int | None) -> None:
        for load in self._partition.split_loads(statement):
            is_large = load.buffer.size > self._most_replicated
            if is_large and self._partition.reaches_across(load, walk.shape_of(statement), row_axis):
                what = f"reads across the slabs of {load.buffer.label}, as a transpose does"
                raise NotDistributable(f"line {_line(statement)} {what}")

    def _is_written_back(self, load: ir.Access, statement: ir.Statement) -> bool:
        """Whether the loaded values only go back to the same elements, as in `u[i, j] += source`.

        Then only the ranks that hold the elements need the values, so there is nothing to fetch. The values
        may pass through *carriers*: replicated temporaries that are used element by element.
        """
        if not isinstance(statement, ir.Assign) or is_owner_computed(statement, self._partition):
            return False
        sources = [part.buffer for part in walk.index_operands(load) if isinstance(part, ir.Access)]
        if statement.target == load or any(map(self._partition.is_written, sources)):
            return statement.target == load
        carriers, each_element = [statement.target], ir.identity(len(statement.shape))
        for carrier in carriers:
            if carrier.buffer in self._outliving or self._partition.is_split(carrier.buffer):
                return False
            for other in walk.statements(self._program.body):
                touched = [access for access in walk.accesses(other) if access.buffer is carrier.buffer]
                if not touched:
                    continue
                if not isinstance(other, ir.Assign) or other.shape != statement.shape:
                    return False
                is_an_index = carrier in walk.loads(*walk.index_operands(other.target))
                if is_an_index or touched != [carrier] or carrier.indices != each_element:
                    return False
                carriers += [other.target] if other.target not in (load, *carriers) else []
        return True

    def _fetch(self, load: ir.Access, statement: ir.Statement, before: list[ir.Statement]) -> ir.Access:
        """Add to `before` the statements that replicate the elements of a load, and first its indices."""

        def replicated(index: ir.Access) -> ir.Access:
            return index if self._partition.index(index) is None else self._fetch(index, statement, before)

        box = walk.shape_of(statement)
        load = walk.map_loads(ir.Assign(load, ir.Const(0, ir.INT), box, ()), replicated).target
        axes = [ir.Axis(k) for k in range(len(box)) if ir.Axis(k) in load.atoms()]
        shape = tuple(box[axis.number] for axis in axes)
        if math.prod(shape) > self._most_replicated:
            raise NotDistributable(f"line {_line(statement)} reads many elements that every rank would need")
        buffer = ir.dense_buffer(f"{load.buffer.name}_fetched", load.dtype, shape)
        own = dict(zip(axes, ir.identity(len(axes)), strict=True))
        value = load.substitute(tuple(own.get(ir.Axis(k), ir.Index()) for k in range(len(box))))
        fetch = ir.Fetch(ir.Access(buffer, ir.identity(len(shape))), value, shape, _spans(statement))
        before += [ir.Allocate(buffer), fetch, ir.AllReduce(buffer, fetch.spans)]
        return ir.Access(buffer, tuple(map(ir.Index.of, axes)))

    def _guide(self, reduction: ir.Reduce) -> ir.Access | None:
        """The load by whose planes the ranks divide a reduction, or None for the owner-computes rule."""
        partition, shape = self._partition, reduction.shape
        axes = {load: partition.dominant_axis(load, shape) for load in partition.split_loads(reduction)}
        guide = max(axes, key=lambda load: (axes[load] is not None, load.buffer.size), default=None)
        target_axis = partition.dominant_axis(walk.target_of(reduction), shape)
        is_aligned = guide and is_owner_computed(reduction, partition) and axes[guide] in (None, target_axis)
        return None if is_aligned else guide

    def _partial_reductions(self, reduction: ir.Reduce, guide: ir.Access) -> Iterator[ir.Statement]:
        """Reduce each block of rows on the rank that owns it, and then the blocks' results on every rank."""
        partition, shape, kept = self._partition, reduction.shape, reduction.kept
        row_axis = partition.dominant_axis(guide, shape)
        self._refuse_far_reads(reduction, row_axis)
        length = 1 if row_axis is None else shape[row_axis]
        kept_axis = row_axis if row_axis is not None and row_axis < kept else None
        # With a result for each row, the rounding does not depend on the number of ranks.
        by_rows = kept_axis is not None or row_axis is None or (not kept and len(shape) > 1)
        block = 1 if by_rows else max(1, length // (_BLOCKS_PER_RANK * partition.ranks))
        block = block if kept else min(block, _LONGEST_BLOCK)
        inner = [k for k in range(len(shape)) if not (by_rows and k == row_axis)]
        outer = [k for k in inner if k < kept]
        # A block in which an index wraps would need the planes at both ends, and all between them.
        loads = [] if by_rows else partition.split_loads(reduction)
        stretches = partition.between_wraps(loads, shape, row_axis, IntervalSet.of(range(length)))
        blocks = sum(-(-len(stretch) // block) for stretch in stretches)
        buffer = ir.dense_buffer("partial", reduction.result.dtype, (blocks, *(shape[k] for k in outer)))
        yield ir.Allocate(buffer)

        (number, *others), first = ir.identity(1 + len(inner)), 0
        for rows, size in _in_blocks(stretches, block):
            axes, count = dict(zip(inner, others, strict=True)), len(rows) // size
            if row_axis is not None:
                axes[row_axis] = number * size + rows.start + axes.get(row_axis, ir.Index())
            indices = tuple(axes[k] for k in range(len(shape)))
            unwrap = functools.partial(partition.unwrapped, shape=shape, row_axis=row_axis, rows=rows)
            value = reduction.value if by_rows else walk.map_loads(reduction, unwrap).value
            yield ir.PartialReduce(
                ir.Access(buffer, (number + first, *others[: len(outer)])),
                reduction.op,
                walk.reindex(value, indices),
                (count, *(size if k == row_axis else shape[k] for k in inner)),
                reduction.spans,
                kept=1 + len(outer),
                guide=(guide if by_rows else unwrap(guide)).substitute(indices),
            )
            first += count
        yield ir.AllReduce(buffer, reduction.spans)

        order = kept if kept_axis is None else kept_axis, *outer
        partials = ir.Access(buffer, tuple(ir.Index.of(ir.Axis(k)) for k in order))
        if kept_axis is None:
            yield replace(reduction, value=partials, shape=(*shape[:kept], blocks))
        else:
            assert isinstance(reduction.result, ir.Access)
            yield ir.Assign(reduction.result, partials, shape[:kept], reduction.spans)


def _in_blocks(stretches: list[range], block: int) -> Iterator[tuple[range, int]]:
    """The whole blocks of each stretch, and then the remainder, each with the length of a block."""
    for stretch in stretches:
        whole = len(stretch) // block * block
        for rows in filter(None, (stretch[:whole], stretch[whole:])):
            yield rows, min(block, len(rows))


def _spans(statement: ir.Statement) -> tuple[Span, ...]:
    if isinstance(statement, ir.Check | ir.If | ir.Loop):
        return (statement.span,)
    return walk.spans_of(statement) or (Span("", 0),)


def _line(statement: ir.Statement) -> int:
    return _spans(statement)[-1].line
