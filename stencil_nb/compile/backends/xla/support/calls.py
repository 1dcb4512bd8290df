"""Library calls: in JAX's own functions where it has them, and otherwise on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stencil_nb.compile.backends import device_calls, host_calls
from stencil_nb.compile.float_errors import with_error_handling
from stencil_nb.compile.ir.routines import Domain, Transform


def fourier(
    values: Array, dtype: Any, domain: str, is_inverse: bool, axes: Any, lengths: Any, norm: str
) -> Array:
    transform = Transform(Domain[domain], is_inverse, axes, lengths, norm, is_numpys=False)
    result: Array = device_calls.fourier(jnp, values, transform, np.dtype(dtype))
    return result


def solve(matrix: Array, right_side: Array, dtype: Any) -> tuple[Array, Array]:
    return device_calls.solve(jnp, matrix, right_side, np.dtype(dtype))


def on_host(number: int, shape: Any, dtype: Any, *arguments: Array, objects: Any = ()) -> tuple[Array, Array]:
    """The result, and whether the call has succeeded. `objects` are the positions of Python objects' ids.

    All goes as bytes, because JAX would narrow 64 bits to 32 on the thread that runs the callback.
    """
    forms = [(argument.shape, argument.dtype) for argument in arguments]

    def call(*given: Any) -> tuple[np.ndarray, np.bool]:
        arrays = [
            np.array(raw).view(kind).reshape(box) for raw, (box, kind) in zip(given, forms, strict=True)
        ]
        operands = [host_calls.object_at(a.item()) if k in objects else a for k, a in enumerate(arrays)]
        result = np.zeros(shape, dtype)
        fill = host_calls.bound(host_calls.by_number[number], result, operands)
        has_succeeded = with_error_handling(lambda: host_calls.attempt(fill))
        return result.reshape(-1).view(np.uint8), np.bool(has_succeeded)

    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    results = jax.ShapeDtypeStruct((size,), np.uint8), jax.ShapeDtypeStruct((), np.bool)
    raw, has_succeeded = jax.pure_callback(call, results, *map(_bytes_of, arguments))
    return _from_bytes(raw, np.dtype(dtype)).reshape(shape), has_succeeded


def _bytes_of(values: Array) -> Array:
    values = jnp.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
    return lax.bitcast_convert_type(jnp.uint8(values) if values.dtype == bool else values, np.uint8).ravel()


def _from_bytes(raw: Array, dtype: np.dtype) -> Array:
    if dtype.kind == "c":
        return lax.complex(*_from_bytes(raw, np.finfo(dtype).dtype).reshape(-1, 2).T)
    if dtype.itemsize == 1:
        return raw.astype(dtype)
    return lax.bitcast_convert_type(raw.reshape(-1, dtype.itemsize), dtype)
