"""Describe a decomposition for the report, and list one rank's program for `--show mpi`."""

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from stencil_nb.compile.backends import KernelSummary, numba
from stencil_nb.compile.distribute.decomposition import Decomposition, RankProgram, tags_in
from stencil_nb.compile.distribute.distribution import Distribution, RankGrid
from stencil_nb.compile.distribute.exchange_plan import ExchangePlan, tag_at
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.schedule.regions import IntervalSet
from stencil_nb.compile.schedule_settings import ScheduleSettings

_MOST_LISTED = 8
_Kernels = Sequence[KernelSummary]


def of_all_ranks(
    decomposition: Decomposition, exchanges: Container[int], kernels: Sequence[_Kernels]
) -> list[KernelSummary]:
    """A rank has only the lines that touch its block, so kernels of one name are put together."""
    found: dict[str, KernelSummary] = {}
    working = [kernel for each in kernels for kernel in each if kernel.spans] or kernels[0]
    for kernel in working:
        first = found.get(kernel.name, kernel)
        found[kernel.name] = replace(first, spans=tuple(dict.fromkeys((*first.spans, *kernel.spans))))
    heading, *others = found.values()
    summary = "; ".join(filter(None, (_summary(decomposition, exchanges), heading.distribution)))
    return [replace(heading, distribution=summary), *(replace(each, distribution="") for each in others)]


def _in_words(distribution: Distribution) -> str:
    if len(distribution.cuts) < 2:
        return f"in slabs along axis {distribution.axes[0]}" if distribution else "whole on every rank"
    *others, last = map(str, distribution.axes)
    grid = "x".join(str(cut.parts) for cut in distribution.cuts)
    return f"in {grid} blocks along axes {', '.join(others)} and {last}"


def _summary(decomposition: Decomposition, exchanges: Container[int]) -> str:
    """`exchanges` has the tags at which any rank receives."""
    names: dict[str, list[str]] = {}
    for buffer in (buffer for buffer in decomposition.arrays if not buffer.is_tape):
        names.setdefault(_in_words(decomposition.partition.distribution(buffer)), []).append(buffer.label)
    parts = [f"{', '.join(each)} {words}" for words, each in names.items()]
    for position, statement in enumerate(walk.statements(decomposition.program.body)):
        if isinstance(statement, ir.Loop) and tag_at(position) in exchanges:
            iterations = decomposition.depths.get(statement.counter, 1)
            often = f"once in {iterations} iterations" if iterations > 1 else "on every iteration"
            parts.append(f"halos {often} of the loop on line {statement.span.line}")
        elif isinstance(statement, ir.AllReduce):
            parts.append(f"all ranks meet on line {statement.spans[-1].line}")
        elif isinstance(statement, ir.Call):
            parts.append(f"{statement.routine.name} by all ranks on line {statement.spans[-1].line}")
    if decomposition.epilogue:
        parts.append(f"logs combined once in up to {decomposition.epilogue.slots} iterations")
    return "; ".join(dict.fromkeys(parts))


def rank_listing(program: ir.Program, grid: RankGrid, settings: ScheduleSettings, gpu: str | None) -> str:
    decomposition = Decomposition(program, grid, settings)
    ranks, shown = decomposition.partition.ranks, decomposition.partition.middle_rank
    receive_sets = [decomposition.receive_sets(rank) for rank in range(ranks)]
    listed = [rank for rank in range(ranks) if ranks <= _MOST_LISTED or rank in (0, shown, ranks - 1)]
    programs = {rank: decomposition.program_of(rank, receive_sets) for rank in listed}
    lines = [f"{ranks} rank{'s' * (ranks > 1)}: {_summary(decomposition, tags_in(receive_sets))}.", ""]
    for rank, own in programs.items():
        lines += [f"rank {rank}", *(f"  {line}" for line in _holdings(decomposition, own))]
    lines += ["", f"The program of rank {shown}. Its indices count the planes that it holds."]
    own, comment = programs[shown], "#" if gpu is None else "//"
    parts = ["".join(f"{comment} {line}".rstrip() + "\n" for line in lines)]
    if gpu is None:
        parts.append(numba.listing(own.program, "numba", "", settings))
    else:
        from stencil_nb.compile.backends import cuda

        parts.append(cuda.listing(own.with_every_block_marked(), "cupy", gpu, settings))
    if own.epilogue and gpu is None:
        parts.append("\n\n# The epilogue, which completes the logs.\n")
        parts.append(numba.listing(own.epilogue.program, "numba", "", settings))
    elif own.epilogue:
        parts.append("\n// The CPU completes the logs, by the epilogue that the target mpi lists.\n")
    return "".join(parts)


def _holdings(decomposition: Decomposition, own: RankProgram) -> Iterator[str]:
    names: dict[str, dict[str, None]] = {}
    for buffer, layout in own.layouts.items():
        axes = decomposition.partition.distribution(buffer).axes
        halos = {k: halo for k in axes if (halo := layout.axes[k].held - IntervalSet.of(layout.owned[k]))}
        if len(axes) == 1:
            text = f"planes {IntervalSet.of(layout.owned[axes[0]])}" + "".join(
                f", halo {h}" for h in halos.values()
            )
        else:
            text = _sliced(layout.owned) + "".join(f"; halo {h} on axis {k}" for k, h in halos.items())
        names.setdefault(text, {})[buffer.name] = None
    for text, each in names.items():
        yield f"{', '.join(each)}: owns {text}"
    for statement, plan in own.messages.items():
        receives = plan.receives if isinstance(plan, ExchangePlan) else []
        for peer, segments in itertools.groupby(receives, lambda segment: segment.peer):
            parts = ", ".join(f"{each.buffer.name}{_sliced(each.box)}" for each in segments)
            yield f"line {statement.spans[-1].line}: gets {parts} from rank {peer}"


def _sliced(box: Box) -> str:
    return f"[{', '.join(f'{side.start}:{side.stop}' for side in box)}]"
