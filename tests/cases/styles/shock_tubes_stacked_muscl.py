"""Two shock tubes at once by MUSCL and Rusanov, with a stacked state, Ellipsis and concatenated ghosts."""

import numpy as np
from numpy import abs as fabs
from numpy import maximum, sqrt, where

GAMMA = 1.4
n = 41
dx = 1 / n
x = (np.arange(n) + 0.5) * dx
rng = np.random.default_rng(311)
rho0 = where(x < 0.5, 1.0, np.array([[0.125], [0.4]])) + 0.01 * rng.random((2, n))
p0 = where(x < 0.5, 1.0, np.array([[0.1], [0.3]]))
U = np.array([rho0, np.zeros((2, n)), p0 / (GAMMA - 1)])
lo, hi = (..., slice(None, -1)), (..., slice(1, None))


def minmod(a, b):
    slope = np.zeros_like(a)
    agree = a * b > 0
    slope[agree] = where(fabs(a) < fabs(b), a, b)[agree]
    return slope


def euler_flux(Q):
    rho, m, E = Q
    u = m / rho
    p = (GAMMA - 1) * (E - 0.5 * m * u)
    return np.stack((m, m * u + p, (E + p) * u)), fabs(u) + sqrt(GAMMA * p / rho)


def residual(Q, limiter=None):
    G = np.concatenate([Q[..., :1], Q[..., :1], Q, Q[..., -1:], Q[..., -1:]], axis=-1)
    jump = G[hi] - G[lo]
    slope = 0.0 if limiter is None else limiter(jump[lo], jump[hi])
    QL, QR = (G[..., 1:-1] + slope / 2)[lo], (G[..., 1:-1] - slope / 2)[hi]
    (FL, sL), (FR, sR) = euler_flux(QL), euler_flux(QR)
    F = (FL + FR) / 2 - maximum(sL, sR)[None] * (QR - QL) / 2
    return (F[lo] - F[hi]) / dx


# %% stencil strict
t, t_end = 0, 0.12
frames = [U[0].copy()]
while t < t_end - 1e-12:
    dt = min(0.4 * dx / euler_flux(U)[1].max(), t_end - t)
    half = U + dt / 2 * residual(U)
    U[...] = U + dt * residual(half, limiter=minmod)
    t += dt
    frames.append(U[0].copy())
movie = np.stack(frames).transpose(1, 0, 2)
fastest = np.max(U[1] / U[0], axis=1, keepdims=True)
print(len(frames), "frames; fastest gas", np.round(fastest.ravel(), 3))
