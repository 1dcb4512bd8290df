"""Traffic on a three-lane ring road, cell by cell, with an if/elif Riemann solver and a traffic light."""

import numpy as np

lanes, cells = 3, 37
vmax = [0.8, 1.0, 1.2]
dx, dt = 1.0, 0.5
light = 20
np.random.seed(301)
rho = np.random.uniform(0.1, 0.9, (lanes, cells))


def flow(density, top_speed=1.0):
    return top_speed * density * (1 - density)


# %% stencil strict
cars_through = 0
jammed = 0
for n in range(30):
    red = n % 12 >= 8
    F = np.zeros((lanes, cells))  # F[k][i] leaves cell i
    for k in range(lanes):
        for i in range(cells):
            left = rho[k][i]
            right = rho[k][(i + 1) % cells]
            if red and i == light:
                f = 0
            elif left <= right:
                f = min(flow(left, vmax[k]), flow(right, vmax[k]))
            elif right < 0.5 < left:
                f = flow(0.5, top_speed=vmax[k])
            else:
                f = max(flow(left, vmax[k]), flow(right, vmax[k]))
            F[k][i] = f
        cars_through += F[k][light] * dt

    for k in range(lanes):
        for i in range(cells):
            rho[k][i] = rho[k][i] - dt / dx * (F[k][i] - F[k][i - 1])
            if rho[k][i] > 0.85:
                jammed = jammed + 1

print("cars through the light:", round(cars_through, 3))
print("jammed cell-steps:", jammed)
