"""Run the stages of domain decomposition. Every rank does so for itself:

    decomposition = Decomposition(program, ranks, settings)             # the same on all ranks
    receive_sets = allgather(decomposition.receive_sets(rank))          # tells each rank what to send
    own = decomposition.program_of(rank, receive_sets)

Bounds inference is the costly stage. Swapping the receive sets lets each rank run it for one rank only.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.distribute.collectives import insert_collectives
from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG, AllReducePlan, ExchangePlan, Segment
from stencil_nb.compile.distribute.halo_depth import choose_depths
from stencil_nb.compile.distribute.halo_inference import RankBounds
from stencil_nb.compile.distribute.intervals import IntervalSet
from stencil_nb.compile.distribute.local_layout import LocalLayout
from stencil_nb.compile.distribute.localise import Localiser
from stencil_nb.compile.distribute.partition import Partition, buffers_among
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.passes.pipeline import Pass, run_passes
from stencil_nb.compile.passes.shorten import without_short_cuts
from stencil_nb.compile.schedule_settings import ScheduleSettings

ReceiveSets = dict[int, dict[int, IntervalSet]]
"""The planes that a rank receives, by tag and by the number of a buffer. Numbers can pass between ranks."""


def decomposition_passes(partition_of: Callable[[ir.Program], Partition]) -> list[Pass]:
    """The passes that all ranks run alike. The arrays are partitioned between the two."""
    return [
        Pass(without_short_cuts),
        Pass(insert_collectives, (partition_of,), makes=(ir.Fetch, ir.PartialReduce, ir.AllReduce)),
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


class Decomposition:
    def __init__(self, program: ir.Program, ranks: int, settings: ScheduleSettings) -> None:
        """Raise NotDistributable."""

        def partition_of(prepared: ir.Program) -> Partition:
            self.partition: Partition = Partition(prepared, ranks)
            return self.partition

        self.program = program = run_passes(program, decomposition_passes(partition_of))
        self.depths = choose_depths(program, self.partition, settings.halo or settings.depth)
        self.depth = self.depths.get(program.loop.counter, 1) if program.loop else 1
        """The halo depth of the outermost loop."""
        self._buffers = buffers_among([*program.inputs, *program.outputs], program.body)
        self._bounds = functools.cache(functools.partial(RankBounds, program, self.partition, self.depths))

    def receive_sets(self, rank: int) -> ReceiveSets:
        return {
            tag: {self._buffers.index(buffer): planes for buffer, planes in halos.items() if planes}
            for tag, halos in self._bounds(rank).halos.items()
        }

    def program_of(self, rank: int, receive_sets: Sequence[ReceiveSets]) -> RankProgram:
        """`receive_sets` has those of every rank."""
        bounds, peers = self._bounds(rank), range(self.partition.ranks)

        def segments(tag: int, sender: int, receiver: int) -> Iterator[Segment]:
            peer = receiver if sender == rank else sender
            for number, planes in sorted(receive_sets[receiver].get(tag, {}).items()):
                buffer = self._buffers[number]
                for part in (planes & self.partition.owned(buffer, sender)).ranges:
                    yield Segment(peer, localiser.local(buffer), bounds.layout(buffer).local(part), part)

        def plan(tag: int) -> ExchangePlan:
            sends = [segment for peer in peers for segment in segments(tag, rank, peer)]
            receives = [segment for peer in peers for segment in segments(tag, peer, rank)]
            return ExchangePlan(tag, sends, receives)

        localiser = Localiser(self.program, bounds, plan)
        interface = buffers_among([*self.program.inputs, *self.program.outputs])
        return RankProgram(
            localiser.localise(),
            {buffer: localiser.local(buffer) for buffer in interface},
            {buffer: bounds.layout(buffer) for buffer in interface if self.partition.is_split(buffer)},
            {table: bounds.layout(memory).translation_table() for memory, table in localiser.tables.items()},
            plan(INITIAL_TAG),
            localiser.messages,
        )
