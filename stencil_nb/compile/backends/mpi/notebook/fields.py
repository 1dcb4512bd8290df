"""Arrays on ranks as remote fields, for live frames.

To reduce a field, each rank gets its formula and a box of its points, which mostly lie in the rank's own
blocks. It has the others send it the rest. Only the partial results go through the controller.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.notebook import server
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.remote_field import Picks, Reduction, RemoteField
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape

Ask = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]
"""It calls a function on each rank, with that rank's arguments."""
_LONGEST_FORMULA = 4 << 20
"""In bytes. It holds the operands that are not on the ranks."""
_POINTS_AT_A_TIME = 1 << 20


def field_of(
    ask: Ask, ranks: int, number: int, distribution: Distribution, shape: Shape, dtype: np.dtype
) -> RemoteField:
    """For the array that the ranks keep under this number."""

    def extremes(width: int) -> np.ndarray:
        found = np.tile([np.inf, -np.inf], (-(-shape[0] // width), 1))
        for buckets, *bounds in ask(server.extremes, [(number, width)] * ranks):
            for column, combine in enumerate((np.minimum, np.maximum)):
                found[buckets, column] = combine(found[buckets, column], bounds[column])
        return found

    def reduce(field: RemoteField, reduction: Reduction, picks: Picks) -> np.ndarray:
        if len(formula := pickle.dumps(field.at)) > _LONGEST_FORMULA:
            raise TypeError("so large an operand is not worth sending to the ranks")
        shares = Distribution(tuple(cut._replace(axis=k) for k, cut in enumerate(field.cuts) if cut))
        if shares.blocks < ranks:
            shares = Distribution.in_blocks(field.shape, [int(np.argmax(field.shape))], (ranks,))
        places = [list(map(_places_in, shares.box(field.shape, rank), picks)) for rank in range(ranks)]
        parts = ask(_reduce_share, [(formula, reduction, list(map(np.take, picks, own))) for own in places])
        if any(isinstance(part, Exception) for part in parts):
            raise TypeError("NumPy has to raise this error itself")
        return reduction.combined(tuple(map(len, picks)), zip(places, parts, strict=True))

    cuts = {cut.axis: cut for cut in distribution.cuts}
    at = _Stored(ask, ranks, number, distribution, shape, dtype)
    own_cuts = tuple(map(cuts.get, range(len(shape))))
    return RemoteField(shape, dtype, at, reduce, own_cuts, extremes if len(shape) == 1 else None)


@dataclass
class _Stored:
    ask: Ask
    ranks: int
    number: int
    distribution: Distribution
    shape: Shape
    dtype: np.dtype

    def __call__(self, picks: Picks) -> np.ndarray:
        owners = filter(self.distribution.is_first_owner, range(self.ranks))
        places = {k: list(map(_places_in, self.distribution.box(self.shape, k), picks)) for k in owners}
        wanted = {k: list(map(np.take, picks, own)) for k, own in places.items() if all(map(len, own))}
        parts = self.ask(server.pick, [(self.number, wanted.get(k)) for k in range(self.ranks)])
        if len(wanted) == 1:
            return np.asarray(parts[next(iter(wanted))])
        values = np.empty(tuple(map(len, picks)), self.dtype)
        for rank in wanted:
            values[np.ix_(*places[rank])] = parts[rank]
        return values

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, ask=_ask_peers))


def _ask_peers(function: Callable[..., Any], each: Sequence[tuple[Any, ...]] | None) -> list[Any]:
    """All ranks call this together. One with nothing to ask gives None. If all do, the result is empty."""
    peers = world.communicator()
    questions = peers.alltoall(each or [()] * peers.size)
    if not any(questions):
        return []
    answers = [question and function(*question) for question in questions]
    own, answers[peers.rank] = answers[peers.rank], None
    answers = peers.alltoall(answers)
    answers[peers.rank] = own
    return list(answers)


def _reduce_share(formula: bytes, reduction: Reduction, picks: Picks) -> np.ndarray | Exception | None:
    """On a rank. An error is returned, since the other ranks still need this one's answers."""
    shape = tuple(map(len, picks))

    def reduced(box: Box) -> tuple[Picks, np.ndarray]:
        places = [np.arange(side.start, side.stop) for side in box]
        return places, reduction.of(at(list(map(np.take, picks, places))))

    try:
        at = pickle.loads(formula)  # A ufunc's module may be the notebook's alone.
        with np.errstate(all="ignore"):
            pieces = boxes.pieces(boxes.whole(shape), _POINTS_AT_A_TIME)
            return reduction.combined(shape, map(reduced, pieces)) if all(shape) else None
    except Exception as error:
        return TypeError(str(error))
    finally:
        while _ask_peers(server.pick, None):
            pass


def _places_in(side: range, indices: np.ndarray) -> np.ndarray:
    return np.flatnonzero((indices >= side.start) & (indices < side.stop))
