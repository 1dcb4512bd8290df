"""The names that generated code uses. Each is lowered straight to LLVM, which compiles quickly."""

import numpy as np
from numba.types import boolean, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

from stencil_nb.compile.backends.numba.support import arithmetic, grids, team

NAMES: dict[str, object] = {
    "np": np,
    **{
        str(kind): kind
        for kind in (float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64)
    },
    "boolean": boolean,
    **arithmetic.NAMES,
    **grids.NAMES,
    **team.NAMES,
}
