"""Time to compile a cell that is not in the cache, with Numba warm, and the code that all cells share."""

import os
import tempfile
import time

import numba
import numpy as np
from harness import describe_machine, ratios, spread

import stencil_nb
from stencil_nb.bench.cell_files import workload
from stencil_nb.compile.backends.numba import jit
from stencil_nb.runtime import cell as cells

ROUNDS = 7


def by_hand(T2, T, Ci, c):
    for i in numba.prange(1, T.shape[0] - 1):
        for j in range(1, T.shape[1] - 1):
            for k in range(1, T.shape[2] - 1):
                T2[i, j, k] = T[i, j, k] + c * Ci[i, j, k] * (
                    (T[i + 1, j, k] - 2 * T[i, j, k] + T[i - 1, j, k])
                    + (T[i, j + 1, k] - 2 * T[i, j, k] + T[i, j - 1, k])
                    + (T[i, j, k + 1] - 2 * T[i, j, k] + T[i, j, k - 1])
                )


def cold_run(cell, namespace, schedule=""):
    """The wall time of a run that finds nothing cached: rewriting, capture and machine code."""
    jit._loaded = {key: code for key, code in jit._loaded.items() if key[-1] != "generated"}
    cells._prepare.cache_clear()
    with tempfile.TemporaryDirectory() as os.environ["STENCIL_NB_CACHE"]:
        start = time.perf_counter()
        stencil_nb.run(cell, namespace, "numba", strict=True, schedule=schedule)
        return time.perf_counter() - start


def shared_code():
    numba.njit(lambda: 0)()
    with tempfile.TemporaryDirectory() as os.environ["STENCIL_NB_CACHE"]:
        seconds = sum(jit.compile_routine(name)[1] for name in ("submit", "sweep", "copy"))
    print(f"Once for each cache: {seconds:.2f} s")


def heat3d():
    cell, namespace = workload("heat3d", (16, 1))
    ours, theirs = [], []
    for _ in range(ROUNDS + 1):
        compiled, v = namespace(), namespace()
        ours.append(cold_run(cell, compiled))
        start = time.perf_counter()
        numba.njit(parallel=True)(by_hand)(v["T2"], v["T"], v["Ci"], v["c"])
        theirs.append(time.perf_counter() - start)
        assert np.array_equal(compiled["T"], v["T2"])
    print(f"heat3d: {spread(ours[1:], ' s')}; njit(parallel=True): {spread(theirs[1:], ' s')}")
    print(f"ratio: {spread(ratios(ours[1:], theirs[1:]))}")
    print(f"in pairs: {spread([cold_run(cell, namespace(), 'pair=on') for _ in range(3)], ' s')}\n")


def long_step(statements):
    """No two statements are alike, so none is compiled for another."""
    line = "    f{}[1:-1, 1:-1] += c * (f{}[2:, 1:-1] - f{}[1:-1, :-2]) / d{}"
    lines = [line.format(k % 7, (k + 1) % 7, (k + 3) % 7, k) for k in range(statements)]
    variables = {f"f{k}": np.ones((24, 24)) for k in range(7)} | {f"d{k}": 3.0 for k in range(statements)}
    return "\n".join(["for _ in range(2):", *lines]), variables | {"c": 1e-3}


def growth():
    print("| Statements in a step | Compile time, s | For each statement, ms |\n|---|---|---|")
    for count in (30, 100, 300):
        seconds = cold_run(*long_step(count))
        print(f"| {count} | {seconds:.1f} | {1e3 * seconds / count:.0f} |")


if __name__ == "__main__":
    describe_machine()
    shared_code()
    heat3d()
    growth()
