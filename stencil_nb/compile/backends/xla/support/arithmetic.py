"""NumPy's arithmetic where JAX's differs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stencil_nb.compile.backends.xla.support.rounding import divide


def floor_divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):
        return jnp.where(b == 0, 0, jnp.floor_divide(a, b))
    rest, plain = jnp.fmod(a, b), divide(a, b)
    near = divide(a - rest, b)
    whole = jnp.round(jnp.where((rest != 0) & ((rest < 0) != (b < 0)), near - 1, near))
    return jnp.where(b == 0, plain, jnp.where(whole == 0, jnp.copysign(whole, plain), whole))


def fmod(a: Array, b: Array) -> Array:
    return lax.rem(*jnp.broadcast_arrays(a, jnp.where(b == 0, 1, b) if a.dtype.kind in "iu" else b))


def remainder(a: Array, b: Array) -> Array:
    rest = jnp.remainder(a, b)
    return jnp.where(rest == 0, jnp.copysign(rest, b), rest) if rest.dtype.kind == "f" else rest


def sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sign(x))


def power(a: Array, b: Array) -> Array:
    """Of integers. JAX looks only at the six lowest bits of the exponent."""
    result = jnp.ones_like(a)
    for _ in range(8 * b.dtype.itemsize):
        result, a, b = jnp.where(b & 1, result * a, result), a * a, b >> 1
    return result


def cosh(x: Array) -> Array:
    """JAX adds a logarithm to the exponent, and so loses two digits at 50."""
    root = jnp.exp(jnp.abs(x) / 2)
    return jnp.where(jnp.abs(x) < 1, jnp.cosh(x), (root + root**-3) / 2 * root)


def sinh(x: Array) -> Array:
    root = jnp.exp(jnp.abs(x) / 2)
    return jnp.where(jnp.abs(x) < 1, jnp.sinh(x), jnp.sign(x) * (root - root**-3) / 2 * root)


def truncate(value: Array, dtype: Any) -> Array:
    """As NumPy's cast on x86: narrow types wrap round, and what fits no register is the least integer."""
    is_long = np.dtype(dtype).itemsize > 4 or dtype == jnp.uint32
    register = jnp.iinfo(jnp.result_type(int) if is_long else jnp.int32)
    fits = jnp.abs(value) < -float(register.min)
    whole = jnp.where(fits, value.astype(register.dtype), register.min).astype(dtype)
    return jnp.where(value > 0, value.astype(dtype), whole) if dtype == jnp.uint64 else whole
