"""Print one device's part of each statement, by the owner-computes rule.

    u[1:-1] = f(v)      ->      u = where(share.mask(), f(v_planes), u)          on the device's slab of u

Each statement becomes a statement on the device's own arrays, which is then printed as for a single device.
A reduction is made over each device's share, and completed by an allreduce.

Right because only the owner of a plane changes it, and the mask keeps the old value wherever the original
statement does not write. In a reduction, the mask puts the neutral element in place of padding.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.backends.xla.codegen.indexing import Indexer, Run, axes_of
from stencil_nb.compile.backends.xla.codegen.stores import REDUCERS, Stores, every_place, is_bulk
from stencil_nb.compile.backends.xla.sharding.plan import Split, is_large
from stencil_nb.compile.backends.xla.sharding.reads import Reads, Share, SlabCode, along
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


class SlabStores(Stores):
    _code: SlabCode

    def __init__(self, code: SlabCode) -> None:
        super().__init__(code)
        self._plan = code.plan
        self._reads: list[tuple[tuple[Span, ...], Reads]] = []
        self._unshared: list[tuple[Span, ...]] = []
        self._slab_masks: dict[ir.Expr, int] = {}
        """The masks that span a slab, each with the number of axes in one of its planes."""

    def remarks(self) -> list[str]:
        found = [
            f"{_line(spans)} gathers all of {buffer.name} on each device"
            for spans, reads in self._reads
            for buffer in reads.gathered
        ]
        found += [f"every device computes all of {_line(spans)}" for spans in self._unshared]
        return list(dict.fromkeys(found))

    def _reader(self, statement: ir.Assign | ir.Reduce, share: Share | None = None) -> Reads:
        reads = Reads(self._code, statement.shape, share)
        self._reads.append((statement.spans, reads))
        if share is None and is_large(statement.shape):
            self._unshared.append(statement.spans)
        return reads

    def scalar(self, value: ir.Expr) -> str:
        return super().scalar(Reads(self._code, ()).value(value))

    def total(self, statement: ir.Reduce) -> str:
        runs = self._plan.load_runs(statement)
        if not runs:
            return self._reduction(replace(statement, value=self._reader(statement).value(statement.value)))
        load, run = next(iter(runs.items()))
        assert run.axis is not None
        is_kept = run.axis < statement.kept
        if is_kept or run.step > 1 or run.backwards or run.period:
            count = math.ceil(run.count / self._plan.devices)
            share = Share(run.axis, tuple(d * count for d in range(self._plan.devices)), count, run.count)
        else:
            share = self._owners(run, self._split(load), fills=False)
        reads = self._reader(statement, share)
        value = reads.value(statement.value)
        if not is_kept:
            value = _where(reads.mask(), value, ir.Const(ir.neutral(statement.op, value.dtype), value.dtype))
        partial = self._reduction(replace(statement, value=value, shape=reads.shape))
        if is_kept:
            return f"slabs.all_gather({partial}, {run.axis}, {run.count})"
        return f"slabs.all_reduce(jnp.{REDUCERS[statement.op]}, {partial})"

    def write(self, statement: ir.Assign | ir.Reduce, merged: bool, is_fresh: bool) -> str:
        target = walk.target_of(statement)
        assert target is not None
        run = self._plan.target_run(target, statement.shape)
        if isinstance(statement, ir.Reduce):
            axes = {each.axis for each in self._plan.load_runs(statement).values()}
            if run is None or (axes and run.axis not in axes):
                shape = statement.shape[: statement.kept]
                totals = self._code.array("totals", target.dtype, shape, self.total(statement))
                statement = ir.Assign(target, _all_of(totals), shape, statement.spans)
        if run:
            return self._shared(statement, target, run, merged, is_fresh)
        assert isinstance(statement, ir.Assign)
        if not self._plan.split(target.buffer):
            reads = self._reader(statement)
            local = reads.at(self._code.shard(target.buffer), target)
            statement = replace(statement, target=local, value=reads.value(statement.value))
            return super().write(statement, merged, is_fresh)
        if axes_of(ir.Position(self._plan.plane(target))):
            return self._scattered(statement)
        return self._one_plane(statement, merged, is_fresh)

    def _split(self, access: ir.Access) -> Split:
        split = self._plan.split(access.buffer)
        assert split is not None
        return split

    def _owners(self, run: Run, split: Split, fills: bool) -> Share:
        """Each device takes the planes in its own slab, and for a run that `fills` it, the whole slab."""
        count = split.height if fills else min(split.height, run.reach)
        pasts = (device * split.height - run.first.offset for device in range(self._plan.devices))
        starts = tuple(past + min(max(-past, 0), split.height - count) for past in pasts)
        return Share(run.axis, starts, count, run.reach)

    def _shared(
        self, statement: ir.Assign | ir.Reduce, target: ir.Access, run: Run, merged: bool, is_fresh: bool
    ) -> str:
        code, split, axis = self._code, self._split(target), run.axis
        assert axis is not None
        shape = statement.shape[: statement.kept] if isinstance(statement, ir.Reduce) else statement.shape
        share = self._owners(run, split, fills=run.step > 1 or is_bulk(target, shape))
        if run.backwards:
            forwards = list(ir.identity(len(statement.shape)))
            forwards[axis] = along(axis) * -1 + (run.count - 1)
            target = target.substitute(tuple(forwards))
            statement = replace(statement, value=walk.reindex(statement.value, tuple(forwards)))
        dense = isinstance(statement, ir.Assign) and every_place(replace(statement, target=target), [run])
        if dense:
            statement, target, block = dense, dense.target, None
        else:
            block = self._block(statement, shape, run, share)
        reads = self._reader(statement, share)
        offsets = [start + run.first.offset - d * split.height for d, start in enumerate(share.starts)]
        offset = ir.Index(offsets[0])
        if len(set(offsets)) > 1:
            offset = ir.Index.of(code.number("offset", ir.INT, f"slabs.per_device{tuple(offsets)}"))
        shard = code.shard(target.buffer)
        local = reads.known[target] = reads.at(shard, target, split.axis, offset + along(axis))
        value = _all_of(block) if block else reads.value(statement.value)
        if run.count < device_shape(target.buffer)[split.axis]:
            mask = reads.mask(run.step)
            value = _where(mask, value, local)
            if share.count == split.height:
                self._slab_masks[mask] = len(target.indices) - split.axis - 1
        return super().write(ir.Assign(local, value, share.box(shape), statement.spans), merged, is_fresh)

    def _block(self, statement: ir.Assign | ir.Reduce, shape: ir.Shape, run: Run, share: Share) -> ir.Buffer:
        """The values for the planes of `share`. A plane that the write steps over repeats the one before."""
        assert run.axis is not None
        starts = tuple(-(-start // run.step) for start in share.starts)
        reads = self._reader(statement, Share(run.axis, starts, math.ceil(share.count / run.step), run.count))
        value = reads.value(statement.value)
        if isinstance(statement, ir.Reduce):
            text = self._reduction(replace(statement, value=value, shape=reads.shape))
        else:
            text = Indexer(self._code, reads.shape).filled(value)
        if run.step > 1:
            shifts = tuple(plane - run.step * row for plane, row in zip(share.starts, starts, strict=True))
            repeated = f"jnp.repeat({text}, {run.step}, {run.axis})"
            text = f"slabs.padded_slice({repeated}, {run.axis}, {shifts}, {share.count})"
        dtype = statement.result.dtype if isinstance(statement, ir.Reduce) else value.dtype
        return self._code.array("block", dtype, share.box(shape), text)

    def _one_plane(self, statement: ir.Assign, merged: bool, is_fresh: bool) -> str:
        """A write to a single plane, such as a boundary or a point source."""
        code, target, split = self._code, statement.target, self._split(statement.target)
        plane, share = self._plan.plane(target), None
        if not plane.terms:
            owner = plane.offset // split.height
            share = Share(None, tuple(int(device != owner) for device in range(self._plan.devices)), 1, 1)
        reads = self._reader(statement, share)
        text, place = Indexer(self._code).index(reads.index(plane)), ir.Index(plane.offset % split.height)
        if plane.terms:
            place = ir.Index.of(code.number("plane", ir.INT, f"({text}) % {split.height}"))
        local = reads.known[target] = reads.at(code.shard(target.buffer), target, split.axis, place)
        is_owner = code.number("is_owner", ir.BOOL, f"slabs.owns({text}, {split.height})")
        value = _where(is_owner, reads.value(statement.value), local)
        return super().write(replace(statement, target=local, value=value), merged, is_fresh)

    def _scattered(self, statement: ir.Assign) -> str:
        """Every device computes every value, and keeps those that fall in its slab."""
        target, split, reads = statement.target, self._split(statement.target), self._reader(statement)
        indexer = Indexer(self._code, statement.shape)
        value = self._short(target, indexer.filled(reads.value(statement.value)))
        indices = [
            indexer.index(index) for index in reads.at(self._code.shard(target.buffer), target).indices
        ]
        indices[split.axis] = f"slabs.within({indices[split.axis]}, {split.height})"
        name = self._code.name(target.buffer)
        return f"scatter({name}, {as_tuple(indices)}, {value}, unique={not target.is_indirect})"

    def _widened(
        self, value: ir.Expr, wide: dict[ir.Expr, ir.Expr], embedded: Callable[[ir.Expr], str]
    ) -> ir.Expr:
        """XLA would store an embedded mask at the size of the slab."""
        if isinstance(value, ir.Access) and value in self._slab_masks:
            text = f"{self._code.name(value.buffer)}[:{', None' * self._slab_masks[value]}]"
            return self._code.number("chosen", ir.BOOL, text)
        return super()._widened(value, wide, embedded)

    def _reads_neighbours(self, statement: ir.Assign) -> bool:
        sources = (self._code.sources.get(load.buffer) for load in walk.loads(statement.value))
        return statement.target.buffer in sources or super()._reads_neighbours(statement)


def _line(spans: tuple[Span, ...]) -> str:
    return f"line {spans[-1].line}" if spans else "a copy"


def _all_of(buffer: ir.Buffer) -> ir.Access:
    return ir.Access(buffer, ir.identity(len(buffer.shape)))


def _where(condition: ir.Expr, value: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    return ir.Op("where", (condition, value, otherwise), value.dtype)
