"""The routines that have a meaning, in a device's own library. `xp` is `jax.numpy`, CuPy or NumPy."""

from typing import Any

import numpy as np

from stencil_nb.compile.ir.routines import Domain, Transform

_MOST_AXES = 3
"""In one transform of XLA's or of cuFFT's."""


def fourier(xp: Any, values: Any, transform: Transform, dtype: np.dtype) -> Any:
    """`dtype` is the result's."""
    real, axes, lengths, norm = np.finfo(dtype).dtype, transform.axes, transform.lengths, transform.norm
    domain, last = transform.domain, {"n": lengths[-1], "axis": axes[-1], "norm": norm}
    values = values.astype(real if domain is Domain.FROM_REAL else np.result_type(real, 1j), copy=False)
    if domain is Domain.FROM_REAL:
        values = xp.fft.rfft(values, **last)
    several, count = (
        xp.fft.ifftn if transform.is_inverse else xp.fft.fftn,
        len(axes) - (domain is not Domain.COMPLEX),
    )
    for first in range(0, count, _MOST_AXES):
        some = slice(first, min(first + _MOST_AXES, count))
        values = several(values, s=lengths[some], axes=axes[some], norm=norm)
    if domain is Domain.TO_REAL:
        values = xp.fft.irfft(_with_real_ends(xp, values, axes[-1], lengths[-1]), **last)
    return values.astype(dtype, copy=False)


def _with_real_ends(xp: Any, values: Any, axis: int, length: int) -> Any:
    """NumPy ignores the imaginary parts of the mean and of the Nyquist mode, and cuFFT need not."""
    modes = xp.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - axis - 1))
    return xp.where((modes == 0) | (2 * modes == length), values.real, values)


def solve(xp: Any, matrix: Any, right_side: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Also whether it has succeeded. A singular matrix raises nothing here, but leaves no finite result."""
    precise = complex if dtype.kind == "c" else float  # As in NumPy, unless JAX keeps to 32 bits.
    is_vector = right_side.ndim == 1
    sides = matrix, right_side[:, None] if is_vector else right_side
    stack = np.broadcast_shapes(*(side.shape[:-2] for side in sides))  # CuPy wants one shape of stack.
    result = xp.linalg.solve(
        *(xp.broadcast_to(side, stack + side.shape[-2:]).astype(precise) for side in sides)
    )
    result = (result[..., 0] if is_vector else result).astype(dtype)
    return result, xp.isfinite(result).all()
