"""Measure the processor's `rates` with generated code, in a few hundredths of a second.

Each is the best of several short timings in the thread's processor time, so other work disturbs it little.
"""

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.run import scratch, thread_pool
from stencil_nb.compile.errors import OutOfThreads
from stencil_nb.system import machine, rates

WORTH_MEASURING = 3.0
"""The seconds that one loop has run, from which measuring adds about a hundredth."""
_ENOUGH = 3
"""Measurements of a rate, in as many processes. The machine may have been busy for some."""
_COLUMNS, _PITCH = 256, 272
_WORK, _BYTES_MOVED = 10, 24
"""For an element of `relax`: its work as `ir/cost.py` counts it, and what is read, fetched and written."""
_MOST_BYTES = 128 << 20
_RALLIES, _TURNS, _SPINS = 6, 1000, 5_000_000

_has_measured = False


def measure_if_unknown(held: int) -> None:
    """Once in a process. Memory is measured only for a loop that holds more bytes than that takes."""
    global _has_measured
    found = rates.measurements()
    wanted = {name for name in asdict(rates.USUAL) if len(found.get(name, ())) < _ENOUGH}
    wanted -= {"memory"} if held < 2 * _beyond_the_caches() else set()
    wanted -= {"handovers"} if machine.usable_cores() == 1 else set()
    if wanted and not _has_measured:
        _has_measured = True
        measure("memory" in wanted)


def measure(memory_too: bool = True) -> dict[str, float]:
    """Remember and return the rates that could be measured."""
    relax, rally = jit.compile_functions(["relax", "rally"])[0]
    first, *_, last = caches = machine.caches()
    found = {}
    with contextlib.suppress(MemoryError, OutOfThreads):
        found["arithmetic"] = 8 * _WORK * elements_a_second(relax, first.size // 2, 20 << 20)
        if len(caches) > 2:
            size = min(4 * caches[-2].size, last.size // 2)
            found["last_cache"] = _BYTES_MOVED * elements_a_second(relax, size, 20 << 20)
        if machine.usable_cores() > 1:
            found["handovers"] = _handovers_a_second(rally)
        if memory_too:
            found["memory"] = _BYTES_MOVED * elements_a_second(relax, _beyond_the_caches(), 0)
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
