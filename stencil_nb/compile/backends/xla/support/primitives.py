"""Elementwise operations of our own, for which JAX's transformations need rules."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


class Elementwise:
    """`function` sees operands of one type and one shape: their last, after `vmap` has broadcast them."""

    def __init__(self, name: str, function: Callable[..., Array]) -> None:
        self.primitive = Primitive(f"stencil_nb_{name}")
        self.primitive.def_impl(function)
        self.primitive.def_abstract_eval(lambda first, *_: first.update(weak_type=False))
        mlir.register_lowering(self.primitive, mlir.lower_fun(function, multiple_results=False))
        batching.primitive_batchers[self.primitive] = self._batched

    def __call__(self, *operands: Array) -> Array:
        return self.primitive.bind(*jnp.broadcast_arrays(*operands))

    def _batched(self, operands: tuple[Array, ...], axes: tuple[Any, ...]) -> tuple[Array, int]:
        pairs = zip(operands, axes, strict=True)
        return self(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)), 0
