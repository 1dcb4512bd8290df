"""A rank that fails or leaves early says so once, and ends the ranks that would wait for ever."""

import atexit
import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from mpi4py import MPI

from stencil_nb.compile.backends.mpi.availability import rank_timeout
from stencil_nb.compile.backends.mpi.notebook.process_main import unlink_mapped_files
from stencil_nb.compile.backends.mpi.rank import heartbeat, world
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.distributed import exits
from stencil_nb.distributed.stalls import StallWatch

_TAG = 32767
_GRACE = 0.5
"""Seconds in which a lower rank that fails too can say so."""
_LEAVING_SECONDS = 10
"""For which a rank that exits with an error waits. The others may do the same, once they have saved."""
_ABORT_SECONDS = 5


def install() -> None:
    if world.communicator().size > 1:
        departure = _Departure()
        sys.excepthook = functools.partial(_end_all, sys.excepthook)
        exits.watch(departure.announce)
        leave = functools.cache(departure.wait_for_the_others)
        atexit.register(leave)
        # This is the first thing that MPI deletes when a script finalises it.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)


def _end_job(cause: str = "", status: int = 1) -> None:
    with contextlib.suppress(OSError, ValueError):
        os.write(2, f"stencil_nb ends the job: {cause}.\n".encode("ascii", "backslashreplace") * bool(cause))
    # To abort, MPI may wait for a launcher that is out of reach.
    faulthandler.dump_traceback_later(_ABORT_SECONDS, file=os.open(os.devnull, os.O_WRONLY), exit=True)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    time.sleep(_GRACE / 2)  # The launcher drops what it has not yet passed on.
    unlink_mapped_files()
    MPI.COMM_WORLD.Abort(status)
    os._exit(status)  # MPICH returns, once it has told the launcher.


class _Departure:
    def __init__(self) -> None:
        self._owner, self._rank, self._stalls = os.getpid(), world.communicator().rank, StallWatch()
        self._ending, self._is_midway = agreement.Proposal("the end of the script", ""), False
        self._leavers = world.communicator().Dup()
        self._countdown: threading.Timer | None = None
        self._stop_heartbeat = heartbeat.start(rank_timeout(), _end_job, self._end_if_stalled)

    def _end_if_stalled(self) -> None:
        if (waiter := self._stalls.look()) is not None and not self._countdown:
            _end_job(
                f"rank {waiter} waits in an MPI call, and rank {self._rank} has left, at {self._ending.place}"
            )

    def announce(self, status: int, place: str, is_midway: bool) -> None:
        self._ending, self._is_midway = agreement.Proposal(place, "", has_exited=True), is_midway
        if (status or is_midway) and os.getpid() == self._owner and not MPI.Is_finalized():
            cause = f"rank {self._rank} left alone, with {place}"
            self._countdown = threading.Timer(_LEAVING_SECONDS, _end_job, (cause, status % 256 or 1))
            self._countdown.daemon = True
            self._countdown.start()

    def wait_for_the_others(self) -> None:
        """The ranks that still expect this one in a collective call get an error."""
        if os.getpid() != self._owner or MPI.Is_finalized():
            return
        # An uncaught exception gets this far if the script has set a `sys.excepthook` of its own.
        trace = getattr(sys, "last_traceback", None)
        if trace and trace.tb_frame.f_globals.get("__name__") == "__main__" and not hasattr(sys, "ps1"):
            _end_job(f"rank {self._rank} raised {sys.last_value!r}")
        self._stalls.leave()
        all_leave = self._leavers.Ibarrier()
        while self._is_midway and not all_leave.Test():  # The others are in no state to be asked.
            time.sleep(0.01)
        while True:
            try:
                agreement.propose(self._ending, is_patient=True)
                break
            except agreement.OutOfStep:
                if self._countdown:
                    self._countdown.cancel()
                    _end_job(*self._countdown.args)
        if self._countdown:
            self._countdown.cancel()
        all_leave.Wait()
        self._stop_heartbeat()
        self._stalls.close()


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
        unlink_mapped_files()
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
    _end_job()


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
