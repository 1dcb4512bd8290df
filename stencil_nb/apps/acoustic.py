"""Sound between rigid walls, rho dV/dt = -∇P and dP/dt = -K ∇·V, by leapfrog steps."""

import math

from stencil_nb import fd
from stencil_nb.apps import checks
from stencil_nb.fd.grid import Values


class Acoustic:
    """The pressure `P` lies at the cells' centres, and the components of `V` on their faces.

    The fluid starts at rest. After a step, `V` is that of half a step before `time`.
    """

    def __init__(
        self, grid: fd.Grid, pressure: Values, *, modulus: float = 1.0, density: float = 1.0
    ) -> None:
        self.grid = checks.grid_of(grid, 1, 2, 3)
        # Physics
        checks.positive(modulus=modulus, density=density)
        self.modulus, self.density = float(modulus), float(density)
        # Numerics
        self.dt = 0.9 / math.sqrt(modulus / density * sum(h**-2 for h in grid.spacing))
        # Initial state
        self.time = 0.0
        self.P = grid.field("centre", pressure)
        self.V = tuple(grid.field(faces) for faces in "xyz"[: grid.ndim])
        self._last_dt = 0.0

    def step(self) -> None:
        """Advance by `dt`."""
        P, dt, h = self.P, self.dt, self.grid.spacing
        kick = (self._last_dt + dt) / 2  # From the middle of the last step to the middle of this one.
        for k, V in enumerate(self.V):
            fd.inner(V, k)[...] -= kick / (self.density * h[k]) * fd.difference(P, k)
        P -= sum(dt * self.modulus / h[k] * fd.difference(V, k) for k, V in enumerate(self.V))
        self.time, self._last_dt = self.time + dt, dt

    def run(self, steps: int) -> None:
        """Take this many steps."""
        for _ in range(steps):
            self.step()
