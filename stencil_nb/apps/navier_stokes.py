"""Incompressible flow, dV/dt + ∇·(VV) = -∇P + nu ∇²V and ∇·V = 0, by projection on a staggered grid.

A step moves momentum explicitly, then finds the pressure whose gradient removes the divergence. That is a
Poisson problem, solved by a damped iteration from the last step's pressure.
"""

import math
from collections.abc import Sequence

import numpy as np

from stencil_nb import fd
from stencil_nb.apps import checks
from stencil_nb.fd import av_xi, av_yi, av_zi, d_xa, d_xi, d_ya, d_yi, d_za, d_zi, inn
from stencil_nb.fd.grid import Values


class NavierStokes:
    """`P` lies at the centres of a 3-D grid, and `Vx`, `Vy` and `Vz` on its faces, all with one ghost layer.

    The axes named in `periodic` wrap round. The others end in no-slip walls, and the wall at the top of y
    slides along x at the speed `lid`. The density is 1.
    """

    def __init__(
        self,
        grid: fd.Grid,
        viscosity: float,
        *,
        velocity: Sequence[Values] = (0.0, 0.0, 0.0),
        lid: float = 0.0,
        periodic: str = "",
        tolerance: float = 1e-6,
        check_every: int = 20,
        max_iterations: int = 100_000,
    ) -> None:
        self.grid = checks.grid_of(grid, 3)
        checks.positive(viscosity=viscosity, tolerance=tolerance)
        checks.rounds(check_every, max_iterations)
        checks.components("velocity", velocity, grid)
        if not set(periodic) <= set("xyz"):
            raise ValueError(f"periodic names axes, such as 'z' or 'xyz', not {periodic!r}")
        if lid and "y" in periodic:
            raise ValueError("the lid is the wall at the top of y, so y cannot be periodic")
        # Physics
        self.viscosity, self.lid = float(viscosity), float(lid)
        self._wraps = tuple(name in periodic for name in "xyz")
        # Initial state
        self.time, self.error, self.iterations = 0.0, grid.dtype.type(0), np.int64(0)
        V = [grid.field(faces, values, ghosts=1) for faces, values in zip("xyz", velocity, strict=True)]
        self.Vx, self.Vy, self.Vz = V
        self.P, self._rate = grid.field(ghosts=1), grid.field()
        # Numerics: the limits that diffusion and centred advection put on an explicit step.
        stiffness = sum(4 / h**2 for h in grid.spacing)
        speed = max(abs(lid), math.hypot(*(np.abs(inn(component)).max() for component in V)))
        self.dt = 0.9 * 2 / max(viscosity * stiffness, speed**2 / viscosity)
        # The pressure iteration is tuned to the Laplacian's slowest and fastest modes.
        self.tolerance, self.check_every, self.max_iterations = tolerance, check_every, max_iterations
        axes = zip(grid.cells, grid.spacing, self._wraps, strict=True)
        slow = min(2 / h * math.sin(math.pi / max(2, n if wraps else 2 * n)) for n, h, wraps in axes)
        fast = math.sqrt(stiffness)
        self._dtau, self._damping = 4 / (fast + slow) ** 2, ((fast - slow) / (fast + slow)) ** 2

    def step(self) -> None:
        """Advance by `dt`. `error` is then the largest divergence that is left."""
        self._fill_ghosts()
        self._move_momentum()
        self._find_pressure(self.divergence() * (1 / self.dt))
        dx, dy, dz = self.grid.spacing
        inn(self.Vx)[...] -= self.dt / dx * d_xi(self.P)
        inn(self.Vy)[...] -= self.dt / dy * d_yi(self.P)
        inn(self.Vz)[...] -= self.dt / dz * d_zi(self.P)
        self.time += self.dt

    def run(self, steps: int) -> None:
        """Take this many steps. Raises `RuntimeError` after one that misses the tolerance."""
        for _ in range(steps):
            self.step()
            if not self.error <= self.tolerance:
                break
        checks.converged("the divergence", self.error, self.tolerance)

    def divergence(self) -> np.ndarray:
        """∇·V in each cell."""
        dx, dy, dz = self.grid.spacing
        return d_xa(inn(self.Vx)) * (1 / dx) + d_ya(inn(self.Vy)) * (1 / dy) + d_za(inn(self.Vz)) * (1 / dz)

    def _fill_ghosts(self) -> None:
        for axis, wraps in enumerate(self._wraps):
            for k, V in enumerate((self.Vx, self.Vy, self.Vz)):
                if wraps:
                    fd.periodic(V, axis=axis, faces=k == axis)
                elif k != axis:
                    fd.dirichlet(V, 0, self.lid if (k, axis) == (0, 1) else 0, axis=axis, ghost=True)

    def _move_momentum(self) -> None:
        Vx, Vy, Vz, nu, dt = self.Vx, self.Vy, self.Vz, self.viscosity, self.dt
        dx, dy, dz = self.grid.spacing
        # The flux of momentum: what the flow carries, less the viscous stress.
        xx = av_xi(Vx) ** 2 - 2 * nu / dx * d_xi(Vx)
        yy = av_yi(Vy) ** 2 - 2 * nu / dy * d_yi(Vy)
        zz = av_zi(Vz) ** 2 - 2 * nu / dz * d_zi(Vz)
        xy = av_yi(Vx) * av_xi(Vy) - (nu / dy * d_yi(Vx) + nu / dx * d_xi(Vy))
        xz = av_zi(Vx) * av_xi(Vz) - (nu / dz * d_zi(Vx) + nu / dx * d_xi(Vz))
        yz = av_zi(Vy) * av_yi(Vz) - (nu / dz * d_zi(Vy) + nu / dy * d_yi(Vz))
        inn(Vx)[...] -= dt / dx * d_xa(xx) + dt / dy * d_ya(xy) + dt / dz * d_za(xz)
        inn(Vy)[...] -= dt / dx * d_xa(xy) + dt / dy * d_ya(yy) + dt / dz * d_za(yz)
        inn(Vz)[...] -= dt / dx * d_xa(xz) + dt / dy * d_ya(yz) + dt / dz * d_za(zz)
        for k, V in enumerate((Vx, Vy, Vz)):
            if not self._wraps[k]:
                fd.dirichlet(inn(V), 0, 0, axis=k)

    def _find_pressure(self, source: np.ndarray) -> None:
        P, rate, spacing = self.P, self._rate, self.grid.spacing
        rate[...] = 0
        for _ in range(checks.rounds(self.check_every, self.max_iterations)):
            for _ in range(self.check_every):
                rate[...] = self._damping * rate + (fd.laplacian(P, spacing) - source)
                inn(P)[...] += self._dtau * rate
                for axis, wraps in enumerate(self._wraps):
                    (fd.periodic if wraps else fd.neumann)(P, axis=axis)
            self.iterations += self.check_every
            self.error = self.dt * np.abs(fd.laplacian(P, spacing) - source).max()
            if not self.error > self.tolerance:
                break
