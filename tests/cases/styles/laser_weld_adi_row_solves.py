"""A moving laser spot on a plate by ADI: one scalar Thomas solve per row, then the same on the transpose."""

import math

import numpy as np

Nx, Ny = 22, 13
h, dt, alpha = 1e-3, 0.05, 2e-5
r = alpha * dt / (2 * h * h)
T = 293 + 5 * np.random.default_rng(304).random((Ny, Nx))
peak = T.copy()


def thomas(a, b, c, d):
    n = d.size
    b, d = b.copy(), np.array(d)
    for i in range(1, n):
        m = a[i] / b[i - 1]
        b[i] -= m * c[i - 1]
        d[i] -= m * d[i - 1]
    x = np.zeros(n)
    x[-1] = d[-1] / b[-1]
    for i in reversed(range(n - 1)):
        x[i] = (d[i] - c[i] * x[i + 1]) / b[i]
    return x


def half_step(old, heat):
    """Implicit along each row and explicit across rows, with insulated edges."""
    m, n = old.shape
    off = np.full(n, -r)
    main = (1 + 2 * r) * np.ones(n)
    main[[0, -1]] = 1 + r
    new = np.empty((m, n))
    for j in range(m):
        below, above = max(j - 1, 0), min(j + 1, m - 1)
        rhs = old[j] + r * (old[below] - 2 * old[j] + old[above]) + dt / 2 * heat[j]
        new[j, :] = thomas(off, main, off, rhs)
    return new


# %% stencil strict rtol=1e-12
Q = np.zeros_like(T)
for n in range(10):
    spot_x, spot_y = (3 + 1.5 * n) * h, (6 + math.sin(0.9 * n)) * h
    for j in range(Ny):
        for i in range(Nx):
            d = math.hypot(i * h - spot_x, j * h - spot_y)
            Q[j, i] = 9000 * math.exp(-((d / 2e-3) ** 2)) if d < 5.2e-3 else 0
    T = half_step(half_step(T, Q).T, Q.T).transpose()
    np.maximum(peak, T, out=peak)
    print(f"t = {(n + 1) * dt:.2f} s   hottest {T.max():.4g} K")
width = (peak > 600).sum(axis=0)
