"""Run CUDA kernels on the CPU, one thread at a time, to test them where there is no GPU."""

import ctypes
import functools
import platform
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stencil_nb.compile.backends import host_calls
from stencil_nb.compile.backends.cuda.devices.protocol import Call, Hardware, Memory, Properties
from stencil_nb.compile.ir.nodes import Buffer, Shape
from stencil_nb.system.cache import cached

_SHIM = Path(__file__).with_suffix(".h")
_OPTIONS = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -shared -fPIC -w"
_FAULTS = {1: "touched memory that is not the device's", 2: "has a barrier that some threads never reach"}


class Emulator(Hardware):
    name, architecture = "emulated on the CPU", "sm_90"

    def __init__(self, compiler: str) -> None:
        self.properties = Properties()
        self.capacity = 1 << 34
        self.backwards = False
        """Take blocks and threads from the last to the first. A kernel without races gives the same."""
        self._compiler = compiler
        self._memories: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def allocate(self, size: int) -> Memory:
        if size > self.free_bytes():
            raise MemoryError
        memory = np.full(max(size, 1), 0xFF, np.uint8)  # NaN shows up a read of what was never written.
        with self._lock:
            self._memories[memory.ctypes.data] = memory
        return Memory(memory.ctypes.data, size, memory)

    def free_bytes(self) -> int:
        with self._lock:
            return self.capacity - sum(memory.size for memory in self._memories.values())

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def load(self, source: str, kernels: Sequence[str], fast_math: bool) -> dict[str, Any]:
        text = "\n".join(
            [_SHIM.read_text(encoding="utf-8"), source, *(f"__emulate__({name})" for name in kernels)]
        )
        key = self._compiler, platform.platform(), _OPTIONS, text
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernels.so"
            path.write_bytes(cached(key, "so", functools.partial(self._compile, text, path)))
            library = ctypes.CDLL(str(path))
        return {name: library[f"emulate_{name}"] for name in kernels}

    def _compile(self, text: str, path: Path) -> bytes:
        command = [self._compiler, *_OPTIONS.split(), "-x", "c++", "-", "-o", str(path)]
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", start_new_session=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        return path.read_bytes()

    def launch(self, calls: Sequence[Call]) -> None:
        with self._lock:
            bounds = sorted((address, address + memory.size) for address, memory in self._memories.items())
            table = np.array(bounds, np.int64).tobytes()
            for call in calls:
                numbers = [call.blocks, call.threads, self.backwards, len(bounds), *call.arguments]
                if fault := call.kernel(np.array(numbers, np.int64).tobytes(), table):
                    raise RuntimeError(f"{call.kernel.__name__.removeprefix('emulate_')} {_FAULTS[fault]}")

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
