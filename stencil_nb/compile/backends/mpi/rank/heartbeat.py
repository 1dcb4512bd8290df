"""Failure detection: tell a rank that is dead, frozen or cut off from one that merely computes for long.

MPI waits for ever for such a rank. So each rank swaps beats with its *peers*, about once a second, and raises
an alarm when those of one stay away. The peers are its neighbours in a ring, so that every rank is watched,
and enough others that the link between any two hosts is. The beats travel through MPI, so they take the
halos' path and open no port.
"""

import atexit
import ctypes
import functools
import os
import platform
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.mpi.availability import TIMEOUT_VARIABLE
from stencil_nb.compile.backends.mpi.rank import channels, world
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.support.table_layout import Pulse

_TAG = 32766
_THREADS = "exchange_heartbeats", "listen_for_heartbeats"
_LONGEST_PAUSE, _FEWEST_PAUSES = 1.0, 10
_HEAD_START = 3
"""In pauses, for the next rank in the ring. So one rank reports a frozen one, and not all of its peers."""
_MOST_RANKS_IN_PAIRS = 32
"""Up to here each rank counts as a host, since containers on different hosts may have one name."""
_POINTER = ctypes.c_void_p


def _of_python(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], _POINTER).value or 0


def peers_of(rank: int, hosts: Sequence[Hashable]) -> list[int]:
    """`hosts` has that of each rank. A host's ranks share out the other hosts."""
    ranks_on: dict[Hashable, list[int]] = {}
    for each, host in enumerate(hosts if len(hosts) > _MOST_RANKS_IN_PAIRS else range(len(hosts))):
        ranks_on.setdefault(host, []).append(each)
    groups = list(ranks_on.values())
    own = next(number for number, group in enumerate(groups) if rank in group)
    across = (
        group[own % len(group)]
        for number, group in enumerate(groups)
        if groups[own][number % len(groups[own])] == rank
    )
    return sorted({(rank - 1) % len(hosts), (rank + 1) % len(hosts), *across} - {rank})


class _Heartbeat:
    def __init__(self) -> None:
        ranks, self._owner = world.communicator(), os.getpid()
        routines = jit.compile_functions(_THREADS)[0]
        self._rank, self._hosts = ranks.rank, ranks.allgather(platform.node())
        self._peers = peers_of(self._rank, self._hosts)
        self._sent, self._received = bytearray(1), [bytearray(1) for _ in self._peers]
        self._sends = [ranks.Send_init(self._sent, peer, _TAG) for peer in self._peers]
        self._receives = [
            ranks.Recv_init(*each, _TAG) for each in zip(self._received, self._peers, strict=True)
        ]
        MPI.Prequest.Startall(self._receives + self._sends)

        self._callback = ctypes.CFUNCTYPE(None)(lambda: self._listen())
        self._errand = ctypes.CFUNCTYPE(None)(self._run_errand)
        self._listen: Callable[[], None] = lambda: None
        self._prepare: Callable[[], None] = lambda: None
        lock = ctypes.PYFUNCTYPE(_POINTER)(_of_python("PyThread_allocate_lock"))()
        ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(_of_python("PyThread_acquire_lock"))(lock, 1)
        self._table = np.zeros(Pulse.CELLS + len(self._peers) * Pulse.PEER_CELLS, np.int64)
        self._table[: Pulse.MICROSECONDS] = (
            *map(channels.entry, ("MPI_Start", "MPI_Test")),
            *map(_of_python, ("PyThread_acquire_lock_timed", "PyThread_release_lock")),
            ctypes.cast(self._callback, _POINTER).value or 0,
            lock,
            len(self._peers),
        )
        self._links = self._table[Pulse.CELLS :].reshape(-1, Pulse.PEER_CELLS)
        self._links[:, Pulse.SEND] = list(map(MPI._addressof, self._sends))
        self._links[:, Pulse.RECEIVE] = list(map(MPI._addressof, self._receives))
        self._table[Pulse.MICROSECONDS] = 1e6 * _LONGEST_PAUSE / _FEWEST_PAUSES
        start = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(_of_python("PyThread_start_new_thread"))
        self._threads = sum(start(routine, self._table.ctypes.data) != -1 for routine in routines)
        # This is the first thing that MPI deletes when it is finalised.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.stop()), True)
        atexit.register(self.stop)

    def listen(self, seconds: float, alarm: Callable[[str], None], at_each_beat: Callable[[], None]) -> None:
        """It counts pauses and reads no clock, so a job that is suspended as a whole misses nothing."""
        pause = min(_LONGEST_PAUSE, seconds / _FEWEST_PAUSES)
        self._table[Pulse.MICROSECONDS] = 1e6 * pause
        fresh = -_HEAD_START * np.not_equal(self._peers, (self._rank - 1) % len(self._hosts))
        heard, missed = self._links[:, Pulse.HEARD].copy(), fresh.copy()

        def count_missed() -> None:
            now = self._links[:, Pulse.HEARD].copy()
            heard[:], missed[:] = now, np.where(now == heard, missed + 1, fresh)
            if missed.max() > seconds / pause:
                silent, own = (
                    f"rank {k} on {self._hosts[k]}" for k in (self._peers[missed.argmax()], self._rank)
                )
                alarm(
                    f"{silent} is frozen, dead or cut off: {own} has heard nothing from it for "
                    f"{seconds:g} s, the limit in {TIMEOUT_VARIABLE}"
                )
            self._prepare()
            at_each_beat()

        self._listen = count_missed

    def prepare_threads(self, prepare: Callable[[], None]) -> None:
        """It waits, so that the one beat which needs the GIL is sure to get it."""
        if prepare != self._prepare:
            self._prepare = prepare
            self._table[Pulse.ERRAND] = ctypes.cast(self._errand, _POINTER).value or 0
            while self._table[Pulse.ERRAND] and self._threads and not self._table[Pulse.ENDED]:
                time.sleep(0.001)

    def _run_errand(self) -> None:
        try:
            self._prepare()
        finally:
            self._table[Pulse.ERRAND] = 0

    def stop(self) -> None:
        if os.getpid() == self._owner and self._table[Pulse.ENDED] < self._threads:
            ctypes.PYFUNCTYPE(None, _POINTER)(self._table.item(Pulse.RELEASE))(self._table.item(Pulse.LOCK))
            while self._table[Pulse.ENDED] < self._threads:
                time.sleep(0.001)

    def stop_together(self) -> None:
        """All ranks call this. It leaves no beat on its way, of which MPI would warn as it is finalised."""
        self.stop()
        world.communicator().Barrier()
        MPI.Request.Waitall(self._sends)
        self._sent[0] = 1
        MPI.Prequest.Startall(self._sends)
        for receive, received in zip(self._receives, self._received, strict=True):
            while receive.Wait() and not received[0]:
                receive.Start()
        MPI.Request.Waitall(self._sends)
        for request in self._sends + self._receives:
            request.Free()


_running = functools.cache(_Heartbeat)


def prepare_threads(prepare: Callable[[], None]) -> None:
    """Have each thread call this before its next call of MPI, which may carry on any other message."""
    if _running.cache_info().currsize:
        _running().prepare_threads(prepare)


def start(
    seconds: float, alarm: Callable[[str], None], at_each_beat: Callable[[], None] = lambda: None
) -> Callable[[], None]:
    """All ranks call this, and later its result. After `seconds` of silence, `alarm` is told at each beat."""
    communicator = world.communicator()
    if communicator.size == 1 or communicator.allreduce(MPI.Query_thread(), MPI.MIN) < MPI.THREAD_MULTIPLE:
        return lambda: None
    # Not every launcher passes the environment on to other machines.
    _running().listen(communicator.bcast(seconds), alarm, at_each_beat)
    return _running().stop_together
