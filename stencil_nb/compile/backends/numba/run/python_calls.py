"""The way from a driver back into Python, for the calls that are not NumPy's transforms.

The callback resumes a generator. A function would run any waiting signal handler before it had entered its
`try`, and `ctypes` would drop what the handler raised.
"""

import ctypes
import functools
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from stencil_nb.compile.backends import Request, host_calls
from stencil_nb.compile.backends.numba.run import sticky_flags
from stencil_nb.compile.backends.numba.support.table_layout import Member, Outcome, Team
from stencil_nb.compile.float_errors import NO_ERROR, RAISED, recording_errors
from stencil_nb.compile.ir import nodes as ir

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_OPERANDS = Team.CELLS + Member.OPERANDS
"""The first thread's."""
_POLL_SECONDS = 0.01
_BINDINGS_KEPT = 12
"""For each call. An operand's memory may be one of a pool."""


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


def _bound(call: ir.Call, operands: bytes) -> Callable[[], object]:
    """For the addresses in these cells. The function returns False if the call fails."""
    symbols = zip((call.result, *call.arguments), memoryview(operands).cast("q"), strict=True)
    result, *arguments = (
        host_calls.array_at(address, symbol)
        if isinstance(symbol, ir.Buffer)
        else host_calls.object_at(address)
        for symbol, address in symbols
    )
    fill = host_calls.bound(call.routine, result, arguments)
    return functools.partial(host_calls.attempt, fill) if call.succeeded else fill


def _binder(call: ir.Call) -> Callable[[bytes], Callable[[], object]]:
    """What holds an object of the user's is not kept."""
    has_objects = any(isinstance(argument, ir.Var) for argument in call.arguments)
    return functools.lru_cache(0 if has_objects else _BINDINGS_KEPT)(functools.partial(_bound, call))


def _serve(calls: Sequence[ir.Call], cells: memoryview, host: _Host) -> Generator[None, int, None]:
    sites = [(_binder(call), cells[_OPERANDS:][: 1 + len(call.arguments)].tobytes) for call in calls]
    context, next_poll = recording_errors(), 0.0
    while True:
        try:
            bind, operands = sites[(yield)]
            # NumPy clears the flags that our kernels have raised, and reports only some of its own.
            flags = sticky_flags.read()
            has_failed = context.run(bind(operands())) is False
            if host.request and time.perf_counter() > next_poll:
                cells[Team.REQUEST] = max(cells[Team.REQUEST], host.request())
                next_poll = time.perf_counter() + _POLL_SECONDS
            if RAISED in context or (flags | sticky_flags.read()) & sticky_flags.OF_ERRORS:
                sticky_flags.set_to(sticky_flags.errors_in(flags) | context.get(RAISED, NO_ERROR))
                context = recording_errors()
            if flags & sticky_flags.OF_UNDERFLOW:
                sticky_flags.set_underflow(flags)
            cells[Team.OUTCOME] = Outcome.FAILED if has_failed else Outcome.DONE
        except GeneratorExit:
            return
        except BaseException as error:
            host.error, cells[Team.REQUEST] = error, Request.ABANDON
