"""Checkpoint and roll back, so as to stop just before an iteration that Python has to run.

Such an iteration fails a check, or may make NumPy warn. What a batch of iterations may write is copied first.
After a bad batch the copy is put back, and shorter batches bisect until the bad iteration is the first of a
batch. If iteration 5 of 8 overflows: 0-7 is undone, 0-3 stands, 4-5 is undone, 4 stands, and 5 is undone.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.compile.ir.footprint import Box, Footprint, hull
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.session.race import LAP_SECONDS

_COPYING_SHARE = 0.03
"""Copies are spaced so that they take about this share of the time."""
_UNTIMED_SPACING = 128


def written_parts(
    footprint: Footprint, buffer: Buffer, arrays: Sequence[np.ndarray], counters: range, exactly: bool
) -> list[np.ndarray]:
    """Views of what these iterations may write of a buffer's arrays. Unless `exactly`, one bounding box."""
    if buffer in footprint.shared:
        return [array for array in arrays if array.flags.writeable]
    boxes = footprint.boxes(buffer, counters) if arrays[0].flags.writeable else set()
    return [arrays[0][_as_key(box)] for box in (boxes if exactly or not boxes else [hull(boxes)])]


def _as_key(box: Box) -> Any:
    return *(slice(side.start, side.stop, side.step) for side in box), ...


def saved(parts: Iterable[np.ndarray]) -> Callable[[], None]:
    """A function that puts the present contents of these views back."""
    copies = [(part, part.copy("K")) for part in parts]

    def put_back() -> None:
        for part, copy in copies:
            np.copyto(part, copy)

    return put_back


class Rollback:
    def __init__(self, launch: Launch, is_timed: bool, numpy_seconds: float) -> None:
        """Ranks all have to roll back equally far, so their checkpoints cannot be spaced by a clock.

        `numpy_seconds` are for an iteration. A batch of less than a lap would be mostly fixed costs.
        """
        self._launch, self._is_timed = launch, is_timed
        self.spacing = max(int(LAP_SECONDS / max(numpy_seconds, 1e-7)) * is_timed, 4)
        """The iterations between two copies that keep those cheap, without losing much to a failed check."""
        self.next_probe: int | None = None
        """While a bad iteration is being sought: how many iterations to try next. 0 once it is the next."""
        self._bad_within = 0

    def advance(
        self,
        counters: range,
        request: Callable[[], Request],
        parts: Iterable[np.ndarray],
        is_suspect: Callable[[int], bool],
    ) -> int:
        """Run the iterations and return how many stand.

        After a MemoryError, as from a library call on a device, everything is as it was.
        """
        launch, start = self._launch, time.perf_counter()
        restore, put_back = launch.checkpoint(), saved(parts)
        copied = time.perf_counter()
        try:
            iterations = self._run(counters, request)
            is_bad = launch.failed or (
                not (launch.abandoned or launch.interruption) and is_suspect(iterations)
            )
        except MemoryError:
            restore()
            put_back()
            raise
        if not self._is_timed:
            self.spacing = _UNTIMED_SPACING
        elif copied - start > _COPYING_SHARE * (time.perf_counter() - start):
            self.spacing = max(self.spacing, 4 * iterations)
        if launch.failed:
            self._bad_within, self.next_probe = iterations + 1, iterations
        elif is_bad:
            self._bad_within, self.next_probe = iterations, iterations // 2
        else:
            self._bad_within = max(self._bad_within - iterations, 0)
            self.next_probe = max(self._bad_within // 2, 1) if self._bad_within else None
            return iterations
        restore()
        put_back()
        return 0

    def _run(self, counters: range, request: Callable[[], Request]) -> int:
        """The batch ends with every output stored, so that the next batch can roll back to here."""
        launch, done = self._launch, 0
        while counters[done:] and not (launch.ended or launch.abandoned or launch.interruption):
            if done and self._is_timed and request():
                if launch.stored:
                    break
                counters = counters[: done + 1]
            done += launch.advance(counters[done:], True, request)
        return done
