"""Failure detection: tell a rank that is dead, frozen or cut off from one that merely computes for long.

MPI waits for ever for such a rank. So each rank sends a beat to the next in a ring, about once a second,
and raises an alarm when those of the previous rank stay away. However the ranks fall into two groups, a rank
of each group notices. The beats travel through MPI, so they take the halos' path and open no port.
"""

import atexit
import ctypes
import functools
import os
import platform
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.mpi.availability import TIMEOUT_VARIABLE
from stencil_nb.compile.backends.mpi.rank import channels, world
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.support.table_layout import Pulse

_TAG = 32766
_THREADS = "exchange_heartbeats", "count_missed_heartbeats"
_LONGEST_PAUSE, _FEWEST_PAUSES = 1.0, 10
_POINTER = ctypes.c_void_p


def _of_python(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], _POINTER).value or 0


class _Heartbeat:
    def __init__(self) -> None:
        ring, self._owner = world.communicator(), os.getpid()
        routines = jit.compile_functions(_THREADS)[0]
        previous, following = (ring.rank - 1) % ring.size, (ring.rank + 1) % ring.size
        self._name = f"rank {ring.rank} on {platform.node()}"
        self._previous = ring.sendrecv(self._name, following, _TAG, None, previous, _TAG)
        self._sent, self._received = bytearray(1), bytearray(1)
        self._send = ring.Send_init(self._sent, following, _TAG)
        self._receive = ring.Recv_init(self._received, previous, _TAG)
        MPI.Prequest.Startall([self._receive, self._send])

        self._callback = ctypes.CFUNCTYPE(None)(lambda: self._alarm())
        self._alarm: Callable[[], None] = lambda: None
        lock = ctypes.PYFUNCTYPE(_POINTER)(_of_python("PyThread_allocate_lock"))()
        ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(_of_python("PyThread_acquire_lock"))(lock, 1)
        self._table = np.zeros(Pulse.CELLS, np.int64)
        self._table[: Pulse.MICROSECONDS] = (
            *map(channels.entry, ("MPI_Start", "MPI_Test")),
            *map(_of_python, ("PyThread_acquire_lock_timed", "PyThread_release_lock")),
            ctypes.cast(self._callback, _POINTER).value or 0,
            lock,
            *map(MPI._addressof, (self._send, self._receive)),
        )
        self._table[Pulse.MICROSECONDS] = 1e6 * _LONGEST_PAUSE / _FEWEST_PAUSES
        start = ctypes.PYFUNCTYPE(ctypes.c_long, _POINTER, _POINTER)(_of_python("PyThread_start_new_thread"))
        self._threads = sum(start(routine, self._table.ctypes.data) != -1 for routine in routines)
        # This is the first thing that MPI deletes when it is finalised.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.stop()), True)
        atexit.register(self.stop)

    def listen(self, seconds: float, alarm: Callable[[str], None]) -> None:
        pause = min(_LONGEST_PAUSE, seconds / _FEWEST_PAUSES)
        self._table[Pulse.MICROSECONDS] = 1e6 * pause
        self._table[Pulse.MOST_MISSED] = min(seconds / pause, 1e18)
        self._alarm = functools.partial(
            alarm,
            f"{self._previous} is frozen, dead or cut off: {self._name} has heard nothing from it for "
            f"{seconds:g} s, the limit in {TIMEOUT_VARIABLE}",
        )

    def stop(self) -> None:
        if os.getpid() == self._owner and self._table[Pulse.ENDED] < self._threads:
            ctypes.PYFUNCTYPE(None, _POINTER)(self._table.item(Pulse.RELEASE))(self._table.item(Pulse.LOCK))
            while self._table[Pulse.ENDED] < self._threads:
                time.sleep(0.001)

    def stop_together(self) -> None:
        """All ranks call this. It leaves no beat on its way, of which MPI would warn as it is finalised."""
        self.stop()
        world.communicator().Barrier()
        self._send.Wait()
        self._sent[0] = 1
        self._send.Start()
        while self._receive.Wait() and not self._received[0]:
            self._receive.Start()
        self._send.Wait()
        self._send.Free()
        self._receive.Free()


_running = functools.cache(_Heartbeat)


def start(seconds: float, alarm: Callable[[str], None]) -> Callable[[], None]:
    """All ranks call this, and later its result. After `seconds` of silence, `alarm` is told at each beat."""
    communicator = world.communicator()
    if communicator.size == 1 or communicator.allreduce(MPI.Query_thread(), MPI.MIN) < MPI.THREAD_MULTIPLE:
        return lambda: None
    # Not every launcher passes the environment on to other machines.
    _running().listen(communicator.bcast(seconds), alarm)
    return _running().stop_together
