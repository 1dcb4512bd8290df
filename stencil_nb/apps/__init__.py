"""Small solvers in plain NumPy, to run as they are, to compile, or to copy from.

Making one sets up its physics, numerics and initial state. `step` takes one step, and `run` or `solve` loops.
"""

from stencil_nb.apps.acoustic import Acoustic
from stencil_nb.apps.heat import Heat
from stencil_nb.apps.navier_stokes import NavierStokes
from stencil_nb.apps.poisson import Poisson
from stencil_nb.apps.stokes import Stokes

__all__ = ["Acoustic", "Heat", "NavierStokes", "Poisson", "Stokes"]
