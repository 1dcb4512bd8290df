"""Creeping flow, ∇·(2 eta e(V)) - ∇P + f = 0 and ∇·V = 0, by pseudo-transient iteration.

The force that is out of balance accelerates the fluid against a drag, and divergence lowers the pressure.
Errors then leave as damped waves, in a number of iterations that grows with the grid's side, not its square.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from stencil_nb import fd
from stencil_nb.apps import checks
from stencil_nb.fd import difference, inner
from stencil_nb.fd.grid import Values


class Stokes:
    """`P` and the viscosity lie at the centres of a 2-D or 3-D grid, and `V` and the force on its faces.

    The walls are free-slip. `P` is found up to a constant.
    """

    def __init__(self, grid: fd.Grid, force: Sequence[Values], *, viscosity: Values = 1.0) -> None:
        self.grid = checks.grid_of(grid, 2, 3, least=2)
        checks.components("force", force, grid)
        faces = "xyz"[: grid.ndim]
        # Physics
        self._force = tuple(inner(grid.field(faces[k], values), k) for k, values in enumerate(force))
        self._eta = eta = grid.field("centre", viscosity)
        checks.positive_field(viscosity=eta)
        # For each pair of axes, the viscosity and the shear stress on the edges. The walls bear none.
        self._edges = tuple(
            (i, j, fd.harmonic_mean(eta, i, j), grid.field(faces[i] + faces[j]))
            for i, j in itertools.combinations(range(grid.ndim), 2)
        )
        # Numerics: the longest stable step for the stiffest fluid nearby, and a drag for the longest wave.
        dtau = 0.4 / sum(h**-2 for h in grid.spacing)
        stiffest = fd.maxloc(np.pad(eta, 1, "edge"))
        self._dtau = tuple(dtau / fd.mean(stiffest, k) for k in range(grid.ndim))
        self._drag = 2 * math.pi * math.sqrt(2 * dtau) / max(grid.lengths)
        self._scale = max(float(np.abs(component).max()) for component in self._force) or 1.0
        # Initial state
        self.error, self.iterations = grid.dtype.type(np.inf), np.int64(0)
        self.P = grid.field("centre")
        self.V = tuple(grid.field(name) for name in faces)
        self._rate = tuple(np.zeros_like(dtau) for dtau in self._dtau)

    def step(self) -> None:
        """One iteration."""
        self.P -= 2 / 3 * self._drag * self._eta * self.divergence()
        for rate, imbalance in zip(self._rate, self.imbalance(), strict=True):
            rate[...] = (rate + imbalance) * (1 / (1 + self._drag))
        for k, V in enumerate(self.V):
            inner(V, k)[...] += self._dtau[k] * self._rate[k]
        self.iterations += 1

    def solve(
        self, tolerance: float = 1e-6, *, check_every: int = 50, max_iterations: int = 1_000_000
    ) -> None:
        """Iterate until `error`, the largest residual over the largest force, is within the tolerance."""
        for _ in range(checks.rounds(check_every, max_iterations)):
            for _ in range(check_every):
                self.step()
            worst = np.abs(self._eta * self.divergence()).max() / max(self.grid.lengths)
            for imbalance in self.imbalance():
                worst = np.maximum(worst, np.abs(imbalance).max())
            self.error = worst / self._scale
            if not self.error > tolerance:
                break
        checks.converged("the residual", self.error, tolerance)

    def divergence(self) -> np.ndarray:
        """∇·V in each cell."""
        first, *rest = [self._slope(V, k) for k, V in enumerate(self.V)]
        return sum(rest, first)

    def imbalance(self) -> list[np.ndarray]:
        """The net force on the inner faces across each axis."""
        V, slope = self.V, self._slope
        for i, j, eta, shear in self._edges:
            inner(shear, i, j)[...] = eta * (slope(inner(V[i], i), j) + slope(inner(V[j], j), i))
        return [
            sum(
                [slope(inner(shear, k), j if k == i else i) for i, j, _, shear in self._edges if k in (i, j)],
                slope(2 * self._eta * slope(V[k], k) - self.P, k) + force,
            )
            for k, force in enumerate(self._force)
        ]

    def _slope(self, A: np.ndarray, axis: int) -> np.ndarray:
        return difference(A, axis) * (1 / self.grid.spacing[axis])
