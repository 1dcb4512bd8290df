"""Strided memory: no negative indices, no shape and no reference counts.

In a vector loop, the index of an access says how to make it:

    u[i, j + 1]     a ramp of slope 1       one instruction for the whole vector
    u[i, 2 * j]     of slope 2, or -1       whole vectors, shuffled
    u[i, 0]         the same for all        one load, ahead of the loop
    u[j, i]         anything else           lane by lane
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stencil_nb.compile.backends.numba.llvm.complex_numbers import Complex, Number, cast, part_type
from stencil_nb.compile.backends.numba.llvm.neighbours import Neighbours, Row
from stencil_nb.compile.backends.numba.llvm.values import (
    POINTER,
    Value,
    computed,
    constant,
    suffix_of,
    type_of,
)
from stencil_nb.compile.ir.nodes import BOOL, INT
from stencil_nb.compile.schedule.cpu.storage_folding import CACHE_LINE

_BYTE = np.dtype(np.uint8)


@dataclass
class Lanes:
    """The elements that one turn of a vector loop does: `count` of them, from the index `first` on."""

    first: Value
    count: int
    active: Value | None = None
    """Where a row ends within the vector: the lanes before the end.

    The others repeat the first lane's work, so that they raise no flag of their own, and store nothing.
    """
    condition: Value | None = None
    """Under an `if`: the lanes that store."""
    neighbours: Mapping[Row, Neighbours] = field(default_factory=dict)
    holds_stores: bool = False
    """Whether the loop itself makes the `stores`, later."""
    stores: list[tuple[Value, Value] | None] = field(default_factory=list)
    """The address and value of each store. None for one that is more than a plain instruction."""
    read: set[str | None] = field(default_factory=set)
    written: set[str | None] = field(default_factory=set)
    """The `memory` of each grid."""
    first_target: Value | None = None
    """Where the first of those would store for the index 0."""
    loads: dict[tuple[str, int], Number] = field(default_factory=dict)
    """By address and count. A turn makes all its loads before it stores."""
    offsets: dict[Row, list[int]] = field(default_factory=dict)
    """Where each row is read."""
    made: list[int] = field(default_factory=list)
    """The item size of each value that is loaded, computed or stored."""
    lane_by_lane: int = 0
    """The accesses that have to be made so."""
    are_all_plain: bool = True
    """Whether each access is one instruction, which can therefore be masked."""
    needs_order: bool = False
    """Whether a store has to be made for one element at a time."""

    @property
    def may_read_its_stores(self) -> bool:
        return None in self.written or not self.read.isdisjoint(self.written)

    @property
    def numbers(self) -> Value:
        listed = ", ".join(f"i64 {lane}" for lane in range(self.count))
        return Value(self.first.code, f"<{listed}>", INT, self.count)

    @property
    def indices(self) -> Value:
        if self.count == 1:
            return self.first
        numbers = self.first.like(0).unless(self.active, self.numbers) if self.active else self.numbers
        return self.first + numbers


@dataclass(slots=True)
class Ramp:
    """An integer that grows evenly along a vector loop: `base + offset + slope * index`."""

    lanes: Lanes
    slope: Value
    base: Value
    offset: int = 0
    """It is kept apart, so that the neighbours in a row share the row's address."""

    def plus(self, other: Ramp | Value) -> Ramp | Value:
        if isinstance(other, Ramp):
            return Ramp(
                self.lanes, self.slope + other.slope, self.base + other.base, self.offset + other.offset
            )
        if other.lanes:
            return self.value + other
        if other.known is not None:
            return Ramp(self.lanes, self.slope, self.base, self.offset + other.known)
        return Ramp(self.lanes, self.slope, self.base + other, self.offset)

    def times(self, factor: Value) -> Ramp | Value:
        if factor.lanes:
            return self.value * factor
        if factor.known is not None:
            return Ramp(self.lanes, self.slope * factor, self.base * factor, self.offset * factor.known)
        return Ramp(self.lanes, self.slope * factor, (self.base + self.offset) * factor)

    @property
    def value(self) -> Value:
        return self.lanes.indices * self.slope + (self.base + self.offset)


Index = Ramp | Value


def index_sum(a: Index, b: Index) -> Index:
    return a.plus(b) if isinstance(a, Ramp) else b.plus(a) if isinstance(b, Ramp) else a + b


def index_product(a: Index, b: Index) -> Index:
    if isinstance(a, Ramp):
        return a.times(b.value if isinstance(b, Ramp) else b)
    return b.times(a) if isinstance(b, Ramp) else a * b


def moved(address: Value, dtype: np.dtype, elements: Value) -> Value:
    if elements.known == 0:
        return address
    code, lanes = address.code, max(address.lanes, elements.lanes)
    text = f"getelementptr [{dtype.itemsize} x i8], {address}, {elements}"
    return Value(code, code.stream(lanes).pure(text), POINTER, lanes)


def _in_memory(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else part_type(dtype)


def _load_run(address: Value, dtype: np.dtype, count: int) -> Value:
    code = address.code
    name = code.stream(address.lanes).result(f"load {type_of(dtype, count)}, {address}, align 1")
    code.made += [dtype.itemsize] * bool(count)
    return Value(code, name, dtype, count)


def load_at(address: Value, dtype: np.dtype, count: int = 0) -> Number:
    """So many elements in a row."""
    if dtype.kind in "fiu":
        return _load_run(address, dtype, count)
    stored = _in_memory(dtype)
    if dtype.kind != "c":
        return _load_run(address, stored, count).cast(dtype)
    if count <= 1:
        second = moved(address, stored, Value(address.code, "1", INT, known=1))
        return Complex(_load_run(address, stored, count), _load_run(second, stored, count))
    both = _load_run(address, stored, 2 * count)
    return Complex(both.shuffled(range(0, 2 * count, 2)), both.shuffled(range(1, 2 * count, 2)))


def _widened(value: Value, count: int) -> Value:
    return Value(value.code, value.name_for(count), value.dtype, count)


def store_at(address: Value, number: Number, count: int = 0) -> None:
    code = address.code
    if isinstance(number, Value):
        code.stream(count).add(
            f"store {number.cast(_in_memory(number.dtype)).spread(count)}, {address}, align 1"
        )
    elif count <= 1:
        store_at(address, number.real, count)
        store_at(moved(address, number.real.dtype, Value(code, "1", INT, known=1)), number.imag, count)
    else:
        pairs = [lane + part for lane in range(count) for part in (0, count)]
        store_at(
            address, _widened(number.real, count).shuffled(pairs, _widened(number.imag, count)), 2 * count
        )


def _load_masked(address: Value, dtype: np.dtype, active: Value) -> Value:
    code, stored, count = address.code, _in_memory(dtype), active.lanes
    kind, first = type_of(stored, count), _load_run(address, stored, 1)
    callee = f"{kind} @llvm.masked.load.{suffix_of(stored, count)}.p0"
    code.declarations[f"declare {callee}(ptr, i32, <{count} x i1>, {kind})"] = None
    text = f"call {callee}({address}, i32 1, {active}, {first.spread(count)})"
    return computed(code, text, stored, count).cast(dtype)


def _store_masked(address: Value, value: Value, mask: Value, count: int) -> None:
    code, value = address.code, value.cast(_in_memory(value.dtype))
    callee = f"void @llvm.masked.store.{suffix_of(value.dtype, count)}.p0"
    code.declarations[f"declare {callee}({type_of(value.dtype, count)}, ptr, i32, <{count} x i1>)"] = None
    code.body.add(f"call {callee}({value.spread(count)}, {address}, i32 1, {mask.spread(count)})")


def _store_streaming(address: Value, value: Value, count: int) -> None:
    """The vectors at a row's ends are out of line, and are stored as usual."""
    code, value = address.code, value.cast(_in_memory(value.dtype))
    is_in_line, vector = (address.convert("ptrtoint", INT) & CACHE_LINE - 1).equals(0), value.spread(count)
    with code.body.when(is_in_line.name):
        code.body.add(f"store {vector}, {address}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")
    with code.body.when((~is_in_line).name):
        code.body.add(f"store {vector}, {address}, align 1")


def _picked(number: Number, picks: Sequence[int]) -> Number:
    if isinstance(number, Value):
        return number.shuffled(picks) if number.lanes > 1 else number
    return Complex(*(part.shuffled(picks) if part.lanes > 1 else part for part in number))


def _gathered(items: Sequence[Value]) -> Value:
    vector = Value(items[0].code, "poison", items[0].dtype, len(items))
    for lane, item in enumerate(items):
        vector = vector.with_lane(len(items), lane, item)
    return vector


@dataclass(frozen=True)
class Grid:
    dtype: np.dtype
    origin: Value
    strides: tuple[Value, ...]
    memory: str | None = None
    """In a stage: a name that no other grid shares memory with."""
    is_streamed: bool = False
    """Whole cache lines are stored past the cache."""

    def _position(self, indices: Sequence[Index]) -> Index:
        terms = [
            i if s.known == 1 else index_product(i, s) for i, s in zip(indices, self.strides, strict=True)
        ]
        return functools.reduce(index_sum, terms) if terms else constant(self.origin.code, 0)

    def address(self, indices: Sequence[Index]) -> Value:
        return self._address(self._position(indices))

    def _address(self, position: Index, lane: int = 0) -> Value:
        if isinstance(position, Value):
            return moved(
                self.origin, self.dtype, position.shuffled([lane]) if position.lanes > 1 else position
            )
        slope, made = position.slope, self.origin.code.made
        mark, steps = len(made), position.lanes.first * slope
        del made[mark:]  # An address does not narrow the vector.
        first = moved(moved(self.origin, self.dtype, position.base), self.dtype, steps)
        if lane:
            return moved(first, self.dtype, slope * lane + position.offset)
        return moved(first, self.dtype, slope.like(position.offset)) if position.offset else first

    def load(self, indices: Sequence[Index], lanes: Lanes | None) -> Number:
        position, dtype = self._position(indices), self.dtype
        if not lanes or (isinstance(position, Value) and not position.lanes):
            return load_at(self._address(position), dtype)
        slope, count = position.slope.known if isinstance(position, Ramp) else None, lanes.count
        lanes.read.add(self.memory)
        lanes.are_all_plain &= slope == 1 and dtype.kind != "c"
        if slope == 1 and isinstance(position, Ramp):
            return self._along_row(position, lanes)
        if slope == -1:
            return _picked(load_at(self._address(position, count - 1), dtype, count), range(count)[::-1])
        if slope == 2 and dtype.kind != "c":
            return self._every_other(self._address(position), count)
        lanes.lane_by_lane += 1
        if count == 1:
            return load_at(self._address(position), dtype, 1)
        items = [
            load_at(self._address(position, lane), _BYTE if dtype == BOOL else dtype, 1)
            for lane in range(count)
        ]
        if dtype.kind == "c":
            return Complex(*map(_gathered, zip(*items, strict=True)))
        return _gathered([item for item in items if isinstance(item, Value)]).cast(dtype)

    def _along_row(self, position: Ramp, lanes: Lanes) -> Number:
        row, dtype = (self.origin.name, position.base.name), self.dtype
        lanes.offsets.setdefault(row, []).append(position.offset)

        def load(offset: int, count: int) -> Number:
            address = self._address(Ramp(lanes, position.slope, position.base, offset))
            if (key := (address.name, count)) not in lanes.loads:
                mask = lanes.active
                lanes.loads[key] = (
                    _load_masked(address, dtype, mask) if mask else load_at(address, dtype, count)
                )
            return lanes.loads[key]

        is_wide = dtype.kind != "c" and lanes.count * dtype.itemsize == CACHE_LINE
        if is_wide and (neighbours := lanes.neighbours.get(row)):
            return neighbours.at(position.offset, lanes.count, lambda *run: load(*run).real)
        return load(position.offset, lanes.count)

    def _every_other(self, address: Value, count: int) -> Value:
        """The two loads overlap by an element, so that neither reaches past the last one that is wanted."""
        stored = _in_memory(self.dtype)
        low = _load_run(address, stored, count)
        if count == 1:
            return low.cast(self.dtype)
        high = _load_run(moved(address, stored, Value(address.code, str(count - 1), INT)), stored, count)
        return low.shuffled([*range(0, count, 2), *range(count + 1, 2 * count, 2)], high).cast(self.dtype)

    def store(self, indices: Sequence[Index], number: Number, lanes: Lanes | None) -> None:
        position, number = self._position(indices), cast(number, self.dtype)
        if not lanes:
            return store_at(self._address(position), number)
        slope, count = position.slope.known if isinstance(position, Ramp) else None, lanes.count
        is_plain, mask = slope == 1 and isinstance(number, Value), lanes.condition
        lanes.written.add(self.memory)
        lanes.are_all_plain &= is_plain
        lanes.made.append(part_type(self.dtype).itemsize)
        lanes.lane_by_lane += slope != 1
        lanes.needs_order |= (isinstance(position, Value) and not position.lanes) or bool(
            mask and not is_plain
        )
        lanes.stores.append((self._address(position), number.real) if is_plain and not mask else None)
        if isinstance(position, Ramp) and not lanes.first_target:
            lanes.first_target = moved(self.origin, self.dtype, position.base + position.offset)
        if lanes.active:
            mask = mask & lanes.active if mask else lanes.active
        if lanes.holds_stores:
            pass
        elif count == 1:
            address = self._address(position)
            with address.code.body.when(mask.name) if mask else contextlib.nullcontext():
                store_at(address, number, 1)
        elif mask and isinstance(number, Value):
            _store_masked(self._address(position), number, mask, count)
        elif is_plain and self.is_streamed and count * self.dtype.itemsize == CACHE_LINE:
            _store_streaming(self._address(position), number.real, count)
        elif slope == 1:
            store_at(self._address(position), number, count)
        else:
            for lane in range(count):  # In order, since the last store to an element wins.
                store_at(self._address(position, lane), _picked(number, [lane]), 1)
