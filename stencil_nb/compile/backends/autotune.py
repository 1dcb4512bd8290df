"""Time each of a model's best tilings twice, on the run's own steps, and remember the fastest."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from stencil_nb.system.cache import cache_get, cache_put

Tiling = TypeVar("Tiling", bound=Hashable)
"""Its `repr` is what is stored."""

_HOPELESS = 1.4
"""A tiling that takes this many times the best one's time gets no further trial."""


class Tuner(Generic[Tiling]):
    def __init__(self, candidates: Sequence[Tiling], key: object) -> None:
        """`key` holds all that the best choice depends on."""
        self._seconds: dict[Tiling, float] = {}
        # The faster of two trials counts, as any may be disturbed. A run's first also touches new memory.
        self._queue = [*candidates, *reversed(candidates)] if candidates[1:] else []
        self._key, self.best, self.basis = key, candidates[0], "the model"
        stored = cache_get(key, "tiling") if self._queue else None
        for tiling in candidates:
            if repr(tiling).encode() == stored:
                self.best, self.basis, self._queue = tiling, "an earlier timing", []

    @property
    def untried(self) -> list[Tiling]:
        return list(dict.fromkeys(self._queue))

    @property
    def on_trial(self) -> Tiling | None:
        return next(iter(self._queue), None)

    def record(self, tiling: Tiling, seconds_per_iteration: float) -> None:
        """Two threads may record at once, so nothing is changed in place."""
        seconds, queue = dict(self._seconds), self._queue
        if tiling not in queue[:1]:  # Another thread has made this trial meanwhile.
            return
        seconds[tiling] = min(seconds_per_iteration, seconds.get(tiling, seconds_per_iteration))
        best = min(seconds, key=seconds.__getitem__)
        first, limit = next(iter(seconds)), _HOPELESS * seconds[best]
        queue = [t for t in queue[1:] if t == first or seconds.get(t, 0) <= limit]
        self._seconds, self._queue, self.best = seconds, queue, best
        self.basis = f"timing {len(seconds)} of the model's best"
        if not queue:
            cache_put(self._key, "tiling", repr(self.best).encode())
