"""Calls to the functions that have no inline form here.

    np.tan(x)       NumPy's own inner loop, on a whole vector. The result is NumPy's to the last bit
    libm.tan(x)     the C library, on one float64. The result is that of Python's `math`

Neither has anything to compile.
"""

import ctypes
import functools

import numpy as np

from stencil_nb.compile.backends.numba.llvm.complex_numbers import Number, part_type
from stencil_nb.compile.backends.numba.llvm.memory import load_at, store_at
from stencil_nb.compile.backends.numba.llvm.values import POINTER, Value, computed, type_of

_TYPE_CODES = "fdFD"
_C_NAMES = {"power": "pow"}


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, of NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def symbol_of(name: str) -> str:
    return f"stencil_nb_numpy_{name}"


def _signature(ufunc: np.ufunc, code: str) -> str:
    return f"{code * ufunc.nin}->{code}"


@functools.cache
def loops_of(name: str) -> ctypes.Array[ctypes.c_void_p]:
    """What a ufunc's symbol stands for: its inner loop, and that loop's datum, for each of `_TYPE_CODES`."""
    ufunc, table = getattr(np, name), (ctypes.c_void_p * (2 * len(_TYPE_CODES)))()
    for row, code in enumerate(_TYPE_CODES):
        if (signature := _signature(ufunc, code)) in ufunc.types:
            table[2 * row], table[2 * row + 1] = inner_loop(ufunc, signature)
    return table


def inner_loop(ufunc: np.ufunc, signature: str) -> tuple[int, int]:
    """The address of the loop for one of `ufunc.types`, and that loop's datum."""
    fields, number = _Ufunc.from_address(id(ufunc)), ufunc.types.index(signature)
    return fields.functions[number] or 0, (fields.data[number] or 0) if fields.data else 0


def call_numpy(name: str, *operands: Number) -> Number:
    dtype, lanes = operands[0].dtype, max(operand.lanes for operand in operands)
    code, row = operands[0].code, 2 * _TYPE_CODES.index(dtype.char)
    if not loops_of(name)[row]:
        raise NotImplementedError(f"this NumPy has no loop of {name} for {dtype}")
    stream, symbol = code.stream(lanes), symbol_of(name)
    code.declarations[f"@{symbol} = external global ptr"] = None

    def room(count: int) -> Value:
        parts = max(count, 1) * dtype.itemsize // part_type(dtype).itemsize
        return Value(code, code.reserve(type_of(part_type(dtype), parts)), POINTER, min(count, 1))

    def table(kind: str, items: list[str]) -> str:
        address = code.reserve(f"[{len(items)} x {kind}]")
        for position, item in enumerate(items):
            place = stream.pure(f"getelementptr {kind}, ptr {address}, i64 {position}")
            stream.add(f"store {kind} {item}, ptr {place}")
        return f"ptr {address}"

    def entry(position: int) -> str:
        return code.main.result(f"load ptr, ptr getelementptr (ptr, ptr @{symbol}, i64 {position})")

    counts = [*(operand.lanes for operand in operands), lanes]
    places = [room(count) for count in counts]
    for place, operand in zip(places, operands, strict=False):
        store_at(place, operand, operand.lanes)
    # An operand that is the same for all has no step, as in NumPy, whose `power` then takes short cuts.
    steps = table("i64", [str(dtype.itemsize * bool(count)) for count in counts])
    arguments, length = table("ptr", [place.name for place in places]), table("i64", [str(max(lanes, 1))])
    stream.add(f"call void {entry(row)}({arguments}, {length}, {steps}, ptr {entry(row + 1)})")
    return load_at(places[-1], dtype, lanes)


def call_c(name: str, *operands: Value) -> Value:
    first, callee = operands[0], f"double @{_C_NAMES.get(name, name.replace('arc', 'a'))}"
    first.code.declarations[
        f"declare {callee}({', '.join(['double'] * len(operands))}) readnone nounwind"
    ] = None
    return computed(first.code, f"call {callee}({', '.join(map(str, operands))})", first.dtype, 0)
