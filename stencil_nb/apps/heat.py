"""Heat diffusion, c dT/dt = k ∇²T, by explicit steps."""

from stencil_nb import fd
from stencil_nb.apps import checks
from stencil_nb.fd.grid import Values


class Heat:
    """The temperature `T` lies on the vertices of a 3-D grid. A step leaves its boundary alone."""

    def __init__(
        self, grid: fd.Grid, temperature: Values, *, conductivity: float = 1.0, capacity: Values = 1.0
    ) -> None:
        self.grid = checks.grid_of(grid, 3, least=2)
        # Physics
        c = grid.field("vertex", capacity)
        checks.positive(conductivity=conductivity)
        checks.positive_field(capacity=c)
        self._diffusivity = float(conductivity) / c
        # Numerics
        self.dt = 0.9 / (2 * float(self._diffusivity.max()) * sum(h**-2 for h in grid.spacing))
        # Initial state
        self.time = 0.0
        self.T = grid.field("vertex", temperature)

    def step(self) -> None:
        """Advance by `dt`."""
        warming = fd.inn(self._diffusivity) * fd.laplacian(self.T, self.grid.spacing)
        fd.inn(self.T)[...] += self.dt * warming
        self.time += self.dt

    def run(self, steps: int) -> None:
        """Take this many steps."""
        for _ in range(steps):
            self.step()
