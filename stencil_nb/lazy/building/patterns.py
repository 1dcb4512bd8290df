"""Patterns such as "m n -> n m". They become NumPy's rearrangements, so none of their text is printed."""

import math
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

from stencil_nb.lazy.building import shapes
from stencil_nb.lazy.graph import Node

_AXIS = re.compile(r"(-?)([A-Za-z]\w*)([+-][0-9]{1,18})?", re.ASCII)
_ITEM = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")


class _Axis(NamedTuple):
    name: str
    is_reversed: bool = False
    shift: int = 0


Side = list[list[_Axis]]
"""For each axis of an array, the named axes that it is made of. One of length 1 may have none."""


def rearranged(node: Node, pattern: str, sizes: Mapping[str, int]) -> Node:
    try:
        return _rearranged(node, pattern, {name: operator.index(size) for name, size in sizes.items()})
    except ValueError as error:
        raise ValueError(f"cannot reshape {node.shape} by {pattern!r:.80}: {error}") from None


def _rearranged(node: Node, pattern: str, sizes: dict[str, int]) -> Node:
    if pattern.count("->") != 1:
        raise ValueError("a pattern has one '->'")
    left, right = pattern.split("->")
    if left.count("...") != right.count("..."):
        raise ValueError("'...' has to be on both sides, or on neither")
    unnamed = max(node.ndim - len(_side(left, 0)), 0)
    before, after = _side(left, unnamed), _side(right, unnamed)
    old, new = ([axis for group in side for axis in group] for side in (before, after))
    old_names, new_names = ([axis.name for axis in axes] for axes in (old, new))
    if any(axis.is_reversed or axis.shift for axis in old):
        raise ValueError("shifts and reversals belong on the right")
    if len(set(old_names)) < len(old) or len(set(new_names)) < len(new):
        raise ValueError("a name appears twice on one side")
    for name, size in sizes.items():
        if size < 0 or name not in old_names + new_names:
            raise ValueError(f"{name}={size} is not the length of one of its axes")
    _measure(before, node, sizes)
    for name in new_names:
        if name not in sizes:
            raise ValueError(f"{name} is a new axis, so give its length as {name}=")
    dropped = [name for name in old_names if name not in new_names]
    for name in dropped:
        if sizes[name] != 1:
            raise ValueError(f"{name} has length {sizes[name]}, and is missing on the right")

    kept = [name for name in old_names if name in new_names]
    node = shapes.reshape(node, [sizes[name] for name in kept])
    node = shapes.transpose(node, [kept.index(name) for name in new_names if name in kept])
    node = shapes.expand_dims(node, tuple(k for k, name in enumerate(new_names) if name not in kept))
    if flipped := [k for k, axis in enumerate(new) if axis.is_reversed]:
        node = shapes.flip(node, flipped)
    if shifts := {k: axis.shift for k, axis in enumerate(new) if axis.shift}:
        node = shapes.roll(node, list(shifts.values()), list(shifts))
    node = shapes.broadcast_to(node, [sizes[name] for name in new_names])
    return shapes.reshape(node, [math.prod(sizes[axis.name] for axis in group) for group in after])


def _side(text: str, unnamed: int) -> Side:
    def axes(word: str) -> list[_Axis]:
        if word in ("1", "..."):
            return [_Axis(f"...{k}") for k in range(unnamed if word == "..." else 0)]
        if not (match := _AXIS.fullmatch(word)):
            raise ValueError(
                f"{word!r:.40} is not an axis. Write a name, -name, name+1, (two names), 1 or ..."
            )
        return [_Axis(match[2], bool(match[1]), int(match[3] or 0))]

    side: Side = []
    for group, word, stray in _ITEM.findall(text):
        if word == "...":
            side += [[axis] for axis in axes(word)]
        else:
            side.append([axis for part in (group + word + stray).split() for axis in axes(part)])
    return side


def _measure(side: Side, node: Node, sizes: dict[str, int]) -> None:
    if len(side) != node.ndim:
        raise ValueError(f"it names {len(side)} axes, and the array has {node.ndim}")
    for group, length in zip(side, node.shape, strict=True):
        unknown = [axis.name for axis in group if axis.name not in sizes]
        known = math.prod(sizes.get(axis.name, 1) for axis in group)
        if len(unknown) > 1:
            raise ValueError(f"give the lengths of all but one of {', '.join(unknown)}")
        if (not known or length % known) if unknown else length != known:
            raise ValueError(f"an axis of length {length} cannot be made from {known}")
        sizes.update((name, length // known) for name in unknown)
