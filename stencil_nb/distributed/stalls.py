"""Notice when some ranks have left the script, and all the others wait in MPI calls that no one will answer.

A rank may leave early with no harm, as all but one do in `if rank(): sys.exit()`. So the job ends only once
none can go on. That is termination detection: a rank that is *idle*, because it has left or is held in one
call of mpi4py, joins a round of voting. If each has been idle ever since it joined the round before, then all
were idle at the moment when that round ended.
"""

import ctypes
import dis
import inspect
import sys
import threading
from types import FrameType
from typing import Any

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.mpi.rank import channels, world

_BEATS_UNTIL_IDLE = 15
"""A long message may still be on its way."""
_WAITING_TYPES = MPI.Comm, MPI.Request, MPI.Message, MPI.Win
_METHODS = {name for kind in (*_WAITING_TYPES, MPI.Intracomm, MPI.Cartcomm) for name in dir(kind)}
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class StallWatch:
    def __init__(self) -> None:
        """All ranks make one."""
        MPI.COMM_WORLD.allreduce(0)  # The first one holds the GIL while it waits, so that no one could look.
        self.has_left = False
        self._voters = world.communicator().Dup()
        self._has_moved = ctypes.c_int(1)
        self._idle_beats, self._is_steady, self._all_have_left = 0, False, False
        self._ballot, self._round = np.zeros(3, np.int64), MPI.REQUEST_NULL

    def look(self) -> int | None:
        """At each heartbeat. In a stalled job, the lowest rank that has left gets the lowest that waits."""
        if self.has_left or self._is_held():
            self._idle_beats += 1
        else:
            self._idle_beats, self._is_steady = 0, False
        if self._round and self._round.Test():
            all_steady, leaver, waiter = self._count_votes()
            if all_steady and leaver == self._voters.rank and not self._all_have_left:
                return waiter
        if not self._round and self._idle_beats >= _BEATS_UNTIL_IDLE and not self._all_have_left:
            self._vote()
        return None

    def leave(self) -> None:
        self.has_left, self._idle_beats, self._is_steady = True, 0, False

    def close(self) -> None:
        """All ranks call this once they have left and their heartbeats have stopped."""
        while not self._all_have_left:
            if not self._round:
                self._vote()
            self._round.Wait()
            self._count_votes()

    def _vote(self) -> None:
        own, nobody = self._voters.rank, self._voters.size
        self._ballot[:] = self._is_steady, *((own, nobody) if self.has_left else (nobody, own))
        self._round, self._is_steady = self._voters.Iallreduce(MPI.IN_PLACE, self._ballot, MPI.MIN), True

    def _count_votes(self) -> list[int]:
        self._all_have_left = self._ballot[-1] == self._voters.size
        return [int(number) for number in self._ballot]

    def _is_held(self) -> bool:
        """Whether the script has been in one call of mpi4py since the last look, and has no other thread."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self._has_moved.value:
            # The main thread makes a pending call as soon as it runs Python. This one sets its argument to 1.
            self._has_moved.value = 0
            if _add_pending_call(channels.entry("MPI_Initialized"), ctypes.addressof(self._has_moved)):
                self._has_moved.value = 1
            return False
        return bool(
            frame and sum(not t.daemon for t in threading.enumerate()) == 1 and _is_calling_mpi(frame)
        )


def _is_calling_mpi(frame: FrameType) -> bool:
    """A frame does not tell what it calls. But the loads of `a.b.c` start in the column of `a.b.c(x)`."""
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
    loads = [k for k, start in enumerate(starts) if start == starts[-1] and "LOAD_" in steps[k].opname]
    if "CALL" not in steps[-1].opname or not loads:
        return False
    if "ATTR" in steps[loads[0]].opname:  # Python 3.13 may join the first load to the step before.
        loads.insert(0, loads[0] - 1)
    names = [name[-1] if type(name := steps[k].argval) is tuple and name else str(name) for k in loads]
    chain = [(frame.f_globals | dict(frame.f_locals)).get(names[0])]
    for name in names[1:]:
        chain.append(inspect.getattr_static(chain[-1], name, None))
    if any(issubclass(type(each), MPI.Intercomm) for each in chain):  # A spawned job may still answer.
        return False
    if inspect.isroutine(chain[-1]) and _can_wait(getattr(chain[-1], "__self__", None)):
        return True
    # A name such as `recv` or `reduce` may be another library's.
    return names[-1] in _METHODS and (names[-1][0].isupper() or any(map(_can_wait, chain)))


def _can_wait(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_can_wait, value[:1]))
    return issubclass(value if isinstance(value, type) else type(value), _WAITING_TYPES)
