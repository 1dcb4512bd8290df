"""The names that generated code uses. Each is lowered straight to LLVM, which compiles quickly."""

import numpy as np

from stencil_nb.compile.backends.numba.support import arithmetic, elementary, grids, rows, team, trigonometry

VECTORISED = elementary.NAMES | trigonometry.NAMES
"""Ufuncs on floats that vectorise, where Numba's own call the C library for each element."""

NAMES: dict[str, object] = {
    "np": np,
    **{"boolean" if code == "?" else str(kind): kind for code, kind in grids.SCALARS.items()},
    **arithmetic.NAMES,
    **VECTORISED,
    **grids.NAMES,
    **rows.NAMES,
    **team.NAMES,
}
