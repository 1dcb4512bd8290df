"""Undo a trip whose check on data has failed, so that Python can run it and raise its own error.

The arrays that the code writes are copied now and then. After a failure they are put back, and the trips
that had finished since are run again.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Program, Symbol

_COPYING_SHARE = 0.03
"""Copies are spaced so that they take about this share of the time."""
_UNTIMED_SPACING = 128


def at_risk(program: Program) -> set[Symbol] | None:
    """What may have been written when a check fails, or None if the program has no checks."""
    body = program.body
    while body and not walk.has_checks(body[-1:]):
        body = body[:-1]
    return walk.written(body) | walk.moved_symbols(body) if body else None


class Rollback:
    def __init__(self, launch: Launch, arrays: Sequence[np.ndarray], is_timed: bool) -> None:
        """Ranks that each run this have to go back equally far, so they cannot go by a clock."""
        self._launch, self._arrays, self._is_timed = launch, arrays, is_timed
        self._copies = [np.empty_like(array) for array in arrays]
        self._spacing = 4
        self.failed = False

    def advance(self, counters: range, request: Callable[[], Request]) -> int:
        """As `Launch.advance`. After a failure, the state is that of the last whole trip."""
        start = time.perf_counter()
        try:
            restore = self._launch.checkpoint()
        except TargetError:
            raise
        except MemoryError:  # Python needs no copies to go on.
            self.failed = True
            return 0
        for array, copy in zip(self._arrays, self._copies, strict=True):
            np.copyto(copy, array)
        copied = time.perf_counter()
        trips = self._run(counters[: self._spacing], request)
        if not self._is_timed:
            self._spacing = _UNTIMED_SPACING
        elif copied - start > _COPYING_SHARE * (time.perf_counter() - start):
            self._spacing = 4 * max(trips, 1)
        self.failed = self._launch.failed
        if self.failed:
            restore()
            for array, copy in zip(self._arrays, self._copies, strict=True):
                np.copyto(array, copy)
            self._run(counters[:trips], lambda: Request.CONTINUE)
        return trips

    def _run(self, counters: range, request: Callable[[], Request]) -> int:
        launch, done = self._launch, 0
        while counters[done:] and not (
            launch.ended or launch.abandoned or launch.interruption or (done and request())
        ):
            done += launch.advance(counters[done:], True, request)
        return done
