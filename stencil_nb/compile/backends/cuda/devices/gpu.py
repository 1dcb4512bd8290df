"""The layer that calls CuPy."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cupy
import numpy as np
from cupy import cuda

from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.cuda.devices.protocol import Call, Hardware, Memory, Properties
from stencil_nb.compile.backends.cuda.devices.staging import Staging
from stencil_nb.compile.backends.mirrors import BLANK
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Buffer, Shape
from stencil_nb.compile.schedule.gpu.cards import typical_of

_COPY_BYTES = 1 << 30


def device_count() -> int:
    return cuda.runtime.getDeviceCount()


def current_device() -> int:
    return cuda.runtime.getDevice()


def use_device(number: int) -> None:
    cuda.Device(number).use()


def _properties(number: int, found: dict[str, Any]) -> Properties:
    runtime = cuda.runtime
    sizes = found["multiProcessorCount"], found["maxThreadsPerMultiProcessor"], found["warpSize"]
    if runtime.is_hip:  # It lacks most of the attributes.
        shared = found["sharedMemPerBlock"]
        lacking = Properties(*sizes, has_cooperative_launch=False, has_shuffles=False)
        return replace(lacking, shared_per_multiprocessor=shared, shared_per_block=shared)

    # CUDA 13 has the clocks only as attributes.
    def attribute(name: int) -> int:
        return runtime.deviceGetAttribute(name, number)

    transfers_a_second = 2 * 1e3 * attribute(cuda.runtime.cudaDevAttrMemoryClockRate)
    return replace(
        typical_of(f"sm_{found['major']}{found['minor']}"),
        multiprocessors=sizes[0],
        threads_per_multiprocessor=sizes[1],
        warp=sizes[2],
        blocks_per_multiprocessor=attribute(cuda.runtime.cudaDevAttrMaxBlocksPerMultiprocessor),
        registers_per_multiprocessor=attribute(cuda.runtime.cudaDevAttrMaxRegistersPerMultiprocessor),
        shared_per_multiprocessor=attribute(cuda.runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        shared_per_block=attribute(cuda.runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin),
        reserved_shared_per_block=attribute(cuda.runtime.cudaDevAttrReservedSharedMemoryPerBlock),
        l2_bytes=attribute(cuda.runtime.cudaDevAttrL2CacheSize),
        clock_hertz=1e3 * attribute(cuda.runtime.cudaDevAttrClockRate),
        memory_bandwidth=transfers_a_second * attribute(cuda.runtime.cudaDevAttrGlobalMemoryBusWidth) / 8,
        float32_to_float64=attribute(cuda.runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio),
        has_cooperative_launch=bool(attribute(cuda.runtime.cudaDevAttrCooperativeLaunch)),
    )


class Gpu(Hardware):
    def __init__(self, number: int) -> None:
        self._number, self.is_hip = number, cuda.runtime.is_hip
        found = cuda.runtime.getDeviceProperties(number)
        self.name, self.architecture = found["name"].decode(), f"sm_{found['major']}{found['minor']}"
        self.properties = _properties(number, found)
        self._shared_limits: dict[Any, int] = {}
        self._bandwidth: float | None = None
        self._staging = Staging(number)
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

    def give_memory_back(self) -> None:
        with self._current():
            cupy.get_default_memory_pool().free_all_blocks()

    def start_copy(self, destination: int, source: int, size: int) -> None:
        with self._current():
            cuda.runtime.memcpyAsync(destination, source, size, cuda.runtime.memcpyDefault, self._stream.ptr)

    def mark(self) -> Callable[[], None]:
        with self._current():
            return self._stream.record().synchronize

    def pinned(self, size: int) -> np.ndarray:
        with self._current():
            return np.frombuffer(cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)

    def make_current(self) -> None:
        use_device(self._number)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.start_copy(destination, source, size)
            with self._current():
                self._stream.synchronize()

    def blank(self, size: int) -> Memory:
        memory = self.allocate(size)
        with self._current():
            cuda.runtime.memsetAsync(memory.address, BLANK, size, self._stream.ptr)
            self._stream.synchronize()
        return memory

    def upload_box(self, data: Memory, array: np.ndarray, box: Box) -> None:
        self._stream.synchronize()
        self._staging.move(data.address, array, box, is_upload=True)

    def download_box(self, data: Memory, array: np.ndarray, box: Box) -> None:
        self._stream.synchronize()
        self._staging.move(data.address, array, box, is_upload=False)

    def load(self, source: str, kernels: Sequence[str], fast_math: bool) -> dict[str, Any]:
        with self._current():
            if cuda.runtime.is_hip:
                options = ("-std=c++17", f"-ffp-contract={'fast' if fast_math else 'off'}")
                raw = cupy.RawModule(code=source, options=options)
                return {name: raw.get_function(name).kernel for name in kernels}
            # CuPy's own compiler call would flush subnormals.
            module = cuda.Module()
            module.load(nvrtc.cubin(source, self.architecture, fast_math))
            return {name: module.get_function(name) for name in kernels}

    def spills(self, source: str, fast_math: bool) -> bool:
        return nvrtc.spills(source, self.architecture, fast_math)

    def _allow_shared(self, kernel: Any, size: int) -> None:
        """A kernel has to opt in to more than 48 kB, its static shared memory included."""
        if size > self._shared_limits.get(kernel, 0) and not cuda.runtime.is_hip:
            limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            cuda.driver.funcSetAttribute(kernel.ptr, limit, size)
            self._shared_limits[kernel] = size

    def resident_blocks(self, kernel: Any, threads: int, shared_bytes: int = 0) -> int:
        with self._current():
            self._allow_shared(kernel, shared_bytes)
            each = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.ptr, threads, shared_bytes)
        return each * self.properties.multiprocessors

    def _start(self, call: Call, stream: Any) -> None:
        self._allow_shared(call.kernel, call.shared_bytes)
        call.kernel(
            (call.blocks,),
            (call.threads,),
            call.arguments,
            shared_mem=call.shared_bytes,
            stream=stream,
            enable_cooperative_groups=call.is_cooperative,
        )

    def launch(self, calls: Sequence[Call]) -> None:
        with self._current():
            for call in calls:
                self._start(call, self._stream)

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        if cuda.runtime.is_hip:  # CuPy captures no graphs there.
            return super().record(calls)
        # A stream of its own, so that another thread's launches are not captured.
        with self._current(), cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    self._start(call, stream)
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
            copy = functools.partial(self.start_copy, destination.address, source.address, size)
            self._bandwidth = 2 * size / min(self.timed(copy) for _ in range(5)) / 1e9
            del source, destination
            self.give_memory_back()
        return self._bandwidth


gpu = functools.cache(Gpu)
