"""Matrix products in a warm `run`, against NumPy's BLAS. Usage: products.py [SCALE]"""

import sys

import numpy as np
from harness import describe_machine, race, ratios, spread

import stencil_nb

FUSED = "out = np.maximum(A @ B + c, 0)"
CASES = [
    (FUSED, 2_000_000, 8, 8),
    (FUSED, 62_500, 8, 256),
    (FUSED, 1_000_000, 19, 19),
    (FUSED, 62_500, 16, 256),
    ("out = A @ B[:, 0]", 4000, 4000, 1),
    ("out = A[:, 0] @ A", 4000, 4000, 1),
    ("out = A @ B", 1500, 1500, 1500),
    ("out = np.einsum('ij,jk', A, B)", 500, 500, 500),
]


def main(scale=1.0):
    describe_machine()
    print("| Cell | Shapes | Runs in | Speed against NumPy |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    for line, rows, terms, columns in CASES:
        rows = max(int(rows * scale), 2)
        shapes = {"A": (rows, terms), "B": (terms, columns), "c": columns}
        variables = {"np": np} | {name: rng.normal(size=shape) for name, shape in shapes.items()}
        cell, reports = f"for step in range(5):\n    {line}\n    A[0, 0] += 1", []
        contenders = {
            "numpy": lambda v, cell=cell: exec(cell, v),
            "numba": lambda v, cell=cell, reports=reports: reports.append(
                stencil_nb.run(cell, v, "numba", strict=True)
            ),
        }
        times = race(contenders, lambda v=variables: v | {"A": v["A"].copy()}, ["out"], rounds=5)
        place = "BLAS" if "call np.matmul" in reports[-1].source("ir") else "a kernel"
        speed = spread(ratios(times["numpy"], times["numba"]))
        print(f"| `{line}` | {shapes['A']}, {shapes['B']} | {place} | {speed} |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
