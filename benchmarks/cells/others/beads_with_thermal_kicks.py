"""Overdamped beads with thermal kicks from the legacy generator, and observables in a dict of lists."""

import numpy as np

np.random.seed(3)
beads, dt, temperature = 2000, 1e-3, 0.3
x = np.linspace(0, 1, beads)
observed = {"time": [], "spread": [], "energy": []}

# %% stencil strict rtol=1e-9
for step in range(1, 25_001):
    stretch = np.diff(x)
    force = x - x**3
    force[:-1] += 5 * stretch
    force[1:] -= 5 * stretch
    x = x + dt * force + np.sqrt(2 * temperature * dt) * np.random.randn(beads)
    if step % 10 == 0:
        observed["time"].append(step * dt)
        observed["spread"].append(float(x.std()))
        observed["energy"].append(2.5 * np.sum(stretch**2))
