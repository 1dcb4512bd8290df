"""A kernel's work as tables of tasks, one table for each thread and phase.

The line of positions is cut at seams. In the first phase each thread marches over its own trapezoid: every
stage keeps its `lag` and `lead` away from the seams, so it depends on nothing beyond them. In the second,
each wedge that was left around a seam is filled in, stage by stage.

A folded temporary keeps the planes around each seam, which two threads need, and puts the others in a
ring for each thread. A task says where its planes are, so generated code knows nothing of this, and
the same code stores the whole temporary when it is given other tasks.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.ir.nodes import Assign, Buffer, Symbol
from stencil_nb.compile.schedule.fuse import MAX_DISTANCE, SUM_BLOCK, Kernel, Stage, march_axis

END = -1
TASK_ELEMENTS = 2048
"""About the size of a task: small enough for L1, and large enough to hide the overhead."""
_MAX_CHUNKS = 8192


@dataclass(frozen=True)
class Tasks:
    """A row is a stage, its first plane, the plane past its last, and an offset for each window."""

    trapezoids: list[np.ndarray]
    wedges: list[np.ndarray]
    planes: dict[Buffer, int]
    """How many planes of each folded temporary are in use."""


def windows(kernel: Kernel, stage: Stage) -> list[tuple[Buffer, int]]:
    """The folded buffers that a stage touches, each with the shifts at which it does."""
    found = [
        (access.buffer, stage.shift(access)) for access in stage.accesses if access.buffer in kernel.folded
    ]
    return list(dict.fromkeys((buffer, shift) for buffer, shift in found if shift is not None))


def row_width(kernel: Kernel) -> int:
    return 3 + max(len(windows(kernel, stage)) for stage in kernel.stages)


def is_final_only(stage: Stage) -> bool:
    return isinstance(stage.statement, Assign) and stage.statement.final_only


def plan_tasks(kernel: Kernel, parts: int, final: bool, whole: Collection[Symbol]) -> Tasks:
    """Share a kernel among at most `parts` threads. The buffers in `whole` are not folded after all."""
    return _Planner(kernel, parts, final, whole).tasks()


@dataclass(frozen=True)
class _Fold:
    """Plane `breaks[k] + d` is stored at `slots[k] + d`, up to the next break."""

    breaks: np.ndarray
    slots: np.ndarray
    planes: int


class _Planner:
    def __init__(self, kernel: Kernel, parts: int, final: bool, whole: Collection[Symbol]) -> None:
        self._kernel = kernel
        self._width = row_width(kernel)
        self._stages = stages = kernel.stages
        self._active = [number for number, stage in enumerate(stages) if final or not is_final_only(stage)]
        self._windows = [windows(kernel, stage) for stage in stages]
        self._lag, self._lead = max(stage.lag for stage in stages), max(stage.lead for stage in stages)
        self._first = min(stage.origin for stage in stages)
        self._end = max(stage.origin + stage.pace * stage.planes for stage in stages)
        plane = max(
            math.prod(s.statement.shape) / (s.planes * s.pace) if s.axis is not None else 1 for s in stages
        )
        self._chunk = max(int(TASK_ELEMENTS / plane), (self._end - self._first) // _MAX_CHUNKS, 1)
        self._granule = SUM_BLOCK if stages[0].is_blocked else 1
        self._chunk = self._end if stages[0].is_blocked or len(stages) == 1 else self._chunk
        self._seams = self._choose_seams(parts)
        self._folds = {buffer: self._fold(buffer, buffer in whole) for buffer in kernel.folded}

    def _shifts(self, buffer: Buffer) -> list[tuple[Stage, int]]:
        return [
            (s, shift)
            for s, used in zip(self._stages, self._windows, strict=True)
            for b, shift in used
            if b is buffer
        ]

    def _choose_seams(self, parts: int) -> list[int]:
        """Seams that share the work evenly, and lie far enough apart for their wedges to be independent."""
        if parts == 1:
            return []
        spreads = [np.ptp([shift for _, shift in self._shifts(buffer)]) for buffer in self._kernel.folded]
        apart = self._lag + self._lead + int(max(spreads, default=0)) + 1
        apart += MAX_DISTANCE * (self._lag + self._lead > 0)
        ends = [(s.origin, s.origin + s.pace * s.planes) for s in self._stages]
        corners = sorted({corner for pair in ends for corner in pair})
        done = sum(
            np.interp(corners, pair, (0, work(s.statement)))
            for s, pair in zip(self._stages, ends, strict=True)
        )
        parts = min(parts, (self._end - self._first) // apart)
        seams: list[int] = []
        for position in np.interp(np.arange(1, parts) / max(parts, 1), done / np.max(done), corners):
            seam = round(position / self._granule) * self._granule
            if self._first < seam < self._end and (not seams or seam - seams[-1] >= apart):
                seams.append(seam)
        return seams

    def _fold(self, buffer: Buffer, whole: bool) -> _Fold:
        axis = march_axis(buffer)
        assert axis is not None
        length = buffer.shape[axis]
        unfolded = _Fold(np.zeros(1, np.int64), np.zeros(1, np.int64), length)
        uses = self._shifts(buffer)
        delays, shifts = [stage.lag - shift for stage, shift in uses], [shift for _, shift in uses]
        ring = self._chunk + max(delays) - min(delays)
        if whole or 2 * ring >= length:
            return unfolded
        around = [(seam - self._lag + min(shifts), seam + self._lead + max(shifts)) for seam in self._seams]
        edges = [0, *(min(max(edge, 0), length) for pair in around for edge in pair), length]
        breaks, slots, used = [], [], 0
        for zone, (low, high) in enumerate(itertools.pairwise(edges)):
            if low < high:
                size = high - low if zone % 2 else min(ring, high - low)
                breaks.append(np.arange(low, high, size))
                slots.append(np.full(len(breaks[-1]), used))
                used += size
        return _Fold(np.concatenate(breaks), np.concatenate(slots), used)

    def tasks(self) -> Tasks:
        edges = [self._first - self._lead, *self._seams, self._end + self._lag]
        trapezoids = [
            self._table([(low + s.lead, high - s.lag) for s in self._stages], self._chunk)
            for low, high in itertools.pairwise(edges)
        ]
        wedges = [
            self._table([(seam - s.lag, seam + s.lead) for s in self._stages], None)
            for seam in (self._seams if self._lag or self._lead else ())
        ]
        return Tasks(trapezoids, wedges, {buffer: fold.planes for buffer, fold in self._folds.items()})

    def _table(self, positions: list[tuple[int, int]], chunk: int | None) -> np.ndarray:
        """Each stage over its range of positions: a chunk of the march at a time, or else all at once."""
        tables, turns = [np.full((1, self._width), END)], [np.array([np.iinfo(np.int64).max])]
        for number in self._active:
            stage = self._stages[number]
            low, high = (
                min(max(_plane_from(stage, position), 0), stage.planes) for position in positions[number]
            )
            if low >= high:
                continue
            front = stage.origin + stage.lag - self._first
            cuts = [np.array([low, high])]
            if chunk:
                times = (
                    np.arange((front + stage.pace * low) // chunk, (front + stage.pace * high) // chunk + 1)
                    * chunk
                )
                cuts.append(-((front - times) // stage.pace))
            cuts += [
                -((stage.origin + shift - self._folds[b].breaks) // stage.pace)
                for b, shift in self._windows[number]
            ]
            bounds = np.unique(np.clip(np.concatenate(cuts), low, high))
            rows = np.zeros((len(bounds) - 1, self._width), np.int64)
            rows[:, 0], rows[:, 1], rows[:, 2] = number, bounds[:-1], bounds[1:]
            for column, (buffer, shift) in enumerate(self._windows[number], 3):
                fold, base = self._folds[buffer], stage.origin + shift
                piece = np.searchsorted(fold.breaks, base + stage.pace * bounds[:-1], "right") - 1
                rows[:, column] = base + fold.slots[piece] - fold.breaks[piece]
            tables.append(rows)
            turns.append(
                (front + stage.pace * bounds[:-1]) // chunk if chunk else np.zeros(len(rows), np.int64)
            )
        return np.concatenate(tables)[np.argsort(np.concatenate(turns), kind="stable")]


def _plane_from(stage: Stage, position: int) -> int:
    """The stage's first plane at or past a position."""
    return -((stage.origin - position) // stage.pace)
