"""Find the parts of an array that hold data, so that an unused array or a sparse file costs only what it
holds.

Memory that was never touched reads as zeros, and so does a hole in a file. Linux can list both. Where the
system does not tell, every part counts.
"""

import errno
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stencil_nb.compile.capture.state.ownership import MappedFile, mapped_file, memory_owner

Part = tuple[Any, ...]
"""A slice for each axis, and an ellipsis, with which an array of no axes gives a view too."""

_PART_BYTES = 1 << 20
_RESIDENT_OR_SWAPPED = np.uint64(3 << 62)
_PAGES_AT_ONCE = 1 << 18


def parts_in_use(*arrays: np.ndarray) -> Iterator[Part]:
    """Indices of small parts, outside of which these arrays of one shape are all zero."""
    first, tests = arrays[0], [(array, _use_test(array)) for array in arrays]
    pending: list[Part] = [(*(slice(0, length) for length in first.shape), ...)]
    while pending:
        part = pending.pop()
        if not any(is_used is None or is_used(array[part]) for array, is_used in tests):
            continue
        if _span(view := first[part]) <= _PART_BYTES or view.size <= 1:
            yield part
            continue
        lengths = view.shape
        axis = max(range(first.ndim), key=lambda k: abs(first.strides[k]) * (lengths[k] > 1))
        start, middle, stop = part[axis].start, part[axis].start + lengths[axis] // 2, part[axis].stop
        halves = slice(middle, stop), slice(start, middle)
        pending += [(*part[:axis], half, *part[axis + 1 :]) for half in halves]


def bytes_in_use(array: np.ndarray) -> int:
    return sum(array[part].nbytes for part in parts_in_use(array))


def _span(array: np.ndarray) -> int:
    low, high = byte_bounds(array)
    return high - low if array.size else 0


def _use_test(array: np.ndarray) -> Callable[[np.ndarray], bool] | None:
    """Whether a view of the array may hold data. None if all of it may."""
    if sys.platform != "linux" or _span(array) <= _PART_BYTES or not array.ndim:
        return None
    file, owner = mapped_file(array), memory_owner(array)
    try:
        if file:
            edges = _data_in_file(file, *byte_bounds(array))
        elif isinstance(owner, np.ndarray) and owner.flags.owndata and _lists_pages():
            edges = _touched_memory(*byte_bounds(array))
        else:
            return None
    except OSError:
        return None

    def is_used(view: np.ndarray) -> bool:
        low, high = byte_bounds(view)
        after = int(edges.searchsorted(low, "right"))
        return after % 2 == 1 or (after < len(edges) and edges[after] < high)

    return is_used


def _touched_memory(low: int, high: int) -> np.ndarray:
    """The addresses at which touched stretches begin and end, in turn."""
    first, last = low // mmap.PAGESIZE, (high - 1) // mmap.PAGESIZE
    touched = np.zeros(last - first + 3, bool)
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(8 * (page := first))
        while page <= last:
            entries = np.frombuffer(table.read(8 * min(last + 1 - page, _PAGES_AT_ONCE)), np.uint64)
            if not entries.size:
                raise OSError("the table of pages ends early")
            touched[1 + page - first :][: entries.size] = entries & _RESIDENT_OR_SWAPPED
            page += entries.size
    return (np.flatnonzero(touched[1:] != touched[:-1]) + first) * mmap.PAGESIZE


@functools.cache
def _lists_pages() -> bool:
    """A sandbox may offer the table and leave it empty, which would make all data look like zeros."""
    sample = np.ones(1)
    return bool(_touched_memory(*byte_bounds(sample)).size)


def _data_in_file(file: MappedFile, low: int, high: int) -> np.ndarray:
    """The addresses at which stretches of data begin and end, in turn."""
    if _identity(file.path) != file.identity:
        raise OSError("the name now stands for another file")
    edges, offset = [], low - file.start
    with open(file.path, "rb", buffering=0) as opened:
        try:
            while offset < high - file.start:
                begin = opened.seek(offset, os.SEEK_DATA)
                offset = opened.seek(begin, os.SEEK_HOLE)
                edges += [begin, offset]
        except OSError as error:
            if error.errno != errno.ENXIO:  # That says that only a hole is left.
                raise
    return np.array(edges, np.int64) + file.start


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
