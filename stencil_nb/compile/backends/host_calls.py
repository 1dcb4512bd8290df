"""Call a routine's own function, on the host. Every back end does so for what it has no other way to run."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.compile.ir.routines import Collective, Product, Routine, call_strictly

_FAILURES = (ValueError, ArithmeticError, RuntimeError, MemoryError, Warning)
"""What data can make a library raise. Anything else has come from a signal handler."""

by_number: weakref.WeakValueDictionary[int, Routine] = weakref.WeakValueDictionary()
"""The routines that generated code names by a number. Their programs keep them alive."""


def bound(routine: Routine, result: np.ndarray, arguments: Sequence[Any]) -> Callable[[], object]:
    """A function that makes the call, and fills `result`."""
    if isinstance(routine.meaning, Product | Contraction):
        return routine.meaning.bound(np, arguments[0], arguments[1], result)
    if isinstance(routine.meaning, Collective):
        return functools.partial(arguments[0], result, *arguments[1:])
    function = routine.function
    return lambda: result.__setitem__(..., function(*arguments))


def attempt(call: Callable[[], object]) -> bool:
    """False if it raises or warns, as it will again when Python runs the iteration."""
    try:
        call_strictly(call)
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
