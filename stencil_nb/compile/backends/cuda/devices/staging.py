"""Move boxes of arrays through pinned buffers, which a card's copy engine can read and write directly.

A box is cut into pieces of a buffer's size. A *lane* has two buffers and a stream: the host fills or empties
one buffer while the card works on the other. One core copies more slowly than the bus does, so a large box
gets several lanes, each on a thread of its own.
"""

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cupy import cuda

from stencil_nb.compile import boxes
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape, dense_strides
from stencil_nb.system.machine import usable_cores

BUFFER_BYTES = 4 << 20
MOST_LANES = 4
_PIECES_FOR_A_LANE = 4
_LONGEST_PITCH = 2**31 - 1


def _pieces(box: Box, most: int) -> Iterator[Box]:
    """Boxes of at most so many elements."""
    axis = next(axis for axis in range(len(box) + 1) if boxes.size(box[axis:]) <= most) - 1
    if axis < 0:
        yield box
        return
    step = most // boxes.size(box[axis + 1 :])
    for outer in itertools.product(*box[:axis]):
        for start in range(0, len(box[axis]), step):
            yield *(range(k, k + 1) for k in outer), box[axis][start : start + step], *box[axis + 1 :]


def _rectangles(box: Box, shape: Shape, itemsize: int) -> Iterator[tuple[int, int, int, int]]:
    """The offset, the width, the pitch and the height of each 2-D copy that a box takes, in C order."""
    strides = [stride * itemsize for stride in dense_strides(shape, range(len(shape)))]
    first = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
    axes = [(len(side), stride) for side, stride in zip(box, strides, strict=True) if len(side) > 1]
    width, height = itemsize, 1
    while axes and axes[-1][1] == width:
        width *= axes.pop()[0]
    pitch = axes[-1][1] if axes and axes[-1][1] <= _LONGEST_PITCH else 0
    while axes and axes[-1][1] == pitch * height:
        height *= axes.pop()[0]
    for offsets in itertools.product(*(range(0, count * stride, stride) for count, stride in axes)):
        yield first + sum(offsets), width, pitch, height


class _Lane:
    def __init__(self) -> None:
        self._stream = cuda.Stream(non_blocking=True)
        self._buffers = [cuda.alloc_pinned_memory(BUFFER_BYTES) for _ in range(2)]

    def move(self, pieces: Iterator[Box], address: int, array: np.ndarray, is_upload: bool) -> None:
        under_way: collections.deque[tuple[Any, np.ndarray, np.ndarray]] = collections.deque()

        def finish_oldest() -> None:
            event, part, staged = under_way.popleft()
            event.synchronize()
            if not is_upload:
                part[...] = staged

        try:
            for buffer, piece in zip(itertools.cycle(self._buffers), pieces):
                if len(under_way) == len(self._buffers):
                    finish_oldest()
                part = array[boxes.key(piece)]
                staged = np.frombuffer(buffer, array.dtype, part.size).reshape(part.shape)
                if is_upload:
                    staged[...] = part
                self._start(buffer.ptr, address, _rectangles(piece, array.shape, array.itemsize), is_upload)
                under_way.append((self._stream.record(), part, staged))
            while under_way:
                finish_oldest()
        finally:  # After an interrupt too, the buffers have to be free for the next transfer.
            self._stream.synchronize()

    def _start(
        self, pinned: int, address: int, rectangles: Iterator[tuple[int, int, int, int]], is_upload: bool
    ) -> None:
        kind = cuda.runtime.memcpyHostToDevice if is_upload else cuda.runtime.memcpyDeviceToHost
        for offset, width, pitch, height in rectangles:
            ends = (address + offset, pitch), (pinned, width)
            to, source = ends if is_upload else ends[::-1]
            if height == 1:
                cuda.runtime.memcpyAsync(to[0], source[0], width, kind, self._stream.ptr)
            else:
                cuda.runtime.memcpy2DAsync(*to, *source, width, height, kind, self._stream.ptr)
            pinned += width * height


class Staging:
    """For one device. The buffers are made when they are first needed, and kept."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._lanes: list[_Lane] = []
        self._lock = threading.Lock()

    def move(self, address: int, array: np.ndarray, box: Box, is_upload: bool) -> None:
        """Between a box of an array and that of its dense copy at `address`. It returns when done."""
        waiting = collections.deque(_pieces(box, BUFFER_BYTES // array.itemsize) if boxes.size(box) else ())
        wanted = min(math.ceil(len(waiting) / _PIECES_FOR_A_LANE), MOST_LANES, usable_cores())
        errors: list[BaseException] = []

        def pieces() -> Iterator[Box]:
            with contextlib.suppress(IndexError):
                while not errors:
                    yield waiting.popleft()

        def work(lane: _Lane) -> None:
            try:
                # `with` would go back to a new thread's GPU 0, and so make a context there.
                cuda.Device(self._number).use()
                lane.move(pieces(), address, array, is_upload)
            except BaseException as error:
                errors.append(error)

        with self._lock, cuda.Device(self._number):
            self._lanes += [_Lane() for _ in range(wanted - len(self._lanes))]
            _side_by_side([functools.partial(work, lane) for lane in self._lanes[:wanted]])
        if errors:
            raise errors[0]


def _side_by_side(tasks: list[Callable[[], None]]) -> None:
    """The first runs on this thread. The others only help, so one that gets no thread is left out."""
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):
            for task in tasks[1:]:
                helper = threading.Thread(target=task, name="stencil_nb transfer")
                helper.start()
                helpers.append(helper)
        for task in tasks[:1]:
            task()
    finally:
        for helper in helpers:
            helper.join()
