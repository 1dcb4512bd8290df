"""Power iteration on an irregular sparse graph, until the ranks settle."""

import numpy as np
from scipy import sparse

pages, rng = 60_000, np.random.default_rng(5)
origin = np.repeat(np.arange(pages), 6)
links = sparse.csr_array(
    (np.full(origin.size, 1 / 6), ((origin + rng.integers(-40, 41, origin.size)) % pages, origin))
)
rank, changes = np.full(pages, 1 / pages), []

# %% stencil strict rtol=1e-6
for sweep in range(3000):
    new = 0.999 * (links @ rank) + 0.001 / pages
    changes.append(np.linalg.norm(new - rank, 1))
    rank = new
    if changes[-1] < 1e-14:
        print("settled after", sweep, "sweeps")
        break
