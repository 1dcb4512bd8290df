"""What the tests of the MPI cluster run on ranks. It is apart so that the ranks need not import pytest."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

from stencil_nb.compile.backends.mpi.algebra.sparse import Received
from stencil_nb.compile.backends.mpi.notebook import server
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.numba.run import plans
from stencil_nb.compile.distribute.partition import buffers_among
from stencil_nb.compile.ir.contraction import Contraction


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
    print("no room on this node", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def blocks_held():
    """The rank's block of the last array that it was sent, and the shapes that its last program works on."""
    from stencil_nb.compile.backends.mpi.rank.executable import RankExecutable

    kept = list(server._objects.values())
    programs = [
        each[0].own.program for each in kept if type(each) is tuple and type(each[0]) is RankExecutable
    ]
    shapes = {symbol.name: symbol.shape for symbol in programs[-1].inputs if hasattr(symbol, "shape")}
    return [each.values for each in kept if isinstance(each, LocalArray)][-1], shapes


def largest_buffer():
    """The elements of the largest array, temporaries included, in the rank's last program."""
    from stencil_nb.compile.backends.mpi.rank.executable import RankExecutable

    built = (each[0] for each in server._objects.values() if type(each) is tuple)
    *_, program = (each.own.program for each in built if type(each) is RankExecutable)
    return max(buffer.size for buffer in buffers_among(program.inputs, program.body))


def thread_eagerly():
    plans.WORK_PER_BARRIER = plans.WORK_PER_WAKING = 1


def fail_in_the_next_launch(is_chosen):
    def refuse(*arguments):
        raise MemoryError("no room for a halo")

    if is_chosen:
        LocalArray.with_halos = refuse


def fail_in_products(is_chosen):
    def refuse(*arguments):
        raise MemoryError("no room for a panel")

    if is_chosen:
        Contraction.multiply = refuse


def print_twice(text):
    for _ in range(2):
        print(text, flush=True)
        time.sleep(0.1)
    return text


def meet_after_holding_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return world().allreduce(seconds)


def entries_held():
    """Of the sparse matrix that the rank was sent last."""
    *_, matrix = (each for each in server._objects.values() if isinstance(each, Received))
    return sum(len(rows.values) for rows in matrix.parts.values()), len(matrix.prepared), id(matrix)


def matrices_held():
    return sum(isinstance(each, Received) for each in server._objects.values())
