"""The loops of `loops.c`, compiled for this processor."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from harness import Contender

from peers.openmp import THREADS, pinned
from peers.tuning import staggered


@functools.cache
def library(threaded):
    """Without threads it has none of OpenMP's overhead either."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "loops.so"
        flags = ["-O3", "-march=native", "-fopenmp" if threaded else "-fopenmp-simd", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, Path(__file__).with_name("loops.c"), "-o", path], check=True)
        return ctypes.CDLL(str(path))


def as_argument(value):
    if isinstance(value, int | float):
        return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_double(value)
    return ctypes.c_void_p(value.ctypes.data)


def calling(function, parameters, swapped=(), threaded=True, aligned_cell=1):
    """`swapped` names the buffers that take turns. One that the workload lacks copies the first."""
    loops = library(threaded)

    def run(v, stopwatch):
        v |= {name: v[swapped[0]] for name in swapped if name not in v}
        arrays = [name for name in parameters.split() if isinstance(v[name], np.ndarray)]
        v.update(zip(arrays, staggered([v[name] for name in arrays], aligned_cell), strict=True))
        arguments = [as_argument(v[name]) for name in parameters.split()]
        if threaded:
            loops.omp_set_num_threads(THREADS)
        with pinned() if threaded else contextlib.nullcontext(), stopwatch:
            loops[function](*arguments)
        v |= {name: v[swapped[(k + v["nt"]) % len(swapped)]] for k, name in enumerate(swapped)}

    return Contender(run)


def jacobi2d(start, threaded=True):
    return calling("jacobi2d", "u spare n nt", ("u", "spare"), threaded)


def jacobi2d_residual(start):
    loops = library(True)

    def run(v, stopwatch):
        buffers, sweeps = staggered([v["u"], v["u"]], 1), np.zeros(1, np.int64)
        arguments = list(map(as_argument, [*buffers, v["n"], v["tolerance"], sweeps]))
        loops.omp_set_num_threads(THREADS)
        with pinned(), stopwatch:
            loops.jacobi2d_residual(*arguments)
        v |= {"u": buffers[sweeps[0] % 2], "sweeps": int(sweeps[0])}

    return Contender(run)


def heat3d(start):
    return calling("heat3d", "T T2 Ci c n nt", ("T", "T2"))


def acoustic3d(start):
    return calling("acoustic3d", "P Vx Vy Vz a b n nt", aligned_cell=0)


def red_black(start):
    return calling("red_black", "u f n nt")


def wave_loops(start):
    return calling("wave_loops", "old now new speed2 source trace n nt", ("old", "now", "new"))
