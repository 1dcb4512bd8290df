"""Loops whose length is not known when they are compiled.

`iteration(counter, *state)` returns the next state.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = tuple[Any, ...]
Iteration = Callable[..., State]

listeners: dict[int, Callable[[], bool]] = {}
"""For the ticket of each launch that is running: whether it may go on."""


def _is_short_of(counter: Array, stop: Array | None, step: int) -> Any:
    return stop is None or (counter < stop if step > 0 else counter > stop)


def for_loop(
    iteration: Iteration, start: Array, stop: Array | None, step: int, state: State, unroll: int = 1
) -> State:
    iteration = jax.jit(iteration, inline=True)  # It is traced only once.

    def several(count: int, carried: tuple[Array, State]) -> tuple[Array, State]:
        counter, state = carried
        for _ in range(count):
            counter, state = counter + step, iteration(counter, *state)
        return counter, state

    def has_room(count: int, carried: tuple[Array, State]) -> Any:
        return _is_short_of(carried[0] + (count - 1) * step, stop, step)

    carried = jnp.asarray(start, int), state
    for count in sorted({unroll, 1}, reverse=True):
        carried = lax.while_loop(
            functools.partial(has_room, count), functools.partial(several, count), carried
        )
    return carried[1]


def while_loop(
    iteration: Iteration, start: Array, stop: Array | None, step: int, state: State, unroll: int = 1
) -> State:
    """The first of the state says whether to go on."""
    iteration = jax.jit(iteration, inline=True)

    def goes_on(carried: tuple[Array, State]) -> Array:
        return carried[1][0] & _is_short_of(carried[0], stop, step)

    def several(count: int, carried: tuple[Array, State]) -> tuple[Array, State]:
        carried = carried[0] + step, iteration(carried[0], *carried[1])
        if count == 1:
            return carried
        return lax.cond(goes_on(carried), functools.partial(several, count - 1), lambda same: same, carried)

    first = jnp.asarray(start, int), (jnp.bool(True), *state[1:])
    return lax.while_loop(goes_on, functools.partial(several, unroll), first)[1]


def ask_host(ticket: Array, effort: Array) -> Array:
    """`effort` keeps XLA from taking the question for one that it has asked already."""

    def ask(ticket: Any, effort: Any) -> np.bool:
        return np.bool(listeners[int(ticket)]())

    return jax.pure_callback(ask, jax.ShapeDtypeStruct((), np.bool), ticket, effort)


def host_allows(ticket: Array, effort: Array, work: Array, every: Array) -> Array:
    """Ask the host whenever the last `work` has taken `effort` past a multiple of `every`. Asking is slow."""
    return lax.cond(effort % every < work, lambda: ask_host(ticket, effort), lambda: jnp.bool(True))
