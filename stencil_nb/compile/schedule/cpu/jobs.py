"""A wave's sweep under one tiling, as data: for each thread, phase and zone, a list of jobs.

Within a zone, a front moves across tile by tile, and within each tile another marches chunk by chunk. At each
stop every job, in order, does the part that has fallen due. The lags make no dependence point ahead of either
front, so this keeps the program's order. The size of a plan does not depend on that of the grid.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.split_tiling import Cut, Piece, Run, Tiling, cuts_of, zones_of
from stencil_nb.compile.schedule.cpu.stages import ACROSS, MARCH
from stencil_nb.compile.schedule.cpu.storage_folding import Copy, Scratch, Window, phase_of, sides_of
from stencil_nb.compile.schedule.cpu.temporal_blocking import Wave

EVERYTHING = 2**40


@dataclass(frozen=True)
class Job:
    """A stage, or a copy that goes with it."""

    iteration: int
    stage: int
    runs: tuple[Run, ...]
    windows: dict[ir.Buffer, Window]
    copy: Copy | None = None


@dataclass(frozen=True)
class Zone:
    fronts: list[range]
    jobs: list[Job]


@dataclass(frozen=True)
class Plan:
    phases: list[list[list[Zone]]]
    """For each thread."""
    scratch: Scratch
    calm_phases: int
    """On a rank: how many of them touch no halo."""


def plan_sweep(wave: Wave, tiling: Tiling, threads: int, visible: Collection[ir.Symbol]) -> Plan:
    """The final iteration stores the `visible` temporaries whole."""
    cuts, scratch = cuts_of(wave, tiling), Scratch()

    def zones(thread: int, phase: list[tuple[Piece, ...]]) -> Iterator[Zone]:
        for pieces in phase:
            scratch.begin_zone(thread)
            if zone := _zone(wave, tiling, cuts, pieces, scratch, visible):
                yield zone

    phases = [[list(zones(t, phase)) for phase in zones_of(cuts, t)] for t in range(threads)]
    return Plan(
        phases, scratch, len(phases[0]) if wave.calm and wave.calm.is_everywhere else cuts[MARCH].has_rim
    )


def _zone(
    wave: Wave,
    tiling: Tiling,
    cuts: list[Cut],
    pieces: tuple[Piece, ...],
    scratch: Scratch,
    visible: Collection[ir.Symbol],
) -> Zone | None:
    parts = {
        (iteration, stage): list(
            itertools.product(*(c.runs(p, iteration, stage) for c, p in zip(cuts, pieces, strict=True)))
        )
        for iteration in range(tiling.depth)
        for stage in range(len(wave.stages))
    }
    if not any(parts.values()):
        return None
    fronts = [range(0, 1, tiling.chunk or EVERYTHING)]
    if tiling.cuts_across:
        fronts.append(_fronts([runs[ACROSS] for each in parts.values() for runs in each], tiling.tile))
    jobs: list[Job] = []
    phases = {buffer: phase_of(buffer, wave) for buffer in wave.folded}
    for iteration in range(tiling.depth):
        sides = {buffer: sides_of(buffer, cuts, pieces, iteration) for buffer in wave.folded}
        windows = {
            b: Window(b, iteration, found, fronts, scratch, phases[b]) for b, found in sides.items() if found
        }
        for number in range(len(wave.stages)):
            jobs += _jobs(wave, iteration, number, parts[iteration, number], windows, visible)
    fronts[MARCH] = _fronts([job.runs[MARCH] for job in jobs], tiling.chunk)
    return Zone(fronts, jobs)


def _jobs(
    wave: Wave,
    iteration: int,
    number: int,
    parts: list[tuple[Run, ...]],
    windows: dict[ir.Buffer, Window],
    visible: Collection[ir.Symbol],
) -> Iterator[Job]:
    stage, target = wave.stages[number], wave.stages[number].target

    def copying(window: Window, copies: Iterator[Copy]) -> Iterator[Job]:
        return (Job(iteration, number, copy.runs, {window.buffer: window}, copy) for copy in copies)

    for window in windows.values():
        if window.first_stage == number:
            yield from copying(window, window.fetches())
    for runs in parts:
        yield Job(iteration, number, runs, windows)
        if target and target.buffer in windows:
            window = windows[target.buffer]
            whole = target.buffer in visible
            yield from copying(window, window.publications(number, stage.statement, target, runs, whole))
    for window in windows.values():
        if window.last_stage == number:
            yield from copying(window, window.handovers())


def _fronts(runs: list[Run], step: int) -> range:
    first = min(run.due + run.pace * run.low for run in runs)
    end = max(run.due + run.pace * (run.high - 1) for run in runs) + 1
    return range(first, end, min(step or EVERYTHING, end - first))
