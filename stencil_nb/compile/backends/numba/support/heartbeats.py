"""The two threads of `mpi/rank/heartbeat.py`. They are native, so that no beat waits for the GIL."""

from typing import Any

from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    address_of,
    call_c,
    count_in,
    int64,
    past,
    watch,
)
from stencil_nb.compile.backends.numba.support.table_layout import Pulse


def pause_between_beats(pulse: Table) -> Any:
    """Not zero once the thread has been told to end."""
    return call_c(pulse[Pulse.ACQUIRE], pulse[Pulse.LOCK], watch(pulse, Pulse.MICROSECONDS), int64(0))


def end_pulse_thread(pulse: Table) -> None:
    call_c(pulse[Pulse.RELEASE], pulse[Pulse.LOCK])
    count_in(pulse, Pulse.ENDED)


def restart_if_complete(pulse: Table, request: int64) -> Any:
    flag = past(pulse, Pulse.FLAG)
    flag[0] = 0
    call_c(pulse[Pulse.TEST], request, address_of(flag), address_of(past(pulse, Pulse.STATUS)))
    if flag[0]:
        call_c(pulse[Pulse.START], request)
    return flag[0] != 0


def exchange_heartbeats(pulse: Table) -> None:
    while not pause_between_beats(pulse):
        if watch(pulse, Pulse.ERRAND):
            call_c(pulse[Pulse.ERRAND])
        for number in range(pulse[Pulse.PEERS]):
            peer = past(pulse, Pulse.CELLS + number * Pulse.PEER_CELLS)
            restart_if_complete(pulse, peer[Pulse.SEND])
            while restart_if_complete(pulse, peer[Pulse.RECEIVE]):
                count_in(peer, Pulse.HEARD)
    end_pulse_thread(pulse)


def listen_for_heartbeats(pulse: Table) -> None:
    """It calls Python, so it must be another thread than the one that beats."""
    while not pause_between_beats(pulse):
        call_c(pulse[Pulse.LISTEN])
    end_pulse_thread(pulse)
