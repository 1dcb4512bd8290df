"""The functions of the source language that are not arithmetic. Each is a few instructions, inlined."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stencil_nb.compile.backends.numba.llvm.arithmetic import isnan, maximum, minimum
from stencil_nb.compile.backends.numba.llvm.complex_numbers import Complex, Number
from stencil_nb.compile.backends.numba.llvm.memory import Grid, Index, Ramp, load_at, moved, store_at
from stencil_nb.compile.backends.numba.llvm.values import POINTER, Value, constant
from stencil_nb.compile.ir.nodes import INT
from stencil_nb.system.pacing import give_way

_BYTES_AHEAD = 2048

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "complex": Complex,
    "truncate": Value.cast,
    "min": lambda *values: functools.reduce(minimum, values),
    "max": lambda *values: functools.reduce(maximum, values),
}


def _primitive(function: Callable[..., Any]) -> Any:
    PRIMITIVES[function.__name__] = function
    return function


# The names that the routines of `support/` import for the sake of the linters.
Table: TypeAlias = Any
"""An address of 8-byte cells."""
int64: TypeAlias = Any
uint8: TypeAlias = Any
float64: TypeAlias = Any
vectors = range


class Memory(NamedTuple):
    """A stage's argument: an address and its strides. Those that are unknown when compiling are None."""

    dtype: np.dtype
    strides: tuple[Value | None, ...]
    address: Value


@_primitive
def at(address: Value) -> Value:
    """The table at an address that is held as an integer."""
    return address.convert("inttoptr", POINTER)


@_primitive
def address_of(table: Value) -> Value:
    return table.convert("ptrtoint", INT)


@_primitive
def past(table: Value, cells: Value) -> Value:
    return moved(table, INT, cells)


def cell(table: Value, position: int) -> Value:
    give_way()  # One line of a driver may name hundreds.
    return moved(table, INT, constant(table.code, position))


def integer_in(table: Value, position: int) -> Value:
    return load_at(cell(table, position), INT).real


def _cells_of(dtype: np.dtype) -> int:
    return -(-dtype.itemsize // 8)


@_primitive
def read(table: Value, first: Value, layout: str) -> tuple[Number, ...]:
    """A tuple from consecutive cells. `layout` has one of NumPy's type codes for each."""
    start, dtypes = past(table, first), [np.dtype(code) for code in layout]
    positions = itertools.accumulate(map(_cells_of, dtypes), initial=0)
    return tuple(load_at(cell(start, k), dtype) for dtype, k in zip(dtypes, positions, strict=False))


@_primitive
def write(table: Value, numbers: tuple[Number, ...]) -> None:
    position = 0
    for number in numbers:
        store_at(cell(table, position), number)
        position += _cells_of(number.dtype)


@_primitive
def view(memory: Memory, table: Value, first: Value) -> Grid:
    """A grid whose origin and unknown strides stand in a table, from `first` on."""
    start = past(table, first)
    numbers = (integer_in(start, k) for k in itertools.count())
    origin = moved(memory.address, memory.dtype, next(numbers))
    strides = tuple(stride or next(numbers) for stride in memory.strides)
    return Grid(memory.dtype, origin, strides, memory.address.name)


@_primitive
def grid(dtype: np.dtype, address: Value, strides: tuple[Value, ...]) -> Grid:
    return Grid(dtype, at(address), strides)


@_primitive
def fetch_ahead(source: Grid, key: tuple[Index, ...]) -> None:
    """Ask for the memory some way past an element. The processor's own prefetching stays too close."""
    address, code = source.address(key), source.origin.code
    if all(index.lanes.count > 1 and not index.lanes.active for index in key if isinstance(index, Ramp)):
        ahead = moved(address, source.dtype, constant(code, _BYTES_AHEAD // source.dtype.itemsize))
        code.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        code.body.add(f"call void @llvm.prefetch.p0({ahead}, i32 0, i32 3, i32 1)")


@_primitive
def once(condition: Value) -> Value:
    """It marks a branch that only a loop's first iteration takes, and that is not worth optimising."""
    return condition


@_primitive
def streamed(target: Grid) -> Grid:
    return dataclasses.replace(target, is_streamed=True)


@_primitive
def finish_streaming(table: Table) -> None:
    """Streaming stores are in no order with the store that tells another thread of them."""
    table.code.main.add("fence seq_cst")


@_primitive
def accumulate(total: tuple[Value, Value], term: Value) -> tuple[Value, Value]:
    """Add to a sum that is held as a float and its rounding error (Knuth's two-sum)."""
    high, low = total
    summed = high + term
    taken = summed - high
    return summed, low + ((high - (summed - taken)) + (term - taken))


@_primitive
def rounded(total: tuple[Value, Value]) -> Value:
    high, low = total
    return (high + low).unless(isnan(low), high)  # The error of an infinite sum is NaN.


@_primitive
def as_complex(total: tuple[Value, Value]) -> Complex:
    return Complex(*total)


@_primitive
def move_bytes(destination: Value, source: Value, count: Value) -> None:
    callee, code = "void @llvm.memcpy.p0.p0.i64", count.code
    code.declarations[f"declare {callee}(ptr, ptr, i64, i1)"] = None
    code.main.add(f"call {callee}({at(destination)}, {at(source)}, {count}, i1 false)")


@_primitive
def call(function: Value, *arguments: Value) -> None:
    """Calling a function by its address lets it be compiled and cached on its own."""
    function.code.main.add(f"call void {at(function).name}({', '.join(map(str, arguments))})")


@_primitive
def call_c(function: Value, *addresses: Value) -> Value:
    """A C function that takes pointers and returns an int."""
    text = f"call i32 {at(function).name}({', '.join(str(at(address)) for address in addresses)})"
    return Value(function.code, function.code.main.result(text), np.dtype(np.int32))


@_primitive
def watch(table: Value, position: Value) -> Value:
    """A cell that another thread may `tell`. All which that thread wrote before can then be read."""
    return Value(
        table.code, table.code.main.result(f"load atomic i64, {past(table, position)} acquire, align 8"), INT
    )


@_primitive
def tell(table: Value, position: Value, value: Value) -> None:
    table.code.main.add(f"store atomic {value}, {past(table, position)} release, align 8")


@_primitive
def count_in(table: Value, position: Value) -> Value:
    """Add one to a cell, atomically, and give what it held before."""
    return Value(
        table.code, table.code.main.result(f"atomicrmw add {past(table, position)}, i64 1 acq_rel"), INT
    )


@_primitive
def replace_if(table: Value, expected: Value, value: Value) -> None:
    """Set the first cell, atomically, if it still holds what is expected."""
    table.code.main.result(f"cmpxchg {table}, {expected}, {value} acq_rel acquire")
