"""Memory for folded temporaries and back buffers. A block is kept: new pages cost more than a short run."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.backends.mirrors import new_array
from stencil_nb.compile.ir.nodes import Buffer, dense_strides

PAGE = 4096
_LARGEST_KEPT = 64 << 20


class Block(NamedTuple):
    memory: np.ndarray
    address: int
    """Of its first whole page."""


_NOTHING = Block(np.empty(0, np.uint8), 0)
_kept: collections.deque[tuple[Block, weakref.ref[object]]] = collections.deque(maxlen=1)


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def pages_for(size: int) -> int:
    """The bytes of whole pages that hold this many, wherever in the first they start."""
    return rounded_up(size, PAGE) + PAGE


def maker_of(buffer: Buffer, is_cleared: bool) -> Callable[[], np.ndarray]:
    """For a new array with a buffer's layout."""
    if buffer.size and buffer.strides == dense_strides(buffer.shape, range(len(buffer.shape))):
        return functools.partial(np.zeros if is_cleared else np.empty, buffer.shape, buffer.dtype)

    def make() -> np.ndarray:
        array = new_array(buffer)
        if is_cleared:
            array.fill(0)
        return array

    return make


def allocate(size: int) -> Block:
    memory = np.empty(size + 2 * PAGE, np.uint8)
    return Block(memory, rounded_up(memory.ctypes.data, PAGE))


def reserve(size: int, user: object) -> Block:
    """A page more than `size` bytes, which no one else gets for as long as `user` lives."""
    if not size:
        return _NOTHING
    try:
        block, last_user = _kept.pop()
        block = block if last_user() is None else _NOTHING
    except IndexError:
        block = _NOTHING
    if block.memory.size < size + 2 * PAGE:
        block = allocate(size)
    if block.memory.size <= _LARGEST_KEPT:
        _kept.append((block, weakref.ref(user)))
    return block
