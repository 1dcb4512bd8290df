"""Messages that Python sends for itself, outside compiled code. Each is sent once, and needs no channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG

_LONGEST_MESSAGE = 1 << 30
"""In bytes. Most MPI libraries count in 32 bits."""

Parts = Sequence[tuple[int, np.ndarray]]
"""Views, each after the rank at the other end. Two ranks list what passes between them in the same order."""


def swap(communicator: Any, sends: Parts, receives: Parts) -> None:
    sent = {id(view): _dense(view) for _, view in sends}  # Many ranks may get the same view.
    landing = [view if view.flags.c_contiguous else np.empty(view.shape, view.dtype) for _, view in receives]
    posts = [(communicator.Irecv, peer, array) for (peer, _), array in zip(receives, landing, strict=True)]
    posts += [(communicator.Isend, peer, sent[id(view)]) for peer, view in sends]
    for request in [
        post(piece, peer, INITIAL_TAG) for post, peer, array in posts for piece in _pieces(array)
    ]:
        request.Wait()
    for (_, view), array in zip(receives, landing, strict=True):
        if array is not view:
            view[...] = array


def combine(communicator: Any, view: np.ndarray) -> None:
    """Every rank gets the bitwise or of what all ranks have in their views."""
    from mpi4py import MPI

    array = _dense(view)
    for piece in _pieces(array):
        communicator.Allreduce(MPI.IN_PLACE, piece, MPI.BOR)
    view[...] = array


def _dense(view: np.ndarray) -> np.ndarray:
    return view if view.flags.c_contiguous else view.copy()


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    data = array.reshape(-1).view(np.uint8)
    return [data[first : first + _LONGEST_MESSAGE] for first in range(0, len(data), _LONGEST_MESSAGE)]
