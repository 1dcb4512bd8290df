"""A cold plasma oscillation by particle-in-cell: charge scattered in a loop, the field gathered by index."""

from math import floor, pi

import numpy as np

NG, NP = 24, 170
L = 2 * pi
dx, dt = L / NG, 0.1
rng = np.random.default_rng(302)
xp = (np.arange(NP) + 0.5) * L / NP
xp = np.mod(xp + 0.1 * np.sin(xp), L)
vp = rng.normal(0, 0.02, NP)
visits = np.zeros(NG, dtype=np.int32)


def deposit(positions):
    n = np.zeros(NG)
    for x in positions:
        cell = floor(x / dx)
        share = x / dx - cell
        n[cell % NG] += 1 - share
        n[(cell + 1) % NG] += share
    return n * NG / len(positions)


def gauss_law(charge):
    edge = np.empty(NG)
    running = 0.0
    for g, q in enumerate(charge):
        running += q * dx
        edge[g] = running
    edge -= edge.mean()
    return (edge + np.roll(edge, 1)) / 2


# %% stencil strict rtol=1e-12
kinetic, field = [], []
for step in range(25):
    E = gauss_law(1 - deposit(xp))
    j = (xp // dx).astype(int)
    w = xp / dx - j
    vp -= dt * ((1 - w) * E[j] + w * E[(j + 1) % NG])
    xp += dt * vp
    xp %= L
    visits[j[vp > 0]] += 1  # once per cell, however many electrons move right in it
    kinetic.append(0.5 * L / NP * np.dot(vp, vp))
    field.append(0.5 * dx * E.dot(E))
print(f"energy {kinetic[0] + field[0]:.4f} -> {kinetic[-1] + field[-1]:.4f}")
