"""Run the stages of domain decomposition. Every rank does so for itself:

    decomposition = Decomposition(program, grid, settings)              # the same on all ranks
    receive_sets = allgather(decomposition.receive_sets(rank))          # tells each rank what to send
    own = decomposition.program_of(rank, receive_sets)

Bounds inference is the costly stage. Swapping the receive sets lets each rank run it for one rank only.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.distribute.collectives import insert_collectives, with_collectives
from stencil_nb.compile.distribute.distribution import Distribution, RankGrid
from stencil_nb.compile.distribute.epilogue import Epilogue, split_off_epilogue
from stencil_nb.compile.distribute.exchange_plan import (
    INITIAL_TAG,
    AllReducePlan,
    CallPlan,
    ExchangePlan,
    Segment,
)
from stencil_nb.compile.distribute.halo_depth import choose_depths
from stencil_nb.compile.distribute.halo_inference import RankBounds
from stencil_nb.compile.distribute.local_layout import LocalLayout
from stencil_nb.compile.distribute.localise import Localiser
from stencil_nb.compile.distribute.merge_allreduces import merge_allreduces
from stencil_nb.compile.distribute.partition import NotDistributable, Partition, buffers_among
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Box, Footprint
from stencil_nb.compile.ir.routines import SparseProduct
from stencil_nb.compile.passes.lowering.component_axes import component_axes
from stencil_nb.compile.passes.lowering.split_components import split_components
from stencil_nb.compile.passes.pipeline import Pass, run_passes
from stencil_nb.compile.passes.shorten import without_short_cuts
from stencil_nb.compile.schedule.regions import Region
from stencil_nb.compile.schedule_settings import ScheduleSettings

ReceiveSets = dict[tuple[int, int], list[tuple[int, Box]]]
"""What a rank receives, by tag and sender: boxes, each after the number of its buffer."""

_AXES_IN_TURN = (0, 1, 2), (0, 1), (0, 2), (1, 2), (0,), (1,), (2,)


def tags_in(receive_sets: Sequence[ReceiveSets]) -> set[int]:
    """Those of the exchanges in which any rank takes part."""
    return {tag for each in receive_sets for tag, _ in each}


def _sums_a_grid(statement: ir.Statement) -> bool:
    """Whether it reduces several axes to one number, whose rounding depends on their order."""
    if not isinstance(statement, ir.Reduce) or statement.kept or len(statement.shape) < 2:
        return False
    return statement.op in ("add", "multiply") and statement.result.dtype.kind in "fc"


def _needs_uneven_slabs(program: ir.Program, ranks: int) -> bool:
    """Whether a loop multiplies by a sparse matrix whose entries are spread unevenly."""
    meanings = (call.routine.meaning for call in walk.calls(program.body) if program.loop)
    shares = (meaning.shares for meaning in meanings if isinstance(meaning, SparseProduct))
    return any(cut.edges for each in shares for cut in Distribution.balanced(each, ranks).cuts)


def choose_partition(program: ir.Program, grid: RankGrid) -> Partition:
    """The best that the program can run with, which may spare an axis. Raise NotDistributable.

    Distributed arrays stay where they are if they can, unless a grid of ranks is asked for. Without one,
    a program that sums a whole grid gets slabs, in which the sum is the same on any number of ranks.
    """
    tried, refusals = [], []
    choices = [(axes, False) for axes in _AXES_IN_TURN]
    if len(grid) == 1 and any(map(_sums_a_grid, walk.statements(program.body))):
        choices.sort(key=lambda choice: len(choice[0]))
    if len(grid) == 1 and any(program.sharded.values()) and not _needs_uneven_slabs(program, grid[0]):
        choices.insert(0, ((0,), True))
    for allowed, keeps_given in choices:
        partition = Partition(program, grid, allowed, keeps_given)
        if partition.distributions not in tried:
            tried.append(partition.distributions)
            try:
                with_collectives(program, partition)
                return partition
            except NotDistributable as reason:
                refusals.append(reason)
    raise refusals[0]


def split_own_components(program: ir.Program) -> ir.Program:
    """Only where no other thread can write to those arrays, as one might to a script's NumPy arrays."""
    classes, written = walk.alias_classes(program.body), walk.written(program.body)
    at_risk = {classes.get(b, b) for b in component_axes(program.body) if b in written}
    numpys = (b for b in buffers_among(program.inputs) if program.sharded and b not in program.sharded)
    return split_components(program, any(classes.get(b, b) in at_risk for b in numpys))


def decomposition_passes(partition_of: Callable[[ir.Program], Partition]) -> list[Pass]:
    """The passes that all ranks run alike. The arrays are partitioned after the second."""
    return [
        Pass(without_short_cuts),
        Pass(split_own_components),
        Pass(insert_collectives, (partition_of,), makes=(ir.Fetch, ir.PartialReduce, ir.AllReduce)),
        Pass(merge_allreduces),
    ]


@dataclass(frozen=True)
class RankProgram:
    program: ir.Program
    buffers: dict[ir.Buffer, ir.Buffer]
    """The rank's local buffer for each input and output of the original program."""
    layouts: dict[ir.Buffer, LocalLayout]
    """For the inputs and outputs that are split."""
    tables: dict[ir.Buffer, np.ndarray]
    """The translation tables: further inputs, which never change."""
    initial_exchange: ExchangePlan
    messages: dict[ir.Communicate, ExchangePlan | AllReducePlan]
    calls: dict[ir.Var, CallPlan]
    """Each collective call, by the further input that has to be the `id` of its function."""
    epilogue: Epilogue | None

    @property
    def rings(self) -> tuple[ir.Buffer, ...]:
        return self.epilogue.rings if self.epilogue else ()

    def with_every_block_marked(self) -> ir.Program:
        """The program, whose `owned` also has the inputs and outputs that no exchange in it changes."""
        blocks = (ir.Owned(self.buffers[buffer], each.local_block) for buffer, each in self.layouts.items())
        return replace(self.program, owned=tuple(dict.fromkeys((*self.program.owned, *blocks))))


class Decomposition:
    def __init__(self, program: ir.Program, grid: RankGrid, settings: ScheduleSettings) -> None:
        """Raise NotDistributable."""

        def partition_of(prepared: ir.Program) -> Partition:
            self.partition: Partition = choose_partition(prepared, grid)
            return self.partition

        self._footprint, self.arrays = Footprint(program), buffers_among(program.inputs)
        self.outputs = program.outputs
        program = run_passes(program, decomposition_passes(partition_of))
        program, self.epilogue = split_off_epilogue(program, self.partition)
        self.program = program
        self.depths = choose_depths(program, self.partition, settings.halo or settings.depth)
        self.depth = self.depths.get(program.loop.counter, 1) if program.loop else 1
        """The halo depth of the outermost loop."""
        fetched = {s.target.buffer for s in walk.statements(program.body) if isinstance(s, ir.Fetch)}
        self.records = [buffer for buffer in self.arrays if buffer in fetched]
        """What probes write to. After each batch, the caller takes the bitwise or of all ranks' copies."""
        self._buffers = buffers_among([*program.inputs, *program.outputs], program.body)
        self._bounds = functools.cache(functools.partial(RankBounds, program, self.partition, self.depths))

    def recorded(self, record: ir.Buffer, counters: range) -> Box | None:
        """The part of a record that these iterations may write."""
        if record.is_tape:
            return boxes.whole(record.shape)
        return boxes.hull(self._footprint.boxes(record, counters)) if counters else None

    def receive_sets(self, rank: int) -> ReceiveSets:
        regions: dict[tuple[int, int, int], Region] = defaultdict(Region)
        numbers = {buffer: number for number, buffer in enumerate(self._buffers)}
        for tag, halos in self._bounds(rank).halos.items():
            for buffer, box in ((buffer, box) for buffer, halo in halos.items() for box in halo.parts):
                for sender, part in self.partition.distribution(buffer).owners(buffer.shape, box, rank):
                    regions[tag, sender, numbers[buffer]] |= Region.of(part)
        found: ReceiveSets = {}
        for (tag, sender, number), region in regions.items():
            found.setdefault((tag, sender), []).extend((number, box) for box in region.disjoint())
        return found

    def program_of(self, rank: int, receive_sets: Sequence[ReceiveSets]) -> RankProgram:
        """`receive_sets` has those of every rank."""
        bounds, peers = self._bounds(rank), range(self.partition.ranks)

        def segments(tag: int, sender: int, receiver: int) -> Iterator[Segment]:
            peer = receiver if sender == rank else sender
            for number, box in receive_sets[receiver].get((tag, sender), ()):
                buffer = self._buffers[number]
                yield Segment(peer, localiser.local(buffer), bounds.layout(buffer).local(box), box)

        def plan(tag: int) -> ExchangePlan:
            sends = [segment for peer in peers for segment in segments(tag, rank, peer)]
            receives = [segment for peer in peers for segment in segments(tag, peer, rank)]
            return ExchangePlan(tag, sends, receives)

        localiser = Localiser(self.program, bounds, plan)
        interface = buffers_among([*self.program.inputs, *self.program.outputs])
        epilogue = self.epilogue and replace(
            self.epilogue,
            program=localiser.replicated(self.epilogue.program),
            rings=tuple(map(localiser.local, self.epilogue.rings)),
        )
        return RankProgram(
            localiser.localise(),
            {buffer: localiser.local(buffer) for buffer in interface},
            {buffer: bounds.layout(buffer) for buffer in interface if self.partition.is_split(buffer)},
            {t: bounds.layout(m).axes[axis].translation_table() for (m, axis), t in localiser.tables.items()},
            plan(INITIAL_TAG),
            localiser.messages,
            localiser.calls,
            epilogue,
        )
