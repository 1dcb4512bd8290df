"""Which elements of an array a field shows. `T[2::3, 5]` runs along axis 0 of `T`, from 2 in steps of 3.

A subscript, a transpose or a flip is applied to arrays of indices, so NumPy itself says what it picks.
Anything else is taken to leave elements where they are: `T[1:] - T[:-1]` lies midway between its operands.
"""

import ast
import copy
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MOST_GHOSTS = 4
"""An array with so many more elements than another, or fewer, is centred on it."""
_REARRANGING = {"flip", "fliplr", "flipud", "moveaxis", "rot90", "squeeze", "swapaxes", "transpose"}

Shape = tuple[int, ...]


class Unplaceable(Exception):
    """The message tells the user why."""


@dataclass(frozen=True)
class Track:
    """The way of one of a field's axes through the array."""

    axis: int
    array_length: int
    first: float = 0
    step: int = 1

    def from_the_middle(self, indices: Any) -> Any:
        """In the array's cells. Arrays that differ by ghost cells or staggering agree on it."""
        return self.first + self.step * indices - (self.array_length - 1) / 2


@dataclass(frozen=True)
class Origin:
    array_shape: Shape
    shape: Shape
    tracks: Mapping[int, Track]
    """By the field's axes that are longer than 1."""

    @staticmethod
    def whole(shape: Shape) -> "Origin":
        return Origin(shape, shape, {axis: Track(axis, n) for axis, n in enumerate(shape) if n > 1})

    def among(self, count: int) -> dict[int, int] | None:
        """Each track's place in a list of so many axes: all the array's, or those that the field keeps."""
        if count == len(self.array_shape):
            return {axis: track.axis for axis, track in self.tracks.items()}
        in_order = sorted(self.tracks, key=lambda axis: self.tracks[axis].axis)
        return dict(zip(in_order, self.tracks, strict=True)) if count == len(self.shape) else None


def are_alike(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(
        abs(a - b) <= MOST_GHOSTS for a, b in zip(shape, other, strict=True)
    )


def origin_of(text: str, shape: Shape, variables: Mapping[str, Any]) -> Origin:
    """Of an expression whose value has this shape."""
    try:
        with np.errstate(all="ignore"):
            return _origin(ast.parse(text, mode="eval").body, shape, variables)
    except Unplaceable:
        raise
    except Exception:  # A part need not run by itself, as in a comprehension.
        return Origin.whole(shape)


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    return eval(ast.unparse(node), dict(variables))


def _shape(node: ast.expr, variables: Mapping[str, Any]) -> Shape:
    value = _value(node, variables)
    return tuple(value.shape) if hasattr(value, "__array__") else ()


def _operands(node: ast.AST) -> list[ast.expr]:
    """What the node may rearrange."""
    match node:
        case ast.Subscript(operand) | ast.Attribute(operand, "T"):
            return [operand]
        case ast.Call(ast.Attribute(owner, name), arguments) if name in _REARRANGING:
            return [owner, *arguments[:1]]
        case _:
            return []


def _rearrangements(node: ast.AST) -> Iterator[ast.expr]:
    """The outermost ones inside the node."""
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.expr) and _operands(child) else _rearrangements(child)


def _origin(node: ast.expr, shape: Shape, variables: Mapping[str, Any]) -> Origin:
    for operand in _operands(node):
        if before := _shape(operand, variables):
            return _rearranged(node, operand, _origin(operand, before, variables), shape, variables)
    shapes = [(part, _shape(part, variables)) for part in _rearrangements(node)]
    parts = [_origin(part, each, variables) for part, each in shapes if are_alike(each, shape)]
    parts = [part for part in parts if part.tracks.keys() == Origin.whole(shape).tracks.keys()]
    parts = [part for part in parts if part.shape == shape] or parts
    parts = [part for part in parts if part != Origin.whole(part.shape)]
    ways = {tuple((track.axis, track.step) for track in part.tracks.values()) for part in parts}
    if len(ways) != 1:
        return Origin.whole(shape)
    tracks = {}
    for axis, track in parts[0].tracks.items():
        middle = statistics.mean(
            part.tracks[axis].from_the_middle((part.shape[axis] - 1) / 2) for part in parts
        )
        shift = middle - track.from_the_middle((shape[axis] - 1) / 2)
        tracks[axis] = replace(track, first=track.first + shift)
    return Origin(parts[0].array_shape, shape, tracks)


def _rearranged(
    node: ast.expr, operand: ast.expr, before: Origin, shape: Shape, variables: Mapping[str, Any]
) -> Origin:
    on_indices = copy.deepcopy(node, {id(operand): ast.Name("__indices")})
    grids, tracks = np.indices(before.shape, sparse=True), {}
    for source, track in before.tracks.items():
        picked = _value(on_indices, {**variables, "__indices": np.broadcast_to(grids[source], before.shape)})
        for axis in Origin.whole(shape).tracks:
            line = picked[tuple(slice(None) if each == axis else 0 for each in range(len(shape)))]
            if (steps := np.diff(line)).any():
                if np.ptp(steps):
                    raise Unplaceable(f"{ast.unparse(node)} does not pick evenly spaced elements.")
                first = track.first + track.step * int(line[0])
                tracks[axis] = replace(track, first=first, step=track.step * int(steps[0]))
    if tracks.keys() != Origin.whole(shape).tracks.keys():
        return Origin.whole(shape)
    return Origin(before.array_shape, shape, dict(sorted(tracks.items())))
