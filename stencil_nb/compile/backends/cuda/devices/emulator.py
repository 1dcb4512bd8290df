"""Run CUDA kernels on the CPU, one thread at a time, to test them where there is no GPU.

`emulation/scheduler.cpp` says in which order threads run.
"""

import contextlib
import ctypes
import functools
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import host_calls
from stencil_nb.compile.backends.cuda.devices.protocol import Call, Hardware, Memory
from stencil_nb.compile.backends.mirrors import BLANK
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Buffer, Shape
from stencil_nb.compile.schedule.gpu.cards import CARDS, MOST_THREADS, Properties
from stencil_nb.system.cache import cached

_OPTIONS = "-std=c++17 -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -fvisibility=hidden -fPIC -w"
_ALIGNMENT = 256
"""That of a card's allocations."""
_FAULTS = {
    1: "touched memory that is not the device's",
    2: "touched memory at a misaligned address",
    3: "went outside its shared memory",
    4: "has a barrier that some threads never reach",
    5: "has a shuffle or a vote that some lanes of its mask never reach",
    6: "spins for something that never happens",
}
_ONE_LAUNCH_AT_A_TIME = threading.RLock()


@dataclass
class Traffic:
    """Bytes of global memory, in sectors of 32. A launch counts a sector once, as with a perfect L2 cache."""

    read: int = 0
    written: int = 0
    read_by_blocks: int = 0
    """Here each block counts it once, as if blocks shared no cache."""
    written_by_blocks: int = 0


class _Launch(ctypes.Structure):
    _fields_ = (
        ("describe", ctypes.c_void_p),
        *((name, ctypes.c_char_p) for name in ("arguments", "allocations")),
        *((name, ctypes.c_int64) for name in ("allocation_count", "blocks", "threads", "shared_bytes")),
        *((name, ctypes.c_int64) for name in ("is_cooperative", "is_counted", "seed")),
        *((field.name, ctypes.c_int64) for field in fields(Traffic)),
    )


@dataclass(frozen=True)
class _Kernel:
    name: str
    most_threads: int
    library: Callable[[bool], ctypes.CDLL]
    """Its module, compiled to count traffic or not."""


class Emulator(Hardware):
    name, architecture = "emulated on the CPU", "sm_90"
    has_true_clock = False

    def __init__(self, compiler: str) -> None:
        # Only in ELF can the scheduler find a module's `__shared__` variables, to keep them for each block.
        self.properties = Properties(has_cooperative_launch=sys.platform != "darwin")
        self.capacity = 1 << 34
        self.seed = 0
        """Decides the order of blocks and threads. A kernel without races gives the same for any."""
        self._compiler = compiler
        self._memories: weakref.WeakValueDictionary[tuple[int, int], np.ndarray]
        self._memories = weakref.WeakValueDictionary()
        self._traffic: Traffic | None = None

    @contextlib.contextmanager
    def standing_for(self, card: str) -> Iterator[None]:
        """Report what a "T4", an "A100" or an "H100" does, and keep to its limits."""
        before = self.architecture, self.properties
        self.architecture = CARDS[card].architecture
        self.properties = replace(
            CARDS[card].properties, has_cooperative_launch=self.properties.has_cooperative_launch
        )
        try:
            yield
        finally:
            self.architecture, self.properties = before

    @contextlib.contextmanager
    def counting(self) -> Iterator[Traffic]:
        """Add up what the launches in this block move. They run several times slower."""
        self._traffic = Traffic()
        try:
            yield self._traffic
        finally:
            self._traffic = None

    def allocate(self, size: int) -> Memory:
        if size > self.free_bytes():
            raise MemoryError
        whole = np.full(size + _ALIGNMENT, 0xFF, np.uint8)  # NaN shows up a read of what was never written.
        memory = whole[-whole.ctypes.data % _ALIGNMENT :][: max(size, 1)]
        with _ONE_LAUNCH_AT_A_TIME:
            self._memories[memory.ctypes.data, memory.ctypes.data + memory.size] = whole
        return Memory(memory.ctypes.data, size, memory)

    def free_bytes(self) -> int:
        with _ONE_LAUNCH_AT_A_TIME:
            return self.capacity - sum(end - begin for begin, end in self._memories)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def blank(self, size: int) -> Memory:
        memory = self.allocate(size)
        memory.owner[...] = BLANK
        return memory

    def upload_box(self, data: Memory, array: np.ndarray, box: Box) -> None:
        self.array(data, array.shape, array.dtype)[boxes.key(box)] = array[boxes.key(box)]

    def download_box(self, data: Memory, array: np.ndarray, box: Box) -> None:
        array[boxes.key(box)] = self.array(data, array.shape, array.dtype)[boxes.key(box)]

    def load(self, source: str, kernels: Sequence[str], fast_math: bool) -> dict[str, Any]:
        text = "\n".join([_read("machine.h", "cuda.h"), source, *(f"__emulate__({n})" for n in kernels)])

        @functools.cache
        def library(is_counted: bool) -> ctypes.CDLL:
            return _library(self._compiler, text, "-O1" + " -DSTENCIL_COUNTED -fsanitize=thread" * is_counted)

        library(self._traffic is not None)
        bounds = {
            name: int(n) for n, name in re.findall(r"__launch_bounds__\((\d+)[,\s\d]*\)\s*(\w+)", source)
        }
        return {name: _Kernel(name, bounds.get(name, MOST_THREADS), library) for name in kernels}

    def resident_blocks(self, kernel: Any, threads: int, shared_bytes: int = 0) -> int:
        card = self.properties
        by_threads = card.threads_per_multiprocessor // (-(-threads // card.warp) * card.warp)
        by_shared = card.shared_per_multiprocessor // max(shared_bytes + card.reserved_shared_per_block, 1)
        return card.multiprocessors * min(by_threads, by_shared, card.blocks_per_multiprocessor)

    def _refusal(self, call: Call) -> str:
        """Why a card would not launch it, or nothing."""
        if not (0 < call.threads <= min(call.kernel.most_threads, MOST_THREADS) and 0 < call.blocks < 2**31):
            return f"cannot have {call.blocks} blocks of {call.threads} threads"
        if call.shared_bytes > self.properties.shared_per_block:
            return f"cannot have {call.shared_bytes} bytes of shared memory"
        if call.is_cooperative:
            room = self.resident_blocks(call.kernel, call.threads, call.shared_bytes)
            if call.blocks > room * self.properties.has_cooperative_launch:
                return f"cannot have {call.blocks} blocks resident at once"
        return ""

    def launch(self, calls: Sequence[Call]) -> None:
        scheduler = _scheduler(self._compiler)
        with _ONE_LAUNCH_AT_A_TIME:
            held, traffic = dict(self._memories.items()), self._traffic
            table, is_counted = np.array(sorted(held), np.int64).tobytes(), traffic is not None
            for number, call in enumerate(calls):
                name = call.kernel.name
                if refusal := self._refusal(call):
                    raise RuntimeError(f"{name} {refusal}")
                entry = ctypes.cast(
                    getattr(call.kernel.library(is_counted), f"emulate_{name}"), ctypes.c_void_p
                )
                arguments = np.array(call.arguments, np.int64).tobytes()
                shape = call.blocks, call.threads, call.shared_bytes, call.is_cooperative
                launch = _Launch(
                    entry, arguments, table, len(held), *shape, is_counted, self.seed << 20 | number
                )
                if fault := scheduler.run(ctypes.byref(launch)):
                    raise RuntimeError(f"{name} {_FAULTS[fault]}")
                for field in vars(traffic) if traffic else ():
                    setattr(traffic, field, getattr(traffic, field) + getattr(launch, field))

    def timed(self, launches: Callable[[], None]) -> float:
        start = time.perf_counter()
        launches()
        return time.perf_counter() - start

    def receive(self, arrays: Sequence[Any]) -> None:
        """Nothing runs here behind the host's back."""

    def array(self, memory: Memory, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Any:
        return np.ndarray(shape, dtype, memory.owner, 0, strides)

    def array_at(self, address: int, buffer: Buffer) -> Any:
        return host_calls.array_at(address, buffer)

    def in_library(self, compute: Callable[[Any], Any]) -> Any:
        return compute(np)

    def copy_bandwidth(self) -> None:
        return None


@functools.cache
def _read(*names: str) -> str:
    folder = Path(__file__).with_name("emulation")
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


@functools.cache
def _scheduler(compiler: str) -> ctypes.CDLL:
    return _library(compiler, _read("fibers.h", "machine.h", "scheduler.cpp"), "-O2")


def _library(compiler: str, text: str, options: str) -> ctypes.CDLL:
    def run(*arguments: str | Path, text: str = "") -> None:
        done = subprocess.run(
            [compiler, *arguments], input=text, capture_output=True, encoding="utf-8", start_new_session=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr)

    def build() -> bytes:
        # Linked apart, or the sanitizer's own library would come too.
        run(
            *_OPTIONS.split(),
            *options.split(),
            "-c",
            "-x",
            "c++",
            "-",
            "-o",
            path.with_suffix(".o"),
            text=text,
        )
        run("-shared", path.with_suffix(".o"), "-o", path)
        return path.read_bytes()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        path.write_bytes(cached((compiler, platform.platform(), _OPTIONS, options, text), "so", build))
        return ctypes.CDLL(str(path))
