"""The ranks that this process is one of. MPI starts only when they are first asked for."""

import functools
import os
import sys
from typing import Any

from stencil_nb.system.machine import default_threads, share_among


def is_a_rank() -> bool:
    """Whether this process is one of several that run a script together."""
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1)


@functools.cache
def communicator() -> Any:
    """A duplicate of the world, so that the user's messages cannot be taken for the package's."""
    from mpi4py import MPI

    ours = MPI.COMM_WORLD.Dup()
    # Compiled code would take a failed message for one that has arrived.
    ours.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    return ours


@functools.cache
def share_the_machine() -> int:
    """Divide the node's caches among its ranks, and return this rank's cores. All ranks have to call."""
    from mpi4py import MPI

    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    node = communicator().Split_type(MPI.COMM_TYPE_SHARED)
    sharers = sum(not cores.isdisjoint(other) for other in node.allgather(cores))
    share_among(node.size)
    node.Free()
    return default_threads(sharers)
