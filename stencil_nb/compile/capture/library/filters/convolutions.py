"""Handlers for `scipy.signal.convolve2d` and `correlate2d`, and for `np.convolve` and `np.correlate`.

Unlike those of `scipy.ndimage`, these compute in the operands' common type, and multiply by every weight.
"""

import cmath
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.library.filters import one_pass
from stencil_nb.compile.capture.library.filters.ndimage import Option, host_array
from stencil_nb.compile.capture.library.filters.neighbours import neighbours, require_few
from stencil_nb.compile.capture.library.filters.one_pass import Boundary, silent_result, total
from stencil_nb.compile.capture.library.filters.weights import Weights, weighted
from stencil_nb.compile.capture.objects import static_arguments
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Value, is_a, scalar_type, supported
from stencil_nb.compile.errors import UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, Expr, Op, Shape

_BOUNDARIES = {
    **dict.fromkeys(["fill", "pad"], "constant"),
    **dict.fromkeys(["wrap", "circular"], "wrap"),
    **dict.fromkeys(["symm", "symmetric"], "symmetric"),
}
_GROUP = 4
"""SciPy adds up this many products of a row before it adds them to the total."""


def _operands(b: Builder, signal: Value, kernel: Value, ndim: int) -> tuple[Array, Weights, np.dtype]:
    array = host_array(b, shapes.array_from(b, signal) if is_a(signal, list, tuple) else signal)
    weights = Weights.of(b, kernel)
    if (len(array.shape), len(weights.shape)) != (ndim, ndim):
        raise WouldRaise("ValueError")
    dtype = supported(np.promote_types(weights.dtype, array.dtype))
    if dtype == BOOL:
        raise UnsupportedArgument("two arrays of booleans")
    require_few(weights.size)
    return array, weights, dtype


def _option(b: Builder, value: Option, default: str, allowed: Any) -> str:
    name: str = static_arguments.fixed(b, value) if value else default
    if name not in allowed:
        raise UnsupportedArgument(f"the option {name!r}")
    return name


def _box(mode: str, array: Array, weights: Weights) -> Shape:
    grows = {"full": 1, "same": 0, "valid": -1}[mode]
    box = tuple(n + grows * (k - 1) for n, k in zip(array.shape, weights.shape, strict=True))
    if min(box) < 1:
        raise UnsupportedArgument("a second array that is larger than the first")
    return box


def _products(
    b: Builder, weights: Weights, values: Sequence[Expr], dtype: np.dtype, conjugates: bool
) -> list[Expr]:
    factors = [weights.at(b, k, dtype) for k in range(weights.size)]
    if conjugates and weights.dtype.kind == "c":
        factors = [Op("conjugate", (factor,), dtype) for factor in factors]
    if dtype.kind in "fc":  # Other versions and other processors add in other orders.
        b.sums.add(dtype)
    return list(map(weighted, values, factors))


def correlate2d(
    flips: bool,
    b: Builder,
    in1: Value,
    in2: Value,
    mode: Option = None,
    boundary: Option = None,
    fillvalue: Option = None,
) -> Array:
    array, weights, dtype = _operands(b, in1, in2, 2)
    size, fill = _option(b, mode, "full", ("full", "same", "valid")), fillvalue or b.guards.constant(0)
    if scalar_type(fill) not in ((int, float, dtype.type) if dtype.kind in "fc" else (int,)):
        raise UnsupportedArgument("a fillvalue of another type")
    edges = Boundary(_BOUNDARIES[_option(b, boundary, "fill", _BOUNDARIES)], fill)
    box, (rows, columns) = _box(size, array, weights), weights.shape
    shifts = [{"full": 0, "same": (k - 1) // 2, "valid": k - 1}[size] for k in weights.shape]
    if flips:
        taps = [(shifts[0] - i, shifts[1] - j) for i, j in np.ndindex(rows, columns)]
    else:
        down, left = shifts if size == "same" else (rows - 1 - shifts[0], columns - 1 - shifts[1])
        taps = [(i - down, j - left) for i, j in np.ndindex(rows, columns)]
    products = _products(b, weights, neighbours(b, array, taps, *edges, dtype, box), dtype, not flips)
    terms, grouped = [b.neutral("add", dtype)], columns - columns % _GROUP
    for row in (products[start : start + columns] for start in range(0, weights.size, columns)):
        terms += [*(total(row[k : k + _GROUP]) for k in range(0, grouped, _GROUP)), *row[grouped:]]
    return silent_result(b, total(terms), box)


def _are_finite(numbers: tuple[Any, ...]) -> bool:
    return all(map(cmath.isfinite, numbers))


def correlate(flips: bool, b: Builder, a: Value, v: Value, mode: Option = None) -> Array:
    """The terms that NumPy leaves out at the ends are products with zero here, so need finite weights."""
    if flips and isinstance(v, Array) and (not isinstance(a, Array) or v.shape > a.shape):
        a, v = (v, a) if shapes.array_from(b, a).shape < v.shape else (a, v)
    array, weights, dtype = _operands(b, a, v, 1)
    size = _option(b, mode, "full" if flips else "valid", ("full", "same", "valid"))
    _box("valid", array, weights)
    if size != "valid" and weights.assumed(b, _are_finite) is False:
        raise UnsupportedArgument("weights that are not finite")
    if size != "valid" and isinstance(weights.source, Array):
        one_pass.require_none(b, weights.source, "isfinite", "a weight is not finite")
    box, before = (
        _box(size, array, weights),
        {"full": weights.size - 1, "same": weights.size // 2, "valid": 0}[size],
    )
    taps = [(k - before,) for k in range(weights.size)]
    values = neighbours(b, array, taps, "constant", b.guards.constant(0), dtype, box)
    products = _products(b, weights.flipped() if flips else weights, values, dtype, not flips)
    return silent_result(b, total([b.neutral("add", dtype), *products]), box)


SIGNAL_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "convolve2d": partial(correlate2d, True),
    "correlate2d": partial(correlate2d, False),
}
