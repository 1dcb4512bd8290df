"""Short cuts from solvers to the LAPACK routines that they call.

SciPy spends about 30 µs on looking at its arguments, which is several times what a tridiagonal solve takes.
Capture has seen their shapes and types already. Data that is in any way unusual still goes to the library.
"""

import cmath
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

Solver = Callable[..., Any]
"""It takes the arrays among the arguments. A short cut also returns a status, which is 0 if all is well."""


def _banded(routine: Any, options: Mapping[str, Any]) -> Solver:
    lower, upper = options["l_and_u"]
    if lower == upper == 1:
        gtsv = routine("gtsv")
        return lambda ab, b: gtsv(ab[2, :-1], ab[1], ab[0, 1:], b)[-2:]
    gbsv = routine("gbsv")

    def solve(ab: np.ndarray, b: np.ndarray) -> Any:
        with_room = np.zeros((2 * lower + upper + 1, ab.shape[1]), gbsv.dtype, "F")
        with_room[lower:] = ab
        return gbsv(lower, upper, with_room, b, overwrite_ab=True)[-2:]

    return solve


def _lu(routine: Any, options: Mapping[str, Any]) -> Solver:
    getrs, trans = routine("getrs"), options.get("trans", 0)
    return lambda lu, pivots, b: getrs(lu, pivots.copy(), b, trans)  # Its wrapper renumbers them in place.


def _cholesky(routine: Any, options: Mapping[str, Any]) -> Solver:
    potrs, (_, lower) = routine("potrs"), options["c_and_lower"].parts
    return lambda c, b: potrs(c, b, lower)


def _dense(routine: Any, options: Mapping[str, Any]) -> Solver:
    """NumPy's own loop leaves NaN where the matrix is singular."""
    loops = sys.modules["numpy.linalg._umath_linalg"]

    def solve(a: np.ndarray, b: np.ndarray) -> Any:
        result = (loops.solve1 if b.ndim == 1 else loops.solve)(a, b)
        return result, cmath.isnan(result.item(0))

    return solve


def _routine(arrays: Sequence[np.ndarray], name: str) -> Any:
    return sys.modules["scipy.linalg"].get_lapack_funcs(name, (arrays[0], arrays[-1]))


_SHORT_CUTS = {
    "np.linalg.solve": (_dense, ()),
    "scipy.linalg.solve_banded": (_banded, (0, -1)),
    "scipy.linalg.lu_solve": (_lu, (-1,)),
    "scipy.linalg.cho_solve": (_cholesky, (0, -1)),
}
"""Each with the arrays that the library requires to be finite."""


def with_short_cut(
    name: str, general: Solver, options: Mapping[str, Any], small: Sequence[np.ndarray]
) -> Solver:
    """`general` itself, unless a short cut gives the same bits on arrays like these miniatures."""
    if name not in _SHORT_CUTS or any(array.ndim > 2 for array in small):
        return general
    if any(array.dtype not in (float, complex) for array in (small[0], small[-1])):
        return general
    make, checked = _SHORT_CUTS[name]
    checked = checked if options.get("check_finite", True) else ()
    noise = [
        np.cos(np.arange(a.size)).reshape(a.shape) / (4 * len(a)) * (a.dtype.kind in "fc") for a in small
    ]
    probes = [(array + each).astype(array.dtype) for array, each in zip(small, noise, strict=True)]
    try:
        direct = make(partial(_routine, small), options)
        (result, status), expected = direct(*probes), general(*probes)
    except Exception:
        return general
    if status or result.dtype != expected.dtype or not np.array_equal(result, expected):
        return general

    def solve(*arrays: np.ndarray) -> Any:
        for position in checked:
            elements = arrays[position].ravel("K")
            if not cmath.isfinite(np.vdot(elements, elements)):
                return general(*arrays)
        result, status = direct(*arrays)
        return general(*arrays) if status else result

    return solve
