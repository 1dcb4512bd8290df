"""The processor's floating-point exception flags. Each thread's own stay set until cleared."""

import ctypes
import functools
import math
import operator
import sys
from collections.abc import Callable

from stencil_nb.compile.float_errors import FloatError

# `PyDLL` keeps the GIL, which would cost more to give up than these calls take.
_library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
_EVERY_FLAG = 0x3F
_log = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_double)(("log", _library))

clear = functools.partial(_library.feclearexcept, _EVERY_FLAG)
read = functools.partial(_library.fetestexcept, _EVERY_FLAG)
ADDRESSES = [
    ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (_library.fetestexcept, _library.feclearexcept)
]


def _raised_by(operation: Callable[[float], float], operand: float) -> int:
    clear()
    operation(operand)
    return int(read())


# Each processor and C library numbers the flags in its own way.
_INEXACT = _raised_by(lambda x: 1 / x, 3.0)
_CAUSES: dict[FloatError, tuple[Callable[[float], float], float]] = {
    FloatError.DIVIDE: (_log, 0.0),
    FloatError.OVERFLOW: (lambda x: x * x, 1e200),
    FloatError.INVALID: (lambda x: x - x, math.inf),
}
_BITS = {error: _raised_by(*cause) & ~_INEXACT for error, cause in _CAUSES.items()}
OF_UNDERFLOW = _raised_by(lambda x: x * x, 1e-200) & ~_INEXACT
OF_ERRORS = functools.reduce(operator.or_, _BITS.values())


def set_to(errors: FloatError) -> None:
    """By arithmetic, since the C library of Windows exports no `feraiseexcept`."""
    causes = [_CAUSES[error] for error in errors]
    clear()
    for operation, operand in causes:
        operation(operand)


def set_underflow(flags: int) -> None:
    """To what it is in these flags. No other is touched."""
    if flags & OF_UNDERFLOW:
        operator.mul(1e-200, 1e-200)
    else:
        _library.feclearexcept(OF_UNDERFLOW)


@functools.cache
def errors_in(flags: int) -> FloatError:
    return FloatError(sum(error for error, bits in _BITS.items() if flags & bits))
