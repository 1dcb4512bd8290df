"""What this machine gives the process: cores and memory bandwidth."""

import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_COPY_BYTES = 1 << 27  # Well past the last cache of a desktop processor.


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
    return 2 * _COPY_BYTES / best / 1e9
