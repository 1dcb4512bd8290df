"""Halo exchanges and collectives for generated code. Under `shard_map`, every device runs the same code.

Device `d` holds the planes from `d * height` of each split array. The last slabs end in padding, whose
contents mean nothing. Who sends what to whom is worked out while JAX traces.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from stencil_nb.compile.backends.xla.support import loops
from stencil_nb.compile.backends.xla.support.arrays import iota

AXIS = "slabs"


@dataclass(frozen=True)
class Share:
    """Of one axis of a statement, device `d` computes `count` places from `starts[d]`.

    Those outside `range(extent)` are there to give all devices one shape, and are dropped.
    """

    starts: tuple[int, ...]
    count: int
    extent: int

    def _places(self) -> Array:
        return per_device(*self.starts) + jnp.arange(self.count)

    def indices(self) -> Array:
        return jnp.clip(self._places(), 0, self.extent - 1)

    def mask(self, every: int = 1) -> Array:
        places = self._places()
        inside = (places >= 0) & (places < self.extent)
        return inside & (lax.rem(places, every) == 0) if every > 1 else inside


def per_device(*numbers: int) -> Array:
    """This device's number, given one number for each device."""
    return jnp.asarray(numbers, int)[lax.axis_index(AXIS)]


def _per_device_or(numbers: Mapping[int, int], otherwise: int) -> Array:
    return per_device(*(numbers.get(device, otherwise) for device in range(lax.axis_size(AXIS))))


def padded_slice(array: Array, axis: int, starts: Mapping[int, int] | tuple[int, ...], count: int) -> Array:
    """`count` planes from this device's start, with zeros where they pass the ends of the array."""
    starts = dict(enumerate(starts)) if isinstance(starts, tuple) else starts
    low, high = min(starts.values()), max(starts.values())
    padding = [(-low, high + count - n, 0) if k == axis else (0, 0, 0) for k, n in enumerate(array.shape)]
    padded = lax.pad(array, jnp.zeros((), array.dtype), padding)
    if low == high:
        return padded
    return lax.dynamic_slice_in_dim(
        padded, _per_device_or(starts, low) - low, count, axis, allow_negative_indices=False
    )


class _Piece(NamedTuple):
    """Consecutive planes that one device needs from one slab."""

    owner: int
    source: int
    """Where they start in the owner's slab."""
    place: int
    """Where they start among all that the device fetches."""
    length: int


def _pieces(planes: range, base: int, height: int, period: int, origin: int) -> Iterator[_Piece]:
    plane = planes.start
    while plane < planes.stop:
        owner, source = divmod(origin + plane % period if period else plane, height)
        length = min(planes.stop - plane, height - source, period - plane % period if period else height)
        yield _Piece(owner, source, plane - base, length)
        plane += length


def fetch(
    slab: Array, axis: int, share: Share, first: int, step: int = 1, period: int = 0, origin: int = 0
) -> Array:
    """Plane `first + step * i` for each `i` of this device's share, or one plane if there is no step.

    With a `period`, the planes wrap round in a stretch that starts at `origin`. Only those that lie on other
    devices are sent: for a stencil, its halo.
    """
    reach = (share.count - 1) * abs(step) + 1
    rounds: dict[tuple[int, int], dict[int, _Piece]] = defaultdict(dict)
    for device, start in enumerate(share.starts):
        if needed := range(max(start, 0), min(start + share.count, share.extent)):
            low, high = sorted((first + step * needed[0], first + step * needed[-1]))
            base = first + min(step * start, step * (start + share.count - 1))
            seen: Counter[int] = Counter()
            for piece in _pieces(range(low, high + 1), base, slab.shape[axis], period, origin):
                distance = (device - piece.owner) % len(share.starts)
                rounds[distance, seen[distance]][device] = piece
                seen[distance] += 1
    result = None
    earlier: list[_Piece] = []
    for (distance, _), pieces in sorted(rounds.items()):
        if distance:
            part = _received(slab, axis, pieces, reach)
        else:
            part = padded_slice(slab, axis, {d: p.source - p.place for d, p in pieces.items()}, reach)
        if result is not None:
            part = jnp.where(_covers(iota(part.shape, axis), pieces, earlier), part, result)
        result, earlier = part, [*earlier, *pieces.values()]
    assert result is not None
    return lax.slice_in_dim(jnp.flip(result, axis) if step < 0 else result, 0, reach, abs(step) or 1, axis)


def _covers(places: Array, pieces: dict[int, _Piece], earlier: list[_Piece]) -> Array:
    """Where this device's piece goes. One fixed range serves all, if it spoils none of the earlier pieces."""
    low, high = min(p.place for p in pieces.values()), max(p.place + p.length for p in pieces.values())
    if not any(piece.place < high and low < piece.place + piece.length for piece in earlier):
        return (places >= low) & (places < high)
    past = places - _per_device_or({device: piece.place for device, piece in pieces.items()}, 0)
    lengths = {device: piece.length for device, piece in pieces.items()}
    return (past >= 0) & (past < _per_device_or(lengths, 0))


def _received(slab: Array, axis: int, pieces: dict[int, _Piece], reach: int) -> Array:
    """Each device's piece, at its place among `reach` planes."""
    length = max(piece.length for piece in pieces.values())
    sent = padded_slice(slab, axis, {piece.owner: piece.source for piece in pieces.values()}, length)
    message = lax.ppermute(sent, AXIS, [(piece.owner, device) for device, piece in pieces.items()])
    if length == 1:
        return jnp.broadcast_to(message, (*slab.shape[:axis], reach, *slab.shape[axis + 1 :]))
    return padded_slice(message, axis, {device: -piece.place for device, piece in pieces.items()}, reach)


def all_gather(slab: Array, axis: int, length: int) -> Array:
    return lax.slice_in_dim(lax.all_gather(slab, AXIS, axis=axis, tiled=True), 0, length, axis=axis)


def owns(plane: Any, height: int) -> Array:
    return plane // height == lax.axis_index(AXIS)


def within(plane: Any, height: int) -> Array:
    """Its place in this device's slab, or just past the end, where a scatter drops it."""
    return jnp.where(owns(plane, height), plane % height, height)


def from_owner(value: Array, is_owner: Array) -> Array:
    """Each element as its owner has it. It sums bits, since a sum of floats would lose a zero's sign."""
    if value.dtype.kind == "c":
        return lax.complex(from_owner(value.real, is_owner), from_owner(value.imag, is_owner))
    if value.dtype.kind == "b":
        return from_owner(value.astype(jnp.uint8), is_owner) != 0
    bits = lax.bitcast_convert_type(value, jnp.dtype(f"uint{8 * value.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(jnp.where(is_owner, bits, 0), AXIS), value.dtype)


def all_reduce(reducer: Callable[..., Array], partial: Array) -> Array:
    """Every device reduces the same values in the same order, so all take the same branches afterwards."""
    return reducer(lax.all_gather(partial, AXIS), axis=0).astype(partial.dtype)


def host_allows(ticket: Array, effort: Array, work: Array, every: Array) -> Array:
    """The first device asks for all. One that left a loop alone would leave the others waiting."""

    def ask() -> Array:
        is_first = lax.axis_index(AXIS) == 0
        answer = lax.cond(is_first, lambda: loops.ask_host(ticket, effort), lambda: jnp.bool(True))
        return from_owner(answer, is_first)

    return lax.cond(effort % every < work, ask, lambda: jnp.bool(True))
