"""An American put priced twice: a binomial tree on shrinking slices, and projected SOR in a while loop."""

from math import exp, sqrt

import numpy as np

K, rate, sigma, expiry = 50.0, 0.06, 0.35, 0.75
spots = np.array([42.0, 50.0, 56.0])

# %% stencil strict rtol=1e-12
# (a) Cox-Ross-Rubinstein, all three spots at once
N = 28
up = exp(sigma * sqrt(expiry / N))
disc = exp(-rate * expiry / N)
p = (1 / disc - 1 / up) / (up - 1 / up)
stock = np.zeros((N + 1, N + 1))
for i in range(N + 1):
    for j in range(i + 1):
        stock[i, j] = up ** (2 * j - i)
value = np.maximum(K - spots[:, None] * stock[N], 0)
for i in range(N - 1, -1, -1):
    hold = disc * (p * value[:, 1:i + 2] + (1 - p) * value[:, :i + 1])
    value[:, :i + 1] = np.maximum(hold, K - spots[:, None] * stock[i, :i + 1])

# (b) implicit finite differences
M, steps = 30, 9
dt = expiry / steps
S = np.linspace(0, 150, M + 1)
payoff = (K - S).clip(min=0)
V = np.zeros((M + 1, steps + 1))
V[:, -1] = payoff
sweeps = []
for n in range(steps, 0, -1):
    V[:, n - 1] = V[:, n]
    error, count = float("inf"), 0
    while error > 1e-8:
        error = 0
        for m in range(1, M):
            a = 0.5 * dt * (sigma**2 * m * m - rate * m)
            c = 0.5 * dt * (sigma**2 * m * m + rate * m)
            gs = (V[m, n] + a * V[m - 1, n - 1] + c * V[m + 1, n - 1]) / (1 + a + c + rate * dt)
            new = max(payoff[m], V[m, n - 1] + 1.2 * (gs - V[m, n - 1]))
            error += (new - V[m, n - 1]) ** 2
            V[m, n - 1] = new
        count += 1
    sweeps.append(count)
print("tree {:.3f}, grid {:.3f}, sweeps {}".format(value[1, 0], V[10, 0], sweeps))
