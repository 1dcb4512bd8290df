"""A program cut for a number of ranks. Every rank works this out for itself, and all get the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.distribute.collectives import with_collectives
from stencil_nb.compile.distribute.halo_depth import choose_depths
from stencil_nb.compile.distribute.halo_inference import Needs, Site
from stencil_nb.compile.distribute.intervals import Planes
from stencil_nb.compile.distribute.local_layout import Room
from stencil_nb.compile.distribute.localise import Contribution, Localiser, Parcel, Route
from stencil_nb.compile.distribute.partition import Splitting, share
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.shorten import without_short_cuts
from stencil_nb.compile.schedule_settings import ScheduleSettings

Wants = dict[int, dict[int, Planes]]
"""The planes that a rank receives, by an exchange's tag and a buffer's number. It can be sent as it is."""


@dataclass(frozen=True)
class RankProgram:
    program: ir.Program
    names: dict[ir.Buffer, ir.Buffer]
    """The rank's own buffer for each input and output."""
    rooms: dict[ir.Buffer, Room]
    """For those of them that are split."""
    tables: dict[ir.Buffer, np.ndarray]
    """Further inputs, which never change."""
    opening: Route
    """It fills the halos of the inputs, before the program runs."""
    messages: dict[ir.Communicate, Route | Contribution]


class Decomposition:
    def __init__(self, program: ir.Program, ranks: int, settings: ScheduleSettings) -> None:
        """Raise NotDistributable."""
        program = without_short_cuts(program)
        self.splitting = splitting = Splitting(program, ranks)
        self.program = program = with_collectives(program, splitting)
        self.depths = choose_depths(program, splitting, settings.halo or settings.depth)
        self.depth = self.depths.get(program.loop.counter, 1) if program.loop else 1
        """The outermost loop's iterations between two exchanges."""
        everything = list(walk.statements(program.body))
        symbols = [
            *program.inputs,
            *program.outputs,
            *(s for each in everything for s in (*walk.reads(each), *walk.writes(each))),
        ]
        self._buffers = [s for s in dict.fromkeys(symbols) if isinstance(s, ir.Buffer)]
        loops = [s.counter for s in everything if isinstance(s, ir.Loop)]
        sites = [None, *((counter, is_after) for counter in loops for is_after in (False, True))]
        # Merges take their tags from the statements' positions.
        self._tags: dict[Site | None, int] = {site: len(everything) + k for k, site in enumerate(sites)}
        self._parts: dict[int, tuple[Needs, Localiser]] = {}

    def _part(self, rank: int) -> tuple[Needs, Localiser]:
        if rank not in self._parts:
            needs = Needs(self.program, self.splitting, rank, self.depths)
            self._parts[rank] = needs, Localiser(self.program, self.splitting, rank, needs, self.depths)
        return self._parts[rank]

    def wants(self, rank: int) -> Wants:
        needs, local = self._part(rank)
        split = (
            b for b in self.program.inputs if isinstance(b, ir.Buffer) and self.splitting.axis(b) is not None
        )
        opening = {buffer: local.room(buffer).held - self.splitting.owned(buffer, rank) for buffer in split}
        return {
            self._tags[site]: {
                self._buffers.index(buffer): planes for buffer, planes in halos.items() if planes
            }
            for site, halos in (*needs.halos.items(), (None, opening))
        }

    def program_of(self, rank: int, wants: Sequence[Wants]) -> RankProgram:
        """`wants` are those of every rank."""
        (_, local), splitting = self._part(rank), self.splitting

        def parcels(tag: int, receiver: int, sender: int, peer: int) -> list[Parcel]:
            found = []
            for number, planes in sorted(wants[receiver].get(tag, {}).items()):
                buffer = self._buffers[number]
                for run in (
                    planes & Planes.of(share(splitting.length(buffer), sender, splitting.ranks))
                ).runs:
                    found.append(Parcel(peer, local.name(buffer), local.room(buffer).place(run), run))
            return found

        def route(site: Site | None) -> Route:
            tag, peers = self._tags[site], range(splitting.ranks)
            sends = [parcel for peer in peers for parcel in parcels(tag, peer, rank, peer)]
            return Route(tag, sends, [parcel for peer in peers for parcel in parcels(tag, rank, peer, peer)])

        program = local.localise(route)
        ends = [s for s in (*self.program.inputs, *self.program.outputs) if isinstance(s, ir.Buffer)]
        return RankProgram(
            program,
            {buffer: local.name(buffer) for buffer in ends},
            {buffer: local.room(buffer) for buffer in ends if splitting.axis(buffer) is not None},
            {table: room.table() for table, room in local.tables.items()},
            route(None),
            local.messages,
        )
