"""Diffuse a field that no rank holds whole, and save it. Start it with `sbatch job.sh heat.py`."""

import stencil_nb
from stencil_nb import distributed


@stencil_nb.stencil
def heat(T, steps):
    for _ in range(steps):
        T[1:-1] = 0.5 * (T[2:] + T[:-2])


T = distributed.from_function(lambda i, j: i % 7 + j, (1000, 1000))
heat(T, 100)
distributed.save("T.npy", T)
if distributed.rank() == 0:
    print(f"T.npy was computed on {distributed.ranks()} ranks.")
