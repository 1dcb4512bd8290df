"""A dense contraction on ranks, for any distributions of its three arrays.

One of the three is *stationary*. A rank's *share* is the multiply-adds that touch its block of that array, so
only the other two travel. The choice is the one that leaves least to the busiest rank. If the result is in
thin slabs or is replicated, that may be a temporary result in square blocks, which moves at the end.

    C = A @ B    C stays    A rank receives the rows of A and the columns of B that cross its block: SUMMA.
    y = A @ x    A stays    It receives a part of x, and has a partial sum of a part of y.
    X.T @ X      X stays    Nothing is received but the partial sums.

What travels does so in *panels*, one in each step, and the next is on its way while BLAS has this one. Of n
panels, each takes every n-th plane along a label that the stationary array lacks. So all owners have a part
in every panel, and broadcast along the rows and columns of the grid at once, with no root to wait for.

Ranks with partial sums of the same box divide it into *strips*. Each adds one strip up, and sends it to its
owners. So each element is computed on one rank in a fixed order, and all its copies have the same bits.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.algebra.dense_blocks import Blocks, Move, Pieces, index_of
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.distribute.exchange_plan import Operand
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.footprint import Box

_WORK_PER_ELEMENT_SENT = 80
"""In multiply-adds."""
_PANELS_IN_OWN_BLOCKS = 8
"""One step's panels are this much smaller than a rank's three blocks together, within the limits below."""
_FEWEST_PANEL_BYTES, _MOST_PANEL_BYTES = 1 << 20, 1 << 28


class _Panel(NamedTuple):
    """A factor's part in one step."""

    move: Move
    shape: tuple[int, ...]
    in_block: tuple[slice, ...] | None
    """Where it lies, if the rank owns all of it."""


class _Sum(NamedTuple):
    """The way from one step's partial sums to the result's owners."""

    shape: tuple[int, ...]
    to_strips: Move
    strips_shape: tuple[int, ...]
    to_owners: Move


class Plan:
    """One rank's steps. `operands` are the result and the two factors."""

    def __init__(self, meaning: Contraction, operands: Sequence[Operand], rank: int, ranks: int) -> None:
        windows = zip((meaning.result, meaning.left, meaning.right), operands, strict=True)
        self.blocks = [Blocks(window, each.shape, each.distribution, rank, ranks) for window, each in windows]
        result, left, right = self.blocks
        self._lengths, self._rank = left.lengths | right.lengths, rank
        shape = operands[0].shape
        in_squares = Distribution.in_blocks(shape, meaning.result.axes, (ranks,))
        temporary = Blocks(meaning.result, shape, in_squares, rank, ranks)
        self.stationary = min([*self.blocks, temporary], key=self._cost)
        is_summed_in_place = self.stationary in (result, temporary)
        shares = self._shares(self.stationary)
        needs = {array: [_side_of(array, share) for share in shares] for array in self.blocks}
        self.has_work = bool(boxes.size(needs[result][rank]))

        itemsize = operands[0].dtype.itemsize
        held = sum(max(map(boxes.size, array.owned)) for array in self.blocks) * itemsize
        self.panel_bytes = min(max(held // _PANELS_IN_OWN_BLOCKS, _FEWEST_PANEL_BYTES), _MOST_PANEL_BYTES)
        moving = [each for each in (left, right) if any(map(_lacking, needs[each], each.owned))]
        moving += [result] * (not is_summed_in_place)
        travelling = sum(max(map(boxes.size, needs[array])) for array in moving)
        others = [label for label in self._lengths if label not in self.stationary.labels]
        self._streamed = max(others, key=self._lengths.__getitem__, default=-1)
        self.steps = min(travelling * itemsize // self.panel_bytes + 1, self._lengths.get(self._streamed, 1))

        self.panels = [self._panels(factor, needs[factor]) for factor in (left, right)]
        """For each factor, by step. One that is the same in all steps has only the first."""
        self.sums = [] if is_summed_in_place else self._sums(result, needs[result])
        self.temporary = _shape(needs[result][rank]) if self.stationary is temporary else None
        sends, receives = result.storing(needs[result]) if is_summed_in_place else ([], [])
        if self.stationary is result:
            sends, receives = ([(k, box) for k, box in each if k != rank] for each in (sends, receives))
        self.last_move = Move.of(sends, needs[result][rank], receives, result.owned[rank])
        """Of a stationary result, from the rank that has computed a block to those that own it."""

    def _shares(self, stationary: Blocks) -> list[dict[int, range]]:
        everything = {label: range(length) for label, length in self._lengths.items()}
        nothing = dict.fromkeys(everything, range(0))
        return [
            everything | dict(zip(stationary.labels, box, strict=True)) if boxes.size(box) else nothing
            for box in stationary.firsts
        ]

    def _cost(self, stationary: Blocks) -> int:
        result = self.blocks[0]

        def of_rank(rank: int, share: dict[int, range]) -> int:
            sent = sum(_lacking(_side_of(array, share), array.owned[rank]) for array in self.blocks)
            if any(len(share[k]) < length for k, length in self._lengths.items() if k not in result.labels):
                sent += boxes.size(_side_of(result, share))
            return math.prod(map(len, share.values())) + _WORK_PER_ELEMENT_SENT * sent

        return max(of_rank(*each) for each in enumerate(self._shares(stationary)))

    def _in_step(self, step: int, array: Blocks, box: Box) -> Box:
        return tuple(
            side[(step - side.start) % self.steps :: self.steps] if label == self._streamed else side
            for label, side in zip(array.labels, box, strict=True)
        )

    def _pieces_in_step(self, step: int, array: Blocks, pieces: Pieces) -> Pieces:
        return [(peer, self._in_step(step, array, box)) for peer, box in pieces if boxes.size(box)]

    def _panels(self, factor: Blocks, needs: list[Box]) -> list[_Panel]:
        routes, own, found = factor.fetching(needs), factor.owned[self._rank], []
        is_at_hand = self.has_work and not _lacking(needs[self._rank], own)
        if is_at_hand:
            routes = [(peer, box) for peer, box in routes[0] if peer != self._rank], []
        for step in range(self.steps if self._streamed in factor.labels else 1):
            sends, receives = (self._pieces_in_step(step, factor, each) for each in routes)
            panel = self._in_step(step, factor, needs[self._rank])
            move = Move.of(sends, own, receives, panel)
            found.append(_Panel(move, _shape(panel), index_of(panel, own) if is_at_hand else None))
        return found

    def _sums(self, result: Blocks, partials: list[Box]) -> list[_Sum]:
        groups, found = defaultdict(list), []
        for rank, box in enumerate(partials):
            groups[box].append(rank)
        strips = [_strip(box, groups[box].index(k), len(groups[box])) for k, box in enumerate(partials)]
        group, routes = groups[partials[self._rank]], result.storing(strips)
        for step in range(self.steps):
            partial, strip = (self._in_step(step, result, each[self._rank]) for each in (partials, strips))
            theirs = self._pieces_in_step(step, result, [(peer, strips[peer]) for peer in group])
            slots = [(peer, slot) for slot, peer in enumerate(group) if boxes.size(strip)]
            to_strips = Move.of(theirs, partial, [], strip)._replace(receives=slots)
            sends, receives = (self._pieces_in_step(step, result, each) for each in routes)
            to_owners = Move.of(sends, strip, receives, result.owned[self._rank])
            found.append(_Sum(_shape(partial), to_strips, (len(group), *_shape(strip)), to_owners))
        return found


class Summa:
    """A function of the rank's blocks of the result and of the two factors. All ranks have to call."""

    def __init__(
        self, meaning: Contraction, operands: Sequence[Operand], communicator: Any, threads: int
    ) -> None:
        self._meaning, self._communicator = meaning, communicator
        self._threads = min([threads, *(library.num_threads for library in _blas().lib_controllers)])
        self._plan = Plan(meaning, operands, communicator.rank, communicator.size)

    def __call__(self, *blocks: np.ndarray) -> None:
        plan, meaning, communicator = self._plan, self._meaning, self._communicator
        out, *factors = (array.view(block) for array, block in zip(plan.blocks, blocks, strict=True))

        def fetch(step: int) -> dict[int, Callable[[], np.ndarray]]:
            sides = (side for side in (0, 1) if step < len(plan.panels[side]))
            return {side: self._start(plan.panels[side][step], factors[side]) for side in sides}

        matrices, coming = dict[int, np.ndarray](), fetch(0)
        target = out if plan.temporary is None else np.empty(plan.temporary, out.dtype)
        with _blas().limit(limits=self._threads):
            for step in range(plan.steps):
                for side in [*coming]:
                    panel = coming.pop(side)()
                    matrices[side] = meaning.matrices(side, panel, out.dtype) if plan.has_work else panel
                coming = fetch(step + 1)
                target = np.empty(plan.sums[step].shape, out.dtype) if plan.sums else target
                if plan.has_work:
                    adds = step > 0 and not plan.sums
                    meaning.multiply(np, matrices[0], matrices[1], target, adds, plan.panel_bytes)
                if plan.sums:
                    self._add_up(plan.sums[step], target, out)
        if not plan.sums:
            plan.last_move.start(communicator, target, out)()

    def _start(self, panel: _Panel, block: np.ndarray) -> Callable[[], np.ndarray]:
        values = np.empty(panel.shape, block.dtype) if panel.in_block is None else block[panel.in_block]
        finish = panel.move.start(self._communicator, block, values)
        return lambda: (finish(), values)[1]

    def _add_up(self, way: _Sum, partial: np.ndarray, out: np.ndarray) -> None:
        strips = np.empty(way.strips_shape, out.dtype)
        way.to_strips.start(self._communicator, partial, strips)()
        way.to_owners.start(self._communicator, np.add.reduce(strips, dtype=out.dtype), out)()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # A script with no product runs without it.

    return ThreadpoolController().select(user_api="blas")


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _side_of(array: Blocks, share: dict[int, range]) -> Box:
    """The box of an array that a share touches."""
    return tuple(share[label] for label in array.labels)


def _lacking(box: Box, owned: Box) -> int:
    return boxes.size(box) - boxes.size(boxes.common(box, owned))


def _strip(box: Box, number: int, count: int) -> Box:
    """Cut along the slowest axis that has a plane for everyone, or else along the longest."""
    axis = max(range(len(box)), key=lambda k: min(len(box[k]), count))
    side = box[axis]
    return (
        *box[:axis],
        side[number * len(side) // count : (number + 1) * len(side) // count],
        *box[axis + 1 :],
    )
