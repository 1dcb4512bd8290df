"""A rank that fails or leaves early says so once, and ends the ranks that would wait for ever."""

import atexit
import contextlib
import functools
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from mpi4py import MPI

from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.spmd import agreement

_TAG = 32767
_GRACE = 0.5
"""Seconds in which a lower rank that fails too can say so."""


def install() -> None:
    if world.communicator().size > 1:
        sys.excepthook = functools.partial(_end_all, sys.excepthook)
        leave = functools.cache(functools.partial(_wait_for_the_others, os.getpid()))
        atexit.register(leave)
        # This is the first thing that MPI deletes when a script finalises it.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)


def _wait_for_the_others(owner: int) -> None:
    """The ranks that still expect this one in a collective call get an error."""
    ending = agreement.Proposal("the end of the script", "")
    while os.getpid() == owner and not MPI.Is_finalized():
        with contextlib.suppress(agreement.OutOfStep):
            agreement.propose(ending, is_patient=True)
            return


def _end_all(
    usual: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if MPI.Is_finalized():
        usual(kind, error, trace)
        return
    communicator = world.communicator()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A launcher may also interrupt, to end the ranks that did not fail.
    if issubclass(kind, KeyboardInterrupt):
        communicator.Abort(128 + signal.SIGINT)
    higher_ranks = range(communicator.rank + 1, communicator.size)
    notices = [communicator.Isend(b"", higher, _TAG) for higher in higher_ranks]
    deadline = time.monotonic() + _GRACE
    while time.monotonic() < deadline:
        time.sleep(0.01)
        for notice in notices:
            notice.Test()
        if communicator.Iprobe(tag=_TAG):
            time.sleep(10 * _GRACE)  # That rank reports, and ends this one.
    error.add_note(f"Raised on rank {communicator.rank} of {communicator.size}.")
    usual(kind, error, trace)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(_GRACE / 2)  # The launcher drops what it has not yet passed on.
    communicator.Abort(1)


@contextlib.contextmanager
def together(place: str) -> Iterator[None]:
    """If the block fails on any rank, raise on all ranks, so that all go on alike."""
    own = None
    try:
        yield
    except Exception as error:
        own = error
    agreement.agree_on(place)
    communicator = world.communicator()
    errors = communicator.allgather(own and _portable(own))
    if own:
        raise own
    for rank, other in enumerate(errors):
        if other:
            other.add_note(f"It comes from rank {rank} of {communicator.size}.")
            raise other


def _portable(error: Exception) -> Exception:
    """A failure to pickle it would take its place, and leave the other ranks waiting."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
