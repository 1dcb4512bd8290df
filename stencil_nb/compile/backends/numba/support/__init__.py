"""The names that generated code uses. Each is lowered straight to LLVM, which compiles quickly."""

import numpy as np

from stencil_nb.compile.backends.numba.support import arithmetic, grids, team

NAMES: dict[str, object] = {
    "np": np,
    **{"boolean" if code == "?" else str(kind): kind for code, kind in grids.SCALARS.items()},
    **arithmetic.NAMES,
    **grids.NAMES,
    **team.NAMES,
}
