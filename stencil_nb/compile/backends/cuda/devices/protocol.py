"""All that differs between a GPU and its emulation."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Buffer, Shape
from stencil_nb.compile.schedule.gpu.cards import Properties as Properties

THREADS = 256
"""In a block. stencil.cuh relies on it."""


@dataclass(frozen=True, eq=False)
class Memory:
    address: int
    size: int
    owner: Any
    """Keeps it allocated."""


@dataclass(frozen=True)
class Call:
    """One launch of a kernel, on a grid of one dimension."""

    kernel: Any
    blocks: int
    threads: int
    arguments: tuple[np.integer, ...]
    shared_bytes: int = 0
    """Dynamic shared memory for each block."""
    is_cooperative: bool = False
    """All blocks run at once, so that they can wait for each other. See `Hardware.resident_blocks`."""


class Hardware(abc.ABC):
    name: str
    architecture: str
    properties: Properties
    is_hip = False
    has_true_clock = True
    """Whether its times say which of two kernels is the faster on a GPU."""

    @abc.abstractmethod
    def allocate(self, size: int) -> Memory:
        """Raises MemoryError."""

    @abc.abstractmethod
    def free_bytes(self) -> int: ...

    @abc.abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two addresses, after all that has been launched. It returns when it is done."""

    def start_copy(self, destination: int, source: int, size: int) -> None:
        """As `copy`, but it need not wait. Host memory has to be `pinned`."""
        self.copy(destination, source, size)

    def mark(self) -> Callable[[], None]:
        """A function that waits for all that has been started so far, and for nothing later."""
        return lambda: None

    def pinned(self, size: int) -> np.ndarray:
        """Bytes of the host's that the device can copy to and from by itself."""
        return np.zeros(size, np.uint8)

    def make_current(self) -> None:  # noqa: B027  The emulator is the only one of its kind.
        """For other libraries on this thread, such as MPI."""

    @abc.abstractmethod
    def load(self, source: str, kernels: Sequence[str], fast_math: bool) -> dict[str, Any]: ...

    def spills(self, source: str, fast_math: bool) -> bool:
        """Whether a kernel of this source has too few registers. Any thread may ask."""
        return False

    @abc.abstractmethod
    def resident_blocks(self, kernel: Any, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks of a loaded kernel the whole device can run at once."""

    @abc.abstractmethod
    def launch(self, calls: Sequence[Call]) -> None: ...

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that launches them all."""
        return functools.partial(self.launch, calls)

    @abc.abstractmethod
    def timed(self, launches: Callable[[], None]) -> float:
        """Wait for the launches, and return the seconds that the device spent on them."""

    @abc.abstractmethod
    def receive(self, arrays: Sequence[Any]) -> None:
        """Before a run: wait for the user's own work, and make sure that these CuPy arrays are here."""

    @abc.abstractmethod
    def array(self, memory: Memory, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Any:
        """The memory as an array of the device's own library."""

    @abc.abstractmethod
    def array_at(self, address: int, buffer: Buffer) -> Any:
        """The same for a packed buffer, whose memory something else keeps allocated."""

    @abc.abstractmethod
    def in_library(self, compute: Callable[[Any], Any]) -> Any:
        """Give `compute` that library. What it starts is in order with the launches."""

    @abc.abstractmethod
    def copy_bandwidth(self) -> float | None: ...

    def give_memory_back(self) -> None:  # noqa: B027  Only a pool keeps any.
        """Let other libraries and processes have what is not in use."""

    def inspect(self, data: Memory, shape: Shape, dtype: np.dtype, function: Callable[[Any], Any]) -> Any:
        return function(self.array(data, shape, dtype))

    @abc.abstractmethod
    def blank(self, size: int) -> Memory:
        """As `allocate`, with every byte `mirrors.BLANK`."""

    @abc.abstractmethod
    def upload_box(self, data: Memory, array: np.ndarray, box: Box) -> None:
        """`data` is dense, in C order, and has the array's shape. As `copy` does, it waits."""

    @abc.abstractmethod
    def download_box(self, data: Memory, array: np.ndarray, box: Box) -> None: ...

    def upload(self, array: np.ndarray) -> Memory:
        memory = self.allocate(array.nbytes)
        self.upload_box(memory, array, boxes.whole(array.shape))
        return memory

    def download(self, data: Memory, array: np.ndarray) -> None:
        self.download_box(data, array, boxes.whole(array.shape))
