"""Whether an array's memory is this process's own, or may be a file's or another process's too.

One byte of a file can have several addresses, so addresses alone cannot tell whether such arrays overlap.
Linux lists what lies behind every address. Elsewhere only `np.memmap` says which file it maps.
"""

import functools
import itertools
import os
import weakref
from collections.abc import Hashable, Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

_PRIVATE_OWNERS = (bytes, bytearray)
_MAPS = "/proc/self/maps"


class MappedFile(NamedTuple):
    """The file or block of shared memory behind an array."""

    identity: Hashable
    """Its device and inode. None if those cannot be told, and it may then be any file."""
    start: int
    """The address that its first byte would have. Views of one mapping agree on this."""
    path: str = ""
    """Given where the file holds just what the memory does, which is not so after copy on write."""


_mapped_files: dict[int, tuple[weakref.ref[np.ndarray], MappedFile | None]] = {}
"""By the `id` of the first array that was made on some memory."""


def _bases(array: np.ndarray) -> Iterator[object]:
    """The array, what it is a view of, and so on."""
    owner: object = array
    while owner is not None:
        yield owner
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif isinstance(owner, np.ndarray) or hasattr(owner, "__array_interface__"):
            owner = getattr(owner, "base", None)  # `as_strided` puts an object of its own in the chain.
        else:
            return


def memory_owner(array: np.ndarray) -> object:
    """The object at the end of the chain of views: an array that owns its data, an `mmap`, and so on."""
    *_, owner = _bases(array)
    return owner


def is_private(array: np.ndarray) -> bool:
    """False for a mapped file, for shared memory, and for any memory whose origin cannot be told."""
    return mapped_file(array) is None


def mapped_file(array: np.ndarray) -> MappedFile | None:
    """None for private memory."""
    if array.flags.owndata or (type(array.base) is np.ndarray and array.base.flags.owndata):
        return None
    *views, owner = _bases(array)
    if type(owner) in _PRIVATE_OWNERS or (isinstance(owner, np.ndarray) and owner.flags.owndata):
        return None
    first = next(each for each in (owner, *reversed(views)) if isinstance(each, np.ndarray))
    if (key := id(first)) not in _mapped_files:
        forget = functools.partial(_mapped_files.pop, key)
        _mapped_files[key] = weakref.ref(first, forget), _look_up(first, owner)
    return _mapped_files[key][1]


def _look_up(array: np.ndarray, owner: object) -> MappedFile | None:
    if not array.size:
        return None
    low, high = byte_bounds(array)
    unknown = MappedFile(None, id(owner))
    try:
        found = set(_listed_between(low, high))
    except OSError:
        return (isinstance(owner, mmap) and _named_by(array)) or unknown
    return found.pop() if len(found) == 1 else unknown


def _listed_between(low: int, high: int) -> Iterator[MappedFile | None]:
    with open(_MAPS, "rb") as lines:
        for line in lines:
            begin, end = (int(address, 16) for address in line[: line.index(b" ")].split(b"-"))
            if begin >= high:
                return
            if end > low:
                _, permissions, offset, device, inode, *name = line.rstrip(b"\n").split(None, 5)
                is_shared = permissions.endswith(b"s")
                identity = os.makedev(*(int(part, 16) for part in device.split(b":"))), int(inode)
                path = os.fsdecode(name[0]) if name and is_shared else ""
                is_anonymous = not is_shared and not int(inode)
                yield None if is_anonymous else MappedFile(identity, begin - int(offset, 16), path)


def _named_by(array: np.ndarray) -> MappedFile | None:
    if not isinstance(array, np.memmap) or array.filename is None:
        return None
    try:
        status = os.stat(array.filename)
    except OSError:
        return None
    path = "" if array.mode == "c" else os.fspath(array.filename)
    return MappedFile((status.st_dev, status.st_ino), array.ctypes.data - array.offset, path)


def mapped_twice(arrays: Sequence[object]) -> frozenset[tuple[int, int]]:
    """The pairs of positions where writing to one array may change the other, at another address."""
    mapped = [
        (position, array, file)
        for position, array in enumerate(arrays)
        if isinstance(array, np.ndarray) and (file := mapped_file(array)) and array.size
    ]
    return frozenset(
        (position, later)
        for (position, one, its), (later, other, theirs) in itertools.combinations(mapped, 2)
        if (one.flags.writeable or other.flags.writeable) and _may_be_one(one, its, other, theirs)
    )


def _may_be_one(one: np.ndarray, its: MappedFile, other: np.ndarray, theirs: MappedFile) -> bool:
    if its.start == theirs.start:
        return False
    if its.identity is None or theirs.identity is None:
        return True
    low, high = (address - its.start for address in byte_bounds(one))
    other_low, other_high = (address - theirs.start for address in byte_bounds(other))
    return its.identity == theirs.identity and low < other_high and other_low < high
