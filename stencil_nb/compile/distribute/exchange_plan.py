"""What one rank sends and receives at each `Communicate` statement, and in each collective call.

Each point of communication has an MPI tag. The tag comes from the position of a statement in the decomposed
program, counted as `walk.statements` goes, and so is the same on every rank.
"""

from dataclasses import dataclass

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.routines import Routine

INITIAL_TAG = 0
"""The tag of the exchange that fills the halos of the inputs, before the program runs."""


def tag_at(position: int, is_after: bool = False) -> int:
    """The tag of an allreduce, or of an exchange: at the top of a loop, or after a loop or a call."""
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


@dataclass(frozen=True)
class Operand:
    """An array of a collective call."""

    shape: ir.Shape
    """The whole array's."""
    dtype: np.dtype
    distribution: Distribution
    local: Box
    """Where the rank's block lies in its buffer."""


@dataclass(frozen=True)
class CallPlan:
    """A call that all ranks make together, each on its own blocks."""

    routine: Routine
    """As it is on whole arrays."""
    operands: tuple[Operand, ...]
    """The result, and then the arrays among the arguments."""
    objects: tuple[ir.Var, ...]
    """The other arguments: inputs of the program that stand for Python objects."""
