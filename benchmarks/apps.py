"""T_eff of the heat and Navier-Stokes apps on each target. Usage: apps.py [SIDE]

Heat has SIDE³ vertices and the cavity (SIDE / 2)³ cells. The targets are checked against each other at that
size, and against NumPy on a small grid.
"""

import sys

import numpy as np
from harness import describe_machine, race, ratios, spread

import stencil_nb
from stencil_nb import apps, fd

ROUNDS = 4


def waves(x, y, z):
    return np.sin(7 * x) * np.cos(5 * y) * np.sin(3 * z)


def heat(side):
    return apps.Heat(fd.Grid((side - 1,) * 3), waves, capacity=lambda x, y, z: 1 + x * y + z)


def cavity(side):
    # The tolerance is never met, so every target does the same 20 pressure iterations a step.
    grid = fd.Grid((side // 2,) * 3)
    vortex = (
        lambda x, y, z: 2 * np.sin(np.pi * x) * np.cos(np.pi * y) * np.cos(np.pi * z),
        lambda x, y, z: -np.cos(np.pi * x) * np.sin(np.pi * y) * np.cos(np.pi * z),
        lambda x, y, z: -np.cos(np.pi * x) * np.cos(np.pi * y) * np.sin(np.pi * z),
    )
    return apps.NavierStokes(grid, 0.01, velocity=vortex, lid=1, tolerance=1e-300, max_iterations=20)


APPS = {"Heat": (heat, 32, ["T"]), "NavierStokes": (cavity, 4, ["Vx", "Vy", "Vz", "P"])}


def measure(name, side, targets):
    make, steps, fields = APPS[name]
    cell, reports = f"for _ in range({steps}):\n    app.step()", {}

    def on(target):
        def run(variables):
            report = stencil_nb.run(cell, variables, target, strict=target != "numpy")
            reports.setdefault(target, []).append(report)
            variables.update({field: getattr(variables["app"], field) for field in fields})

        return run

    race({target: on(target) for target in ["numpy", *targets]}, lambda: {"app": make(40)}, fields, 0)
    race({target: on(target) for target in targets}, lambda: {"app": make(side)}, fields, ROUNDS)
    seconds = {target: [report.run_seconds for report in reports[target][-ROUNDS:]] for target in targets}
    for target in targets:
        timed = reports[target][-ROUNDS:]
        columns = (
            timed[0].target,
            spread(seconds[target], " s"),
            spread([report.transfer_seconds for report in timed], " s"),
            spread([report.throughput for report in timed]),
            spread(ratios(seconds["numba"], seconds[target])) if target != "numba" else "",
        )
        print(f"| `{name}` | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    describe_machine()
    available = {target.name for target in stencil_nb.targets() if target.available}
    print("| App | Target | Run | Transfers | T_eff, GB/s | Times Numba's speed |\n|---|---|---|---|---|---|")
    for each in APPS:
        measure(
            each,
            int(sys.argv[1]) if sys.argv[1:] else 256,
            [t for t in ("numba", "jax", "cupy") if t in available],
        )
