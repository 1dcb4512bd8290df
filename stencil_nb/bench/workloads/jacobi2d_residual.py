"""The sweeps of `jacobi2d`, until the largest change in one of them is small. That takes about `nt`."""

import numpy as np

n, nt = globals().get("size", (4096, 128))
u = np.random.default_rng(0).random((n, n))
tolerance, change, sweeps = 1.1 / nt**0.5, np.float64(np.inf), 0

# %% stencil strict
while change > tolerance:
    old = u.copy()
    u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
    u[1:-1, 0] = u[1:-1, 1]
    change = np.abs(u - old).max()
    sweeps += 1
