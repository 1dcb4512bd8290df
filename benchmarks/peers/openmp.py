"""Pin OpenMP's threads, as every OpenMP guide advises: two that wake on one core spin against each other.

`OMP_PROC_BIND` would pin the main thread for good, and with it every thread that starts later, ours included.
"""

import contextlib
import ctypes
import ctypes.util
import functools
import os

from stencil_nb.system.machine import usable_cores

THREADS = usable_cores()


@functools.cache
def gnu_runtime():
    """The library whose pool of threads the peers share."""
    name = ctypes.util.find_library("gomp")
    return ctypes.CDLL(name) if name and hasattr(os, "sched_setaffinity") else None


@contextlib.contextmanager
def pinned():
    runtime = gnu_runtime()
    cores = sorted(os.sched_getaffinity(0)) if runtime else []
    # Under a quota there is no telling which of the cores are free.
    if len(cores) != THREADS:
        yield
        return

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def pin(_):
        os.sched_setaffinity(0, [cores[runtime.omp_get_thread_num()]])

    runtime.GOMP_parallel(pin, None, THREADS, 0)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
