"""A solute carried by a five-speed lattice, in a class, with the speeds in a list of tuples."""

import numpy as np


class Solute:
    speeds = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)]
    weights = [1 / 3] + [1 / 6] * 4

    def __init__(self, n):
        y, x = np.mgrid[:n, :n] * 2 * np.pi / n
        self.ux, self.uy = 0.05 * np.sin(y), 0.05 * np.cos(x)
        self.g = np.array([w * (1 + np.sin(x)) for w in self.weights])
        self.mass = []

    def step(self, omega):
        c = sum(self.g[i] for i in range(5))
        for i, ((cx, cy), w) in enumerate(zip(self.speeds, self.weights)):
            target = w * c * (1 + 3 * (cx * self.ux + cy * self.uy))
            self.g[i] = np.roll((1 - omega) * self.g[i] + omega * target, (cy, cx), axis=(0, 1))
        self.mass.append(c.sum())


def simulate(steps):
    model = Solute(200)
    for _ in range(steps):
        model.step(1.4)
    return model.g, model.mass


# %% stencil rtol=1e-9
g, mass = simulate(1300)
