"""Damped spin precession in a thin film, with a list of energy-term objects and a normalising setter."""

import numpy as np
import numpy.linalg as la


def cross(a, b):
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


class Term:
    def __init__(self, strength):
        self.strength = strength

    def energy(self, m):
        return -0.5 * np.sum(m * self.field(m))


class Exchange(Term):
    def field(self, m):
        p = np.pad(m, [(1, 1), (1, 1), (0, 0)], mode="wrap")
        return self.strength * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * m)


class Anisotropy(Term):
    def __init__(self, strength, axis=(0, 0, 1)):
        super().__init__(strength)
        self.axis = np.array(axis) / la.norm(axis)

    def field(self, m):
        return self.strength * (m * self.axis).sum(axis=-1, keepdims=True) * self.axis


class Film:
    damping = 0.6

    def __init__(self, m, *terms):
        self.m = m
        self.terms = list(terms)

    @property
    def m(self):
        return self._m

    @m.setter
    def m(self, vectors):
        self._m = vectors / la.norm(vectors, axis=2)[:, :, np.newaxis]

    def relax(self, steps, dt=0.04, watch=None):
        for step in range(steps):
            torque = cross(self.m, sum(term.field(self.m) for term in self.terms))
            self.m = self.m - dt * (torque + self.damping * cross(self.m, torque))
            if watch is not None:
                watch(step, self)


start = np.random.default_rng(312).normal((0.5, 0, 1), 0.3, size=(9, 14, 3))
film = Film(start, Exchange(1.0), Anisotropy(0.7, axis=(0, 1, 2)))
log = []

# %% stencil strict rtol=1e-12
film.relax(24, watch=lambda step, f: log.append((step, f.m.mean(axis=(0, 1)))))
for number, term in enumerate(film.terms, start=1):
    print(number, type(term).__name__, format(term.energy(film.m), ".4g"))
spins = film.m.reshape(-1, 3).T
