"""Make a `Call` between two phases: in the device's own library, or else on the host."""

from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np

from stencil_nb.compile.backends import device_calls, host_calls
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.backends.mirrors import new_array
from stencil_nb.compile.float_errors import with_error_handling
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.routines import Collective, Product, Solve, SparseProduct, Transform, Transposition


def make_call(call: ir.Call, values: Mapping[Any, Any], hardware: Hardware) -> bool:
    """Whether it has succeeded. `values` has the address of each buffer."""
    meaning, dtype = call.routine.meaning, call.result.dtype
    if meaning is None or isinstance(meaning, SparseProduct | Transposition | Collective):
        return with_error_handling(lambda: _on_host(call, values, hardware))

    def compute(xp: Any) -> bool:
        result, *arguments = (hardware.array_at(values[buffer], buffer) for buffer in call.buffers)
        match meaning:
            case Transform():
                result[...] = device_calls.fourier(xp, arguments[0], meaning, dtype)
                return True
            case Solve():
                result[...], has_succeeded = device_calls.solve(xp, arguments[0], arguments[1], dtype)
                return bool(has_succeeded)
            case Product() | Contraction():
                meaning.bound(xp, arguments[0], arguments[1], result)()
                return True
            case _:
                assert_never(meaning)

    try:
        return bool(with_error_handling(lambda: hardware.in_library(compute)))
    except np.linalg.LinAlgError:
        return False


def _on_host(call: ir.Call, values: Mapping[Any, Any], hardware: Hardware) -> bool:
    def fetched(buffer: ir.Buffer) -> np.ndarray:
        array = new_array(buffer)
        hardware.copy(array.ctypes.data, values[buffer], buffer.nbytes)
        return array

    arguments = [
        fetched(a) if isinstance(a, ir.Buffer) else host_calls.object_at(values[a]) for a in call.arguments
    ]
    result = new_array(call.result)
    fill = host_calls.bound(call.routine, result, arguments)
    if not call.succeeded:
        fill()
    elif not host_calls.attempt(fill):
        return False
    hardware.copy(values[call.result], result.ctypes.data, result.nbytes)
    return True
