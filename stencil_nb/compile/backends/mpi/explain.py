"""Describe a decomposition for the report, and list one rank's program for `--show mpi`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stencil_nb.compile.backends import KernelSummary, numba
from stencil_nb.compile.distribute.decomposition import Decomposition, RankProgram
from stencil_nb.compile.distribute.exchange_plan import ExchangePlan
from stencil_nb.compile.distribute.intervals import IntervalSet
from stencil_nb.compile.distribute.partition import buffers_among
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule_settings import ScheduleSettings

_MOST_LISTED = 8
_Kernels = Sequence[KernelSummary]


def of_all_ranks(decomposition: Decomposition, kernels: Sequence[_Kernels]) -> list[KernelSummary]:
    """A rank has only the lines that touch its planes, so kernels of one name are put together."""
    found: dict[str, KernelSummary] = {}
    working = [kernel for each in kernels for kernel in each if kernel.spans] or kernels[0]
    for kernel in working:
        first = found.get(kernel.name, kernel)
        found[kernel.name] = replace(first, spans=tuple(dict.fromkeys((*first.spans, *kernel.spans))))
    heading, *others = found.values()
    return [replace(heading, distribution=_summary(decomposition)), *others]


def _summary(decomposition: Decomposition) -> str:
    names: dict[int | None, list[str]] = {}
    for buffer in buffers_among(decomposition.program.inputs):
        names.setdefault(decomposition.partition.axis(buffer), []).append(buffer.label)
    parts = [
        f"{', '.join(each)} {'whole on every rank' if axis is None else f'in slabs along axis {axis}'}"
        for axis, each in names.items()
    ]
    for statement in walk.statements(decomposition.program.body):
        if isinstance(statement, ir.Loop):
            iterations = decomposition.depths.get(statement.counter, 1)
            often = f"once in {iterations} iterations" if iterations > 1 else "on every iteration"
            parts.append(f"halos {often} of the loop on line {statement.span.line}")
        elif isinstance(statement, ir.AllReduce):
            parts.append(f"all ranks meet on line {statement.spans[-1].line}")
    return "; ".join(dict.fromkeys(parts))


def rank_listing(program: ir.Program, ranks: int, settings: ScheduleSettings) -> str:
    decomposition = Decomposition(program, ranks, settings)
    receive_sets, shown = [decomposition.receive_sets(rank) for rank in range(ranks)], (ranks - 1) // 2
    listed = [rank for rank in range(ranks) if ranks <= _MOST_LISTED or rank in (0, shown, ranks - 1)]
    programs = {rank: decomposition.program_of(rank, receive_sets) for rank in listed}
    lines = [f"{ranks} rank{'s' * (ranks > 1)}: {_summary(decomposition)}.", ""]
    for rank, own in programs.items():
        lines += [f"rank {rank}", *(f"  {line}" for line in _holdings(own))]
    lines += ["", f"The program of rank {shown}. Its indices count the planes that it holds."]
    head = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return head + numba.listing(programs[shown].program, "numba", "", settings)


def _holdings(own: RankProgram) -> Iterator[str]:
    names: dict[tuple[IntervalSet, IntervalSet], dict[str, None]] = {}
    for buffer, layout in own.layouts.items():
        owned = IntervalSet.of(layout.owned)
        names.setdefault((owned, layout.held - owned), {})[buffer.name] = None
    for (owned, halo), each in names.items():
        yield f"{', '.join(each)}: owns planes {owned}, halo {halo}"
    for statement, plan in own.messages.items():
        for segment in plan.receives if isinstance(plan, ExchangePlan) else ():
            planes = f"planes {IntervalSet.of(segment.planes)} of {segment.buffer.name}"
            yield f"line {statement.spans[-1].line}: gets {planes} from rank {segment.peer}"
