"""Dye and floats in a wind-driven gyre: departure points, bilinear gathers and a closure for the flow."""

import numpy as xp

ny, nx = 18, 29
J, K = xp.indices((ny, nx))
psi = 6 * xp.sin(xp.pi * J / (ny - 1)) * xp.sin(xp.pi * (K / (nx - 1)) ** 0.7)
rng = xp.random.default_rng(303)
dye = rng.random((ny, nx))
floats = rng.uniform((3, 3), (ny - 4, nx - 4), size=(11, 2))


def sample(field, y, x):
    rows, cols = field.shape
    y = xp.clip(y, 0, rows - 1)
    x = x.clip(0, cols - 1)
    j = xp.minimum(xp.floor(y).astype(xp.intp), rows - 2)
    i = xp.minimum(x.astype("int64"), cols - 2)
    b, a = y - j, x - i
    south = (1 - a) * field[j, i] + a * field[j, i + 1]
    north = (1 - a) * field[j + 1, i] + a * field[j + 1, i + 1]
    return (1 - b) * south + b * north


def make_tracker(stream, dt):
    dpsi_dy, dpsi_dx = xp.gradient(stream)
    u, v = -dpsi_dy, dpsi_dx

    def track(y, x, sign=+1):
        ym = y + sign * dt / 2 * sample(v, y, x)
        xm = x + sign * dt / 2 * sample(u, y, x)
        return y + sign * dt * sample(v, ym, xm), x + sign * dt * sample(u, ym, xm)

    return track


# %% stencil strict
days = 12
track = make_tracker(psi, dt=0.7)
paths = xp.empty((days, *floats.shape))
for day in range(days):
    dye = sample(dye, *track(J, K, sign=-1))
    floats[:, 0], floats[:, 1] = track(*floats.T)
    paths[day, ...] = floats
print("first float at (%.2f, %.2f)" % tuple(floats[0]))
