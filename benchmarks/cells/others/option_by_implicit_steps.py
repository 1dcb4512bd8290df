"""An American option by implicit steps with a banded solve, for several volatilities, under a bar."""

import numpy as np
from scipy.linalg import solve_banded
from tqdm import trange

price = np.linspace(0, 300, 401)
payoff, j = np.maximum(100 - price, 0), np.arange(401)


def value(volatility, steps=5000, rate=0.05):
    dt = 1 / steps
    spread, drift = 0.5 * dt * (volatility * j) ** 2, 0.5 * dt * rate * j
    bands = np.zeros((3, 401))
    bands[0, 1:], bands[1], bands[2, :-1] = (
        -(spread + drift)[:-1],
        1 + 2 * spread + dt * rate,
        (drift - spread)[1:],
    )
    v, boundary = payoff.copy(), []
    for _ in trange(steps, disable=True):
        v = np.maximum(solve_banded((1, 1), bands, v), payoff)
        v[0], v[-1] = 100, 0
        boundary.append(np.sum(v <= payoff))
    return v, boundary


# %% stencil rtol=1e-9
values = {volatility: value(volatility) for volatility in (0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45)}
