"""Poisson's equation, -∇²u = f, by Jacobi's method, red-black Gauss-Seidel or multigrid."""

import numpy as np

from stencil_nb import fd
from stencil_nb.apps import checks
from stencil_nb.fd.grid import Values

_METHODS = ("jacobi", "red-black", "multigrid")


class Poisson:
    """`u` and `f` lie on the vertices of a 1-D, 2-D or 3-D grid. The boundary keeps its initial values."""

    def __init__(
        self, grid: fd.Grid, source: Values = 0.0, *, initial: Values = 0.0, method: str = "multigrid"
    ) -> None:
        self.grid = checks.grid_of(grid, 1, 2, 3, least=2)
        if method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}")
        # Physics
        self.f = grid.field("vertex", source)
        # Numerics
        self._method = method
        self._weight = 1 / sum(2 / h**2 for h in grid.spacing)
        red = fd.inn(np.asarray(sum(np.indices(self.f.shape, sparse=True)))) % 2 == 0
        self._colours = red, ~red
        self._coarse: Poisson | None = None
        if method == "multigrid" and all(n % 2 == 0 and n > 2 for n in grid.cells):
            self._coarse = Poisson(fd.Grid([n // 2 for n in grid.cells], grid.lengths, dtype=grid.dtype))
            self._correction = grid.field("vertex")
        # Initial state
        self.error, self.iterations = grid.dtype.type(np.inf), np.int64(0)
        self.u = grid.field("vertex", initial)

    def step(self) -> None:
        """One sweep, or one V-cycle."""
        if self._method == "jacobi":
            fd.inn(self.u)[...] += self._weight * self.residual()
        elif self._method == "red-black":
            self._red_black()
        else:
            self._v_cycle()
        self.iterations += 1

    def solve(
        self, tolerance: float = 1e-6, *, check_every: int = 1, max_iterations: int = 1_000_000
    ) -> None:
        """Iterate until `error`, the largest residual, is within the tolerance."""
        for _ in range(checks.rounds(check_every, max_iterations)):
            for _ in range(check_every):
                self.step()
            self.error = np.abs(self.residual()).max()
            if not self.error > tolerance:
                break
        checks.converged("the residual", self.error, tolerance)

    def residual(self) -> np.ndarray:
        """f + ∇²u at the inner vertices."""
        return fd.inn(self.f) + fd.laplacian(self.u, self.grid.spacing)

    def _red_black(self) -> None:
        for colour in self._colours:
            fd.inn(self.u)[...] += np.where(colour, self._weight * self.residual(), 0)

    def _v_cycle(self) -> None:
        coarse = self._coarse
        if coarse is None:
            # A sweep gains about (pi / n)**2, so these leave a hundredth of the error.
            for _ in range(max(self.grid.cells) ** 2 // 2):
                self._red_black()
            return
        # Two means weight each axis by 1/4, 1/2, 1/4. That both restricts, and interpolates between zeros.
        every_other = (slice(None, None, 2),) * self.grid.ndim
        self._red_black()
        fd.inn(coarse.f)[...] = fd.av(fd.av(self.residual()))[every_other]
        coarse.u[...] = 0
        coarse._v_cycle()
        self._correction[every_other] = 2**self.grid.ndim * coarse.u
        fd.inn(self.u)[...] += fd.av(fd.av(self._correction))
        self._red_black()
