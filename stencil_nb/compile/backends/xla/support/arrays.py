"""Reading and writing parts of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Tracked(NamedTuple):
    """An array that moves between names, with what the host needs to know about its memory."""

    values: Any
    memory: Any = np.int64(0)
    """Negative for the user's arrays, positive for new ones, and zero for none."""
    writes: Any = np.int64(0)

    def __getitem__(self, key: Any) -> Any:
        return self.values[key]


Field = Array | Tracked


def _values(array: Field) -> Array:
    return array.values if isinstance(array, Tracked) else array


def _write(function: Callable[..., Array]) -> Callable[..., Field]:
    @functools.wraps(function)
    def counted(array: Field, *args: Any, **keywords: Any) -> Field:
        values = function(_values(array), *args, **keywords)
        return Tracked(values, array.memory, array.writes + 1) if isinstance(array, Tracked) else values

    return counted


def newest(stale: Tracked, other: Tracked) -> Tracked:
    is_newer = (other.memory == stale.memory) & (other.writes > stale.writes)
    return lax.cond(is_newer, lambda: other, lambda: stale)


def iota(shape: Sequence[int], axis: int) -> Array:
    return jnp.arange(shape[axis], dtype=int).reshape(-1, *[1] * (len(shape) - axis - 1))


def lookup(index: Array, length: int) -> Array:
    """An index from an array. One that is out of range fails a check, and must do no harm until then."""
    index = index.astype(int)
    counted = jnp.where(index < 0, index + length, index)
    return jnp.where((counted >= 0) & (counted < length), counted, 0)


def window(array: Field, axis: int, start: Array, length: int) -> Array:
    return lax.dynamic_slice_in_dim(_values(array), start, length, axis, allow_negative_indices=False)


def roll(array: Array, shift: int, axis: int) -> Array:
    """As a select, which XLA fuses. On the CPU it stores a concatenation and each of its parts."""
    length = array.shape[axis]
    shift %= length
    head = lax.slice_in_dim(array, 0, length - shift, axis=axis)
    tail = lax.slice_in_dim(array, length - shift, length, axis=axis)
    at = [shift * (other == axis) for other in range(array.ndim)]
    return jnp.where(
        iota(array.shape, axis) < shift, embed(tail, array, [0] * array.ndim), embed(head, array, at)
    )


def gather(array: Field, indices: tuple[Any, ...]) -> Array:
    return _values(array).at[indices].get(mode="clip", wrap_negative_indices=False)


@_write
def fill(array: Array, value: Array) -> Array:
    return value


@_write
def update(array: Array, value: Array, at: Sequence[Any], step: Sequence[int] = ()) -> Array:
    """Write a block in place. It costs only as much as the block."""
    at = [jnp.asarray(start, int) for start in at]
    if step:
        reach = [(count - 1) * stride + 1 for count, stride in zip(value.shape, step, strict=True)]
        value = overlay(lax.dynamic_slice(array, at, reach), value, [0] * array.ndim, step)
    return lax.dynamic_update_slice(array, value, at, allow_negative_indices=False)


def embed(block: Array, like: Field, at: Sequence[int], step: Sequence[int] = ()) -> Array:
    """A block at its place among zeros."""
    padding = [
        (first, length - 1 - first - (count - 1) * stride, stride - 1)
        for first, length, count, stride in zip(
            at, _values(like).shape, block.shape, step or [1] * len(at), strict=True
        )
    ]
    return lax.pad(block, jnp.zeros((), block.dtype), padding)


@_write
def choose(
    array: Array, values: Array, at: Sequence[int], count: Sequence[int], step: Sequence[int] = ()
) -> Array:
    """Take a block of `values`, and the rest of `array`. XLA fuses that with whatever makes `values`."""
    chosen = jnp.bool(True)
    for axis, (first, number, stride) in enumerate(zip(at, count, step or [1] * len(at), strict=True)):
        past = iota(array.shape, axis) - first
        if number < array.shape[axis]:
            chosen &= (iota(array.shape, axis) >= first) & (iota(array.shape, axis) < first + number * stride)
        if stride > 1:
            chosen &= lax.rem(past, stride) == 0
    return jnp.where(chosen, values, array)


def overlay(array: Any, block: Array, at: Sequence[int], step: Sequence[int] = ()) -> Any:
    return choose(array, embed(block, array, at, step), at, block.shape, step)


@_write
def scatter(array: Array, indices: tuple[Any, ...], value: Array, unique: bool) -> Array:
    indices = tuple(jnp.broadcast_to(index, value.shape) for index in indices)
    if not unique:
        # XLA lets any write to an element win, and NumPy the last. The others go out of bounds.
        turn = jnp.arange(value.size).reshape(value.shape)
        is_last = jnp.zeros(array.shape, turn.dtype).at[indices].max(turn)[indices] == turn
        indices = jnp.where(is_last, indices[0], array.shape[0]), *indices[1:]
    return array.at[indices].set(value, mode="drop", unique_indices=unique, wrap_negative_indices=False)
