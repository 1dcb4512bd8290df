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
from stencil_nb.compile.backends.mpi.notebook.fields import field_of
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
        return itertools.zip_longest(*(boxes.pieces(box, most) for box in self._boxes(array.shape, is_once)))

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
        link = self.link
        return function(field_of(link.ask, link.ranks.count, data.number, self.distribution, shape, dtype))

    def copy_bandwidth(self) -> float | None:
        return None
