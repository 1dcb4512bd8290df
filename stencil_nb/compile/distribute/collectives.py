"""Rewrite what every rank has to know the answer to: reductions, and elements that scalars or indices pick.

Each rank puts its part into a small array that all have, and `AllReduce` completes that. All ranks then
finish the work alike, so their scalars stay equal and they take the same branches. What is left reads only
planes that are fixed before the run, and halos serve for those.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stencil_nb.compile.distribute.intervals import Footprint, Planes, between_wraps, driver_of, is_known
from stencil_nb.compile.distribute.partition import NotDistributable, Splitting
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.hoist_checks import without_data

_ALWAYS_SMALL = 4096
"""Every rank can afford this many elements, and otherwise a quarter of the grid."""
_FEW_POINTS = 256
_BLOCKS_PER_RANK, _LONGEST_BLOCK = 16, 4096


def is_placed(statement: ir.Statement, splitting: Splitting) -> bool:
    """Whether the planes of its target decide which rank does what. If not, all ranks do all of it."""
    index = splitting.index(walk.target_of(statement))
    return index is not None and all(isinstance(atom, ir.Axis) for atom in index.atoms())


def with_collectives(program: ir.Program, splitting: Splitting) -> ir.Program:
    return replace(program, body=_Rewriter(program, splitting).block(program.body))


class _Rewriter:
    def __init__(self, program: ir.Program, splitting: Splitting) -> None:
        self._program, self._splitting = program, splitting
        self._lasting = {*program.inputs, *program.outputs, *walk.alias_classes(program.body)}
        self._most = max(_ALWAYS_SMALL, splitting.largest // 4)

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        if isinstance(statement, ir.Loop):
            self._refuse_serial(statement)
        elif isinstance(statement, ir.Assign) and 0 in statement.shape:
            return
        statement = walk.map_inner(statement, self.block)
        reads_halos = isinstance(statement, ir.Reduce) or is_placed(statement, self._splitting)
        before: list[ir.Statement] = []
        fetched: dict[ir.Access, ir.Access] = {}

        def visit(load: ir.Access) -> ir.Access:
            index = self._splitting.index(load)
            if index is None or (reads_halos and is_known(index)) or self._goes_back(load, original):
                return load
            if load not in fetched:
                fetched[load] = self._fetch(load, original, before)
            return fetched[load]

        original = statement
        statement = walk.map_loads(original, visit)
        yield from before
        if isinstance(statement, ir.Reduce) and (guide := self._guide(statement)):
            yield from self._in_parts(statement, guide)
            return
        if isinstance(statement, ir.ArrayStatement) and (
            index := self._splitting.index(walk.target_of(statement))
        ):
            if is_placed(statement, self._splitting):
                self._refuse_far_reads(statement, driver_of(index, statement.shape))
            elif math.prod(statement.shape) > self._most:
                raise NotDistributable(
                    f"line {_line(statement)} writes to planes that are known only as it runs"
                )
        yield statement

    def _refuse_serial(self, loop: ir.Loop) -> None:
        """A loop that only reads planes in order, as a sum down the rows does, can fetch each."""
        inner = list(walk.statements(loop.body))
        is_elementwise = not any(walk.shape_of(statement) for statement in inner)
        if is_elementwise and self._visits_a_few_points(loop):
            return
        touched = (walk.accesses(s) if is_elementwise else filter(None, [walk.target_of(s)]) for s in inner)
        for access in itertools.chain(*touched):
            index = self._splitting.index(access)
            if index and (is_elementwise or (loop.extent and loop.counter in index.atoms())):
                raise NotDistributable(
                    f"the loop on line {loop.span.line} goes through {access.buffer.label} in order, "
                    "so each rank would wait for the one before"
                )

    def _visits_a_few_points(self, loop: ir.Loop) -> bool:
        """Whether it is short, and looks its planes up in a list. It can then fetch each element."""
        inner, looked_up = list(walk.statements(loop.body)), set[ir.Symbol]()
        without_data(loop.body, looked_up)
        iterations = math.prod(
            each.expected_iterations for each in (loop, *inner) if isinstance(each, ir.Loop)
        )
        indices = (self._splitting.index(access) for each in inner for access in walk.accesses(each))
        return iterations <= _FEW_POINTS and all(
            any(isinstance(atom, ir.Lookup) or atom in looked_up for atom in index.atoms())
            for index in indices
            if index
        )

    def _refuse_far_reads(self, statement: ir.ArrayStatement, driver: int | None) -> None:
        for load, _ in self._splitting.split_loads(statement):
            if (
                self._splitting.reaches_across(load, statement.shape, driver)
                and load.buffer.size > self._most
            ):
                raise NotDistributable(
                    f"line {_line(statement)} reads across the slabs of {load.buffer.label}, "
                    "as a transpose does"
                )

    def _goes_back(self, load: ir.Access, statement: ir.Statement) -> bool:
        """Whether what is read only goes back to the same elements, as with `u[i, j] += source`.

        Then it matters only to the ranks that hold them.
        """
        if not isinstance(statement, ir.Assign) or is_placed(statement, self._splitting):
            return False
        sources = [part.buffer for part in walk.index_operands(load) if isinstance(part, ir.Access)]
        if statement.target == load or any(map(self._splitting.is_written, sources)):
            return statement.target == load
        carriers = [statement.target]
        for carrier in carriers:
            if carrier.buffer in self._lasting or self._splitting.axis(carrier.buffer) is not None:
                return False
            for other in walk.statements(self._program.body):
                touched = [access for access in walk.accesses(other) if access.buffer is carrier.buffer]
                if not touched:
                    continue
                is_alike = isinstance(other, ir.Assign) and other.shape == statement.shape
                if (
                    not is_alike
                    or touched != [carrier]
                    or carrier.indices != ir.identity(len(statement.shape))
                ):
                    return False
                assert isinstance(other, ir.Assign)
                if carrier in walk.loads(*walk.index_operands(other.target)):
                    return False
                carriers += [other.target] if other.target not in (load, *carriers) else []
        return True

    def _fetch(self, load: ir.Access, statement: ir.Statement, before: list[ir.Statement]) -> ir.Access:
        """The indices that it looks up are fetched first."""

        def everywhere(index: ir.Access) -> ir.Access:
            return index if self._splitting.index(index) is None else self._fetch(index, statement, before)

        box = walk.shape_of(statement)
        load = walk.map_loads(ir.Assign(load, ir.Const(0, ir.INT), box, ()), everywhere).target
        axes = [ir.Axis(k) for k in range(len(box)) if ir.Axis(k) in load.atoms()]
        shape = tuple(box[axis.number] for axis in axes)
        if math.prod(shape) > self._most:
            raise NotDistributable(f"line {_line(statement)} reads many elements that every rank would need")
        buffer = _fresh(f"{load.buffer.name}_fetched", load.dtype, shape)
        own = dict(zip(axes, ir.identity(len(axes)), strict=True))
        value = load.substitute(tuple(own.get(ir.Axis(k), ir.Index()) for k in range(len(box))))
        fetch = ir.Fetch(ir.Access(buffer, ir.identity(len(shape))), value, shape, _spans(statement))
        before += [ir.Allocate(buffer), fetch, ir.AllReduce(buffer, fetch.spans)]
        return ir.Access(buffer, tuple(map(ir.Index.of, axes)))

    def _guide(self, reduction: ir.Reduce) -> ir.Access | None:
        """The read by whose planes a reduction is shared out, unless its target's planes will do."""
        shape = reduction.shape
        loads = {load: driver_of(index, shape) for load, index in self._splitting.split_loads(reduction)}
        guide = max(loads, key=lambda load: (loads[load] is not None, load.buffer.size), default=None)
        target = self._splitting.index(walk.target_of(reduction))
        if (
            guide
            and target
            and is_placed(reduction, self._splitting)
            and loads[guide] in (None, driver_of(target, shape))
        ):
            return None
        return guide

    def _in_parts(self, reduction: ir.Reduce, guide: ir.Access) -> Iterator[ir.Statement]:
        """Blocks of planes are reduced where they are, and then their results everywhere."""
        shape, kept, index = reduction.shape, reduction.kept, self._splitting.index(guide)
        assert index
        driver = driver_of(index, shape)
        self._refuse_far_reads(reduction, driver)
        length = 1 if driver is None else shape[driver]
        is_kept = driver is not None and driver < kept
        # A result for each plane does not depend on the number of ranks.
        by_planes = is_kept or driver is None or (not kept and len(shape) > 1)
        block = 1 if by_planes else max(1, length // (_BLOCKS_PER_RANK * self._splitting.ranks))
        block = block if kept else min(block, _LONGEST_BLOCK)
        inner = [k for k in range(len(shape)) if not (by_planes and k == driver)]
        outer = [k for k in inner if k < kept]
        stretches = [range(length)] if by_planes else self._stretches(reduction, driver)
        rows = sum(-(-len(stretch) // block) for stretch in stretches)
        buffer = _fresh("partial", reduction.result.dtype, (rows, *(shape[k] for k in outer)))
        yield ir.Allocate(buffer)

        (row, *others), first = ir.identity(1 + len(inner)), 0
        for planes, size in _in_blocks(stretches, block):
            axes, count = dict(zip(inner, others, strict=True)), len(planes) // size
            if driver is not None:
                axes[driver] = row * size + planes.start + axes.get(driver, ir.Index())
            places = tuple(axes[k] for k in range(len(shape)))
            part = ir.PartialReduce(
                reduction.result, reduction.op, reduction.value, shape, reduction.spans, kept, guide=guide
            )
            if driver is not None and not by_planes:
                part = self._unwrapped(part, driver, planes)
            yield replace(
                part,
                result=ir.Access(buffer, (row + first, *others[: len(outer)])),
                value=walk.reindex(part.value, places),
                shape=(count, *(size if k == driver else shape[k] for k in inner)),
                kept=1 + len(outer),
                guide=part.guide.substitute(places),
            )
            first += count
        yield ir.AllReduce(buffer, reduction.spans)

        merged = ir.Access(
            buffer,
            tuple(
                ir.Index.of(ir.Axis(k)) for k in (driver if is_kept and driver is not None else kept, *outer)
            ),
        )
        if is_kept:
            assert isinstance(reduction.result, ir.Access)
            yield ir.Assign(reduction.result, merged, shape[:kept], reduction.spans)
        else:
            yield replace(reduction, value=merged, shape=(*shape[:kept], rows))

    def _stretches(self, reduction: ir.Reduce, driver: int | None) -> list[range]:
        """A block in which an index wraps would need the planes at both ends, and all between them."""
        assert driver is not None
        indices = (index for _, index in self._splitting.split_loads(reduction))
        footprints = (Footprint.of(index, reduction.shape, driver) for index in indices)
        return between_wraps(footprints, Planes.of(range(reduction.shape[driver])))

    def _unwrapped(self, part: ir.PartialReduce, driver: int, planes: range) -> ir.PartialReduce:
        """As it is for these planes, which lie in one stretch."""

        def visit(load: ir.Access) -> ir.Access:
            index, axis = self._splitting.index(load), self._splitting.axis(load.buffer)
            if not index or not (footprint := Footprint.of(index, part.shape, driver)).period:
                return load
            plain = footprint.unwrapped(driver, planes)
            return ir.Access(
                load.buffer, tuple(plain if k == axis else i for k, i in enumerate(load.indices))
            )

        return replace(walk.map_loads(part, visit), guide=visit(part.guide))


def _in_blocks(stretches: list[range], block: int) -> Iterator[tuple[range, int]]:
    """The whole blocks of each stretch, and then what is left of it, each with the length of a block."""
    for stretch in stretches:
        whole = len(stretch) // block * block
        for planes in filter(None, (stretch[:whole], stretch[whole:])):
            yield planes, min(block, len(planes))


def _fresh(name: str, dtype: np.dtype, shape: ir.Shape) -> ir.Buffer:
    return ir.Buffer(name, dtype, shape, ir.dense_strides(shape, range(len(shape))))


def _spans(statement: ir.Statement) -> tuple[Span, ...]:
    if isinstance(statement, ir.Check | ir.If | ir.Loop):
        return (statement.span,)
    return walk.spans_of(statement) or (Span("", 0),)


def _line(statement: ir.Statement) -> int:
    return _spans(statement)[-1].line
