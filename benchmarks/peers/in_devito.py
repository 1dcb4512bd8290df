"""Devito's operators with OpenMP and autotuned blocks. A trial decides whether to block rows too."""

import devito
import numpy as np
from devito.data.allocators import DataReference
from harness import Contender

from peers.openmp import THREADS, pinned
from peers.tuning import quickest, staggered

devito.configuration["language"] = "openmp"
devito.configuration["log-level"] = "ERROR"


def allocated(kind, **options):
    """A function in NumPy's memory, which has huge pages, as every other contender's does."""
    (memory,) = staggered([np.zeros(kind(**options).shape_allocated)], aligned_cell=0)
    return kind(**options, allocator=DataReference(memory))


def applying(equations, field, start, fixed=(), options=({},)):
    """`field` and those in `fixed` have the names of the workload's arrays."""
    # The outermost cells are boundary values, so the loops leave them out.
    limits = {"nthreads": THREADS}
    for dimension in field.grid.dimensions:
        limits |= {dimension.min_name: 1, dimension.max_name: start["n"] - 2}
    for function in (field, *fixed):
        function.data[:] = start[function.name]

    def tuned(option):
        operator = devito.Operator(equations, opt=("advanced", option))
        with pinned():
            found = operator.arguments(time_M=1000, autotune=("aggressive", "destructive"), **limits)
        blocks = {name: size for name, size in found.items() if "_blk" in name and name.endswith("_size")}
        return lambda steps: operator.apply(time_M=steps - 1, **limits, **blocks)

    advance = quickest([tuned(option) for option in options], lambda advance, steps: advance(steps))

    def run(v, stopwatch):
        field.data[:] = v[field.name]
        with pinned(), stopwatch:
            advance(v["nt"])
        v[field.name] = np.asarray(field.data[v["nt"] % 2])

    return Contender(run)


def jacobi2d(start):
    grid = devito.Grid(start["u"].shape, dtype=np.float64)
    u = allocated(devito.TimeFunction, name="u", grid=grid, space_order=1)
    t, (x, y) = grid.stepping_dim, grid.dimensions
    sweep = devito.Eq(u.forward, 0.25 * (u[t, x + 1, y] + u[t, x - 1, y] + u[t, x, y + 1] + u[t, x, y - 1]))
    # On `x` itself the edge would join the sweep's loop, which could then not be blocked.
    edge = devito.SubDimension.middle("edge", x, 0, 0)
    insulate = devito.Eq(u[t + 1, edge, 0], u[t + 1, edge, 1])
    return applying([sweep, insulate], u, start, options=({}, {"blockinner": True}))


def heat3d(start):
    grid = devito.Grid(start["T"].shape, dtype=np.float64)
    T = allocated(devito.TimeFunction, name="T", grid=grid, space_order=2)
    Ci = allocated(devito.Function, name="Ci", grid=grid, space_order=0)
    curvature = T.laplace.evaluate.subs(dict.fromkeys(grid.spacing_symbols, 1))
    return applying([devito.Eq(T.forward, T + start["c"] * Ci * curvature)], T, start, [Ci])
