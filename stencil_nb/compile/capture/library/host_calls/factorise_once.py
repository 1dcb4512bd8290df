"""A loop that solves with the same matrix in every step keeps the matrix's factors.

`np.linalg.solve` and `spsolve` factorise and then substitute, and the first takes nearly all of the time. The
factors are used only if, for a trial right side, they give the very bits that the function does.
"""

import cmath
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import address_of
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue

Substitute = Callable[[np.ndarray], np.ndarray]
_PATIENCE, _PATIENCE_IF_STEADY = 6, 2
"""Which solve with one matrix factorises it. With the trial, that costs as much as two."""
_LAPACK_NAMES = ("scipy_{}_64_", "scipy_{}_", "{}_64_", "{}_")


class Memo:
    """For one call in one launch."""

    def __init__(self, patience: int) -> None:
        self.contents = b""
        self.repeats, self._patience = 0, patience
        self._substitute: Substitute | None = None

    def solve(self, general: Substitute, factorise: Callable[[], Substitute | None], rhs: np.ndarray) -> Any:
        self.repeats += 1
        if self.repeats == self._patience:
            trial = np.cos(np.arange(rhs.size)).reshape(rhs.shape).astype(rhs.dtype)
            expected, substitute = general(trial), factorise()
            is_same = substitute and np.array_equal(substitute(trial).reshape(expected.shape), expected)
            self._substitute = substitute if is_same else None
        if self.repeats >= self._patience and self._substitute:
            result = self._substitute(rhs)
            if cmath.isfinite(result.item(0)):
                return result
        return general(rhs)


def new_memo(b: Builder, is_steady: bool) -> HostValue:
    """The guards make it, so it goes when the launch ends."""
    return b.guards.apply(
        Memo, b.guards.constant(_PATIENCE_IF_STEADY if is_steady else _PATIENCE, literal=False)
    )


def dense(general: Callable[..., Any], matrix: np.ndarray, rhs: np.ndarray, memo: Memo) -> Any:
    """The matrix is compared with the last, since each step may have computed it anew."""
    memory = matrix.ravel("K").view(np.uint8).data
    if not (memo.contents and memo.contents.startswith(memory)):
        memo.contents, memo.repeats = bytes(memory), 0
    return memo.solve(functools.partial(general, matrix), functools.partial(_in_lapack, matrix), rhs)


@functools.cache
def _routine(name: str) -> Any:
    """Of the LAPACK that NumPy is linked with, if that can be found."""
    library = ctypes.CDLL(sys.modules["numpy.linalg._umath_linalg"].__file__)
    return next(filter(None, (getattr(library, form.format(name), None) for form in _LAPACK_NAMES)), None)


def _in_lapack(matrix: np.ndarray) -> Substitute | None:
    letter = "z" if matrix.dtype == complex else "d"
    getrf, getrs = _routine(f"{letter}getrf"), _routine(f"{letter}getrs")
    if not (getrf and getrs) or sys.byteorder != "little":
        return None
    # Zeroed cells of 64 bits serve a LAPACK of either width.
    factors, pivots = matrix.copy("F"), np.zeros(len(matrix), np.int64)
    side, status = ctypes.byref(ctypes.c_int64(len(matrix))), ctypes.c_int64()

    def at(array: np.ndarray) -> ctypes.c_void_p:
        return ctypes.c_void_p(address_of(array))

    def substitute(rhs: np.ndarray) -> np.ndarray:
        result = rhs.astype(factors.dtype, "F")
        columns, letters = ctypes.byref(ctypes.c_int64(result.size // len(result))), ctypes.c_size_t(1)
        getrs(
            b"N",
            side,
            columns,
            at(factors),
            side,
            at(pivots),
            at(result),
            side,
            ctypes.byref(status),
            letters,
        )
        return result

    getrf(side, side, at(factors), side, at(pivots), ctypes.byref(status))
    return None if status.value else substitute


def sparse(general: Callable[..., Any], matrix: Any, rhs: np.ndarray, memo: Memo) -> Any:
    """The matrix does not change during the launch."""
    return memo.solve(
        functools.partial(general, matrix), functools.partial(_in_superlu, matrix, rhs.dtype), rhs
    )


def _in_superlu(matrix: Any, dtype: np.dtype) -> Substitute:
    """As in `spsolve`, the rows of a CSR matrix are taken for the columns of its transpose."""
    by_rows, converted = matrix.format == "csr", matrix.astype(np.result_type(matrix.dtype, dtype))
    factors = sys.modules["scipy.sparse.linalg"].splu(converted.T if by_rows else converted)
    return lambda rhs: factors.solve(rhs, "T" if by_rows else "N")
