"""Shallow water on a staggered grid with a tracer: thirty statements, of the kind that people edit."""

import numpy as np

n, nt = globals().get("size", (256, 500))
nx = ny = n
dx = dy = 1 / nx
g = 9.81
dt = 1e-4
nu = 1e-3
kap = 1e-3
f0 = 1.0
cd = 1e-3
x = (np.arange(nx) + 0.5) * dx
H = 1 + 0.1 * np.exp(-100 * ((x[:, None] - 0.5) ** 2 + (x[None, :] - 0.5) ** 2))
B = 0.05 * np.sin(6 * x)[:, None] * np.ones(ny)
U = np.zeros((nx + 1, ny))
V = np.zeros((nx, ny + 1))
C = H.copy()
S = H.copy()
# %% stencil strict
for it in range(nt):
    eta = H + B
    Hx = 0.5 * (H[1:] + H[:-1])
    Hy = 0.5 * (H[:, 1:] + H[:, :-1])
    Uc = 0.5 * (U[1:] + U[:-1])
    Vc = 0.5 * (V[:, 1:] + V[:, :-1])
    K = 0.5 * (Uc**2 + Vc**2)
    div = np.diff(U, axis=0) / dx + np.diff(V, axis=1) / dy
    txx = 2 * nu * (np.diff(U, axis=0) / dx - div / 3)
    tyy = 2 * nu * (np.diff(V, axis=1) / dy - div / 3)
    txy = nu * (np.diff(U[1:-1], axis=1) / dy + np.diff(V[:, 1:-1], axis=0) / dx)
    sp = np.sqrt(2 * K)
    Ru = -np.diff(g * eta + K - txx, axis=0) / dx + f0 * 0.5 * (Vc[1:] + Vc[:-1])
    Rv = -np.diff(g * eta + K - tyy, axis=1) / dy - f0 * 0.5 * (Uc[:, 1:] + Uc[:, :-1])
    Ru[:, 1:-1] += np.diff(txy, axis=1) / dy
    Rv[1:-1] += np.diff(txy, axis=0) / dx
    U[1:-1] += dt * (Ru - cd * 0.5 * (sp[1:] + sp[:-1]) * U[1:-1] / Hx)
    V[:, 1:-1] += dt * (Rv - cd * 0.5 * (sp[:, 1:] + sp[:, :-1]) * V[:, 1:-1] / Hy)
    Fx = Hx * U[1:-1]
    Fy = Hy * V[:, 1:-1]
    qx = np.where(Fx > 0, C[:-1], C[1:]) * Fx - kap * np.diff(C, axis=0) / dx
    qy = np.where(Fy > 0, C[:, :-1], C[:, 1:]) * Fy - kap * np.diff(C, axis=1) / dy
    H[1:-1, 1:-1] -= dt * (np.diff(Fx[:, 1:-1], axis=0) / dx + np.diff(Fy[1:-1], axis=1) / dy)
    C[1:-1, 1:-1] -= dt * (np.diff(qx[:, 1:-1], axis=0) / dx + np.diff(qy[1:-1], axis=1) / dy)
    S += dt * 0.1 * (C - S)
    H[0] = H[1]
    H[-1] = H[-2]
    H[:, 0] = H[:, 1]
    H[:, -1] = H[:, -2]
    C[0] = C[1]
    C[-1] = C[-2]
