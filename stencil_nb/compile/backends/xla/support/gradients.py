"""Loops and selects for code that JAX may differentiate."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from stencil_nb.compile.backends.xla.support.loops import Iteration, State
from stencil_nb.compile.backends.xla.support.primitives import Elementwise
from stencil_nb.compile.errors import TargetError


def fixed_loop(iteration: Iteration, start: Array, count: int, step: int, state: State) -> State:
    """A gradient keeps one state for each stretch, and the states of one stretch: about 2√count in all."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(carried: tuple[Array, State], _: None) -> tuple[tuple[Array, State], None]:
        return (carried[0] + step, iteration(carried[0], *carried[1])), None

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def stretch(carried: tuple[Array, State], _: None) -> tuple[tuple[Array, State], None]:
        return lax.scan(one, carried, length=length)[0], None

    length, carried = math.isqrt(count), (jnp.asarray(start, int), state)
    for body, times in zip((stretch, one), divmod(count, max(length, 1)), strict=True):
        if times:
            carried, _ = lax.scan(body, carried, length=times)
    return carried[1]


def forward_only(state: State, line: int) -> State:
    """The results of a loop whose length is not fixed. JAX's own refusal would not name the line."""

    def marked(leaf: Any) -> Any:
        return _marker.bind(leaf, line=line) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

    return jax.tree.map(marked, state)


def _refuse(cotangent: Any, operand: Any, line: int) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    raise TargetError(
        f"jax.grad cannot go back through the loop on line {line}, because its number of steps is not "
        "fixed: it depends on the data, on another loop's counter or on a traced argument. Write "
        "`for _ in range(steps)` with enough steps and no break, and under jax.jit make `steps` a static "
        "argument. Or differentiate forwards, with jax.jacfwd or jax.jvp."
    )


_marker = Primitive("stencil_nb_forward_only")
_marker.def_impl(lambda operand, line: operand)
_marker.def_abstract_eval(lambda operand, line: operand)
mlir.register_lowering(_marker, lambda context, operand, line: [operand])
batching.defvectorized(_marker)
ad.deflinear2(_marker, _refuse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def droppable(function: Callable[..., Array], *operands: Array) -> Array:
    """An elementwise function whose derivative is zero wherever its result is not used, even if it is NaN."""
    return function(*operands)


def _droppable_jvp(
    function: Callable[..., Array], operands: tuple[Array, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    def slope(position: int, *point: Array) -> Array:
        def along(x: Array) -> Array:
            return function(*point[:position], x, *point[position + 1 :])

        return jax.jvp(along, (point[position],), (jnp.ones_like(point[position]),))[1]

    terms = [
        _scaled(tangent, droppable(functools.partial(slope, position), *operands))
        for position, tangent in enumerate(tangents)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return droppable(function, *operands), sum(terms[1:], terms[0])


def _transpose_scaled(cotangent: Any, tangent: Any, slope: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(tangent):
        return [_scaled(cotangent, slope), None]
    return [None, _scaled(tangent, cotangent)]


droppable.defjvp(_droppable_jvp, symbolic_zeros=True)
_scaled = Elementwise("scaled", lambda tangent, slope: jnp.where(tangent == 0, 0, tangent * slope))
ad.defjvp(
    _scaled.primitive,
    lambda change, _, slope: _scaled(change, slope),
    lambda change, t, _: _scaled(t, change),
)
ad.primitive_transposes[_scaled.primitive] = _transpose_scaled
