"""Copies of the user's arrays on a device, and which of them are newer than the host's memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stencil_nb.compile import boxes
from stencil_nb.compile.bits import bits_differ
from stencil_nb.compile.capture.state.aliasing import view_at
from stencil_nb.compile.capture.state.values import MAX_TABLE
from stencil_nb.compile.errors import RankError
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Buffer, Shape, memory_order

BLANK = 0x5A
"""Unlike zero, it is seldom a result. Unlike NaN, it is no sign of an error."""


class Placement(NamedTuple):
    """Where a buffer lies in the user's memory."""

    members: Sequence[np.ndarray]
    """The arrays that look at it. Where there are several, the buffer may reach past all of them."""
    distance: int
    """The bytes from the first member's address to the buffer's."""


class Device(Protocol):
    """Memory apart from the host's. Its arrays are dense, in C order."""

    @property
    def name(self) -> str: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def download(self, data: Any, array: np.ndarray) -> None: ...

    def inspect(self, data: Any, shape: Shape, dtype: np.dtype, function: Callable[[Any], Any]) -> Any:
        """`function` of the data, which it gets as an array of the device's own library."""

    def copy_bandwidth(self) -> float | None:
        """GB/s read plus written by a large copy, or None where the device is only emulated."""


class BoxDevice(Device, Protocol):
    """It can also move a box of an array, which has the shape of the data."""

    def blank(self, size: int) -> Any:
        """Data of which every byte is `BLANK`."""

    def upload_box(self, data: Any, array: np.ndarray, box: Box) -> None: ...

    def download_box(self, data: Any, array: np.ndarray, box: Box) -> None: ...

    def give_memory_back(self) -> None:
        """Let other libraries and processes have what is not in use."""


class LostDevice(Exception):
    """A download from guarded mirrors has failed."""


def device_shape(buffer: Buffer) -> Shape:
    return tuple(buffer.shape[axis] for axis in memory_order(buffer))


def new_array(buffer: Buffer) -> np.ndarray:
    """With a buffer's layout. Only one with gaps does not own its memory."""
    strides = [stride * buffer.dtype.itemsize * (buffer.size > 0) for stride in buffer.strides]
    extent = 1 + sum(
        (length - 1) * stride for length, stride in zip(buffer.shape, buffer.strides, strict=True)
    )
    memory = np.zeros(extent, buffer.dtype) if extent > buffer.size > 0 else None
    return np.ndarray(buffer.shape, buffer.dtype, memory, 0, strides)


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


class Mirror:
    """One buffer of the user's memory, and its copy."""

    def __init__(self, buffer: Buffer, placement: Placement, device: Device | None = None) -> None:
        self._buffer = buffer
        self._address = placement.members[0].ctypes.data + placement.distance
        self._strides = tuple(stride * buffer.dtype.itemsize for stride in buffer.strides)
        members = [view_at(member.ctypes.data, member) for member in placement.members]
        self._members = [member for member in members if self.is_all(member)][:1] or members
        self.key: Hashable = buffer.layout, *((m.ctypes.data, m.shape, m.strides) for m in self._members)
        lows, highs = zip(*map(byte_bounds, self._members), strict=True)
        self.bounds = min(lows), max(highs)
        is_small = self.bounds[1] - self.bounds[0] <= MAX_TABLE * buffer.dtype.itemsize
        self.may_hold_a_table = is_small and buffer.dtype.kind in "iub"
        self.device, self.data = device, cast(Any, None)
        self.dirty = False
        """The device's copy is newer than the host's."""
        self._whole = boxes.whole(device_shape(buffer))
        self.held: Box | None = self._whole
        """What the device has of it. The rest of its data is blank."""
        self.changed: Box | None = None
        """Where it is known: the part of `held` outside which a dirty copy is still as the host's."""
        self.is_result = False
        self.owners: list[object] = []
        self._shared_state: list[np.ndarray] | None = None
        """Where others may write too: each member as the device got it, to tell what it has changed."""

    def is_all(self, member: np.ndarray) -> bool:
        same_strides = all(
            ours == theirs or length == 1
            for ours, theirs, length in zip(self._strides, member.strides, member.shape, strict=False)
        )
        return (
            (member.ctypes.data, member.shape) == (self._address, self._buffer.shape)
            and same_strides
            and member.dtype == self._buffer.dtype
        )

    @property
    def is_one_array(self) -> bool:
        return self.is_all(self._members[0])

    @property
    def is_complete(self) -> bool:
        return self.held == self._whole

    def _or_whole(self, box: Box | None) -> Box | None:
        """Most of an array moves no faster than all of it."""
        return self._whole if 2 * boxes.size(box) > boxes.size(self._whole) else box

    def hold(self, box: Box | None) -> None:
        """Upload what the device lacks of this box."""
        if (needed := boxes.hull([self.held, box])) == self.held or (
            needed := self._or_whole(needed)
        ) is None:
            return
        array, _ = self._staged(False)
        for part in boxes.outside(needed, self.held):
            cast(BoxDevice, self.device).upload_box(self.data, array, part)
        self.held = needed

    def note_written(self, box: Box | None) -> None:
        if box is not None and boxes.size(box):
            self.held = boxes.hull([self.held, box])
            self.changed = box if not self.dirty else self.changed and boxes.hull([self.changed, box])
            self.dirty = True

    def note_perhaps_written(self, box: Box) -> None:
        """For a box that was blank. The elements that still are get the host's values."""
        device, (array, _) = cast(BoxDevice, self.device), self._staged(False)
        box = boxes.common(box, self._whole)
        merged, blank = np.empty(array.shape, array.dtype), np.full(array.itemsize, BLANK, np.uint8)
        device.download_box(self.data, merged, box)
        part = merged[boxes.key(box)]
        np.copyto(part, array[boxes.key(box)], where=~bits_differ(part, blank.view(array.dtype)))
        device.upload_box(self.data, merged, box)
        self.note_written(box)

    def _staged(self, apart: bool) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """An array to transfer and, unless it is the user's own, each member with its place in that array."""
        buffer, order = self._buffer, memory_order(self._buffer)
        if self.is_all(self._members[0]) or not buffer.size:
            whole = self._members[0].reshape(buffer.shape).transpose(order)
            own = np.empty(whole.shape, whole.dtype) if apart else whole
            return own, [(whole, own)] * apart
        last = sum((length - 1) * stride for length, stride in zip(buffer.shape, self._strides, strict=True))
        memory = np.zeros(last + buffer.dtype.itemsize, np.uint8)
        shift = memory.ctypes.data - self._address
        places = [(member, view_at(member.ctypes.data + shift, member)) for member in self._members]
        return np.ndarray(buffer.shape, buffer.dtype, memory, 0, self._strides).transpose(order), places

    def contents(self, is_contended: bool = False) -> np.ndarray:
        """What the host holds, shaped as on a device."""
        staged, places = self._staged(is_contended)
        for member, place in places:
            place[...] = member
        self._shared_state = [place.copy() for _, place in places] if is_contended else None
        # Any byte but zero is true to NumPy, and only 1 is on a device.
        return np.asarray(staged.view(np.uint8) != 0) if staged.dtype == np.bool else staged

    def inspect(self, function: Callable[[Any], Any]) -> Any:
        assert self.device is not None
        buffer, axes = self._buffer, tuple(np.argsort(memory_order(self._buffer)).tolist())
        return self.device.inspect(
            self.data, device_shape(buffer), buffer.dtype, lambda data: function(data.transpose(axes))
        )

    @property
    def _box_to_download(self) -> Box:
        changed = self._whole if self.changed is None else self.changed
        return (self._or_whole(changed) if self.is_complete else changed) or ()

    def at_stake(self) -> list[np.ndarray]:
        """The host's memory that the next download overwrites."""
        if self.is_one_array:
            return [self._staged(False)[0][boxes.key(self._box_to_download)]]
        return self._members

    def download(self) -> None:
        before = self._shared_state
        staged, places = self._staged(before is not None)
        assert self.device is not None
        if places or self.changed is None:
            self.device.download(self.data, staged)
        else:
            cast(BoxDevice, self.device).download_box(self.data, staged, self._box_to_download)
        for number, (member, place) in enumerate(places):
            np.copyto(member, place, where=True if before is None else bits_differ(place, before[number]))
        self._shared_state = before and [place for _, place in places]
        self.dirty, self.changed = False, None


class Mirrors:
    """The mirrors of one run. No two overlap, and each lasts no longer than the memory that it copies."""

    def __init__(self, transferring: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self.transferring = transferring
        self._known: dict[Hashable, Mirror] = {}
        self.is_contended = False
        """Another thread or process may write to the arrays that are uploaded next."""
        self.is_watched = False
        """Frames of the arrays are drawn during the run, for which the device needs them whole."""
        self._overwritten: dict[Hashable, tuple[np.ndarray, np.ndarray]] | None = None
        """While guarded: the views that downloads have written, each with what it held before."""

    def __bool__(self) -> bool:
        return bool(self._known)

    def of(self, device: Device, buffer: Buffer, placement: Placement) -> Mirror:
        """The mirror of an input, with its data on the device."""
        mirror = Mirror(buffer, placement, device)
        if known := self._known_or_cleared(mirror):
            return known
        with self.transferring():
            mirror.data = device.upload(mirror.contents(self.is_contended))
        self._add(mirror, placement)
        return mirror

    def in_part(self, device: BoxDevice, buffer: Buffer, placement: Placement) -> Mirror:
        """As `of`, but a new mirror may hold nothing as yet."""
        mirror = Mirror(buffer, placement, device)
        if known := self._known_or_cleared(mirror):
            return known
        is_plain = mirror.is_one_array and buffer.shape and buffer.size and buffer.dtype.itemsize >= 4
        if self.is_contended or self.is_watched or not is_plain:
            return self.of(device, buffer, placement)
        with self.transferring():
            mirror.data, mirror.held = device.blank(buffer.nbytes), None
        self._add(mirror, placement)
        return mirror

    def _known_or_cleared(self, mirror: Mirror) -> Mirror | None:
        """The like of a new mirror. If there is none, those that are in its way go."""
        if (known := self._known.get(mirror.key)) and known.device is mirror.device:
            return known
        for other in self._meeting(mirror.bounds):
            self._download(other)
            self.forget(other)
        return None

    def for_result(self, device: Device, buffer: Buffer) -> tuple[np.ndarray, Mirror]:
        """A new array, and the mirror through which it gets its contents."""
        placement = Placement([new_array(buffer)], 0)
        mirror = Mirror(buffer, placement, device)
        mirror.is_result = True
        self._add(mirror, placement)
        return placement.members[0], mirror

    def _add(self, mirror: Mirror, placement: Placement) -> None:
        known, key = self._known, mirror.key
        known[key] = mirror
        for owner in map(_owner, placement.members):
            # Memory that no array owns, such as a file's, can outlive every array on it.
            is_ours = owner.flags.owndata
            mirror.owners.append(weakref.ref(owner, lambda _: known.pop(key, None)) if is_ours else owner)

    def _meeting(self, bounds: tuple[int, int]) -> list[Mirror]:
        return [m for m in list(self._known.values()) if m.bounds[0] < bounds[1] and bounds[0] < m.bounds[1]]

    def meeting(self, array: np.ndarray) -> list[Mirror]:
        return self._meeting(byte_bounds(array))

    def _download(self, mirror: Mirror) -> None:
        alive = [owner() if isinstance(owner, weakref.ref) else owner for owner in mirror.owners]
        if mirror.dirty and all(owner is not None for owner in alive):
            with self.transferring():
                mirror.download() if self._overwritten is None else self._download_guarded(mirror)

    def _download_guarded(self, mirror: Mirror) -> None:
        assert self._overwritten is not None
        try:
            for view in () if mirror.is_result else mirror.at_stake():
                if (key := (view.ctypes.data, view.shape, view.strides)) not in self._overwritten:
                    self._overwritten[key] = view, view.copy("K")
            mirror.download()
        except Exception as error:
            raise LostDevice from error

    def guard(self) -> None:
        """From now on, `discard` can undo the downloads. The caller keeps the inputs alive."""
        self._overwritten = {}

    def unguard(self) -> None:
        self._overwritten = None

    def discard(self) -> None:
        """Give up all that the device has, and leave the user's arrays as they were."""
        for view, before in reversed((self._overwritten or {}).values()):
            view[...] = before
        self.unguard()
        for mirror in list(self._known.values()):
            self.forget(mirror)

    def forget(self, mirror: Mirror) -> None:
        if self._known.get(mirror.key) is mirror:
            del self._known[mirror.key]
        mirror.owners.clear()
        mirror.data, mirror.dirty = None, False

    def download(self, *arrays: np.ndarray) -> None:
        """Let the host read these arrays."""
        for array in arrays:
            for mirror in self.meeting(array):
                self._download(mirror)

    def download_tables(self) -> None:
        """Let the guards read the small arrays of integers. See `capture/state/tables.py`."""
        for mirror in list(self._known.values()):
            if mirror.dirty and mirror.may_hold_a_table:
                self._download(mirror)

    def download_all(self) -> None:
        for mirror in list(self._known.values()):
            self._download(mirror)

    def inspect(self, value: Any, function: Callable[[Any], Any]) -> Any:
        """`function` of a variable. Of a whole array that is on a device, it is computed there."""
        if isinstance(value, np.ndarray):
            match self.meeting(value):
                case [mirror] if mirror.dirty and type(value) is np.ndarray and mirror.is_all(value):
                    try:
                        if mirror.is_complete:
                            return mirror.inspect(function)
                    except RankError:  # Nothing is left to download, and no later call need find that out.
                        raise
                    except Exception:  # The device's library may lack memory or a function.
                        pass
            self.download(value)
        return function(value)

    def release(self) -> None:
        """Let the host read and write every array."""
        for mirror in list(self._known.values()):
            self._download(mirror)
            self.forget(mirror)
