"""The arithmetic of one call into the C code of `scipy.ndimage`.

Each function reads an array and gives a new one. SciPy computes in float64, whatever the array holds, and
converts as C does when it stores. It treats the two parts of a complex array separately.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.library.filters.neighbours import Offsets, neighbours, require_few
from stencil_nb.compile.capture.library.filters.weights import Weights, weighted
from stencil_nb.compile.capture.objects import static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value
from stencil_nb.compile.errors import Decline, UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, Const, Expr, Op, Shape, cast

_EPSILON = sys.float_info.epsilon
"""SciPy takes a weight, or a difference of two, that is no larger than this for zero."""
_ZERO = Const(0.0, FLOAT)
_COMPLEX = np.dtype(complex)


class Boundary(NamedTuple):
    mode: str
    """As `np.pad` calls it."""
    fill: Value


def taps_of(shape: Shape, origins: Sequence[int]) -> list[Offsets]:
    """Those of a kernel, in C order."""
    centres = [length // 2 + origin for length, origin in zip(shape, origins, strict=True)]
    if not all(0 <= centre < length for centre, length in zip(centres, shape, strict=True)):
        raise WouldRaise("ValueError")
    return [
        tuple(k - centre for k, centre in zip(point, centres, strict=True)) for point in np.ndindex(shape)
    ]


def taps_along(array: Array, axis: int, length: int, origin: int) -> list[Offsets]:
    require_few(length)
    before, after = (0,) * axis, (0,) * (len(array.shape) - 1 - axis)
    return [(*before, *tap, *after) for tap in taps_of((length,), (origin,))]


def silent_result(b: Builder, value: Expr, shape: Shape) -> Array:
    """A new array in C order, from code that does not warn of floating-point errors."""
    result = b.allocate(shape, value.dtype)
    b.silent.add(result.buffer)
    b.assign(result, value)
    return result


def total(terms: Sequence[Expr]) -> Expr:
    return reduce(lambda so_far, term: Op("add", (so_far, term), term.dtype), terms)


def _linear(
    b: Builder,
    array: Array,
    taps: Sequence[Offsets],
    boundary: Boundary,
    dtype: np.dtype,
    formula: Callable[[Sequence[Expr]], Expr],
) -> Array:
    if dtype == BOOL:
        raise Decline("SciPy stores sums in an array of booleans as bytes")
    if (array.dtype.kind == "c") != (dtype.kind == "c"):
        raise UnsupportedArgument("an input and an output of which only one is complex")
    if dtype.kind != "c":
        value = formula(neighbours(b, array, taps, *boundary, FLOAT))
    else:
        values = neighbours(b, array, taps, *boundary, _COMPLEX)
        parts = (formula([Op(part, (each,), FLOAT) for each in values]) for part in ("real", "imag"))
        value = Op("complex", tuple(parts), _COMPLEX)
    return silent_result(b, ufuncs.convert(value, dtype), array.shape)


def _are_small_integers(numbers: tuple[Any, ...]) -> bool:
    return all(float(number).is_integer() for number in numbers) and sum(map(abs, numbers)) < 2**15


def _is_zero(number: Any) -> bool:
    return bool(number == 0)


def _in_integers(
    b: Builder, array: Array, weights: Weights, taps: Sequence[Offsets], boundary: Boundary, dtype: np.dtype
) -> Array | None:
    """Sums of short integers are exact in float64, and wrap round when they are stored.

    So the result's own type gives the same, with up to eight times as many elements in a vector.
    """
    mode, fill = boundary
    wraps = dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize <= 2)
    if array.dtype.itemsize > 2 or not wraps or not weights.assumed(b, _are_small_integers):
        return None
    if mode == "constant" and not (isinstance(fill, HostValue) and b.guards.assume(_is_zero, fill)):
        return None
    numbers = weights.assumed(b, tuple) or ()
    if not (used := [k for k, number in enumerate(numbers) if number]):
        return None
    values = neighbours(b, array, [taps[k] for k in used], mode, b.guards.constant(0), dtype)
    factors = (b.scalar(b.guards.constant(np.int64(numbers[k]).astype(dtype).item()), dtype) for k in used)
    return silent_result(b, total(list(map(weighted, values, factors))), array.shape)


def _significant(numbers: tuple[Any, ...]) -> list[int]:
    return [k for k, number in enumerate(numbers) if abs(number) > _EPSILON]


def _exceeds_epsilon(b: Builder, value: Expr) -> Expr:
    limit = b.scalar(b.guards.constant(_EPSILON), FLOAT)
    return Op("greater", (Op("absolute", (value,), FLOAT), limit), BOOL)


def correlate(
    b: Builder, array: Array, weights: Weights, taps: Sequence[Offsets], boundary: Boundary, dtype: np.dtype
) -> Array:
    """SciPy leaves out the weights that are zero, so an infinity under one does no harm."""
    if exact := _in_integers(b, array, weights, taps, boundary, dtype):
        return exact
    significant = weights.assumed(b, _significant)
    used = significant or range(weights.size)
    require_few(len(used))

    def term(value: Expr, number: int) -> Expr:
        weight = weights.at(b, number, FLOAT)
        if significant:
            return weighted(value, weight)
        # The sum starts at 0.0 and so is never -0.0. Adding a zero therefore changes nothing.
        return Op("where", (_exceeds_epsilon(b, weight), weighted(value, weight), _ZERO), FLOAT)

    def formula(values: Sequence[Expr]) -> Expr:
        return total([_ZERO, *map(term, values, used)])

    return _linear(b, array, [taps[k] for k in used], boundary, dtype, formula)


def _pairing(numbers: tuple[Any, ...]) -> str:
    """How SciPy combines the values on both sides of the centre before it multiplies, if it does."""
    half = len(numbers) // 2
    for name, sign in (("add", -1), ("subtract", 1)):
        if not any(abs(numbers[-1 - k] + sign * numbers[k]) > _EPSILON for k in range(half)):
            return name
    return ""


def correlate_along(
    b: Builder, array: Array, weights: Weights, taps: Sequence[Offsets], boundary: Boundary, dtype: np.dtype
) -> Array:
    """SciPy has three orders of adding: for a symmetric kernel, an antisymmetric one, and any other."""
    if exact := _in_integers(b, array, weights, taps, boundary, dtype):
        return exact
    half, is_odd = divmod(weights.size, 2)
    known = weights.assumed(b, _pairing) if is_odd else ""

    def weight(number: int) -> Expr:
        return weights.at(b, number, FLOAT)

    def summed(values: Sequence[Expr], pairing: str) -> Expr:
        if not pairing:
            return total([weighted(values[k], weight(k)) for k in (len(values) - 1, *range(len(values) - 1))])
        pairs = (weighted(Op(pairing, (values[k], values[-1 - k]), FLOAT), weight(k)) for k in range(half))
        return total([weighted(values[half], weight(half)), *pairs])

    def formula(values: Sequence[Expr]) -> Expr:
        value = summed(values, known or "")
        for pairing, cancels in (("subtract", "add"), ("add", "subtract")) if known is None and half else ():
            gaps = [Op(cancels, (weight(len(values) - 1 - k), weight(k)), FLOAT) for k in range(half)]
            differs = reduce(
                lambda x, y: Op("bitwise_or", (x, y), BOOL), map(partial(_exceeds_epsilon, b), gaps)
            )
            value = Op("where", (b.let(differs), value, summed(values, pairing)), FLOAT)
        return value

    return _linear(b, array, taps, boundary, dtype, formula)


def require_none(b: Builder, array: Array, test: str, reason: str) -> None:
    """Leave to Python an iteration in which the ufunc `test` finds a NaN, or anything that is not finite."""
    if array.dtype.kind in "fc":
        found = Op(test, (b.access(array),), BOOL)
        is_fine = Op("logical_not", (found,), BOOL) if test == "isnan" else found
        b.check(b.reduce("bitwise_and", is_fine, array.shape, "is_ordinary"), reason)


def average(b: Builder, array: Array, taps: Sequence[Offsets], boundary: Boundary, dtype: np.dtype) -> Array:
    """SciPy keeps a running sum along each line. This adds each window afresh, which rounds less."""
    count = b.scalar(b.guards.constant(len(taps)), FLOAT)
    if boundary.mode == "constant":
        fill = float(static_arguments.fixed(b, boundary.fill))
        if not (fill.is_integer() or (math.isfinite(fill) and dtype.kind in "fc")):
            raise UnsupportedArgument("a cval that would spoil SciPy's running sum")
    if dtype.kind in "fc":
        b.sums.add(dtype)
    elif array.dtype.kind in "fc":
        raise Decline("which integer an average of floats is cut to depends on how it is rounded")
    return _linear(
        b, array, taps, boundary, dtype, lambda values: Op("divide", (total(values), count), FLOAT)
    )


def extreme(
    name: str, b: Builder, array: Array, taps: Sequence[Offsets], boundary: Boundary, dtype: np.dtype
) -> Array:
    """The ufunc `minimum` or `maximum`, in the array's own type. That holds no NaN."""
    mode, fill = boundary
    if "c" in (array.dtype.kind, dtype.kind) or (dtype == BOOL and array.dtype != BOOL):
        raise UnsupportedArgument("these types of input and output")
    if mode == "constant":
        fill = b.guards.constant(_as_element(static_arguments.fixed(b, fill), array.dtype, dtype))
    values = neighbours(b, array, taps, mode, fill, array.dtype)
    value = reduce(lambda best, other: Op(name, (best, other), array.dtype), values)
    is_exact = array.dtype == dtype and (dtype.kind == "f" or dtype.itemsize < 8)
    return silent_result(b, value if is_exact else ufuncs.convert(cast(value, FLOAT), dtype), array.shape)


def _as_element(fill: float, source: np.dtype, result: np.dtype) -> float:
    """Rounding keeps the order of numbers, so it may come before a minimum as well as after."""
    if source.kind == "f":
        if math.isinf(fill) or (abs(fill) < 1e38 and (source == result or float(source.type(fill)) == fill)):
            return float(fill)
    elif float(fill).is_integer():
        low, high = (0, 1) if source == BOOL else (np.iinfo(source).min, np.iinfo(source).max)
        if low <= fill <= high:
            return int(fill)
    raise UnsupportedArgument(f"a cval that is no {source}")
