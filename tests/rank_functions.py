"""What the tests of the MPI cluster run on ranks. It is apart so that the ranks need not import pytest."""

import os
import signal
from pathlib import Path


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
