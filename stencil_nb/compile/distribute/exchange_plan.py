"""What one rank sends and receives at each `Communicate` statement.

Each point of communication has an MPI tag. The tag comes from the position of a statement in the decomposed
program, counted as `walk.statements` goes, and so is the same on every rank.
"""

from dataclasses import dataclass

from stencil_nb.compile import boxes
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.footprint import Box

INITIAL_TAG = 0
"""The tag of the exchange that fills the halos of the inputs, before the program runs."""


def tag_at(position: int, is_after: bool = False) -> int:
    """The tag of an allreduce, or of the exchange at the top of a loop's iterations or after the loop."""
    return 1 + 2 * position + is_after


@dataclass(frozen=True)
class Segment:
    """A box of a local buffer, which goes to another rank or comes from one."""

    peer: int
    buffer: ir.Buffer
    local: Box
    box: Box
    """Where the `local` box lies in the whole array."""

    @property
    def nbytes(self) -> int:
        return boxes.size(self.box) * self.buffer.dtype.itemsize


@dataclass(frozen=True)
class ExchangePlan:
    """One halo exchange. The segments between two ranks are one message, and both list them in one order."""

    tag: int
    sends: list[Segment]
    receives: list[Segment]


@dataclass(frozen=True)
class AllReducePlan:
    tag: int
    others_parts: list[tuple[ir.Buffer, Box]]
    """What this rank has not computed, and has to clear before the bitwise or."""
