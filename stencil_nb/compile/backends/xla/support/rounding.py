"""Arithmetic that XLA cannot rewrite. `xla/rounding.py` says why it works."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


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


def divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a shared divisor, and `floor(x / dx)` would be off by one."""
    return _division.bind(*jnp.broadcast_arrays(a, b))


def _by_an_unshared_divisor(a: Array, b: Array) -> Array:
    """The divisor seems to XLA to depend on its place. LLVM knows that no odd number is 0, and drops that."""
    if not a.shape:
        return a / b
    odd = lax.broadcasted_iota(np.uint32, a.shape, int(np.argmax(a.shape))) | np.uint32(1)
    return a / jnp.where(odd == 0, a, b)


def _batched(operands: tuple[Array, Array], axes: tuple[Any, Any]) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    return divide(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)), 0


# A primitive sees its operands' last shapes, after `vmap` has broadcast them.
_division = Primitive("stencil_nb_divide")
_division.def_impl(jnp.divide)
_division.def_abstract_eval(lambda a, b: b.update(weak_type=False))
mlir.register_lowering(_division, mlir.lower_fun(_by_an_unshared_divisor, multiple_results=False))
batching.primitive_batchers[_division] = _batched
ad.defjvp(_division, lambda tangent, a, b: tangent / b, lambda tangent, a, b: -tangent * (divide(a, b) / b))
