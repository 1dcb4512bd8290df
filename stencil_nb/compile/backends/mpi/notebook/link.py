"""A notebook's queue of commands for its ranks, and the ranks' memory as a device for mirrors."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mirrors import Mirror
from stencil_nb.compile.backends.mpi.notebook import cluster, server
from stencil_nb.compile.backends.remote_field import Picks, RemoteField
from stencil_nb.compile.distribute.distribution import REPLICATED, Distribution
from stencil_nb.compile.errors import RanksInterrupted
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Shape
from stencil_nb.system.locks import uninterrupted

_BYTES_PER_ROUND, _LEAST_PIECE = 8 << 20, 64 << 10
_numbers = itertools.count()


class _Caller(threading.local):
    """Each thread has to learn of a failure once, for its own arrays."""

    def __init__(self) -> None:
        self.knows_of_failure = False
        self.awaited: weakref.WeakSet[Mirror] = weakref.WeakSet()


class Link:
    """A command that needs no answer is queued, and travels with the next one that does."""

    def __init__(self, ranks: cluster.Ranks) -> None:
        self.ranks = ranks
        self._caller = _Caller()
        self._waiting: collections.deque[server.Command] = collections.deque()
        self._lock = threading.RLock()

    def mark_changed(self, mirror: Mirror) -> None:
        """Mark an array for gathering, unless the ranks are lost. The host's copy then stays as it is."""
        mirror.dirty = not self._caller.knows_of_failure
        self._caller.awaited.add(mirror)

    def handle(self) -> Handle:
        handle = Handle(next(_numbers))
        weakref.finalize(handle, self.enqueue, server.drop, handle.number)
        return handle

    def enqueue(self, function: Callable[..., None], *arguments: Any) -> None:
        self._waiting.append((function, arguments))

    def ask(
        self,
        function: Callable[..., Any],
        each: Sequence[tuple[Any, ...]],
        give_up: Callable[[], bool] = bool,
    ) -> list[Any]:
        """Call `function(*each[rank])` on each rank, after the queued commands."""
        with self._lock:
            earlier = [self._waiting.popleft() for _ in range(len(self._waiting))]
            commands = [([*earlier, (function, own)],) for own in each]
            try:
                return self.ranks.call(server.run_commands, commands, give_up)
            except BaseException as error:
                if not self.ranks.is_stopped:  # Nothing was sent.
                    self._waiting.extendleft(reversed(earlier))
                    raise
                self._caller.knows_of_failure = True
                for mirror in self._caller.awaited:
                    mirror.dirty = False
                if isinstance(error, KeyboardInterrupt):
                    raise RanksInterrupted from None
                raise

    def ask_all(
        self, function: Callable[..., Any], *arguments: Any, give_up: Callable[[], bool] = bool
    ) -> list[Any]:
        return self.ask(function, [arguments] * self.ranks.count, give_up)


@dataclass(eq=False)
class Handle:
    """The ranks keep their objects of this number for as long as the handle lives."""

    number: int


_links: list[Link] = []


def link_to(count: int | None) -> Link:
    ranks = cluster.ranks_for(count)
    _links[:] = [link for link in _links if link.ranks is ranks] or [Link(ranks)]
    return _links[0]


@dataclass(frozen=True)
class RankDevice:
    """The device of arrays that have one distribution. By default they are replicated."""

    link: Link
    distribution: Distribution = REPLICATED

    @property
    def name(self) -> str:
        return f"{self.link.ranks.count} rank{'s' * (self.link.ranks.count > 1)}"

    def _boxes(self, shape: Shape, is_once: bool) -> list[Box | None]:
        """Each rank's. If `is_once`, a rank has none where a lower rank has the same."""
        box, is_first = self.distribution.box, self.distribution.is_first_owner
        return [box(shape, k) if is_first(k) or not is_once else None for k in range(self.link.ranks.count)]

    def _rounds(self, array: np.ndarray, is_once: bool) -> Iterator[tuple[Box | None, ...]]:
        """A piece for each rank, since the controller holds a call's arguments and results whole."""
        most = max(_BYTES_PER_ROUND // self.link.ranks.count, _LEAST_PIECE) // array.itemsize
        return itertools.zip_longest(*(_pieces(box, most) for box in self._boxes(array.shape, is_once)))

    @uninterrupted()
    def upload(self, array: np.ndarray) -> Handle:
        handle = self.link.handle()
        self.link.enqueue(server.allocate, handle.number, array.shape, array.dtype, self.distribution)
        for pieces in self._rounds(array, False):
            each = [(handle.number, box, None if box is None else array[boxes.key(box)]) for box in pieces]
            self.link.ask(server.upload, each)
        return handle

    @uninterrupted()
    def download(self, data: Handle, array: np.ndarray) -> None:
        """The array is written only once all has come, for it may be a file's, and a rank may be lost."""
        arrived: list[tuple[Box | None, Any]] = []
        for pieces in self._rounds(array, True):
            answers = self.link.ask(server.download, [(data.number, box) for box in pieces])
            arrived += zip(pieces, answers, strict=True)
        for box, values in arrived:
            if box is not None:
                array[boxes.key(box)] = values

    def inspect(self, data: Handle, shape: Shape, dtype: np.dtype, function: Callable[[Any], Any]) -> Any:
        owned = self._boxes(shape, True)

        def at(picks: Picks) -> np.ndarray:
            values = np.empty(tuple(map(len, picks)), dtype)
            places = [None if box is None else list(map(_places_in, box, picks)) for box in owned]
            wanted = [None if own is None else list(map(np.take, picks, own)) for own in places]
            parts = self.link.ask(server.pick, [(data.number, each) for each in wanted])
            for own, part in zip(places, parts, strict=True):
                if own is not None:
                    values[np.ix_(*own)] = part
            return values

        def extremes(width: int) -> np.ndarray:
            found = np.tile([np.inf, -np.inf], (-(-shape[0] // width), 1))
            for buckets, *bounds in self.link.ask_all(server.extremes, data.number, width):
                for column, combine in enumerate((np.minimum, np.maximum)):
                    found[buckets, column] = combine(found[buckets, column], bounds[column])
            return found

        return function(RemoteField(shape, dtype, at, extremes if len(shape) == 1 else None))

    def copy_bandwidth(self) -> float | None:
        return None


def _pieces(box: Box | None, most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, which make up this one."""
    if box is None or not boxes.size(box):
        return
    if boxes.size(box) <= most:
        yield box
        return
    axis = next(axis for axis, side in enumerate(box) if len(side) > 1)
    planes = max(most // boxes.size(box[axis + 1 :]), 1)
    for first in range(0, len(box[axis]), planes):
        yield from _pieces((*box[:axis], box[axis][first : first + planes], *box[axis + 1 :]), most)


def _places_in(side: range, indices: np.ndarray) -> np.ndarray:
    return np.flatnonzero((indices >= side.start) & (indices < side.stop))
