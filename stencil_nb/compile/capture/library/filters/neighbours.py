"""Shifted reads of an array that is extended past its edges.

A narrow stencil reads the array itself, as `np.roll` does, and chooses another value at the edge:

    u[i + 1] in the mode "edge"      ->      where(i > n - 2, u[i], u[(i + 1) % n])

That is one statement, which fuses and is blocked in time. A wide stencil would spend more on choosing and on
wrapping than on its terms, so it reads a padded copy.
"""

from collections.abc import Sequence

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.objects import scalars, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Value
from stencil_nb.compile.errors import UnsupportedArgument
from stencil_nb.compile.ir.nodes import BOOL, Expr, Index, Op, Position, Shape, Wrap, identity

Offsets = tuple[int, ...]
"""From an element of the result to the element of the array that it reads."""

MOST_TAPS = 169
"""In one expression."""
_WIDEST_WRAP, _FEW_CHOICES = 3, 13


class TooManyTaps(UnsupportedArgument):
    """The kernel is too large to be written out."""


def require_few(taps: int) -> None:
    if taps > MOST_TAPS:
        raise TooManyTaps(f"a kernel of more than {MOST_TAPS} weights")


def neighbours(
    b: Builder,
    array: Array,
    taps: Sequence[Offsets],
    mode: str,
    fill: Value,
    dtype: np.dtype,
    box: Shape | None = None,
) -> list[Expr]:
    """For each tap, its value in `dtype` over the result's `box`. `mode` is one of those of `np.pad`."""
    require_few(len(taps))
    box, axes = box or array.shape, identity(len(array.shape))
    margins = [
        (max(-min(along), 0), max(max(along) + count - length, 0))
        for along, count, length in zip(zip(*taps, strict=True), box, array.shape, strict=True)
    ]
    widest = _WIDEST_WRAP if mode == "wrap" or (mode == "constant" and len(taps) <= _FEW_CHOICES) else 1
    if box == array.shape and all(
        max(pair) <= min(widest, n - 1) for pair, n in zip(margins, box, strict=True)
    ):
        return [_chosen(b, array, tap, mode, fill, dtype) for tap in taps]
    if any(map(any, margins)):
        converted = ufuncs.fresh_result(b, ufuncs.convert(b.access(array), dtype), array.shape, ())
        options = b.guards.constant(tuple(margins)), b.guards.constant(mode)
        array = shapes.pad(b, converted, *options, constant_values=fill if mode == "constant" else None)
    origin = [axis + before for axis, (before, _) in zip(axes, margins, strict=True)]
    places = (tuple(start + offset for start, offset in zip(origin, tap, strict=True)) for tap in taps)
    return [ufuncs.convert(b.access(array).substitute(place), dtype) for place in places]


def _chosen(b: Builder, array: Array, tap: Offsets, mode: str, fill: Value, dtype: np.dtype) -> Expr:
    """Where the edge is mirrored or repeated, a tap reaches one element past an edge at most."""
    axes = identity(len(tap))

    def from_axis(axis: int, place: tuple[Index, ...]) -> Expr:
        if axis == len(tap):
            return ufuncs.convert(b.access(array).substitute(place), dtype)
        length = array.shape[axis]

        def moved(offset: int) -> Expr:
            index = Index.of(Wrap(axes[axis] + offset, length)) if offset else axes[axis]
            return from_axis(axis + 1, (*place, index))

        if mode == "wrap" or not tap[axis]:
            return moved(tap[axis])
        test, last_inside = ("greater", length - 1 - tap[axis]) if tap[axis] > 0 else ("less", -tap[axis])
        is_outside = Op(test, (Position(axes[axis]), Position(Index(last_inside))), BOOL)
        if mode == "constant":
            beyond = scalars.expression(b, fill, dtype)
        else:
            beyond = moved(-tap[axis] if mode == "reflect" else 0)
        return Op("where", (is_outside, beyond, moved(tap[axis])), dtype)

    return from_axis(0, ())
