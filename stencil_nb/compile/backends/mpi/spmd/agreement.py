"""Before the ranks of a script do anything together, they make sure that it is the same thing.

Each rank cuts the code into compiled regions by itself, and one that prints where the others do not cuts it
finer. So the ranks with the largest region give that up, and offer its parts, until all have the same.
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
births = itertools.count()
"""Numbers the calls that can make distributed arrays. All ranks make the same, so they count alike."""


class OutOfStep(TargetError):
    """Raised on all ranks at once."""


@dataclass(frozen=True)
class Proposal:
    place: str
    """It completes "rank 3 is at"."""
    key: str
    size: tuple[int, ...] = ()
    """Empty for what cannot be done in parts."""
    needs_building: bool = False
    is_interrupted: bool = False


class Verdict(enum.Enum):
    GO = enum.auto()
    GO_AND_STOP = enum.auto()
    """Every rank has been interrupted."""
    BUILD = enum.auto()
    """Some rank has to, and that takes all of them."""
    GIVE_WAY = enum.auto()


def propose(own: Proposal, is_patient: bool = False) -> Verdict:
    """A rank that is patient leaves its core to the others while it waits."""
    code = int.from_bytes(hashlib.blake2b(own.key.encode(), digest_size=7).digest())
    numbers = [code, -code, not own.needs_building, own.is_interrupted]
    while True:
        lowest, minus_highest, all_built, all_interrupted = least(numbers, is_patient)
        if lowest == -minus_highest:
            return Verdict.BUILD if not all_built else Verdict.GO_AND_STOP if all_interrupted else Verdict.GO
        proposals = world.communicator().allgather(own)
        largest = max(proposal.size for proposal in proposals)
        if not largest:
            raise OutOfStep(_difference(proposals))
        if own.size == largest:
            return Verdict.GIVE_WAY


def meet(place: str, *arguments: object) -> None:
    """For a call that all ranks have to make."""
    propose(Proposal(place, repr((place, arguments))))


def least(numbers: list[int], is_patient: bool = False) -> list[int]:
    """Of each, over all ranks."""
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
        f"ranks 0 and {rank} are at {first.place} with different arrays, scalars or layouts"
        if other.place == first.place
        else f"rank 0 is at {first.place}, and rank {rank} at {other.place}"
    )
    return f"{what}. Every rank has to make the same calls on distributed arrays, with the same scalars."
