"""From the user's arrays to buffers that do not overlap.

An array that overlaps no other is its own buffer. Arrays that overlap become windows on one buffer,
so that everything downstream can tell overlap from indices alone.
"""

import bisect
import ctypes
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.state.ownership import mapped_twice
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.nodes import Access, Axis, Buffer, Index, Shape, identity
from stencil_nb.compile.ir.overlap import reach

read_pointer, DATA_OFFSET = ctypes.c_size_t.from_address, object.__basicsize__
"""NumPy's binary interface has an array's address first, after the head that every object has."""


def address_of(array: np.ndarray) -> int:
    """As `array.ctypes.data`, in a tenth of the time."""
    return read_pointer(id(array) + DATA_OFFSET).value


def is_cupy(value: object) -> bool:
    """Without importing CuPy."""
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


class Sharded:
    """A distributed array, as the compiler and the runtime see it."""

    is_in_use = False
    """This process has made some. Its ranks must then decide alike, so `auto` does not go by the clock."""

    def __sharding__(self) -> "Sharding":
        raise NotImplementedError


class Sharding(NamedTuple):
    """A distributed array is a view of a whole array, whose address is past all real memory."""

    whole: "Descriptor"
    view: "Descriptor"
    creation_number: int
    """The number of the call that made the whole array. It is the same on every rank."""
    local: Any
    """This rank's part of the whole array, for the MPI back end."""
    new_array: Callable[[Any, Buffer, int], Sharded]
    """Makes another array of the same kind, from a rank's part, a buffer and a creation number."""


@dataclass(frozen=True)
class Descriptor:
    """All that capture sees of an array. Addresses and strides count bytes."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    @staticmethod
    def of(array: Any) -> "Descriptor":
        if isinstance(array, Sharded):
            return array.__sharding__().whole
        return Descriptor(
            array.data.ptr if is_cupy(array) else array.ctypes.data, array.shape, array.strides, array.dtype
        )

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte, and the one past the last."""
        if 0 in self.shape:
            return self.address, self.address
        far = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(step for step in far if step < 0)
        return low, low + sum(map(abs, far)) + self.dtype.itemsize

    def moving_axes(self) -> list[int]:
        """The axes along which the address changes, largest stride first."""
        moving = [k for k, length in enumerate(self.shape) if length > 1 and self.strides[k]]
        return sorted(moving, key=lambda k: -abs(self.strides[k]))

    def overlaps_itself(self) -> bool:
        """Whether two indices may name one element, as after `broadcast_to` or `as_strided`."""
        covered = self.dtype.itemsize
        for axis in reversed(self.moving_axes()):
            if abs(self.strides[axis]) < covered:
                return True
            covered += (self.shape[axis] - 1) * abs(self.strides[axis])
        return 0 not in self.shape and len(self.moving_axes()) < sum(length > 1 for length in self.shape)

    def buffer(self, name: str) -> Buffer:
        return Buffer(name, self.dtype, self.shape, tuple(s // self.dtype.itemsize for s in self.strides))


def view_at(address: int, like: np.ndarray, owner: np.ndarray | None = None) -> np.ndarray:
    """A writeable array with the layout of `like` at another address. It keeps only `owner` alive."""
    interface = like.__array_interface__ | {"data": (address, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=owner)).view(like.dtype)


def groups(descriptors: Sequence[Descriptor]) -> list[list[int]]:
    """The positions of the descriptors, gathered where their byte ranges meet."""
    found: list[list[int]] = []
    empty: list[list[int]] = []
    end = 0
    for (low, high), position in sorted((d.bounds, position) for position, d in enumerate(descriptors)):
        if low == high:
            empty.append([position])
        elif found and low < end:
            found[-1].append(position)
            end = max(end, high)
        else:
            found.append([position])
            end = high
    return found + empty


class Grouping:
    """The groups of some arrays, to which others can be added while they overlap nothing."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._groups: dict[int, list[np.ndarray]] = {}
        self._taken: list[tuple[int, int]] = []
        """The bounds of each group, in order."""
        descriptors = list(map(Descriptor.of, arrays))
        for group in groups(descriptors):
            members = [arrays[k] for k in group]
            self._groups |= dict.fromkeys(map(id, members), members)
            lows, highs = zip(*(descriptors[k].bounds for k in group), strict=True)
            self._taken += [(lows[0], max(highs))] * (lows[0] < highs[0])

    def group_of(self, array: np.ndarray) -> list[np.ndarray] | None:
        """None if the array is new, and overlaps another."""
        if id(array) in self._groups:
            return self._groups[id(array)]
        low, high = bounds = Descriptor.of(array).bounds
        if low < high:
            position = bisect.bisect(self._taken, bounds)
            neighbours = self._taken[max(position - 1, 0) : position + 1]
            if any(low < end and start < high for start, end in neighbours):
                return None
            self._taken.insert(position, bounds)
        return [array]


def overlap_pattern(*arrays: np.ndarray) -> frozenset[tuple[int, ...]]:
    """For each array that overlaps another: its position, the first of its group, and the bytes between.

    With them come the pairs that may overlap in a file.
    """
    owners = set()
    for array in arrays:
        owner = array if type(array) is not np.ndarray or array.base is None else array.base
        if type(owner) is not np.ndarray or not owner.flags.owndata:
            return mapped_twice(arrays) | _overlaps([Descriptor.of(array) for array in arrays])
        owners.add(id(owner))
    if len(owners) == len(arrays):
        return frozenset()
    return _overlaps_at(*[(address_of(array), array.shape, array.strides, array.dtype) for array in arrays])


@functools.lru_cache(maxsize=256)
def _overlaps_at(*arrays: tuple[int, Shape, Shape, np.dtype]) -> frozenset[tuple[int, ...]]:
    """The parts of one array, such as the components of a field, are mostly where they were last time."""
    return _overlaps([Descriptor(*array) for array in arrays])


def _overlaps(descriptors: Sequence[Descriptor]) -> frozenset[tuple[int, ...]]:
    return frozenset(
        (member, min(group), descriptors[member].address - descriptors[min(group)].address)
        for group in groups(descriptors)
        if len(group) > 1
        for member in group
    )


def common_buffer(name: str, members: Sequence[Descriptor]) -> tuple[Buffer, int, list[Access]]:
    """One buffer for arrays that overlap: it, its address, and each array as a window on it."""
    first = members[0]
    if any(m.dtype != first.dtype or (m.address - first.address) % first.dtype.itemsize for m in members):
        raise Decline("arrays of different types share memory")
    for frame in _frames(members):
        windows = [_window(frame, member) for member in members]
        if None not in windows:
            buffer = frame.buffer(name)
            return buffer, frame.address, [Access(buffer, window) for window in windows if window is not None]
    raise AssertionError("the flat frame holds every array")


def window_on_whole(sharding: Sharding) -> tuple[Index, ...]:
    if (window := _window(sharding.whole, sharding.view)) is None:
        raise Decline("a distributed array has been reshaped")
    return window


def _frames(members: Sequence[Descriptor]) -> Iterator[Descriptor]:
    """Layouts that may hold all the members. More axes tell more about overlap, so the flat one is last."""
    dtype = members[0].dtype
    low, high = min(m.bounds[0] for m in members), max(m.bounds[1] for m in members)
    yield from (m for m in members if m.bounds == (low, high) and not m.overlaps_itself())
    outer = {tuple(abs(m.strides[axis]) for axis in m.moving_axes()) for m in members}
    for strides in [*sorted(outer, key=lambda s: (-len(s), s)), ()]:
        strides = tuple(dict.fromkeys((*strides, dtype.itemsize)))
        spans = (high - low + strides[0] - 1, *strides[:-1])
        yield Descriptor(
            low, tuple(span // s for span, s in zip(spans, strides, strict=True)), strides, dtype
        )


def _window(frame: Descriptor, member: Descriptor) -> tuple[Index, ...] | None:
    """The member's elements as indices of the frame, or None if they do not fit it."""
    if (frame.address, frame.shape, frame.strides) == (member.address, member.shape, member.strides):
        return identity(len(frame.shape))
    axes = frame.moving_axes()
    if any(frame.strides[axis] < 0 for axis in axes):
        return None
    indices = [Index() for _ in frame.shape]
    parts = [(Index(1), member.address - frame.address)]
    parts += [(Index.of(Axis(axis)), member.strides[axis]) for axis in member.moving_axes()]
    for unit, distance in parts:
        rest = abs(distance)
        for axis in axes:
            count, rest = divmod(rest, frame.strides[axis])
            indices[axis] += unit * (count if distance > 0 else -count)
        if rest:
            return None
    for index, length in zip(indices, frame.shape, strict=True):
        touched = reach(index, member.shape)
        if touched is None or touched[0] < 0 or touched[-1] >= length:
            return None
    return tuple(indices)


def view_strides(access: Access, ndim: int) -> Shape:
    strides = [0] * ndim
    for index, stride in zip(access.indices, access.buffer.strides, strict=True):
        strides = [so_far + index.slope(axis) * stride for axis, so_far in enumerate(strides)]
    return tuple(strides)


def elementwise_order(shape: Shape, operand_strides: Sequence[Shape]) -> list[int]:
    """The order in which NumPy lays out a result of these operands. Its own iterator is asked."""
    moving = [
        [abs(s) for s, length in zip(strides, shape, strict=True) if s and length > 1]
        for strides in operand_strides
    ]
    if 0 in shape or all(steps == sorted(steps, reverse=True) for steps in moving):
        return list(range(len(shape)))
    # The iterator is never advanced, so these views are never read.
    samples = [
        np.lib.stride_tricks.as_strided(np.zeros(1, np.int8), [min(n, 2) for n in shape], s)
        for s in operand_strides
    ]
    result = np.nditer([*samples, None]).operands[-1]
    return sorted(range(len(shape)), key=lambda axis: -result.strides[axis])


def like_order(access: Access, shape: Shape) -> list[int]:
    """NumPy's order "K", as `empty_like` keeps it."""
    strides = view_strides(access, len(shape))
    moving = [abs(stride) for stride, length in zip(strides, shape, strict=True) if length > 1]
    axes = list(range(len(shape)))
    return (
        axes if moving == sorted(moving, reverse=True) else sorted(axes, key=lambda axis: -abs(strides[axis]))
    )
