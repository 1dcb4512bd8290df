"""Consensus among the ranks of a script: before any collective call, check that all are making the same call.

Each rank divides the code into compiled regions by itself. A rank that prints where the others do not has
smaller regions than theirs. So each rank *proposes* its region, by a hash. If the hashes differ, the ranks
with the largest region give way and propose its parts, until all agree or no region can be divided.
"""

import enum
import hashlib
import itertools
import time
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.errors import TargetError

_NAP_SECONDS = 0.01
creation_numbers = itertools.count()
"""Numbers the calls that can create distributed arrays, so that an array has one number on all ranks."""


class OutOfStep(TargetError):
    """Raised on all ranks at once."""


@dataclass(frozen=True)
class Proposal:
    place: str
    """The words that complete "rank 3 is at"."""
    key: str
    size: tuple[int, ...] = ()
    """Empty for what cannot be done in parts."""
    needs_building: bool = False
    is_interrupted: bool = False
    has_exited: bool = False
    """No smaller region of the others can mend that."""


class Verdict(enum.Enum):
    GO = enum.auto()
    GO_AND_STOP = enum.auto()
    """Every rank has been interrupted."""
    BUILD = enum.auto()
    """Some rank has to compile the program, which is a collective call."""
    SHRINK = enum.auto()
    """This rank has the largest region, and has to propose the parts of the region instead."""


def propose(own: Proposal, is_patient: bool = False) -> Verdict:
    """A rank that is patient leaves its core to the others while it waits."""
    code = int.from_bytes(hashlib.blake2b(own.key.encode(), digest_size=7).digest())
    numbers = [code, -code, not own.needs_building, own.is_interrupted]
    while True:
        lowest, minus_highest, all_built, all_interrupted = allreduce_min(numbers, is_patient)
        if lowest == -minus_highest:
            return Verdict.BUILD if not all_built else Verdict.GO_AND_STOP if all_interrupted else Verdict.GO
        proposals = world.communicator().allgather(own)
        largest = max(proposal.size for proposal in proposals)
        if not largest or any(proposal.has_exited for proposal in proposals):
            raise OutOfStep(_difference(proposals))
        if own.size == largest:
            return Verdict.SHRINK


def agree_on(place: str, *arguments: object) -> None:
    """Raise OutOfStep unless all ranks are at this place, with these arguments."""
    propose(Proposal(place, repr((place, arguments))))


def allreduce_min(numbers: list[int], is_patient: bool = False) -> list[int]:
    """The minimum of each number, over all ranks."""
    from mpi4py import MPI

    values = np.array(numbers, np.int64)
    request = world.communicator().Iallreduce(MPI.IN_PLACE, values, MPI.MIN)
    while is_patient and not request.Test():
        time.sleep(_NAP_SECONDS)
    request.Wait()
    return [int(value) for value in values]


def _difference(proposals: list[Proposal]) -> str:
    first = proposals[0]
    rank, other = next((rank, each) for rank, each in enumerate(proposals) if each.key != first.key)
    what = (
        f"ranks 0 and {rank} are at {first.place} with different arrays, scalars, layouts or error settings"
        if other.place == first.place
        else f"rank 0 is at {first.place}, and rank {rank} at {other.place}"
    )
    return f"{what}. Every rank has to make the same calls on distributed arrays, with the same scalars."
