"""Localise the loads of a statement: turn them into loads from arrays that one device has.

    u[i0 + 2, i1]      ->      u_planes = slabs.fetch(u, 0, share, first=2)
                               u_planes[i0, i1]

Either every device computes all of a statement, or the devices divide it along one axis, each taking a
*share*. A load from a split array takes the cheapest way that fits: the device's own slab, a halo exchange,
a few elements that their owners broadcast, or an all-gather of the whole array.

Right because each way yields, for every element of the device's share, the value that the original load has.
"""

import math
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.printer import Text, call
from stencil_nb.compile.backends.xla.codegen.expressions import Code
from stencil_nb.compile.backends.xla.codegen.indexing import Indexer, Run, axes_of
from stencil_nb.compile.backends.xla.patterns import Patterns
from stencil_nb.compile.backends.xla.sharding.plan import ShardingPlan, Split
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_FIRST = ir.Index()


@dataclass(frozen=True)
class Share:
    """Along `axis` of a statement's box, device `d` computes `count` of `extent` rows, from `starts[d]`.

    With no axis, the whole statement is for the one device whose start is zero.
    """

    axis: int | None
    starts: tuple[int, ...]
    count: int
    extent: int

    def box(self, shape: ir.Shape) -> ir.Shape:
        return tuple(self.count if axis == self.axis else length for axis, length in enumerate(shape))


class SlabCode(Code):
    """Every buffer has a *shard*: a buffer of the same name, with the shape that one device holds."""

    def __init__(
        self, tracked: set[ir.Buffer], patterns: Patterns, fast_math: bool, plan: ShardingPlan
    ) -> None:
        super().__init__(tracked, patterns, fast_math)
        self.plan = plan
        self._shards: dict[ir.Buffer, ir.Buffer] = {}
        self._originals: dict[ir.Symbol, ir.Symbol] = {}
        self.temporaries: set[ir.Buffer] = set()
        """The arrays that only generated code has. None is split."""
        self.sources: dict[ir.Buffer, ir.Buffer] = {}
        """For each array of fetched planes, the shard that the planes come from."""

    def name(self, symbol: ir.Symbol) -> str:
        return super().name(self._originals.get(symbol, symbol))

    def operation(self, op: ir.Op, args: list[Text]) -> Text:
        return call("slabs.host_allows", args) if op.name == "host_allows" else super().operation(op, args)

    def shape(self, buffer: ir.Buffer) -> ir.Shape:
        split, shape = self.plan.split(buffer), device_shape(buffer)
        return split.of(shape) if split else shape

    def shard(self, buffer: ir.Buffer) -> ir.Buffer:
        if buffer not in self._shards:
            shard = self._shards[buffer] = ir.dense_buffer(buffer.name, buffer.dtype, self.shape(buffer))
            self._originals[shard] = buffer
            self.tracked |= {shard} if buffer in self.tracked else set()
        return self._shards[buffer]

    def array(self, name: str, dtype: np.dtype, shape: ir.Shape, text: str) -> ir.Buffer:
        buffer = ir.dense_buffer(name, dtype, shape)
        self.temporaries.add(buffer)
        self.add(f"{self.name(buffer)} = {text}")
        return buffer

    def number(self, name: str, dtype: np.dtype, text: str) -> ir.Var:
        variable = ir.Var(name, dtype)
        self.add(f"{self.name(variable)} = {text}")
        return variable


def along(axis: int) -> ir.Index:
    return ir.Index.of(ir.Axis(axis))


class Reads:
    """The loads of one statement. The methods add the lines that bring the data to the device."""

    def __init__(self, code: SlabCode, shape: ir.Shape, share: Share | None = None) -> None:
        self._code, self._plan, self._shape, self._share = code, code.plan, shape, share
        self._axis = share.axis if share else None
        self.shape = share.box(shape) if share else shape
        """The box that one device computes."""
        self.known: dict[ir.Expr, ir.Access] = {}
        self.gathered: list[ir.Buffer] = []
        self._made: dict[str, ir.Buffer] = {}
        self._share_name = ""

    def _shared(self) -> str:
        share, code = self._share, self._code
        assert share is not None
        if not self._share_name:
            self._share_name = code.names.fresh("share")
            sizes = f"count={share.count}, extent={share.extent}"
            code.add(f"{self._share_name} = slabs.Share({share.starts}, {sizes})")
        return self._share_name

    def _array(self, name: str, dtype: np.dtype, shape: ir.Shape, text: str) -> ir.Buffer:
        if text not in self._made:
            self._made[text] = self._code.array(name, dtype, shape, text)
        return self._made[text]

    def mask(self, every: int = 1) -> ir.Access:
        """Whether an element of the device's box is one of the statement's."""
        assert self._axis is not None
        text = f"{self._shared()}.mask({f'every={every}' * (every > 1)})"
        mask = self._array("counts", ir.BOOL, (self.shape[self._axis],), text)
        return ir.Access(mask, (along(self._axis),))

    def value(self, value: ir.Expr) -> ir.Expr:
        def local(leaf: ir.Expr) -> ir.Expr:
            if isinstance(leaf, ir.Position):
                return ir.Position(self.index(leaf.index))
            return self._load(leaf) if isinstance(leaf, ir.Access) else leaf

        return walk.rewrite(value, local)

    def index(self, index: ir.Index) -> ir.Index:
        def local(atom: ir.Atom) -> ir.Atom:
            match atom:
                case ir.Axis(number) if number == self._axis:
                    text = f"{self._shared()}.indices()"
                    places = self._array("places", ir.INT, (self.shape[number],), text)
                    return ir.Lookup(ir.Access(places, (along(number),)), self._shape[number])
                case ir.Wrap():
                    return ir.Wrap(self.index(atom.index), atom.period)
                case ir.Lookup():
                    return replace(atom, source=self._load(atom.source))
                case ir.Axis() | ir.Var():
                    return atom
                case _:
                    assert_never(atom)

        return ir.Index(index.offset, tuple((local(atom), factor) for atom, factor in index.terms))

    def at(
        self, array: ir.Buffer, access: ir.Access, axis: int | None = None, index: ir.Index = _FIRST
    ) -> ir.Access:
        """The access, made to an array in the device's order, and along `axis` at `index` instead."""
        order = enumerate(ir.memory_order(access.buffer))
        indices = (index if k == axis else self.index(access.indices[own]) for k, own in order)
        return ir.Access(array, tuple(indices))

    def _load(self, load: ir.Access) -> ir.Access:
        if load not in self.known:
            self.known[load] = self._localised(load)
        return self.known[load]

    def _localised(self, load: ir.Access) -> ir.Access:
        if load.buffer in self._code.temporaries:
            return self._from_whole(load.buffer, load)
        buffer, split = load.buffer, self._plan.split(load.buffer)
        shard, run = self._code.shard(buffer), self._plan.run(load, self._shape)
        if split is None:
            return self._from_whole(shard, load)
        if self._share and run and run.axis in (None, self._axis):
            return self._fetched(load, split, run)
        axes = sorted(axes_of(load))
        if self._axis not in axes and math.prod(self._shape[axis] for axis in axes) <= shard.size:
            return self._from_owners(load, split, axes)
        self.gathered.append(buffer)
        shape = device_shape(buffer)
        text = f"slabs.all_gather({self._code.values(shard)}, {split.axis}, {shape[split.axis]})"
        return self._from_whole(self._array(f"{buffer.name}_whole", buffer.dtype, shape, text), load)

    def _from_whole(self, array: ir.Buffer, load: ir.Access) -> ir.Access:
        share = self._share
        for axis, own in enumerate(ir.memory_order(load.buffer)):
            index = load.indices[own]
            if share and share.axis is not None and index.terms == along(share.axis).terms:
                starts = tuple(start + index.offset for start in share.starts)
                text = f"slabs.padded_slice({self._code.values(array)}, {axis}, {starts}, {share.count})"
                shape = Split(axis, share.count).of(array.shape)
                part = self._array(f"{array.name}_part", array.dtype, shape, text)
                return self.at(part, load, axis, along(share.axis))
        return self.at(array, load)

    def _fetched(self, load: ir.Access, split: Split, run: Run) -> ir.Access:
        share, shard = self._share, self._code.shard(load.buffer)
        assert share is not None
        step = 0 if run.axis is None else -run.step if run.backwards else run.step
        first = run.first.offset + (run.reach - 1) * run.backwards
        index = _FIRST if run.axis is None else along(run.axis)
        is_aligned = all(start + first == device * split.height for device, start in enumerate(share.starts))
        if is_aligned and (step, run.period, share.count) == (1, None, split.height):
            return self.at(shard, load, split.axis, index)
        options = f", step={step}" * (step != 1) + f", period={run.period}" * bool(run.period)
        options += f", origin={run.origin}" * bool(run.origin)
        slab = self._code.values(shard)
        text = f"slabs.fetch({slab}, {split.axis}, {self._shared()}, first={first}{options})"
        shape = Split(split.axis, share.count if step else 1).of(shard.shape)
        planes = self._array(f"{shard.name}_planes", shard.dtype, shape, text)
        self._code.sources[planes] = shard
        return self.at(planes, load, split.axis, index)

    def _from_owners(self, load: ir.Access, split: Split, axes: list[int]) -> ir.Access:
        """Every device reads the same places in its own slab, and each element's owner broadcasts it."""
        # All must ask for the same places, even those with no part in the statement.
        alike = Reads(self._code, self._shape)
        alike.gathered = self.gathered
        indexer, plane = Indexer(self._code, self._shape), alike.index(self._plan.plane(load))
        height = split.height
        local = ir.Index.of(ir.Wrap(plane, height)) if plane.terms else ir.Index(plane.offset % height)
        value = indexer.element(alike.at(self._code.shard(load.buffer), load, split.axis, local))
        shape = tuple(self.shape[axis] for axis in axes)
        text = f"slabs.from_owner({value}, slabs.owns({indexer.index(plane)}, {height}))"
        text += f".reshape({shape})" * bool(shape)
        elements = self._array(f"{load.buffer.name}_at", load.dtype, shape, text)
        return ir.Access(elements, tuple(map(along, axes)))
