"""New attributes appear in the order in which they were set."""

import types

import numpy as np

o, u = types.SimpleNamespace(), np.ones(40)
# %% stencil
for n in range(3):
    if n == 2:
        o.late = u.max()
    o.early = u.min()
    u += 1
print(o)
