"""Measure the processor's `rates` with generated code.

Each is the best of several short timings in the thread's processor time, so other work disturbs it little.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable

import numpy as np

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.run import scratch, thread_pool
from stencil_nb.compile.errors import OutOfThreads
from stencil_nb.system import machine, rates

WORTH_MEASURING = 10.0
"""The seconds that a loop has run first. Where new pages are dear, measuring takes up to half a second."""
_ENOUGH = 3
"""Measurements of a rate, in as many processes. The machine may have been busy for some."""
_COLUMNS, _PITCH = 256, 272
_WORK, _BYTES_MOVED = 10, 24
"""For an element of `relax`: its work as `ir/cost.py` counts it, and what is read, fetched and written."""
_MOST_BYTES, _TRAFFIC = 128 << 20, 20 << 20
_SHARES, _STILL_CACHED = (0.18, 0.25, 0.37, 0.5, 0.7), 0.7
"""Data of each of these shares of the last cache is held by it, if it still moves at so much of its rate."""
_RALLIES, _TURNS, _SPINS = 6, 1000, 5_000_000

_has_measured = False


def measure_if_unknown(held: int) -> None:
    """At most once in a process. It takes no more memory than the loop holds, or than a few MiB."""
    global _has_measured
    found = rates.measurements()
    wanted = {name for name in _measurable(held) if len(found.get(name, ())) < _ENOUGH}
    if wanted and not _has_measured:
        _has_measured = True
        measure(held)


def _measurable(most_bytes: float) -> set[str]:
    caches = machine.caches()
    is_possible = {
        "arithmetic": True,
        "last_cache": len(caches) > 2,
        "usable_cache": len(caches) > 2 and _SHARES[-1] * caches[-1].size <= min(most_bytes, _MOST_BYTES),
        "handovers": machine.usable_cores() > 1,
        "memory": _beyond_the_caches() <= most_bytes,
    }
    return {name for name in is_possible if is_possible[name]}


def measure(most_bytes: float = math.inf) -> dict[str, float]:
    """Remember and return the rates that could be measured."""
    caches, names, found = machine.caches(), _measurable(most_bytes), {}

    def bytes_a_second(size: float, traffic: int = _TRAFFIC) -> float:
        return _BYTES_MOVED * elements_a_second(relax, int(size), traffic)

    with contextlib.suppress(MemoryError, OutOfThreads):
        relax, rally = jit.compile_functions(["relax", "rally"])[0]
        found["arithmetic"] = 8 * _WORK * elements_a_second(relax, caches[0].size // 2, _TRAFFIC)
        if "last_cache" in names:
            found["last_cache"] = bytes_a_second(min(3 * caches[-2].size, caches[-1].size / 3))
        if "usable_cache" in names:
            least = _STILL_CACHED * found["last_cache"]
            held = itertools.takewhile(lambda share: bytes_a_second(share * caches[-1].size) > least, _SHARES)
            found["usable_cache"] = max(held, default=_SHARES[0] / 2)
        if "handovers" in names:
            found["handovers"] = _handovers_a_second(rally)
        if "memory" in names:
            found["memory"] = bytes_a_second(_beyond_the_caches(), 0)
    rates.remember(found := {name: rate for name, rate in found.items() if rate})
    return found


def _beyond_the_caches() -> int:
    return min(max(2 * machine.caches()[-1].size, _MOST_BYTES // 4), _MOST_BYTES)


def elements_a_second(address: int, size: int, traffic: int) -> float:
    """On two grids of `size` bytes in all. A timing goes over them for about `traffic` bytes, or once."""
    rows, repeats = max(size // (16 * _PITCH) - 2, 1), max(traffic // size, 1)
    block = scratch.allocate(16 * _PITCH * (rows + 2))
    block.memory.fill(0x3F)  # Zeros could all be one page, and are quicker on some processors.
    relax = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(address)
    run = functools.partial(relax, block.address, rows, _COLUMNS, repeats)
    return rows * _COLUMNS * repeats / min(_seconds(run) for _ in range(5 if traffic else 2))


def _seconds(run: Callable[[], object]) -> float:
    """Where processor time comes in coarse ticks, as on Windows, the clock on the wall has to do."""
    wall, own = time.perf_counter(), time.thread_time()
    run()
    wall, own = time.perf_counter() - wall, time.thread_time() - own
    return min(wall, own or math.inf)


def _handovers_a_second(address: int) -> float:
    """0 if the two threads never ran side by side."""
    ball = np.zeros(32, np.int64)[16:]
    play = functools.partial(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(address), ball.ctypes.data)
    rallies: list[float] = []

    def serve() -> None:
        """The first rally also waits for the other thread to wake, and so is never the best."""
        for first in range(0, _RALLIES * _TURNS, _TURNS):
            start = time.perf_counter()
            play(first, first + _TURNS, _SPINS)
            if ball[0] < first + _TURNS - 1:
                return
            rallies.append(_TURNS / (time.perf_counter() - start))

    thread_pool.hire(1)
    thread_pool.run_with_caller(2, lambda _: play(1, _RALLIES * _TURNS, 2 * _SPINS), [serve])
    return max(rallies[1:], default=0)
