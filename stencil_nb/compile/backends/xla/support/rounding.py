"""Arithmetic that XLA cannot rewrite. `xla/rounding.py` says why it works."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from stencil_nb.compile.backends.xla.support.primitives import Elementwise


def rounding(zero: Array) -> Callable[[Array], Array]:
    def rounded(value: Array) -> Array:
        # Not `+ -0.0`: XLA takes `0 + x` for x, so a constant zero would change its sign.
        real = jnp.asarray(zero, jnp.finfo(value.dtype).dtype)
        return value - (lax.complex(real, real) if value.dtype.kind == "c" else real)

    return rounded


@jax.jit
def opaque_zero() -> Array:
    """For code under the user's `jit`, where our arguments are constants. XLA does not see through a loop."""
    return lax.while_loop(lambda x: x != 0, lambda x: x * 0, lax.optimization_barrier(np.float32(1)))


def _by_an_unshared_divisor(a: Array, b: Array) -> Array:
    """The divisor seems to XLA to depend on its place. LLVM knows that no odd number is 0, and drops that."""
    if not a.shape:
        return a / b
    odd = lax.broadcasted_iota(np.uint32, a.shape, int(np.argmax(a.shape))) | np.uint32(1)
    return a / jnp.where(odd == 0, a, b)


divide = Elementwise("divide", _by_an_unshared_divisor)
"""XLA would multiply by the reciprocal of a shared divisor, and `floor(x / dx)` would be off by one."""
ad.defjvp(divide.primitive, lambda tangent, a, b: tangent / b, lambda tangent, a, b: -tangent * (a / b / b))
