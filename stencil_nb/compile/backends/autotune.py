"""Time each of a model's best tilings twice, on the run's own steps, and remember the fastest."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from stencil_nb.system.cache import cache_get, cache_put

Tiling = TypeVar("Tiling", bound=Hashable)
"""Its `repr` is what is stored."""

_HOPELESS = 1.4
"""A tiling that takes this many times the best one's time gets no further trial."""
_MARGIN = 1.02
"""A challenger has to be so much faster than the best."""


class Tuner(Generic[Tiling]):
    def __init__(
        self, candidates: Sequence[Tiling], key: object, parse: Callable[[str], Tiling | None] | None = None
    ) -> None:
        """`key` holds all that the best choice depends on. `parse` reads back one that is no candidate."""
        self._seconds: dict[Tiling, float] = {}
        # The faster of two trials counts, as any may be disturbed. A run's first also touches new memory.
        self._queue = [*candidates, *reversed(candidates)] if candidates[1:] else []
        self._key, self.best, self.basis = key, candidates[0], "the model"
        self._holder: Tiling | None = None
        """The best, when it was last challenged."""
        self._beaten: list[str] = []
        """The challengers that the best has beaten."""
        self._timed: set[Tiling] = set()
        if (self._queue or parse) and (stored := cache_get(key, "tiling")):
            best, *beaten = stored.decode().split("\n")
            if tiling := {repr(each): each for each in candidates}.get(best) or (parse and parse(best)):
                self.best, self.basis, self._queue, self._beaten = tiling, "an earlier timing", [], beaten

    def challenge(self, rivals: Iterable[Tiling]) -> bool:
        """Time the best against the first of these that it has yet to beat, if there is one."""
        for rival in rivals:
            if rival != self.best and repr(rival) not in self._beaten:
                self._seconds, self._holder, self._queue = {}, self.best, [self.best, rival, rival, self.best]
                return True
        return False

    @property
    def on_trial(self) -> Tiling | None:
        return next(iter(self._queue), None)

    def record(self, tiling: Tiling, seconds_per_iteration: float) -> None:
        """Two threads may record at once, so nothing is changed in place."""
        seconds, queue = dict(self._seconds), self._queue
        if tiling not in queue[:1]:  # Another thread has made this trial meanwhile.
            return
        seconds_per_iteration /= _MARGIN if tiling == self._holder else 1
        seconds[tiling] = min(seconds_per_iteration, seconds.get(tiling, seconds_per_iteration))
        best = min(seconds, key=seconds.__getitem__)
        first, limit = next(iter(seconds)), _HOPELESS * seconds[best]
        queue = [t for t in queue[1:] if t == first or seconds.get(t, 0) <= limit]
        self._seconds, self._queue, self._timed = seconds, queue, self._timed | {tiling}
        if self._holder and queue:
            return
        self.best, self.basis = best, f"timing {len(self._timed)} of the model's best"
        if not queue:
            # One that has lost its place may have met with noise, so it can challenge the new best.
            self._beaten = [*self._beaten, *map(repr, list(seconds)[1:])] if best == self._holder else []
            cache_put(self._key, "tiling", "\n".join([repr(best), *self._beaten]).encode())
