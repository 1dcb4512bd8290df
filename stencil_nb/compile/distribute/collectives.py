"""Insert collectives where every rank needs the answer: for reductions, and for indices from run time.

    total = u.sum()       ->      partial[b] = the sum of block b, on the rank that owns it
                                  allreduce partial
                                  total = partial.sum()

    x = u[n, 3]           ->      fetched = u[n, 3] if the rank owns that element, else 0
                                  allreduce fetched
                                  x = fetched

    trace[n] = u[5, 3]    ->      trace[n] = u[5, 3] if the rank owns that element, else 0

The last is a *probe*. The loop never reads its *record*, `trace`, so the allreduce waits for the end of a
batch of iterations, and is left to the caller.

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

from stencil_nb.compile.distribute.partition import NotDistributable, Partition
from stencil_nb.compile.distribute.transposes import copy_transposes
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.instrument.hoist_checks import without_data
from stencil_nb.compile.schedule.regions import IntervalSet

_ALWAYS_SMALL = 4096
"""Any rank can afford to replicate this many elements, or a quarter of the grid if that is more."""
_FEW_POINTS = 256
_QUIET_ON_ZEROS = {
    "cast",
    "real",
    "imag",
    "absolute",
    "negative",
    "add",
    "subtract",
    "multiply",
    "square",
    "hypot",
}
"""What a probe may compute. The ranks that own nothing of it do so from zeros, which must raise no flag."""


def is_owner_computed(statement: ir.Statement, partition: Partition) -> bool:
    """Whether the owner-computes rule applies: the planes of the target decide which rank does each row."""
    indices = partition.indices(walk.target_of(statement))
    return bool(indices) and all(isinstance(atom, ir.Axis) for index in indices for atom in index.atoms())


def insert_collectives(program: ir.Program, partition_of: Callable[[ir.Program], Partition]) -> ir.Program:
    """Raise NotDistributable."""
    try:
        partition = partition_of(program)
    except NotDistributable:
        program, original = copy_transposes(program, _ALWAYS_SMALL), program
        if walk.calls(program.body) == walk.calls(original.body):
            raise
        partition = partition_of(program)
    return with_collectives(program, partition)


def with_collectives(program: ir.Program, partition: Partition) -> ir.Program:
    return replace(program, body=_Rewriter(program, partition).block(program.body))


class _Rewriter:
    def __init__(self, program: ir.Program, partition: Partition) -> None:
        self._program, self._partition = program, partition
        self._outliving = {*program.inputs, *program.outputs, *walk.alias_classes(program.body)}
        self._most_replicated = max(_ALWAYS_SMALL, partition.grid_size // 4)
        others = {*walk.readers(program.body), *walk.alias_classes(program.body), *program.shared}
        self._records = set(program.inputs) - others if program.loop else set()
        self._records -= walk.written(
            tuple(
                s
                for s in walk.statements(program.body)
                if isinstance(s, ir.ArrayStatement) and not self._is_a_probe(s)
            )
        )

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        if isinstance(statement, ir.Loop):
            self._refuse_serial(statement)
        elif isinstance(statement, ir.Assign) and 0 in statement.shape:
            return
        elif isinstance(statement, ir.Assign) and statement.target.buffer in self._records:
            yield ir.Fetch(statement.target, statement.value, statement.shape, statement.spans)
            return
        original, partition = walk.map_inner(statement, self.block), self._partition
        is_by_owner, shape = is_owner_computed(original, partition), walk.shape_of(original)
        reads_halos = is_by_owner or isinstance(original, ir.Reduce)
        before: list[ir.Statement] = []

        @functools.cache
        def readable(load: ir.Access) -> ir.Access:
            if not partition.is_split(load.buffer) or (reads_halos and partition.is_static(load)):
                return load
            return load if self._is_written_back(load, original) else self._fetch(load, original, before)

        statement = walk.map_loads(original, readable)
        yield from before
        if isinstance(statement, ir.Reduce) and 0 not in shape and (guide := self._guide(statement)):
            yield from self._partial_reductions(statement, guide)
            return
        target = walk.target_of(statement)
        if target and is_by_owner:
            self._refuse_far_reads(statement, target)
        elif partition.indices(target) and math.prod(shape) > self._most_replicated:
            raise NotDistributable(f"line {_line(statement)} writes to planes that are known only as it runs")
        yield statement

    def _is_a_probe(self, statement: ir.ArrayStatement) -> bool:
        """Whether the statement records values that each come from a single place in the grid."""
        partition = self._partition
        if not isinstance(statement, ir.Assign) or statement.target.buffer not in self._records:
            return False
        if partition.is_split(statement.target.buffer) or statement.final_only:
            return False
        places = {
            (cut.dimension, load.buffer.shape[cut.axis], load.indices[cut.axis])
            for load in partition.split_loads(statement)
            for cut in partition.distribution(load.buffer).cuts
        }
        operations = (part for part in walk.subexpressions(statement.value) if isinstance(part, ir.Op))
        return (
            {len(partition.indices(load)) for load in partition.split_loads(statement)} == {len(places)}
            and not any(
                isinstance(s, ir.Buffer) and partition.is_split(s) for s in walk.in_indices((statement,))
            )
            and all(operation.name in _QUIET_ON_ZEROS for operation in operations)
        )

    def _refuse_serial(self, loop: ir.Loop) -> None:
        """Refuse a loop that writes plane after plane. One that only reads planes in turn can fetch each."""
        inner = list(walk.statements(loop.body))
        is_elementwise = not any(walk.shape_of(each) or isinstance(each, ir.Call) for each in inner)
        if is_elementwise and self._visits_a_few_points(loop):
            return
        touched = (walk.accesses(s) if is_elementwise else filter(None, [walk.target_of(s)]) for s in inner)
        for access in itertools.chain(*touched):
            indices = self._partition.indices(access)
            if any(is_elementwise or (loop.extent and loop.counter in index.atoms()) for index in indices):
                raise NotDistributable(
                    f"the loop on line {loop.span.line} goes through {access.buffer.label} in order, "
                    "so each rank would wait for the one before"
                )

    def _visits_a_few_points(self, loop: ir.Loop) -> bool:
        """Whether the loop is short, and looks its planes up in a list. Each element can then be fetched."""
        inner, looked_up = list(walk.statements(loop.body)), set[ir.Symbol]()
        without_data(loop.body, looked_up)
        iterations = math.prod(s.expected_iterations for s in (loop, *inner) if isinstance(s, ir.Loop))
        places = (self._partition.indices(access) for each in inner for access in walk.accesses(each))
        return iterations <= _FEW_POINTS and all(
            any(isinstance(atom, ir.Lookup) or atom in looked_up for index in place for atom in index.atoms())
            for place in places
            if place
        )

    def _refuse_far_reads(self, statement: ir.Statement, guide: ir.Access) -> None:
        for load in self._partition.split_loads(statement):
            is_large = load.buffer.size > self._most_replicated
            if is_large and self._partition.reaches_across(load, guide, walk.shape_of(statement)):
                what = f"reads across the blocks of {load.buffer.label}, as a transpose does"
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
            is_read_whole = carrier.buffer in self._outliving or carrier.buffer in self._partition.in_calls
            if is_read_whole or self._partition.is_split(carrier.buffer):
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
            return self._fetch(index, statement, before) if self._partition.is_split(index.buffer) else index

        box = walk.shape_of(statement)
        load = walk.map_loads(ir.Assign(load, ir.Const(0, ir.INT), box, ()), replicated).target
        axes = [ir.Axis(k) for k in range(len(box)) if ir.Axis(k) in load.atoms()]
        shape = tuple(box[axis.number] for axis in axes)
        if math.prod(shape) > self._most_replicated:
            what, target = "reads many elements that every rank would need", walk.target_of(statement)
            if target and self._partition.memory(target.buffer) in self._partition.numpy_inputs:
                what += f", since {target.buffer.label} starts as a NumPy array and not as a distributed one"
            raise NotDistributable(f"line {_line(statement)} {what}")
        buffer = ir.dense_buffer(f"{load.buffer.name}_fetched", load.dtype, shape)
        own = dict(zip(axes, ir.identity(len(axes)), strict=True))
        value = load.substitute(tuple(own.get(ir.Axis(k), ir.Index()) for k in range(len(box))))
        fetch = ir.Fetch(ir.Access(buffer, ir.identity(len(shape))), value, shape, _spans(statement))
        before += [ir.Allocate(buffer), fetch, ir.AllReduce((buffer,), fetch.spans)]
        return ir.Access(buffer, tuple(map(ir.Index.of, axes)))

    def _guide(self, reduction: ir.Reduce) -> ir.Access | None:
        """The load by whose blocks the ranks divide a reduction, or None for the owner-computes rule."""
        partition, shape = self._partition, reduction.shape
        axes = {load: partition.row_axes(load, shape) for load in partition.split_loads(reduction)}
        guide = max(axes, key=lambda load: (len(axes[load]), load.buffer.size), default=None)
        is_aligned = guide and set(axes[guide]) <= set(partition.row_axes(walk.target_of(reduction), shape))
        return None if is_aligned and is_owner_computed(reduction, partition) else guide

    def _partial_reductions(self, reduction: ir.Reduce, guide: ir.Access) -> Iterator[ir.Statement]:
        """Reduce each block on the rank that owns it, and then the blocks' results on every rank."""
        self._refuse_far_reads(reduction, guide)
        value, shape, kept, spans = reduction.value, reduction.shape, reduction.kept, reduction.spans
        row_axes = self._partition.row_axes(guide, shape)
        # With a result for each row of the slabs, the rounding does not depend on the number of ranks.
        if by_rows := len(row_axes) == 1 and len(shape) > 1 and not kept:
            order = [*row_axes, *(k for k in range(len(shape)) if k not in row_axes)]
            axes = tuple(ir.Index.of(ir.Axis(order.index(k))) for k in range(len(shape)))
            value, guide, kept = walk.reindex(value, axes), guide.substitute(axes), 1
            shape = tuple(shape[k] for k in order)
        reduced = () if by_rows else [axis for axis in row_axes if axis >= kept]
        stretches = tuple((axis, self._stretches(reduction, guide, axis)) for axis in reduced)
        count = math.prod(len(each) for _, each in stretches)
        if count > 1 and math.prod(shape[:kept]) > self._most_replicated:
            raise NotDistributable(
                f"line {_line(reduction)} sums across the blocks, as a matrix product does"
            )
        buffer = ir.dense_buffer("partial", reduction.result.dtype, (count, *shape[:kept]))
        first = ir.Access(buffer, (ir.Index(), *ir.identity(kept)))
        yield ir.Allocate(buffer)
        yield ir.PartialReduce(
            first, reduction.op, value, shape, spans, kept, guide=guide, stretches=stretches
        )
        yield ir.AllReduce((buffer,), spans)
        if by_rows:
            yield replace(reduction, value=first, shape=shape[:1])
        elif count == 1 and isinstance(reduction.result, ir.Access):
            yield ir.Assign(reduction.result, first, shape[:kept], spans)
        else:
            each = ir.Access(buffer, (ir.Index.of(ir.Axis(kept)), *ir.identity(kept)))
            yield replace(reduction, value=each, shape=(*shape[:kept], count))

    def _stretches(self, reduction: ir.Reduce, guide: ir.Access, row_axis: int) -> tuple[range, ...]:
        """All rows along an axis, in parts within which the owner stays the same and no index wraps."""
        partition, length = self._partition, reduction.shape[row_axis]
        row_axes = partition.row_axes(guide, reduction.shape)
        parts = partition.between_wraps(reduction, row_axes, row_axis, IntervalSet.of(range(length)))
        for cut, footprint in partition.footprints(guide, reduction.shape, row_axes).items():
            for place in range(cut.parts if footprint.row_axis == row_axis else 0):
                planes = IntervalSet.of(cut.planes(guide.buffer.shape[cut.axis], place))
                parts += footprint.of_first_planes.preimage(planes, length).ranges
        edges = sorted({edge for part in parts for edge in (part.start, part.stop)})
        return tuple(itertools.starmap(range, itertools.pairwise(edges)))


def _spans(statement: ir.Statement) -> tuple[Span, ...]:
    if isinstance(statement, ir.Check | ir.If | ir.Loop):
        return (statement.span,)
    return walk.spans_of(statement) or (Span("", 0),)


def _line(statement: ir.Statement) -> int:
    return _spans(statement)[-1].line
