"""A valley glacier in the shallow-ice approximation, with gradients, padding, masks and a line per year."""

from collections import namedtuple

import numpy as np

Climate = namedtuple("Climate", "ela lapse cap")
Budget = namedtuple("Budget", ["year", "volume", "area"])

dx, dy, dt = 200.0, 150.0, 0.1
GAMMA = 2e-5
Y, X = np.mgrid[0:15, 0:26]
bed = 3000 - 25.0 * X + 4.0 * (Y - 7) ** 2 + np.random.default_rng(307).normal(0, 2, X.shape)
ice = np.maximum(0, 120 - 0.9 * (X - 10) ** 2 - 4.0 * (Y - 7) ** 2)
climate = Climate(ela=2780.0, lapse=0.008, cap=1.0)


def mass_balance(surface, ela, lapse, cap):
    b = lapse * (surface - ela)
    return np.clip(b, None, cap, out=b)


def flux_divergence(H, S):
    Sy, Sx = np.gradient(S, dy, dx)
    D = np.pad(GAMMA * H**5 * (Sx**2 + Sy**2), 1, mode="edge")
    S = np.pad(S, ((1, 1), (1, 1)), "edge")
    qx = 0.5 * (D[1:-1, 1:] + D[1:-1, :-1]) * (S[1:-1, 1:] - S[1:-1, :-1]) / dx
    qy = 0.5 * (D[1:, 1:-1] + D[:-1, 1:-1]) * (S[1:, 1:-1] - S[:-1, 1:-1]) / dy
    return (qx[:, 1:] - qx[:, :-1]) / dx + (qy[1:] - qy[:-1]) / dy


# %% stencil strict rtol=1e-12
record = []
for year in range(2000, 2008):
    climate = climate._replace(ela=climate.ela + 5)
    for _ in range(round(1 / dt)):
        surface = bed + ice
        ice += dt * (flux_divergence(ice, surface) + mass_balance(surface, *climate))
        ice[ice < 0] = 0
    covered = ice > 1.0
    snout = covered & (surface < climate.ela)
    ice[snout] -= 0.002 * ice[snout]
    record.append(Budget(year, ice.sum() * dx * dy / 1e9, int(covered.sum())))
    print(f"{year}: {record[-1].volume:.4f} km3, mean thickness {ice[covered].mean():.1f} m")
centre_line = ice.max(axis=0)
has_ice = covered.any(axis=1)
