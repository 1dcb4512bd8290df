"""The layer that calls CuPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy import cuda

from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.cuda.devices.protocol import Call, Hardware, Memory, Properties
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.ir.nodes import Buffer, Shape

_COPY_BYTES = 1 << 30


def device_count() -> int:
    return cuda.runtime.getDeviceCount()


def current_device() -> int:
    return cuda.runtime.getDevice()


class Gpu(Hardware):
    def __init__(self, number: int) -> None:
        self._number = number
        found = cuda.runtime.getDeviceProperties(number)
        self.name, self.architecture = found["name"].decode(), f"sm_{found['major']}{found['minor']}"
        self.properties = Properties(
            found["multiProcessorCount"], found["maxThreadsPerMultiProcessor"], found["warpSize"]
        )
        self._bandwidth: float | None = None
        with self._current():
            self._stream = cuda.Stream(non_blocking=True)

    def _current(self) -> Any:
        return cuda.Device(self._number)

    def allocate(self, size: int) -> Memory:
        with self._current():
            pointer = cuda.alloc(max(size, 1))
        return Memory(pointer.ptr, size, pointer)

    def free_bytes(self) -> int:
        with self._current():
            return cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def _start_copy(self, destination: int, source: int, size: int) -> None:
        cuda.runtime.memcpyAsync(destination, source, size, cuda.runtime.memcpyDefault, self._stream.ptr)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            with self._current():
                self._start_copy(destination, source, size)
                self._stream.synchronize()

    def load(self, source: str, kernels: Sequence[str], fast_math: bool) -> dict[str, Any]:
        with self._current():
            if cuda.runtime.is_hip:
                options = ("-std=c++17", f"-ffp-contract={'fast' if fast_math else 'off'}")
                module = cupy.RawModule(code=source, options=options)
            else:
                # CuPy's own compiler call would flush subnormals.
                module = cuda.Module()
                module.load(nvrtc.cubin(source, self.architecture, fast_math))
            return {name: module.get_function(name) for name in kernels}

    def launch(self, calls: Sequence[Call]) -> None:
        with self._current(), self._stream:
            for call in calls:
                call.kernel((call.blocks,), (call.threads,), call.arguments)

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        if cuda.runtime.is_hip:  # CuPy captures no graphs there.
            return super().record(calls)
        # A stream of its own, so that another thread's launches are not captured.
        with self._current(), cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    call.kernel((call.blocks,), (call.threads,), call.arguments)
            finally:
                graph = stream.end_capture()
        return functools.partial(graph.launch, self._stream)

    def timed(self, launches: Callable[[], None]) -> float:
        with self._current():
            start = self._stream.record()
            try:
                launches()
                stop = self._stream.record()
            finally:
                self._stream.synchronize()
            return cuda.get_elapsed_time(start, stop) / 1e3

    def receive(self, arrays: Sequence[Any]) -> None:
        for number in {array.device.id for array in arrays if array.size} - {self._number}:
            raise TargetError(f"a CuPy array is on GPU {number}, not {self._number}: choose cupy:{number}")
        with self._current() as device:
            device.synchronize()

    def array(self, memory: Memory, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Any:
        return cupy.ndarray(shape, dtype, memory.owner, strides)

    def array_at(self, address: int, buffer: Buffer) -> Any:
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(address, buffer.nbytes, None, self._number), 0)
        strides = tuple(stride * buffer.dtype.itemsize for stride in buffer.packed_strides)
        return cupy.ndarray(buffer.shape, buffer.dtype, pointer, strides)

    def in_library(self, compute: Callable[[Any], Any]) -> Any:
        with self._current(), self._stream:
            return compute(cupy)

    def inspect(self, data: Memory, shape: Shape, dtype: np.dtype, function: Callable[[Any], Any]) -> Any:
        with self._current():
            return super().inspect(data, shape, dtype, function)

    def copy_bandwidth(self) -> float:
        if self._bandwidth is None:
            size = min(_COPY_BYTES, self.free_bytes() // 4)
            self.receive(())
            source, destination = self.allocate(size), self.allocate(size)
            copy = functools.partial(self._start_copy, destination.address, source.address, size)
            self._bandwidth = 2 * size / min(self.timed(copy) for _ in range(5)) / 1e9
        return self._bandwidth


gpu = functools.cache(Gpu)
