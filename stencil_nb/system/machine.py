"""What this machine gives the process: cores, caches and memory bandwidth.

Where the system does not tell, the caches are taken as 32 KiB, 512 KiB and a shared 8 MiB.
"""

import ctypes
import functools
import importlib.util
import itertools
import math
import os
import platform
import re
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_THREADS = 1024
_ROOT = Path("/")
_COPY_BYTES = 1 << 27  # Well past the last cache of a desktop processor.


@dataclass(frozen=True)
class Cache:
    size: int
    ways: int = 8
    sharers: int = 1
    """The logical processors that share it."""


_COMMON_CACHES = Cache(32 << 10), Cache(512 << 10), Cache(8 << 20, 16, 8)

_WINDOWS_RECORD = struct.Struct("<QI4xBBHII4x")
"""SYSTEM_LOGICAL_PROCESSOR_INFORMATION on 64 bits, with a CACHE_DESCRIPTOR in its union."""
_RELATION_CACHE, _FULLY_ASSOCIATIVE = 2, 0xFF
_CACHES_OF_DATA = 0, 2  # CacheUnified and CacheData


_processes_per_node = 1


def share_among(processes: int) -> None:
    """From now on, plan for that many processes which work on this machine at once, as ranks do."""
    global _processes_per_node
    _processes_per_node = processes


def processes_per_node() -> int:
    return _processes_per_node


def own_caches() -> tuple[Cache, ...]:
    """This process's part of each."""
    parts = ((cache, min(cache.sharers, _processes_per_node)) for cache in caches())
    return tuple(Cache(c.size // k, max(c.ways // k, 1), c.sharers // k) for c, k in parts)


def is_large(nbytes: int) -> bool:
    """Whether an array alone fills half the last cache. Smaller ones of any size share their code."""
    return 2 * nbytes >= own_caches()[-1].size


@functools.cache
def caches() -> tuple[Cache, ...]:
    """The data caches, the nearest first. Where the system does not say, those of a common laptop."""
    if sys.platform == "darwin":
        found = _apple_caches()
    elif sys.platform == "win32":
        found = _windows_caches(ctypes.windll.kernel32)
    else:
        found = linux_caches(_ROOT)
    # Every processor has two levels or more, but a virtual machine may tell of only the first.
    return found if len(found) > 1 else _COMMON_CACHES


def linux_caches(root: Path) -> tuple[Cache, ...]:
    """Arm's firmware often leaves out the ways, or the sizes too."""
    found = []
    for folder in sorted(root.glob("sys/devices/system/cpu/cpu0/cache/index*")):
        kind, size, ways, mask = (
            "".join(_words(folder / name))
            for name in ("type", "size", "ways_of_associativity", "shared_cpu_map")
        )
        if kind in ("Data", "Unified") and size.endswith("K") and int(size[:-1]):
            sharers = int(mask.replace(",", "") or "1", 16).bit_count()
            found.append(Cache(int(size[:-1]) << 10, int(ways or 0) or 8, sharers or 1))
    return tuple(found)


@functools.cache
def _apple_hardware() -> dict[str, str]:
    """The settings under `hw`, by the rest of their names."""
    try:
        answer = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, check=False).stdout
    except OSError:
        return {}
    return dict(re.findall(r"^hw\.(\S+): (.*)$", answer.decode("ascii", "replace"), re.MULTILINE))


def _apple_caches() -> tuple[Cache, ...]:
    """Those of the fastest cores, where macOS tells the kinds apart."""
    hardware = _apple_hardware()

    def number(name: str) -> int:
        return int(hardware.get(f"perflevel0.{name}") or hardware.get(name) or 0)

    found = (
        Cache(number("l1dcachesize")),
        Cache(number("l2cachesize"), 8, number("cpusperl2") or 1),
        Cache(number("l3cachesize"), 16, number("cpusperl3") or number("logicalcpu") or 1),
    )
    return tuple(cache for cache in found if cache.size)


def _apple_cores() -> int:
    """Threads take equal shares, so one on an efficiency core would hold all the others back."""
    hardware = _apple_hardware()
    slow = (key.removesuffix("name") for key, value in hardware.items() if value == "Efficiency")
    return int(hardware.get("logicalcpu", 0)) - sum(int(hardware[f"{level}logicalcpu"]) for level in slow)


def _windows_caches(kernel32: Any) -> tuple[Cache, ...]:
    """Those of the first processor."""
    length = ctypes.c_uint32(0)
    kernel32.GetLogicalProcessorInformation(None, ctypes.byref(length))
    records = ctypes.create_string_buffer(length.value)
    if not kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length)):
        return ()
    found = {
        level: Cache(size, ways if 0 < ways < _FULLY_ASSOCIATIVE else 8, mask.bit_count())
        for mask, relation, level, ways, _, size, kind in _WINDOWS_RECORD.iter_unpack(records.raw)
        if relation == _RELATION_CACHE and kind in _CACHES_OF_DATA and mask & 1 and size
    }
    return tuple(found[level] for level in sorted(found))


def _windows_affinity(kernel32: Any) -> int:
    """0 where one mask cannot say, as with more than 64 processors."""
    own, whole = ctypes.c_size_t(0), ctypes.c_size_t(0)
    this_process = ctypes.c_void_p(-1)
    kernel32.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(whole))
    return own.value.bit_count() if own.value != whole.value else 0


def usable_cores() -> int:
    """The cores that affinity, the container's quota and JupyterHub allow, less a Mac's efficiency cores."""
    if sys.platform == "darwin":
        return _apple_cores() or os.cpu_count() or 1
    if sys.platform == "win32":
        return _windows_affinity(ctypes.windll.kernel32) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, cgroup_quota(_ROOT), _number_in("CPU_LIMIT"))))


def thread_limit() -> tuple[float, str]:
    """The most threads that the environment wants of one process, and the variable that says so."""
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"):
        if (most := _number_in(name)) < math.inf:
            return most, name
    return math.inf, ""


def default_threads(processes: int = 1) -> int:
    """For each of so many processes that share the usable cores."""
    return max(1, int(min(usable_cores() // processes, thread_limit()[0], MAX_THREADS)))


def _number_in(variable: str) -> float:
    """The first, since OpenMP's may be a list. What is no positive number sets no limit."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(,.*)?", os.environ.get(variable, ""))
    return (float(found[1]) if found else 0) or math.inf


@functools.cache
def may_have_a_gpu() -> bool:
    """Whether NVIDIA's driver and CuPy are there. It loads neither, which would take a second or more."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    on_windows = os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", "nvcuda.dll")
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", on_windows)))
    return has_driver and ("cupy" in sys.modules or importlib.util.find_spec("cupy") is not None)


@functools.cache
def cgroup_quota(root: Path) -> float:
    """The tightest CPU quota, in cores, on this process's control group and those above it."""
    quotas = [math.inf]
    for entry in _words(root / "proc/self/cgroup"):
        _, _, rest = entry.partition(":")
        controllers, _, path = rest.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match [word for name in files for word in _words(folder / name)]:
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except OSError:
        return []


@functools.cache
def copy_bandwidth(threads: int) -> float:
    """GB/s read plus written by a large copy on this many threads: the best of three."""
    source, copy = np.ones(_COPY_BYTES // 8), np.ones(_COPY_BYTES // 8)
    shares = np.array_split(copy, threads), np.array_split(source, threads)
    best = math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.copyto, *shares))
            best = min(best, time.perf_counter() - start)
    return 2 * _COPY_BYTES / best / 1e9


def processor() -> object:
    """What tells one kind from another. A host's name would not, since each new pod has another."""
    try:
        with open(_ROOT / "proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = "".join(itertools.takewhile(str.strip, file))
    except OSError:
        first = os.environ.get("PROCESSOR_IDENTIFIER", "")
    facts = re.findall(r"^(?:model|cpu family|CPU part|CPU implementer|cpu\s*:).*", first, re.MULTILINE)
    family = _apple_hardware().get("cpufamily") if sys.platform == "darwin" else None
    return platform.machine(), facts or family or first, [cache.size for cache in caches()]
