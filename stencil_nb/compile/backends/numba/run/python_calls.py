"""The way from a driver back into Python, for the calls that are not NumPy's transforms.

The callback resumes a generator. A function would run any waiting signal handler before it had entered its
`try`, and `ctypes` would drop what the handler raised.
"""

import ctypes
import functools
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from stencil_nb.compile.backends import Request, host_calls
from stencil_nb.compile.backends.numba.run import sticky_flags
from stencil_nb.compile.backends.numba.support.table_layout import Member, Outcome, Team
from stencil_nb.compile.float_errors import NO_ERROR, RAISED, recording_errors
from stencil_nb.compile.ir import nodes as ir

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_OPERANDS = Team.CELLS + Member.OPERANDS
"""The first thread's."""
_POLL_SECONDS = 0.01
_ARRAYS_KEPT = 8
"""For each operand, whose memory may be one of a pool."""


@dataclass
class _Host:
    request: Callable[[], Request] | None = None
    error: BaseException | None = None


class PythonCalls:
    """For one block of cells."""

    def __init__(self, calls: Sequence[ir.Call], cells: memoryview) -> None:
        self._host = _Host()
        server = _serve(calls, cells, self._host)
        next(server)
        self._callback = _CALLBACK(server.send)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def listen_to(self, request: Callable[[], Request]) -> None:
        """Where the cell's own thread runs the driver, nothing else would ask."""
        self._host.request = request

    def finish(self) -> BaseException | None:
        """After the driver has returned: what stopped it, if an exception did."""
        host = self._host
        error, host.error, host.request = host.error, None, None
        return error


def _reader(symbol: ir.Symbol) -> Callable[[int], Any]:
    if isinstance(symbol, ir.Var):
        return host_calls.object_at
    return functools.lru_cache(_ARRAYS_KEPT)(functools.partial(host_calls.array_at, buffer=symbol))


def _serve(calls: Sequence[ir.Call], cells: memoryview, host: _Host) -> Generator[None, int, None]:
    readers = [[_reader(symbol) for symbol in (call.result, *call.arguments)] for call in calls]
    next_poll = 0.0
    while True:
        try:
            number = yield
            # NumPy clears the flags that our kernels have raised, and reports only some of its own.
            flags, call, context = sticky_flags.read(), calls[number], recording_errors()
            result, *arguments = [read(cells[k]) for k, read in enumerate(readers[number], _OPERANDS)]
            is_done = context.run(
                host_calls.attempt if call.succeeded else host_calls.fill, call.routine, result, arguments
            )
            del result, arguments
            if host.request and time.perf_counter() > next_poll:
                cells[Team.REQUEST] = max(cells[Team.REQUEST], host.request())
                next_poll = time.perf_counter() + _POLL_SECONDS
            if context.get(RAISED) or (flags | sticky_flags.read()) & sticky_flags.OF_ERRORS:
                sticky_flags.set_to(sticky_flags.errors_in(flags) | context.get(RAISED, NO_ERROR))
            cells[Team.OUTCOME] = Outcome.FAILED if is_done is False else Outcome.DONE
        except GeneratorExit:
            return
        except BaseException as error:
            host.error, cells[Team.REQUEST] = error, Request.ABANDON
