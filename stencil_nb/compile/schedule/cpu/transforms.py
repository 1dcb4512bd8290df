"""NumPy's Fourier transforms as passes along one axis each, which the driver runs without Python.

    v = irfft2(w)      ->      t = ifft(w, axis=0); v = irfft(t, axis=1)

A pass is a call of the inner loop that `np.fft` itself calls. That needs no GIL, so the threads share the
rows, and a short transform is spared the wrappers that take most of its time in NumPy.

On a grid whose side is a power of two, all of a column falls into one set of the cache, and a pass down the
columns takes twice as long. So its result gets rows that are longer by a cache line.

Needs: double precision. Where the loops are not as expected, the function is called in Python.
Right because NumPy makes the same passes in the same order, and each row is transformed by itself.
"""

import functools
import math
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.fft

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.routines import Domain, Routine, Transform
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.lowering.reuse_buffers import private_buffers, with_buffers

ROWS_AT_ONCE = 8
"""NumPy transforms several rows in one vector. In whole groups, a row's result is the same on any thread."""
_LONGEST = 1 << 20
"""The loop could not tell us that it has no memory for a longer row's tables."""
_WORK_PER_THREAD = 150_000
_CACHE_LINE, _CACHE_WAY, _UNCROWDED_BYTES = 64, 4096, 1 << 16
_COMPLEX = np.dtype(complex)
_TYPES = {Domain.COMPLEX: "Dd->D", Domain.FROM_REAL: "dd->D", Domain.TO_REAL: "Dd->d"}


class Run(NamedTuple):
    """Evenly spaced rows, with the bytes from one to the next in the argument and in the result."""

    count: int = 1  # type: ignore[assignment]
    source: int = 0
    target: int = 0


class RowTransform(NamedTuple):
    ufunc: np.ufunc
    types: str
    factor: float
    lengths: tuple[int, int]
    steps: tuple[int, int]
    """A row's elements, and the bytes between two, in the argument and in the result."""
    rows: Run
    planes: Run


def split_transforms(program: ir.Program) -> ir.Program:
    if not (calls := walk.calls(program.body)):
        return program
    passed = {argument for call in calls for argument in call.arguments}
    free = private_buffers(program) - passed
    padded: dict[ir.Buffer, ir.Buffer] = {}

    def split(statement: ir.Statement) -> ir.Block:
        if not (isinstance(statement, ir.Call) and isinstance(whole := statement.routine.meaning, Transform)):
            return (statement,)
        passes = _passes(statement, whole, whole.axes) or _passes(statement, whole, ()) or [statement]
        result, last = statement.result, passes[-1].result
        made = [ir.Allocate(each.result) for each in passes[:-1]]
        if result in free or last.is_packed:
            padded.update({} if last.is_packed else {result: last})
            return *made, *passes[:-1], replace(passes[-1], result=result)
        axes = ir.identity(len(result.shape))
        copy = ir.Assign(ir.Access(result, axes), ir.Access(last, axes), result.shape, statement.spans)
        return *made, ir.Allocate(last), *passes, *order_axes(ir.Program((), (copy,), ())).body

    return walk.expand(walk.expand(program, split), lambda statement: [with_buffers(statement, padded)])


def _passes(call: ir.Call, whole: Transform, padded_axes: Container[int]) -> list[ir.Call]:
    """Each into a new buffer. There are none if Python would have to make one of them."""
    *others, last = zip(whole.axes, whole.lengths, strict=True)
    order = [*others, last] if whole.domain is Domain.TO_REAL else [last, *reversed(others)]
    (result, source), passes = call.buffers, []
    for axis, length in order:
        domain = whole.domain if (axis, length) == last else Domain.COMPLEX
        one = replace(whole, domain=domain, axes=(axis,), lengths=(length,))
        shape, dtype = one.shape_from(source.shape), result.dtype if (axis, length) == order[-1] else _COMPLEX
        strides = _strides(shape, ir.memory_order(result), dtype.itemsize, padded_axes)
        target = ir.Buffer(ir.UNNAMED, dtype, shape, strides)
        name = "i" * whole.is_inverse + "r" * (domain is not Domain.COMPLEX) + "fft"
        function = functools.partial(getattr(np.fft, name), n=length, axis=axis, norm=whole.norm)
        routine = Routine(f"np.fft.{name}", function, call.routine.work // len(order), meaning=one)
        passes.append(ir.Call(target, routine, (source,), None, call.spans))
        source = target
    return passes if all(map(is_native, passes)) else []


def _strides(shape: ir.Shape, order: list[int], itemsize: int, padded_axes: Container[int]) -> ir.Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        is_crowded = step > 1 and math.gcd(step * itemsize, _CACHE_WAY) * shape[axis] > _UNCROWDED_BYTES
        strides[axis] = step + _CACHE_LINE // itemsize * (is_crowded and axis in padded_axes)
        step = strides[axis] * shape[axis]
    return tuple(strides)


def is_native(call: ir.Call) -> bool:
    return as_rows(call) is not None


def most_threads(call: ir.Call) -> int:
    """That are worth their barriers."""
    if not (transform := as_rows(call)):
        return 1
    shares = max(transform.planes.count, transform.rows.count // ROWS_AT_ONCE)
    return max(min(shares, call.routine.work // _WORK_PER_THREAD), 1)


@walk.remembered
def as_rows(call: ir.Call) -> RowTransform | None:
    """None if Python has to make the call."""
    transform = call.routine.meaning
    if not (isinstance(transform, Transform) and transform.is_numpys and len(transform.axes) == 1):
        return None
    (target, source), (axis,), (length,) = call.buffers, transform.axes, transform.lengths
    ufunc, types, runs = _ufunc(transform), _TYPES[transform.domain], _runs(source, target, axis)
    is_known = ufunc and types in ufunc.types and types == f"{source.dtype.char}d->{target.dtype.char}"
    if not (ufunc and is_known) or len(runs) > 2 or length > _LONGEST:
        return None
    is_scaled = transform.norm == ("backward" if transform.is_inverse else "forward")
    factor = 1 / (math.sqrt(length) if transform.norm == "ortho" else length if is_scaled else 1)
    rows, planes, *_ = *runs, Run(), Run()
    lengths, steps = (source.shape[axis], target.shape[axis]), (_step(source, axis), _step(target, axis))
    return RowTransform(ufunc, types, factor, lengths, steps, rows, planes)


def _ufunc(transform: Transform) -> np.ufunc | None:
    name = {
        Domain.COMPLEX: "ifft" if transform.is_inverse else "fft",
        Domain.FROM_REAL: "rfft_n_odd" if transform.lengths[0] % 2 else "rfft_n_even",
        Domain.TO_REAL: "irfft",
    }[transform.domain]
    ufunc = getattr(getattr(np.fft, "_pocketfft_umath", None), name, None)
    is_expected = isinstance(ufunc, np.ufunc) and ufunc.signature in ("(n),()->(m)", "(m),()->(n)")
    return ufunc if is_expected else None


def _step(buffer: ir.Buffer, axis: int) -> int:
    return buffer.strides[axis] * buffer.dtype.itemsize


def _runs(source: ir.Buffer, target: ir.Buffer, axis: int) -> list[Run]:
    """The other axes, the innermost first. Those that follow on in memory count as one."""
    runs: list[Run] = []
    for other in reversed(ir.memory_order(source)):
        if other == axis or source.shape[other] == 1:
            continue
        run, last = (
            Run(source.shape[other], _step(source, other), _step(target, other)),
            (runs or [Run()])[-1],
        )
        if (run.source, run.target) == (last.count * last.source, last.count * last.target):
            runs[-1] = last._replace(count=last.count * run.count)
        else:
            runs.append(run)
    return runs
