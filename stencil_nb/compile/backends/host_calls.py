"""Call a routine's own function, on the host. Every back end does so for what it has no other way to run."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.compile.ir.routines import Routine, call_strictly

_FAILURES = (ValueError, ArithmeticError, RuntimeError, MemoryError, Warning)
"""What data can make a library raise. Anything else has come from a signal handler."""


def fill(routine: Routine, result: np.ndarray, arguments: Sequence[Any]) -> None:
    if routine.takes_out:
        routine.function(*arguments, out=result)
    else:
        result[...] = routine.function(*arguments)


def attempt(routine: Routine, result: np.ndarray, arguments: Sequence[Any]) -> bool:
    """As `fill`. False if the function raises or warns, as it will again when Python runs the step."""
    try:
        call_strictly(fill, routine, result, arguments)
    except _FAILURES:
        return False
    return True


def object_at(identity: int) -> Any:
    """The host's values keep it alive for as long as their launch lasts."""
    return ctypes.cast(int(identity), ctypes.py_object).value


def array_at(address: int, buffer: Buffer) -> np.ndarray:
    """An array that looks at a packed buffer's memory, and does not own it."""
    memory: Any = (ctypes.c_char * buffer.nbytes).from_address(address)
    strides = [stride * buffer.dtype.itemsize for stride in buffer.packed_strides]
    return np.ndarray(buffer.shape, buffer.dtype, memory, 0, strides)
