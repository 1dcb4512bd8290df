"""A spatial SEIR epidemic held in a dict of fields, with a generic Heun step and **kwargs for the rates."""

import numpy as np

rng = np.random.default_rng(310)
people = rng.uniform(200, 900, (12, 19))
seeded = np.where(rng.random(people.shape) < 0.05, 10.0, 0.0)
state = {"S": people - seeded, "E": np.zeros_like(people), "I": seeded, "R": 0 * people}
mobility = {"S": 0.05, "E": 0.05, "I": 0.01}
rates = {"beta": 0.9, "incubation": 4.0, "recovery": 6.0}


def commute(a):
    b = np.pad(a, pad_width=1, mode="symmetric")
    return b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] - 4 * a


def seir(y, lockdown, beta, incubation=5.0, recovery=7.0, **unused):
    contact = np.full_like(y["S"], beta)
    contact[lockdown] *= 0.35
    infections = contact * y["S"] * y["I"] / sum(y.values())
    flows = [infections, y["E"] / incubation, y["I"] / recovery]
    change = {name: mobility.get(name, 0.0) * commute(a) for name, a in y.items()}
    for source, sink, flow in zip("SEI", "EIR", flows):
        change[source] -= flow
        change[sink] += flow
    return change


def heun(f, y, dt, *args, **kwargs):
    k1 = f(y, *args, **kwargs)
    k2 = f({key: y[key] + dt * k1[key] for key in y}, *args, **kwargs)
    for key in y:
        y[key] += 0.5 * dt * (k1[key] + k2[key])


# %% stencil strict rtol=1e-12
curves = {name: [] for name in state}
closed_days = np.zeros(people.shape, dtype=int)
for day in range(1, 21):
    closed = state["I"] / people > 0.03
    closed_days += closed
    heun(seir, state, 1.0, closed, label="baseline", **rates)
    for name, a in state.items():
        curves[name].append(float(np.sum(a)))
    print(f"day {day:2d}: {curves['I'][-1]:.4g} ill, {np.count_nonzero(closed)} districts closed")
by_row = np.stack([a.mean(axis=1) for a in state.values()], axis=-1)
