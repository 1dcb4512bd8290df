"""What one rank sends and receives at each `Communicate` statement.

Each point of communication has an MPI tag. The tag comes from the position of a statement in the decomposed
program, counted as `walk.statements` goes, and so is the same on every rank.
"""

from dataclasses import dataclass

from stencil_nb.compile.distribute.intervals import IntervalSet
from stencil_nb.compile.ir import nodes as ir

INITIAL_TAG = 0
"""The tag of the exchange that fills the halos of the inputs, before the program runs."""


def tag_at(position: int, is_after: bool = False) -> int:
    """The tag of an allreduce, or of the exchange at the top of a loop's iterations or after the loop."""
    return 1 + 2 * position + is_after


@dataclass(frozen=True)
class Segment:
    """Consecutive planes of a local buffer, which go to another rank or come from one."""

    peer: int
    buffer: ir.Buffer
    local: range
    planes: range
    """The numbers that the `local` planes have in the whole array."""


@dataclass(frozen=True)
class ExchangePlan:
    """One halo exchange. Any two ranks list the segments between them in the same order."""

    tag: int
    sends: list[Segment]
    receives: list[Segment]


@dataclass(frozen=True)
class AllReducePlan:
    tag: int
    others_rows: IntervalSet
    """The rows of the buffer that this rank has not computed, and has to clear before the bitwise or."""
