"""A plan as the tables that `support/sweeping.py` follows."""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.backends.numba.codegen.addressing import unknown_strides
from stencil_nb.compile.backends.numba.codegen.kernel import KernelSource
from stencil_nb.compile.backends.numba.run.scratch import PAGE, rounded_up
from stencil_nb.compile.backends.numba.support import table_layout
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.cpu.jobs import EVERYTHING, Job, SplitTile, plan_sweep
from stencil_nb.compile.schedule.cpu.split_tiling import Run, Tiling, neighbours_of
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK, TILED, CpuStage
from stencil_nb.compile.schedule.cpu.storage_folding import CACHE_LINE, Copy, Folding, Store
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup
from stencil_nb.system.pacing import give_way

_WORK_PER_LOOK = 200_000_000
"""In additions: some tens of milliseconds."""


@dataclass(frozen=True)
class Function:
    """A stage's machine code, and the table that it reads."""

    address: int
    sizes: np.ndarray


@dataclass(frozen=True)
class PlanParameters:
    """What all the tables of one program share."""

    threads: int
    record_cells: int
    visible: Collection[ir.Symbol]


class Tables:
    def __init__(
        self,
        group: FusionGroup,
        tiling: Tiling,
        functions: Mapping[KernelSource, Sequence[Function]],
        parameters: PlanParameters,
    ) -> None:
        self._group, self._functions, self._parameters = group, functions, parameters
        self._homes = {
            stage.loop.first: (index, source, stage, function)
            for index, source in enumerate(functions)
            for stage, function in zip(source.stages, functions[source], strict=True)
        }
        self._kept: list[np.ndarray] = []
        self._most_planes = list(map(_most_planes, group.stages))
        plan = plan_sweep(group, tiling, parameters.threads, parameters.visible)
        slots = max(len(stage.planes) for _, _, stage, _ in self._homes.values()) + 1
        part = rounded_up(8 * (table_layout.Part.SLOTS + slots), CACHE_LINE)
        # Each thread has whole pages to itself, so that it is the first to touch them.
        self._areas: dict[int | None, int] = {None: 0}
        self.scratch_bytes = plan.scratch.sizes[None]
        shares = []
        for thread, phases in enumerate(plan.phases):
            self._areas[thread] = rounded_up(self.scratch_bytes, PAGE)
            end = self._areas[thread] + plan.scratch.sizes[thread]
            neighbours = neighbours_of(tiling.split, parameters.threads, thread)
            cells, most_jobs = [end + part, end, len(neighbours), *neighbours], 0
            for split_tiles in phases:
                cells.append(len(split_tiles))
                for split_tile in split_tiles:
                    encoded = self._split_tile(split_tile)
                    cells += encoded
                    most_jobs = max(most_jobs, encoded[table_layout.SplitTile.JOBS])
            self.scratch_bytes = end + part + 3 * 8 * most_jobs
            shares.append(self._keep(cells))
        head = [tiling.depth, len(functions), not group.obstacle, len(plan.phases[0]), plan.interior_phases]
        self.tally = np.zeros(table_layout.Tally.CELLS, np.int64)
        sweep = self._keep(
            [*head, tiling.depth == 1 and not group.is_unrolled, self.tally.ctypes.data, *shares]
        )
        self.queue_cells = tiling.depth * len(functions) * parameters.record_cells
        self.launches = {
            source: self._keep([sweep, index, record_cells(source)]) for index, source in enumerate(functions)
        }

    def _keep(self, cells: list[int]) -> int:
        self._kept.append(np.array(cells, np.int64))
        return self._kept[-1].ctypes.data

    def _split_tile(self, split_tile: SplitTile) -> list[int]:
        streaming, tiled = [*split_tile.wavefronts, range(0, 1, EVERYTHING)][:2]
        jobs = [cells for job in split_tile.jobs for cells in self._jobs(job, tiled.step)]
        wavefronts = [number for each in (streaming, tiled) for number in (each.start, each.stop, each.step)]
        size = table_layout.SplitTile.HEAD + sum(map(len, jobs))
        is_whole = len(streaming) == len(tiled) == 1 and all(map(self._is_one_call, split_tile.jobs))
        return [size, len(jobs), is_whole, *wavefronts, *itertools.chain(*jobs)]

    def _is_one_call(self, job: Job) -> bool:
        run = job.runs[STREAMING]
        return not job.foldings and 100 * (run.high - run.low) <= self._most_planes[job.first_stage]

    def _jobs(self, job: Job, tile: int) -> list[list[int]]:
        give_way()
        index, source, code, function = self._homes[job.first_stage]
        stage = code.loop.members[-1]
        queued = 1 + job.iteration * len(self._functions) + index
        record = table_layout.Member.STAGED + queued * self._parameters.record_cells
        run = job.runs[STREAMING]
        if job.copy:
            (folding,) = job.foldings.values()
            head = [record, 1 + (job.copy.store is None), 0, 0]
            tiled, columns = (job.runs[TILED], job.copy.columns) if job.runs[1:] else (Run(0, 1, 0), 1)
            rings = [(-folding.first_plane, folding.planes)]
            tasks = list(self._transfers(job.copy, folding, source))
        else:
            head = [record, 1 + stage.is_final_only, function.address, function.sizes.ctypes.data]
            tiled = job.runs[TILED] if job.runs[1:] else Run(0, stage.maps[TILED].count, 0)
            columns = tile
            planes = [(job.foldings[access.buffer], number, access) for number, access in code.planes]
            rings = [(f.origin(STREAMING, k, a, run) - f.first_plane, f.planes) for f, k, a in planes]
            views = {f.buffer: self._view(job, f, k, a) for f, k, a in planes}
            tasks = [list(itertools.chain(*views.values()))]
        cells = [
            *head,
            *(number for each in (run, tiled) for number in (each.low, each.high)),
            *(number for each in (run, tiled) for number in (each.ready_at, each.slope)),
            columns,
            self._most_planes[job.first_stage],
            len(rings),
            *itertools.chain(*rings),
        ]
        return [[1 + len(cells) + len(task), *cells, *task] for task in tasks]

    def _start(self, store: Store) -> int:
        return self._areas[store.area] + store.offset

    def _view(self, job: Job, folding: Folding, stage: int, access: ir.Access) -> list[int]:
        """A ring's origin and strides, in elements."""
        ring, origin = folding.ring, self._start(folding.ring) // access.dtype.itemsize
        if job.runs[1:]:
            axis = folding.axes[TILED]
            lap = folding.origin(TILED, stage, access, job.runs[TILED]) - access.indices[axis].offset
            origin += (lap - folding.first_column) * ring.strides[axis]
        return [origin, *unknown_strides(access.buffer, ring.strides)]

    def _transfers(self, copy: Copy, folding: Folding, source: KernelSource) -> Iterator[list[int]]:
        """A copy as tasks. Each moves rows of contiguous bytes for every plane and column."""
        buffer, size, ring = folding.buffer, folding.buffer.dtype.itemsize, folding.ring
        strides = copy.store.strides if copy.store else buffer.strides
        others = [k for k in ir.memory_order(buffer) if k not in folding.axes and len(copy.box[k]) > 1]
        is_contiguous = others and ring.strides[others[-1]] == strides[others[-1]] == 1
        run = len(copy.box[others.pop()]) if is_contiguous else 1
        row = others.pop() if others else None
        corners = [
            (0,) if axis in folding.axes else side if axis in others else side[:1]
            for axis, side in enumerate(copy.box)
        ]
        near, far = (
            [size * (s[k] if k is not None else 0) for k in (*[*folding.axes, None][:2], row)]
            for s in (ring.strides, strides)
        )
        whole = 0 if copy.store else source.first_shown + source.shown.index(buffer)
        head = [whole, copy.outward, 1 if row is None else len(copy.box[row]), size * run]
        ring_start = self._start(ring) - folding.first_column * near[TILED]
        store_start = self._start(copy.store) if copy.store else 0
        store_start += sum(offset * stride for offset, stride in zip(copy.offsets, far, strict=False))
        for corner in itertools.product(*corners):
            here = ring_start + size * sum(map(operator.mul, corner, ring.strides))
            there = store_start + size * sum(map(operator.mul, corner, strides))
            yield [*head, here, *near, there, *far, far[TILED] * copy.follows_tile]


def _most_planes(stage: CpuStage) -> int:
    if stage.is_at_points:
        return EVERYTHING
    planes = 1 + _WORK_PER_LOOK * stage.maps[STREAMING].count // max(work(stage.statement), 1)
    return rounded_up(planes, SUM_BLOCK) if stage.is_1d_reduction else planes


def record_cells(source: KernelSource) -> int:
    return source.first_shown + len(source.shown)
