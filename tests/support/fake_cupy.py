"""As much of CuPy as the back end calls, on the emulator, with the rules that a real device enforces."""

import contextlib
import ctypes
import dataclasses
import operator
import re
import sys
import threading
import time
import types
from unittest import mock

import numpy as np

from stencil_nb.compile.backends.cuda import devices
from stencil_nb.compile.backends.cuda.availability import cpp_compiler
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.cuda.devices.emulator import Emulator
from stencil_nb.compile.backends.cuda.devices.protocol import Call

DIRECTIONS = {1: "up", 2: "down"}


def make(is_hip=False):
    """A module to stand in for `cupy`. Its `log` counts what the device was asked to do, and the bytes.

    `before` is called ahead of each "launch", "alloc", "up" and "down", and may raise as a card would.
    """
    cupy, emulator = types.ModuleType("cupy"), Emulator(cpp_compiler())
    cupy.log, cupy.emulator = {"graphs": 0, "launches": 0, "waits": 0}, emulator
    cupy.log |= {"up": 0, "down": 0, "other": 0, "pinned": 0}
    emulator.capacity = 1 << 26
    cupy.before, cupy.cards, cupy.contexts = lambda action: None, 2, set()
    lock, thread = threading.Lock(), threading.local()
    streams = []

    class Device:
        def __init__(self, device=None):
            self.id = device or 0

        def __enter__(self):
            self.previous = Device(runtime.getDevice())
            self.use()
            return self

        def __exit__(self, *args):
            self.previous.use()

        def synchronize(self):
            pass

        def use(self):
            assert self.id < runtime.getDeviceCount()
            thread.device = self.id
            cupy.contexts.add((threading.get_ident(), self.id))  # Since CUDA 12, this alone makes one.

    class Stream:
        """Work waits in a queue, so that a missing `synchronize` gives a wrong answer."""

        def __init__(self, null=False, non_blocking=False):
            self.ptr, self.queue, self.captured = id(self), [], None
            by_pointer[self.ptr] = self

        def __enter__(self):
            streams.append(self)
            return self

        def __exit__(self, *args):
            streams.pop()

        def synchronize(self):
            assert self.captured is None
            cupy.log["waits"] += 1
            while self.queue:
                self.queue.pop(0)()

        def record(self, event=None):
            event = types.SimpleNamespace()
            self.queue.append(lambda: setattr(event, "time", time.perf_counter()))

            def synchronize():
                while not hasattr(event, "time"):
                    self.queue.pop(0)()

            event.synchronize = synchronize
            return event

        def begin_capture(self, mode=None):
            assert not is_hip
            self.captured = []

        def end_capture(self):
            calls, self.captured = self.captured, None

            def launch(stream=None):
                cupy.before("launch")
                cupy.log["graphs"] += 1
                stream.queue.append(lambda: emulator.launch(calls))

            return types.SimpleNamespace(launch=launch)

    by_pointer = {}

    class Module:
        def __init__(self, code=None, options=()):
            self.source, self.functions = code, None

        def load(self, cubin):
            self.source = cubin.decode()

        def get_function(self, name):
            if self.functions is None:
                names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", self.source)
                self.functions = emulator.load(self.source, names, False)

            def function(grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=False):
                assert all(isinstance(argument, np.integer) for argument in args)
                assert is_hip or shared_mem <= shared_limits.get(function.ptr, 48 * 1024)
                call = Call(function.ptr, *grid, *block, args, shared_mem, enable_cooperative_groups)
                stream = stream or streams[-1]
                cupy.before("launch")
                if stream.captured is not None:
                    return stream.captured.append(call)
                cupy.log["launches"] += 1
                stream.queue.append(lambda: emulator.launch([call]))

            function.ptr, function.kernel = self.functions[name], function
            return function

    shared_limits = {}
    driver = types.SimpleNamespace(
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
        funcSetAttribute=lambda f, attribute, value: shared_limits.update({f: value}),
        occupancyMaxActiveBlocksPerMultiprocessor=lambda *launch: emulator.resident_blocks(*launch) // 2,
    )

    def alloc(size):
        cupy.before("alloc")
        memory = emulator.allocate(size)
        return types.SimpleNamespace(ptr=memory.address, memory=memory.owner)

    class Pinned(bytearray):
        def __init__(self, size):
            super().__init__(size)
            self.ptr = np.frombuffer(self, np.uint8).ctypes.data
            pinned.append(range(self.ptr, self.ptr + size))
            cupy.log["pinned"] += size

    pinned = cupy.pinned = []

    def copy_rows_later(dst, dpitch, src, spitch, width, height, kind, stream):
        assert 0 < width <= min(dpitch, spitch) and height > 0
        if kind in DIRECTIONS:
            cupy.before(DIRECTIONS[kind])
            host = src if DIRECTIONS[kind] == "up" else dst
            assert any(host in each and host + width * height - 1 in each for each in pinned)
            with lock:
                cupy.log[DIRECTIONS[kind]] += width * height
        else:
            cupy.log["other"] += width * height

        def copy():
            for row in range(height):
                ctypes.memmove(dst + row * dpitch, src + row * spitch, width)

        by_pointer[stream].queue.append(copy)

    def copy_later(dst, src, size, kind, stream):
        copy_rows_later(dst, size, src, size, size, 1, kind, stream)

    def set_later(ptr, value, size, stream):
        by_pointer[stream].queue.append(lambda: ctypes.memset(ptr, value, size))

    class ndarray:
        """It has only what sampling and the search for NaNs need, so what is not compiled fails."""

        __module__ = "cupy"
        device = Device(0)

        def __init__(self, shape, dtype=float, memptr=None, strides=None, view=None):
            self._view = np.ndarray(shape, dtype, memptr.memory, 0, strides) if view is None else view
            self.data = types.SimpleNamespace(ptr=self._view.ctypes.data)

        shape, strides, dtype, ndim, size, itemsize = (
            property(operator.attrgetter(f"_view.{name}"))
            for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize")
        )

        def __getitem__(self, key):
            return ndarray(None, view=self._view[key])

        def transpose(self, axes):
            return ndarray(None, view=self._view.transpose(axes))

        def __array_ufunc__(self, ufunc, method, *inputs):
            if any(isinstance(each, np.ndarray) for each in inputs):
                raise TypeError("Unsupported type <class 'numpy.ndarray'>")
            return ndarray(None, view=ufunc(*(getattr(each, "_view", each) for each in inputs)))

        def sum(self):
            """The back end looks for infinities by it."""
            cupy.log["waits"] += 1
            return self._view.sum()

        def __ne__(self, other):
            return np.not_equal(self, other)

        def __sub__(self, other):
            return np.subtract(self, other)

        def get(self):
            cupy.log["down"] += self._view.nbytes
            return self._view.copy()

    def asarray(values):
        array = ndarray(values.shape, values.dtype, alloc(values.nbytes))
        array._view[...] = values
        return array

    def roll(a, shift, axis=None):
        raise NotImplementedError

    def zeros(shape):
        raise NotImplementedError

    properties = {"name": b"Fake", "major": 9, "minor": 0, "warpSize": 64 if is_hip else 32}
    properties |= {"multiProcessorCount": 2, "maxThreadsPerMultiProcessor": 2048, "sharedMemPerBlock": 49152}
    emulator.properties = dataclasses.replace(emulator.properties, multiprocessors=2)
    attributes = {
        "MaxBlocksPerMultiprocessor": 32,
        "MaxRegistersPerMultiprocessor": 65536,
        "MaxSharedMemoryPerMultiprocessor": 233472,
        "MaxSharedMemoryPerBlockOptin": 232448,
        "ReservedSharedMemoryPerBlock": 1024,
        "L2CacheSize": 52428800,
        "ClockRate": 1980000,
        "MemoryClockRate": 2619000,
        "GlobalMemoryBusWidth": 5120,
        "SingleToDoublePrecisionPerfRatio": 2,
        "CooperativeLaunch": 1,
    }
    runtime = types.SimpleNamespace(
        is_hip=is_hip,
        memcpyDefault=4,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyAsync=copy_later,
        memcpy2DAsync=copy_rows_later,
        memsetAsync=set_later,
        getDevice=lambda: getattr(thread, "device", 0),
        getDeviceCount=lambda: cupy.cards,
        getDeviceProperties=lambda device: properties,
        memGetInfo=lambda: (emulator.free_bytes(), emulator.capacity),
        deviceGetAttribute=lambda attrib, device: attributes[attrib],
        **{f"cudaDevAttr{name}": name for name in attributes},
    )
    cupy.cuda = types.SimpleNamespace(
        runtime=runtime, driver=driver, Device=Device, Stream=Stream, Module=Module, alloc=alloc
    )
    cupy.cuda.alloc_pinned_memory = Pinned
    cupy.cuda.get_elapsed_time = lambda start, stop: 1e3 * (stop.time - start.time)
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(
        free_bytes=lambda: 0, free_all_blocks=lambda: None
    )
    cupy.RawModule, cupy.ndarray, cupy.asarray, cupy.roll, cupy.zeros = Module, ndarray, asarray, roll, zeros
    cupy.__spec__ = types.SimpleNamespace()
    return cupy


def _forget_the_layer():
    for name in ("gpu", "staging"):
        sys.modules.pop(f"{devices.__name__}.{name}", None)
        vars(devices).pop(name, None)


@contextlib.contextmanager
def installed(is_hip=False):
    cupy, real = make(is_hip), sys.modules.get("cupy")
    sys.modules["cupy"] = cupy
    _forget_the_layer()
    try:
        with mock.patch.object(nvrtc, "cubin", lambda source, architecture, fast_math: source.encode()):
            yield cupy
    finally:
        _forget_the_layer()
        del sys.modules["cupy"]
        sys.modules.update({"cupy": real} if real else {})
