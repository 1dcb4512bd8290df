"""Leaky-aquifer drawdown by a cell-centred W-cycle: lists of levels, red-black masks and reshaped blocks."""

from typing import NamedTuple

import numpy as np


class Level(NamedTuple):
    head: np.ndarray
    rhs: np.ndarray
    red: np.ndarray
    h: float


def build(ny, nx, h):
    red = np.add.outer(np.arange(ny), np.arange(nx)) % 2 == 0
    here = Level(np.zeros((ny, nx)), np.zeros((ny, nx)), red, h)
    return [here] if ny % 2 or nx % 2 else [here, *build(ny // 2, nx // 2, 2 * h)]


LEAK = 0.05
levels = build(12, 20, 1.0)
levels[0].rhs[:] = 0.02 * np.random.default_rng(314).random((12, 20))
wells = (np.array([3, 8, 6]), np.array([4, 15, 9]))
pumping = np.array([1.5, 0.8, 2.0])


def defect(level):
    u, f, _, h = level
    g = np.vstack([u[:1], u, u[-1:]])
    g = np.hstack([g[:, :1], g, g[:, -1:]])
    return f - LEAK * u + (g[2:, 1:-1] + g[:-2, 1:-1] + g[1:-1, 2:] + g[1:-1, :-2] - 4 * u) / h**2


def cycle(levels, visits=2):
    fine, *coarser = levels

    def smooth(times=1):
        for colour in [fine.red, ~fine.red] * times:
            fine.head[colour] += defect(fine)[colour] / (4 / fine.h**2 + LEAK)

    smooth()
    if not coarser:
        return smooth(times=2)
    ny, nx = coarser[0].head.shape
    coarser[0].rhs[...] = defect(fine).reshape(ny, 2, nx, 2).mean(axis=(1, 3))
    coarser[0].head.fill(0.0)
    for _ in range(visits):
        cycle(coarser, visits=visits)
    blocks = fine.head.reshape(ny, 2, nx, 2)
    blocks += coarser[0].head[:, None, :, None]
    smooth()


# %% stencil strict rtol=1e-12
levels[0].rhs[wells] -= pumping
at_wells = np.zeros((2, len(pumping)))
for k, row in enumerate(at_wells):
    cycle(levels)
    row[:] = levels[0].head[wells]
    print(f"cycle {k}: defect {np.linalg.norm(defect(levels[0])):.2e}")
