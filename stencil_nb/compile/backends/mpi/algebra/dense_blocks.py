"""The blocks of an array as a contraction sees them, and the messages that turn some blocks into others.

A box here has a side for each label of a `Window`, and counts the window's planes. A side may have a step.
"""

import bisect
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.rank import transfers
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.ir.contraction import Window
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape

Pieces = list[tuple[int, Box]]
"""Boxes, each after the rank at the other end."""


class Blocks:
    def __init__(
        self, window: Window, shape: Shape, distribution: Distribution, rank: int, ranks: int
    ) -> None:
        self.labels, self.rank = window.labels, rank
        self.lengths = {
            label: len(window.planes[k]) for label, k in zip(self.labels, window.axes, strict=True)
        }
        blocks = [distribution.box(shape, each) for each in range(ranks)]
        inside = [tuple(map(_positions_within, window.planes, block)) for block in blocks]
        nothing = (range(0),) * len(window.axes)
        self.owned = [tuple(box[k] for k in window.axes) if all(box) else nothing for box in inside]
        """By rank."""
        self.firsts = [box if distribution.is_first_owner(k) else nothing for k, box in enumerate(self.owned)]
        """By rank, with nothing for a rank whose block a lower rank has too. They do not overlap."""
        seen = (
            planes[side.start : side.stop] for planes, side in zip(window.planes, inside[rank], strict=True)
        )
        self._window = window._replace(planes=tuple(map(_counted_from, seen, blocks[rank])))
        self._sources = [owner for owner, _ in distribution.owners(shape, boxes.whole(shape), rank)]
        self._served = [
            peer
            for peer in range(ranks)
            if any(owner == rank for owner, _ in distribution.owners(shape, blocks[rank], peer))
        ]

    def view(self, block: np.ndarray) -> np.ndarray:
        """What the rank owns of the window."""
        return self._window.of(block) if boxes.size(self.owned[self.rank]) else block

    def fetching(self, wanted: Sequence[Box]) -> tuple[Pieces, Pieces]:
        """What this rank sends and receives, so that each rank gets the box that it wants."""
        sends = [(peer, boxes.common(self.owned[self.rank], wanted[peer])) for peer in self._served]
        return sends, [(peer, boxes.common(self.owned[peer], wanted[self.rank])) for peer in self._sources]

    def storing(self, held: Sequence[Box]) -> tuple[Pieces, Pieces]:
        """What this rank sends and receives, so that the box that each rank holds goes to all its owners."""
        sends = [(peer, boxes.common(held[self.rank], box)) for peer, box in enumerate(self.owned)]
        return sends, [(peer, boxes.common(box, self.owned[self.rank])) for peer, box in enumerate(held)]


class Move(NamedTuple):
    """One rank's messages between two arrays of its own, as indices of those."""

    sends: list[tuple[list[int], Any]]
    """What goes to several ranks is packed once."""
    receives: list[tuple[int, Any]]

    @staticmethod
    def of(sends: Pieces, source: Box, receives: Pieces, target: Box) -> "Move":
        """`source` and `target` are the boxes that the arrays hold."""
        peers = defaultdict(list)
        for peer, box in sends:
            peers[box].append(peer)
        return Move(
            [(each, index_of(box, source)) for box, each in peers.items() if boxes.size(box)],
            [(peer, index_of(box, target)) for peer, box in receives if boxes.size(box)],
        )

    def start(self, communicator: Any, source: np.ndarray, target: np.ndarray) -> Callable[[], None]:
        """The function waits until the target is filled, and the source may change."""
        rank, views = communicator.rank, ((peers, source[key]) for peers, key in self.sends)
        sends = {peer: view for peers, view in views for peer in peers}
        receives = {peer: target[key] for peer, key in self.receives}
        own, place = sends.pop(rank, None), receives.pop(rank, None)
        finish = transfers.start_swap(communicator, [*sends.items()], [*receives.items()])
        if place is not None:
            place[...] = own
        return finish


def index_of(box: Box, within: Box) -> tuple[slice, ...]:
    """Where a box lies in an array that holds a larger one."""
    steps = [side.step // outer.step for side, outer in zip(box, within, strict=True)]
    starts = [outer.index(side.start) for side, outer in zip(box, within, strict=True)]
    return tuple(
        slice(k, k + len(side) * step, step) for k, side, step in zip(starts, box, steps, strict=True)
    )


def _positions_within(planes: range, side: range) -> range:
    """The positions in `planes` of those that lie in `side`."""
    if planes.step > 0:
        return range(*(bisect.bisect_left(planes, edge) for edge in (side.start, side.stop)))
    return range(*(bisect.bisect_right(planes, -edge, key=operator.neg) for edge in (side.stop, side.start)))


def _counted_from(planes: range, side: range) -> range:
    return range(planes.start - side.start, planes.stop - side.start, planes.step)
