"""Messages that Python sends for itself, outside compiled code."""

import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG

_LONGEST_MESSAGE = 1 << 30
"""In bytes. Most MPI libraries count in 32 bits."""
_yield_the_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))

Parts = Sequence[tuple[int, np.ndarray]]
"""Views, each after the rank at the other end. Two ranks list what passes between them in the same order."""


def swap(communicator: Any, sends: Parts, receives: Parts) -> None:
    start_swap(communicator, sends, receives)()


def start_swap(communicator: Any, sends: Parts, receives: Parts) -> Callable[[], None]:
    """The function waits for the messages. Until then, the views must be left alone."""
    sent = {id(view): _dense(view) for _, view in sends}  # Many ranks may get the same view.
    landing = [view if view.flags.c_contiguous else np.empty(view.shape, view.dtype) for _, view in receives]
    posts = [(communicator.Irecv, peer, array) for (peer, _), array in zip(receives, landing, strict=True)]
    posts += [(communicator.Isend, peer, sent[id(view)]) for peer, view in sends]
    requests = [post(piece, peer, INITIAL_TAG) for post, peer, array in posts for piece in _pieces(array)]

    def finish() -> None:
        wait(requests)
        for (_, view), array in zip(receives, landing, strict=True):
            if array is not view:
                view[...] = array

    return finish


def wait(requests: Sequence[Any]) -> None:
    """MPI's own wait would keep its core from the very rank that it waits for, where they share one."""
    for request in requests:
        while not request.Test():
            _yield_the_core()


def persistent(owner: object) -> list[Any]:
    """A list for requests, which are freed along with their owner."""
    requests: list[Any] = []
    weakref.finalize(owner, _free, requests, os.getpid())
    return requests


def _free(requests: list[Any], process: int) -> None:
    from mpi4py import MPI

    for request in requests if os.getpid() == process and not MPI.Is_finalized() else ():
        request.Free()


def combine(communicator: Any, view: np.ndarray) -> None:
    """Every rank gets the bitwise or of what all ranks have in their views."""
    from mpi4py import MPI

    array = _dense(view)
    for piece in _pieces(array):
        communicator.Allreduce(MPI.IN_PLACE, piece, MPI.BOR)
    view[...] = array


def _dense(view: np.ndarray) -> np.ndarray:
    return view if view.flags.c_contiguous else view.copy()


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a dense array."""
    return array.reshape(-1).view(np.uint8)


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    data = as_bytes(array)
    return [data[first : first + _LONGEST_MESSAGE] for first in range(0, len(data), _LONGEST_MESSAGE)]
