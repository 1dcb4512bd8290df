"""What the tests of the MPI cluster run on ranks. It is apart so that the ranks need not import pytest."""

import os
import signal
from pathlib import Path

from stencil_nb.compile.backends.mpi import serving
from stencil_nb.compile.backends.mpi.slab import Slab
from stencil_nb.compile.backends.numba import plans


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def place_and_total(value):
    return world().rank, world().size, os.getpid(), world().allreduce(value)


def add_one_in_place(nest):
    for array in nest[0] + list(nest[1]):
        array += 1
    return nest


def from_the_left(array):
    ring = world().Dup()
    ring.Sendrecv_replace(array, (ring.rank + 1) % ring.size, source=(ring.rank - 1) % ring.size)
    ring.Free()
    return array


def echo(value):
    return value


def wait_for_ever(marker=None):
    if marker:
        Path(marker).touch()
    world().recv(source=(world().rank + 1) % world().size)


def fail_on(rank, how):
    if world().rank != rank:
        wait_for_ever()
    if how == "raise":
        raise ZeroDivisionError("no such plane")
    os.kill(os.getpid(), signal.SIGKILL)


def slabs_held():
    """The shape of each slab that a rank keeps, and of the memory that its last launch worked on."""
    kept = list(serving._kept.values())
    launch = next(
        each[0] for each in reversed(kept) if isinstance(each, tuple) and hasattr(each[0], "advance")
    )
    inputs = [s for s in launch._executable.own.program.inputs if hasattr(s, "shape")]
    return [each.values.copy() for each in kept if isinstance(each, Slab)], {s.name: s.shape for s in inputs}


def thread_eagerly():
    plans.WORK_PER_MEETING = plans.WORK_PER_WAKING = 1


def fail_in_the_next_launch(is_chosen):
    def refuse(*arguments):
        raise MemoryError("no room for a halo")

    if is_chosen:
        Slab.with_halos = refuse
