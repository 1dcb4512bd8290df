"""The names that generated code uses. Each is lowered straight to LLVM, which compiles quickly."""

import numpy as np

from stencil_nb.compile.backends.numba.support import arithmetic, barriers, strided, vector_hints
from stencil_nb.compile.backends.numba.support.vector_math import exp_log, trigonometry

VECTORISED = exp_log.NAMES | trigonometry.NAMES
"""Ufuncs on floats that vectorise, where Numba's own call the C library for each element."""

NAMES: dict[str, object] = {
    "np": np,
    **{"boolean" if code == "?" else str(kind): kind for code, kind in strided.SCALARS.items()},
    **arithmetic.NAMES,
    **VECTORISED,
    **strided.NAMES,
    **vector_hints.NAMES,
    **barriers.NAMES,
}
