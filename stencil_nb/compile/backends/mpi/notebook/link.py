"""A notebook's line to its ranks, and their slabs as the memory of a device."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile.backends.mirrors import Mirror
from stencil_nb.compile.backends.mpi.notebook import cluster, server
from stencil_nb.compile.distribute.partition import share
from stencil_nb.compile.errors import RanksInterrupted
from stencil_nb.compile.ir.nodes import Shape
from stencil_nb.system.locks import uninterrupted

_numbers = itertools.count()


class _Caller(threading.local):
    """Each thread has to learn of a failure once, for its own arrays."""

    def __init__(self) -> None:
        self.knows_of_failure = False
        self.awaited: weakref.WeakSet[Mirror] = weakref.WeakSet()


class Link:
    """A command that needs no answer waits for one that does, which saves it a round trip."""

    def __init__(self, ranks: cluster.Ranks) -> None:
        self.ranks = ranks
        self._caller = _Caller()
        self._waiting: collections.deque[server.Command] = collections.deque()
        self._lock = threading.RLock()

    def mark_changed(self, mirror: Mirror) -> None:
        """It is to be gathered, unless the ranks are lost. The host's memory then stays as it is."""
        mirror.dirty = not self._caller.knows_of_failure
        self._caller.awaited.add(mirror)

    def handle(self) -> Handle:
        handle = Handle(next(_numbers))
        weakref.finalize(handle, self.tell, server.drop, handle.number)
        return handle

    def tell(self, function: Callable[..., None], *arguments: Any) -> None:
        self._waiting.append((function, arguments))

    def ask(
        self,
        function: Callable[..., Any],
        each: Sequence[tuple[Any, ...]],
        give_up: Callable[[], bool] = bool,
    ) -> list[Any]:
        """With arguments for each rank."""
        with self._lock:
            earlier = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                return self.ranks.call(server.obey, [([*earlier, (function, own)],) for own in each], give_up)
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
    """The ranks keep their objects of this number for as long as it lasts."""

    number: int


_links: list[Link] = []


def link_to(count: int | None) -> Link:
    ranks = cluster.ranks_for(count)
    _links[:] = [link for link in _links if link.ranks is ranks] or [Link(ranks)]
    return _links[0]


@dataclass(frozen=True)
class Slabs:
    """Arrays that are split along one axis, or whole on every rank."""

    link: Link
    axis: int | None = None

    @property
    def name(self) -> str:
        return f"{self.link.ranks.count} rank{'s' * (self.link.ranks.count > 1)}"

    def _parts(self, array: np.ndarray) -> list[np.ndarray]:
        count = self.link.ranks.count
        if self.axis is None:
            return [array] * count
        return np.split(
            array, [share(array.shape[self.axis], r, count).start for r in range(1, count)], self.axis
        )

    @uninterrupted()
    def upload(self, array: np.ndarray) -> Handle:
        handle = self.link.handle()
        self.link.ask(server.take, [(handle.number, part, self.axis) for part in self._parts(array)])
        return handle

    @uninterrupted()
    def download(self, data: Handle, array: np.ndarray) -> None:
        wanted = [(data.number, self.axis is not None or rank == 0) for rank in range(self.link.ranks.count)]
        for part, values in zip(self._parts(array), self.link.ask(server.give, wanted), strict=True):
            if values is not None:
                part[...] = values.reshape(part.shape)

    def inspect(self, data: Handle, shape: Shape, dtype: np.dtype, function: Callable[[Any], Any]) -> Any:
        whole = np.zeros(shape, dtype)
        self.download(data, whole)
        return function(whole)

    def copy_bandwidth(self) -> float | None:
        return None
