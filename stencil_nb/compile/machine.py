"""What this machine gives the process: cores, caches and memory bandwidth."""

import functools
import math
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stencil_nb.compile.cache import recall, remember

_ONE_CORES_BANDWIDTH = 18e9
_MUCH_FASTER = 1.3
"""Such a gain shows that the figure before was taken on a busy machine."""
_COPY_BYTES = 1 << 27  # Well past the last cache of a desktop processor.


@dataclass(frozen=True)
class Cache:
    size: int
    ways: int = 8
    sharers: int = 1
    """The logical processors that share it."""


_COMMON_CACHES = Cache(32 << 10), Cache(512 << 10), Cache(8 << 20, 16, 8)


@functools.cache
def caches() -> tuple[Cache, ...]:
    """The data caches, the nearest first. Where the system does not say, those of a common laptop."""
    found = _apple_caches() if sys.platform == "darwin" else linux_caches(Path("/"))
    return found or _COMMON_CACHES


def linux_caches(root: Path) -> tuple[Cache, ...]:
    found = []
    for folder in sorted(root.glob("sys/devices/system/cpu/cpu0/cache/index*")):
        match [
            w
            for name in ("type", "size", "ways_of_associativity", "shared_cpu_map")
            for w in _words(folder / name)
        ]:
            case ["Data" | "Unified", size, ways, mask] if size.endswith("K"):
                sharers = int(mask.replace(",", ""), 16).bit_count()
                found.append(Cache(int(size[:-1]) << 10, int(ways) or 8, sharers or 1))
    return tuple(found)


def _apple_caches() -> tuple[Cache, ...]:
    """Those of the performance cores."""
    names = [f"hw.perflevel0.{name}" for name in ("l1dcachesize", "l2cachesize", "cpusperl2")]
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, text=True, check=False)
    match list(map(int, answer.stdout.split())):
        case [first, second, sharers]:
            return Cache(first), Cache(second, 8, sharers)
    return ()


def usable_cores() -> int:
    """The cores that affinity and the container's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, cgroup_quota(Path("/")))))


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
    rate = 2 * _COPY_BYTES / best
    if (for_one_core := rate / math.sqrt(threads)) > _MUCH_FASTER * float(
        recall(_bandwidth_key(), "bandwidth") or 0
    ):
        remember(_bandwidth_key(), "bandwidth", repr(for_one_core).encode())
    return rate / 1e9


def memory_bandwidth(threads: np.ndarray) -> np.ndarray:
    """Bytes a second. A few cores draw more than their share of it, but not all.

    Measuring takes time and much memory, so this goes by an earlier `copy_bandwidth` on this machine, if any.
    """
    measured = recall(_bandwidth_key(), "bandwidth")
    return (float(measured) if measured else _ONE_CORES_BANDWIDTH) * np.sqrt(threads)


def _bandwidth_key() -> object:
    return platform.node(), caches()
