"""Memory for rings, bands and spares. A block is kept, since new pages cost more than a short run."""

import collections
import contextlib
from collections.abc import Iterator

import numpy as np

PAGE = 4096
_LARGEST_KEPT = 64 << 20

_idle: collections.deque[tuple[np.ndarray, int]] = collections.deque(maxlen=1)


def pages_for(size: int) -> int:
    """The bytes of whole pages that hold this many, wherever in the first they start."""
    return size + -size % PAGE + PAGE


@contextlib.contextmanager
def borrowed(size: int) -> Iterator[int]:
    """The address of a page, with a page more than `size` bytes after it."""
    try:
        block, address = _idle.pop()
    except IndexError:
        block, address = np.empty(0, np.uint8), 0
    if block.size < size + 2 * PAGE:
        block = np.empty(size + 2 * PAGE, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % PAGE
    yield address
    if block.size <= _LARGEST_KEPT:
        _idle.append((block, address))
