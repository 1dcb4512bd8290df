"""Dense products on MPI ranks, against NumPy's BLAS threads. Usage: dense_ranks.py [RANKS] [SIZE] [ROUNDS]"""

import sys

import numpy as np
from harness import Contender, describe_machine, print_header, print_row, race, ratios, spread

import stencil_nb

CASES = [
    ("out = A @ B", 3, "A[0, 0] += 1"),
    ("out = X.T @ X", 20, "X[0, 0] += 1"),
    ("out = A @ x", 200, "x = out / np.linalg.norm(out)"),
    ("out = x @ A", 200, "x = out / np.linalg.norm(out)"),
]
"""A product, its steps, and a line that makes each step need it anew."""


def main(ranks=2, size=3000, rounds=5):
    describe_machine()
    print_header("Product", "NumPy", f"{ranks} ranks", "Ranks' speed over NumPy's", "Scatter and gather")
    rng = np.random.default_rng(0)
    shapes = {"A": (size, size), "B": (size, size), "X": (size * size // 60, 60), "x": size}
    arrays = {name: rng.random(shape) for name, shape in shapes.items()}

    def fresh():
        return {"np": np} | {name: array.copy() for name, array in arrays.items()}

    for product, steps, change in CASES:
        cell, reports = f"for step in range({steps}):\n    {product}\n    {change}", []

        def on_ranks(variables, stopwatch, cell=cell, reports=reports):
            """The report's run time leaves out the scatter and the gather."""
            reports.append(stencil_nb.run(cell, variables, f"mpi:{ranks}", strict=True))
            assert not any(kernel.undistributed for kernel in reports[-1].kernels), reports[-1]
            stopwatch.seconds = reports[-1].run_seconds

        contenders = {"numpy": lambda v, cell=cell: exec(cell, v), "ranks": Contender(on_ranks)}
        times = race(contenders, fresh, ["out"], rounds)
        print_row(
            f"`{product}`",
            *(spread(each, " s") for each in times.values()),
            spread(ratios(times["numpy"], times["ranks"])),
            spread([report.transfer_seconds for report in reports[-rounds:]], " s"),
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
