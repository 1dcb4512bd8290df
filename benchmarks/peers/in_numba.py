"""Index loops under `njit(parallel=True, fastmath=True)`.

The inner loops count from 0 and only add to their index, so that LLVM drops the test for a negative one.
"""

import numba
from harness import Contender

from peers.openmp import THREADS, pinned
from peers.tuning import staggered

numba.set_num_threads(min(THREADS, numba.config.NUMBA_NUM_THREADS))


@numba.njit(parallel=True, fastmath=True)
def jacobi_step(u, old):
    for i in numba.prange(1, u.shape[0] - 1):
        for j in range(u.shape[1] - 2):
            u[i, j + 1] = 0.25 * (old[i + 1, j + 1] + old[i - 1, j + 1] + old[i, j + 2] + old[i, j])
        u[i, 0] = u[i, 1]


@numba.njit(parallel=True, fastmath=True)
def heat_step(T2, T, Ci, c):
    for i in numba.prange(1, T.shape[0] - 1):
        for j in range(1, T.shape[1] - 1):
            for k in range(T.shape[2] - 2):
                mid = T[i, j, k + 1]
                T2[i, j, k + 1] = mid + c * Ci[i, j, k + 1] * (
                    (T[i + 1, j, k + 1] - 2 * mid + T[i - 1, j, k + 1])
                    + (T[i, j + 1, k + 1] - 2 * mid + T[i, j - 1, k + 1])
                    + (T[i, j, k + 2] - 2 * mid + T[i, j, k])
                )


def stepping(step, start, field, grids=(), scalars=()):
    # This compiles, and starts the threads while they can still inherit every core.
    step(start[field].copy(), start[field], *(start[name] for name in (*grids, *scalars)))

    def run(v, stopwatch):
        now, spare, *fixed = staggered(v[name] for name in (field, field, *grids))
        fixed += [v[name] for name in scalars]
        with pinned(), stopwatch:
            for _ in range(v["nt"]):
                step(spare, now, *fixed)
                now, spare = spare, now
        v[field] = now

    return Contender(run)


def jacobi2d(start):
    return stepping(jacobi_step, start, "u")


def heat3d(start):
    return stepping(heat_step, start, "T", ["Ci"], ["c"])
