"""Wavefront execution: turn a fusion group and a tiling into a plan for one sweep.

A *job* is one row loop of one iteration in one split tile, or a copy that storage folding needs there. A plan
lists the jobs, and each thread follows it in this way:

    for each phase, once the neighbours have finished the phase before:
        for each of the thread's split tiles:
            for each step of the wavefront along the tiled dimension, a tile wide:
                for each step of the wavefront along the streaming dimension, a chunk long:
                    for each job, in the program's order: do the elements that have become ready

The size of a plan does not depend on the size of the grid.

Needs: a tiling that fits the group, as those from `cost_model.py` do.

Right because the skews make no dependence point ahead of either wavefront.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.row_fusion import RowLoop
from stencil_nb.compile.schedule.cpu.split_tiling import Cut, Piece, Run, Tiling, cuts_of, split_tiles_of
from stencil_nb.compile.schedule.cpu.stages import STREAMING, TILED
from stencil_nb.compile.schedule.cpu.storage_folding import Copy, Folding, Scratch, alignment_of, sides_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import FusionGroup
from stencil_nb.system.pacing import give_way

EVERYTHING = 2**40


class Job(NamedTuple):
    """A row loop, or a copy that goes with it."""

    iteration: int
    first_stage: int
    runs: tuple[Run, ...]
    foldings: dict[ir.Buffer, Folding]
    copy: Copy | None = None


@dataclass(frozen=True)
class SplitTile:
    wavefronts: list[range]
    """The steps of the wavefront along each dimension that is cut."""
    jobs: list[Job]


@dataclass(frozen=True)
class Plan:
    phases: list[list[list[SplitTile]]]
    """Indexed by thread, and then by phase."""
    scratch: Scratch
    interior_phases: int
    """On a rank: how many phases touch no halo."""


def plan_sweep(group: FusionGroup, tiling: Tiling, threads: int, visible: Collection[ir.Symbol]) -> Plan:
    """The final iteration stores the `visible` temporaries whole."""
    cuts, scratch = cuts_of(group, tiling), Scratch()
    alignments = {buffer: alignment_of(buffer, group) for buffer in group.folded}

    def split_tiles(thread: int, phase: list[tuple[Piece, ...]]) -> Iterator[SplitTile]:
        for pieces in phase:
            scratch.begin_split_tile(thread)
            if split_tile := _split_tile(group, tiling, cuts, pieces, scratch, alignments, visible):
                yield split_tile

    phases = [[list(split_tiles(t, phase)) for phase in split_tiles_of(cuts, t)] for t in range(threads)]
    has_halo_region = any(cut.has_halo_region for cut in cuts)
    return Plan(phases, scratch, len(phases[0]) if group.interior == {} else has_halo_region)


def _split_tile(
    group: FusionGroup,
    tiling: Tiling,
    cuts: list[Cut],
    pieces: tuple[Piece, ...],
    scratch: Scratch,
    alignments: Mapping[ir.Buffer, int],
    visible: Collection[ir.Symbol],
) -> SplitTile | None:
    """`alignments` has each folded temporary."""
    stages = range(len(group.stages))
    runs_by_iteration = [
        [[cut.runs(piece, iteration, s) for s in stages] for cut, piece in zip(cuts, pieces, strict=True)]
        for iteration in range(tiling.depth)
    ]
    parts = {
        (iteration, stage): list(itertools.product(*sides))
        for iteration, runs in enumerate(runs_by_iteration)
        for stage, sides in enumerate(zip(*runs, strict=True))
    }
    if not any(parts.values()):
        return None
    wavefronts = [range(0, 1, tiling.chunk or EVERYTHING)]
    if cuts[TILED:]:
        wavefronts.append(_wavefronts([part[TILED] for each in parts.values() for part in each], tiling.tile))
    jobs: list[Job] = []
    for iteration, runs in enumerate(runs_by_iteration):
        give_way()
        foldings = {
            buffer: Folding(buffer, iteration, sides, wavefronts, scratch, alignment)
            for buffer, alignment in alignments.items()
            if (sides := sides_of(buffer, cuts, pieces, iteration, runs))
        }
        for loop in itertools.chain(*group.row_loops.values()):
            give_way()
            jobs += _jobs(loop, iteration, parts[iteration, loop.first], foldings, visible)
    wavefronts[STREAMING] = _wavefronts([job.runs[STREAMING] for job in jobs], tiling.chunk)
    return SplitTile(wavefronts, jobs)


def _jobs(
    loop: RowLoop,
    iteration: int,
    parts: list[tuple[Run, ...]],
    foldings: dict[ir.Buffer, Folding],
    visible: Collection[ir.Symbol],
) -> Iterator[Job]:
    def copying(folding: Folding, copies: Iterator[Copy]) -> list[Job]:
        return [Job(iteration, loop.first, copy.runs, {folding.buffer: folding}, copy) for copy in copies]

    for folding in foldings.values():
        if folding.first_stage in loop.numbers:
            yield from copying(folding, folding.fetches())
    for runs in parts:
        yield Job(iteration, loop.first, runs, foldings)
        for number, stage in enumerate(loop.members, loop.first):
            if (target := stage.target) and (written := foldings.get(target.buffer)):
                whole = target.buffer in visible
                yield from copying(
                    written, written.publications(number, stage.statement, target, runs, whole)
                )
    for folding in foldings.values():
        if folding.last_stage in loop.numbers:
            yield from copying(folding, folding.handovers())


def _wavefronts(runs: list[Run], step: int) -> range:
    first = min(run.ready_at + run.slope * run.low for run in runs)
    end = max(run.ready_at + run.slope * (run.high - 1) for run in runs) + 1
    return range(first, end, min(step or EVERYTHING, end - first))
