"""The user's variables and objects as they were before the region, read through the guards.

A `Location` is a variable, an attribute or an item. Reading one *admits* its value: the value's signature
becomes a guard, and an array becomes a view of an input buffer. The writes that a region makes are in the
`Builder`, and reach the user's objects only after a launch.
"""

from __future__ import annotations

import builtins
import contextlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import aliasing, ownership
from stencil_nb.compile.capture.state.guards import Guards, HostValue, allows_for_lag
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Method,
    Value,
    supported,
)
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.compile.ir.nodes import Access, Buffer, Shape, Var, identity
from stencil_nb.system.pacing import give_way

MAX_NDIM = 12
MAX_OPERATIONS = 20_000
"""In capturing one region, counting helpers, unrolled loops and repeated attempts."""
MISSING = object()
StandIn = Callable[[object, str], Any]
"""For another library's value and its name: an array, a number or a `CompiledScalar` to see instead, or else
None.
"""
_BY_IDENTITY = (types.ModuleType, np.ufunc, type(np.roll), np.dtype, types.NoneType, types.EllipsisType, str)


class OverBudget(Exception):
    """Unlike a decline, this ends the whole capture: trying another way would only cost more."""


class Restart(Exception):
    """Capture has learnt something that it needed earlier. The fact is in `Facts`, for the next attempt."""


def as_decline(error: Decline | OverBudget | RecursionError, span: Span) -> Decline:
    """Why a capture failed, with a span, and with no frames that would keep the user's objects alive."""
    if not isinstance(error, Decline):
        return Decline(str(error) if isinstance(error, OverBudget) else "it is nested too deeply", span)
    error.__context__, error.span = None, error.span or span
    return error.with_traceback(None)


@dataclass(frozen=True)
class Location:
    """Somewhere that a value can be stored: a variable, an attribute or an item."""

    owner: Hashable
    key: Hashable
    holder: HostValue | None = field(default=None, compare=False)
    """The dict, list or cell. A location without one exists only inside the capture."""


@dataclass
class Facts:
    """What earlier attempts at one capture have learnt."""

    arrays: dict[int, np.ndarray] = field(default_factory=dict)
    wanted: set[tuple[Location, Hashable]] = field(default_factory=set)
    """Locations that are read after a branch or iteration that may have written them, each with that join."""
    tag_ranges: dict[tuple[Location, Hashable], tuple[int, int]] = field(default_factory=dict)
    """For a location that a loop carries with more than one type of number: the range of their tags."""
    shrinking: set[tuple[Location, Hashable]] = field(default_factory=set)
    """The locations that a loop carries with fewer and fewer rows. See `objects/shrinking.py`."""
    shrinking_apart: set[Hashable] = field(default_factory=set)
    """The loops in which arrays that are equally long at first do not stay so."""
    loops: dict[Hashable, tuple[dict[Location, None], set[Location]]] = field(default_factory=dict)
    """For each loop: the locations that it changes, and those that it reads before it writes them."""
    left_to_numpy: set[tuple[Span, Shape]] = field(default_factory=set)
    """The sites at which NumPy has to make a large array. See `objects/oversized.py`."""
    tails: dict[int, int] = field(default_factory=dict)
    """For each list or dict that the loop adds to, by its identity: how many of its last items are read."""
    refused_effects: dict[int, str] = field(default_factory=dict)
    """Why an effect cannot wait, by the identity of its node."""
    changed_tables: set[int] = field(default_factory=set)
    """The small arrays of integers that the region writes, by `id`. See `tables.py`."""
    folds_temporaries: bool = True
    """False once the region has written one that it has made itself."""
    unrolls: dict[Hashable, bool] = field(default_factory=dict)
    """For each short loop that is better unrolled: whether it can be. See `syntax/unrolling.py`."""
    operations: int = 0
    depends_on_target: bool = False

    def spend(self) -> None:
        give_way()
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise OverBudget(f"with its helpers and short loops, it has over {MAX_OPERATIONS:,} operations")


def fetch(holder: Any, key: Any) -> Any:
    if type(holder) is types.CellType:
        try:
            return holder.cell_contents
        except ValueError:
            return MISSING
    return holder[key] if type(holder) is list else holder.get(key, MISSING)


def store(holder: Any, key: Any, value: object) -> None:
    if type(holder) is types.CellType:
        holder.cell_contents = value
        if value is MISSING:
            del holder.cell_contents
    elif value is MISSING:
        holder.pop(key, None)
    else:
        holder[key] = value


@allows_for_lag
def signature(value: Any) -> object:
    """What capture may rely on about a value. It keeps none of the user's objects alive."""
    kind = type(value)
    if kind is np.ndarray:
        flags = value.flags
        return value.dtype, value.shape, value.strides, flags.writeable, flags.aligned
    if aliasing.is_cupy(value):
        return kind, value.dtype, value.shape, value.strides, value.data.ptr % value.dtype.alignment
    if kind in SCALARS:
        return kind
    if issubclass(kind, aliasing.Sharded):
        whole, view, _, local, _ = value.__sharding__()
        return (
            replace(whole, address=0),
            replace(view, address=view.address - whole.address),
            local.distribution,
        )
    if kind is types.FunctionType:
        code = value.__code__
        return code, code.co_filename, value.__module__
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        return value if isinstance(owner, types.ModuleType | None) else (type(owner), value.__name__)
    if (
        value is MISSING
        or issubclass(kind, _BY_IDENTITY)
        or (kind.__module__.startswith("cupy") and callable(value))
    ):
        return kind, value
    return weakref.ref(kind), weakref.ref(value) if issubclass(kind, type) else None


def is_generator(value: object) -> bool:
    """Of random numbers. NumPy imports `np.random` only when it is first used."""
    kind = type(value)
    return kind.__module__.startswith("numpy.random") and kind in (np.random.Generator, np.random.RandomState)


@allows_for_lag
def _identity_pattern(*objects: object) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(thing), position) for position, thing in enumerate(objects)]


class Environment:
    def __init__(
        self, guards: Guards, facts: Facts, varying: frozenset[str], stand_in: StandIn | None = None
    ) -> None:
        self.guards = guards
        self.facts = facts
        guards.lagging = facts.tails
        self.labels: dict[int, str] = {}
        """For some entries of the guards: what to call the value in generated code."""
        self.integers: dict[str, int] = {}
        self.inputs: dict[Buffer, tuple[HostValue, int]] = {}
        """For each buffer: an array, and the bytes from that array's address to the buffer's."""
        self.members: dict[Buffer, list[int]] = {}
        """For each buffer: the entries of the arrays on it."""
        self.shared: set[Buffer] = set()
        """Buffers that more than one array looks at."""
        self.sharded: dict[Buffer, Any] = {}
        """The axis along which each distributed array is split."""
        self._wholes: dict[int, Buffer] = {}
        self.self_overlapping: set[Buffer] = set()
        self.on_device: bool | None = None
        """Whether the arrays are CuPy's. None until one is met."""
        self.unknowns: dict[Var, None] = {}
        """The variables that stand in for numbers."""
        self._varying, self._stand_in = varying, stand_in
        self._objects: dict[HostValue, None] = {}
        self._read: dict[tuple[int, Hashable], Value | None] = {}
        self._seeds: dict[Location, Callable[[], Value]] = {}
        self._arrays: dict[int, Array] = {}
        self._array_entries: list[HostValue] = []
        self._windows: dict[int, tuple[Access, int]] = {}
        self._planned = aliasing.Grouping(list(facts.arrays.values()))
        self.guessed: set[Hashable] = set()
        """What this attempt has learnt too late, and has gone on past: `wanted` joins, and overlaps."""

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An attempt that has guessed serves only to learn more facts, so that one restart does for many."""
        try:
            yield
        except Exception:
            if not self.guessed:
                raise
        finally:
            self._seeds.clear()  # A reference cycle through them would hold on to the arrays.
        if self.guessed:
            raise Restart

    @cached_property
    def builtins(self) -> HostValue:
        return self.guards.constant(vars(builtins), literal=False)

    def location(self, holder: HostValue, key: Hashable) -> Location:
        self._objects[holder] = None
        return Location(id(holder.value), key, holder)

    def seeded(self, about: HostValue, key: str, at_first: Callable[[], Value]) -> Location:
        """A location that only the capture has, and that holds a value from the start."""
        self._objects[about] = None
        location = Location(("about", id(about.value)), key)
        self._seeds.setdefault(location, cache(at_first))
        return location

    def read(self, location: Location) -> Value | None:
        """What the location held before the region, or None if nothing."""
        if location.holder is None:
            return self._seeds[location]() if location in self._seeds else None
        key = location.holder.entry, location.key
        if key not in self._read:
            known = self.guards.apply(fetch, location.holder, self.guards.constant(location.key))
            value = self.admit(known, location.key if isinstance(location.key, str) else "item")
            self._read[key] = None if known.value is MISSING else value
        return self._read[key]

    def admit(self, known: HostValue, label: str) -> Value:
        """Assume the signature of a value from outside, and give it its symbolic form."""
        if self._stand_in and (other := self._stand_in(known.value, label)) is not None:
            if isinstance(other, CompiledScalar):
                self.unknowns[other.variable] = None
                return other
            known = self.guards.constant(other, literal=False)
        self.guards.assume(signature, known)
        self.labels.setdefault(known.entry, label)
        value, kind = known.value, type(known.value)
        if kind is np.ndarray or aliasing.is_cupy(value) or issubclass(kind, aliasing.Sharded):
            self.use_library(aliasing.is_cupy(value))
            return self._array(known, label)
        if kind is slice:
            return Items(
                slice, tuple(self.attribute(known, name, label) for name in ("start", "stop", "step"))
            )
        if kind is types.MethodType and type(value.__func__) is types.FunctionType:
            function = self.attribute(known, "__func__", label)
            assert isinstance(function, HostValue)
            return Method(self.attribute(known, "__self__", label), function)
        if kind is types.BuiltinFunctionType and type(value.__self__) in (np.ndarray, np.ufunc):
            return Method(self.attribute(known, "__self__", label), value.__name__)
        if kind in (types.MethodType, types.BuiltinFunctionType) and is_generator(value.__self__):
            name = self.guards.assume(getattr, known, self.guards.constant("__name__"))
            return Method(self.attribute(known, "__self__", "random"), name)
        if kind is list or kind is dict:  # It may be one that the loop adds to under another name.
            self._objects[known] = None
        if kind is int or issubclass(kind, np.integer):
            return self.integer(known, label)
        return known

    def integer(self, known: HostValue, label: str) -> HostValue:
        """One that has changed between earlier captures is expected to vary."""
        self.labels.setdefault(known.entry, label)
        self.integers[label] = known.value
        return replace(known, varying=label in self._varying)

    def use_library(self, is_cupy: bool) -> None:
        if self.on_device is (not is_cupy):
            raise Decline("it mixes NumPy's arrays with CuPy's")
        self.on_device = is_cupy

    def attribute(self, known: HostValue, name: str, label: str) -> Value:
        """An attribute that cannot change and whose getter has no effects."""
        return self.admit(self.guards.apply(getattr, known, self.guards.constant(name)), label)

    def item(self, sequence: HostValue, position: int) -> Value:
        """An item of a tuple."""
        label = f"{self.labels.get(sequence.entry, 'item')}_{position}"
        item = self.guards.apply(tuple.__getitem__, sequence, self.guards.constant(position))
        return item if item.literal else self.admit(item, label)

    def arrays_on(self, buffer: Buffer) -> list[tuple[HostValue, Array]]:
        """The user's arrays that look at a buffer."""
        entries = self.members.get(buffer, ())
        return [(HostValue(self.guards, e), self._arrays[id(self.guards.values[e])]) for e in entries]

    def _array(self, known: HostValue, label: str) -> Array:
        array = known.value
        supported(array.dtype)
        is_aligned = aliasing.Descriptor.of(array).address % array.dtype.alignment == 0 or not array.size
        if not is_aligned or any(stride % array.itemsize for stride in array.strides):
            raise Decline(f"{label} is not aligned in memory")
        if array.ndim > MAX_NDIM:
            raise Decline(f"{label} has more than {MAX_NDIM} axes")
        self._objects[known] = None
        if id(array) not in self._arrays:
            self._array_entries.append(known)  # First, since a decline rests on the overlaps too.
            self._refuse_second_mapping(array, label)
            if isinstance(array, aliasing.Sharded):
                sharding = array.__sharding__()
                buffer = self._wholes.setdefault(sharding.whole.address, sharding.whole.buffer(label))
                self.sharded[buffer] = sharding.local.distribution
                self._windows[id(array)] = Access(buffer, aliasing.window_on_whole(sharding)), 0
            elif id(array) not in self._windows:
                self._lay_out(array, label)
            access, distance = self._windows[id(array)]
            self.inputs.setdefault(access.buffer, (known, distance))
            self._arrays[id(array)] = Array(
                access, array.shape, bool(self.on_device) or array.flags.writeable, known
            )
            self.members.setdefault(access.buffer, []).append(known.entry)
        return self._arrays[id(array)]

    def _refuse_second_mapping(self, array: object, label: str) -> None:
        if not isinstance(array, np.ndarray) or ownership.is_private(array):
            return
        for earlier in self._array_entries:
            if ownership.mapped_twice([earlier.value, array]):
                names = f"{self.labels[earlier.entry]} and {label}"
                raise Decline(f"{names} may be two mappings of the same memory: take both from one mapping")

    def _lay_out(self, array: np.ndarray, label: str) -> None:
        self.facts.arrays[id(array)] = array
        arrays = self._planned.group_of(array)
        if arrays is None:
            self.guessed.add(id(array))
            arrays = [array]
        members = [aliasing.Descriptor.of(member) for member in arrays]
        windows: Sequence[Access]
        if len(members) == 1:
            buffer, address = members[0].buffer(label), members[0].address
            windows = [Access(buffer, identity(array.ndim))]
        else:
            buffer, address, windows = aliasing.common_buffer(label, members)
            self.shared.add(buffer)
        if any(member.overlaps_itself() for member in members):
            self.self_overlapping.add(buffer)
        for each, member, window in zip(arrays, members, windows, strict=True):
            self._windows[id(each)] = window, address - member.address

    def seal(self) -> None:
        """Assume which of the objects met so far are one and the same, and which arrays overlap."""
        if len(self._objects) > 1:
            self.guards.assume(_identity_pattern, *self._objects)
        if len(self._array_entries) > 1:
            self.guards.assume(aliasing.overlap_pattern, *self._array_entries)
