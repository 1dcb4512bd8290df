"""Moving arrays to and from JAX's devices."""

import contextlib
import ctypes
import functools
import math
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from stencil_nb.compile.backends.xla.sharding.plan import split_of
from stencil_nb.compile.backends.xla.support.slabs import AXIS
from stencil_nb.system.machine import copy_bandwidth, usable_cores

_LARGE = 1 << 22
_COPY_BYTES = 1 << 29

enable_x64 = vars(jax if jax.__version_info__ >= (0, 8) else jax.experimental)["enable_x64"]


@contextlib.contextmanager
def numpy_rules(x64: bool = True) -> Iterator[None]:
    """The settings that generated code relies on, for this thread alone."""
    with (
        enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


class _Filler:
    """Copies into memory that XLA owns, and so can reuse, but has not yet touched.

    XLA's own copy takes four times as long as NumPy's, because it faults its memory in small pages.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, sharding: Any) -> None:
        self._source: np.ndarray | None = None
        self._lock = threading.Lock()
        filled = buffer_callback(self._fill, jax.ShapeDtypeStruct(shape, dtype))
        self._run = jax.jit(filled, out_shardings=sharding)

    def _fill(self, context: Any, buffer: Any) -> None:
        array = np.asarray(buffer)
        skipped = -array.ctypes.data % mmap.PAGESIZE
        address, length = (
            ctypes.c_void_p(array.ctypes.data + skipped),
            ctypes.c_size_t(array.nbytes - skipped),
        )
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_HUGEPAGE)
        array[...] = self._source

    def copy(self, array: np.ndarray) -> Any:
        with self._lock:
            self._source = array
            try:
                return self._run().block_until_ready()
            finally:
                self._source = None


_filler = functools.lru_cache(maxsize=64)(_Filler)


class Device:
    def __init__(self, handle: Any) -> None:
        self.handle, self.platform = handle, handle.platform
        self._sharding = SingleDeviceSharding(handle)
        self.threads = usable_cores() if self.platform == "cpu" else 1
        self.name = "CPU" if self.platform == "cpu" else handle.device_kind
        self._bandwidth = 0.0

    def abstract(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """The shape, type and place that an array has here."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

    def upload(self, array: np.ndarray) -> Any:
        with numpy_rules():
            if self.platform != "cpu":
                return jax.device_put(array, self.handle).block_until_ready()
            if array.nbytes >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
                return _filler(array.shape, array.dtype, self._sharding).copy(array)
            # On the CPU, JAX may share the memory that it is given.
            return jax.device_put(array.copy(), self.handle)

    def download(self, data: Any, array: np.ndarray) -> None:
        """Padding, which is whatever does not fit the array, is left behind."""
        values = np.from_dlpack(data) if self.platform == "cpu" and data.size else np.asarray(data)
        np.copyto(array, values if values.shape == array.shape else values[tuple(map(slice, array.shape))])

    def inspect(
        self, data: Any, shape: tuple[int, ...], dtype: np.dtype, function: Callable[[Any], Any]
    ) -> Any:
        with numpy_rules():
            return function(np.from_dlpack(data) if self.platform == "cpu" else data)

    def copy_bandwidth(self) -> float:
        if self.platform == "cpu":
            return copy_bandwidth(self.threads)
        if not self._bandwidth:
            data, best = jax.numpy.ones(_COPY_BYTES // 4, np.float32, device=self.handle), math.inf
            increment = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y + 1, x), donate_argnums=0)
            for _ in range(4):
                start = time.perf_counter()
                data = increment(data).block_until_ready()
                best = min(best, time.perf_counter() - start)
            self._bandwidth = 16 * _COPY_BYTES / best / 1e9
        return self._bandwidth


_one = functools.cache(Device)


class Devices:
    """Several as one. Each holds a slab of a large array, and all of a small one."""

    def __init__(self, handles: tuple[Any, ...]) -> None:
        self._members = {handle: _one(handle) for handle in handles}
        first = self._members[handles[0]]
        self.platform, self.threads = first.platform, first.threads
        self.name = f"{len(handles)} {first.name} devices"
        self._mesh = Mesh(np.array(handles), (AXIS,))

    def abstract(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """JAX wants slabs of one height, so the array is padded."""
        split = split_of(shape, len(self._members))
        padded = split.of(shape, len(self._members)) if split else shape
        spec = PartitionSpec(*[None] * split.axis, AXIS) if split else PartitionSpec()
        return jax.ShapeDtypeStruct(padded, dtype, sharding=NamedSharding(self._mesh, spec))

    def upload(self, array: np.ndarray) -> Any:
        whole = self.abstract(array.shape, array.dtype)
        shape, slabs = whole.sharding.shard_shape(whole.shape), []
        for handle, index in whole.sharding.addressable_devices_indices_map(whole.shape).items():
            slab = array[(*index, ...)]
            if slab.shape != shape:
                slab = np.pad(slab, [(0, full - real) for full, real in zip(shape, slab.shape, strict=True)])
            slabs.append(self._members[handle].upload(slab))
        with numpy_rules():
            return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, slabs)

    def download(self, data: Any, array: np.ndarray) -> None:
        for shard in (shard for shard in data.addressable_shards if not shard.replica_id):
            self._members[shard.device].download(shard.data, array[(*shard.index, ...)])

    def inspect(
        self, data: Any, shape: tuple[int, ...], dtype: np.dtype, function: Callable[[Any], Any]
    ) -> Any:
        """No device may have room for the whole array, so it is put together on the host."""
        array = np.empty(shape, dtype)
        self.download(data, array)
        return function(array)

    def copy_bandwidth(self) -> float:
        """The CPU's devices share one memory."""
        rates = [member.copy_bandwidth() for member in self._members.values()]
        return rates[0] if self.platform == "cpu" else sum(rates)


@functools.cache
def device_for(handles: tuple[Any, ...]) -> Device | Devices:
    return _one(*handles) if len(handles) == 1 else Devices(handles)
