"""Maxwell's equations on a float32 Yee grid: dataclasses with properties, a metal mask and a running DFT."""

import cmath
import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Source:
    at: tuple
    period: float = 14.0

    @property
    def omega(self):
        return 2 * math.pi / self.period

    def __call__(self, n):
        return min(1.0, n / 10) * math.sin(self.omega * n)


@dataclass
class Yee:
    eps: np.ndarray
    metal: np.ndarray
    courant: float = 0.5
    probe: list = field(default_factory=list)

    def __post_init__(self):
        nx, ny = self.eps.shape
        self.Ez = np.zeros((nx, ny), dtype=np.float32)
        self.Hx = np.zeros((nx, ny - 1), dtype=np.float32)
        self.Hy = np.zeros((nx - 1, ny), dtype=np.float32)

    @property
    def curl_H(self):
        return (self.Hy[1:] - self.Hy[:-1])[:, 1:-1] - (self.Hx[:, 1:] - self.Hx[:, :-1])[1:-1]

    def advance(self, n, *sources):
        self.Hx -= self.courant * (self.Ez[:, 1:] - self.Ez[:, :-1])
        self.Hy += self.courant * (self.Ez[1:] - self.Ez[:-1])
        self.Ez[1:-1, 1:-1] += self.courant / self.eps[1:-1, 1:-1] * self.curl_H
        for source in sources:
            self.Ez[source.at] += source(n)
        self.Ez[self.metal] = 0
        self.probe.append(np.abs(self.Ez).max())


eps = np.random.default_rng(305).uniform(1, 1.1, (31, 17)).astype(np.float32)
eps[:, 6:11] *= 2.25
iris = np.zeros(eps.shape, bool)
iris[12, :5] = iris[12, 12:] = True
guide = Yee(eps, metal=iris)
feeds = [Source((4, 8)), Source(at=(5, 7), period=20.0)]
phasor = np.zeros(eps.shape, dtype=np.complex64)

# %% stencil strict rtol=1e-5
for n in range(50):
    guide.advance(n, *feeds)
    phasor += guide.Ez * cmath.exp(-1j * feeds[0].omega * n)
amplitude = abs(phasor) / 25
print(f"largest amplitude {amplitude.max():.2f}")
