"""Handlers for the filters of `scipy.ndimage`.

A separable filter is one pass for each axis, and each pass rounds to the output's type, as it does in SciPy.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library.filters import one_pass
from stencil_nb.compile.capture.library.filters.neighbours import MOST_TAPS, require_few
from stencil_nb.compile.capture.library.filters.one_pass import Boundary, taps_along, taps_of
from stencil_nb.compile.capture.library.filters.weights import Weights
from stencil_nb.compile.capture.objects import containers, scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state import contents
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    Value,
    as_array,
    given,
    is_a,
    scalar_type,
    supported,
)
from stencil_nb.compile.errors import Decline, UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, cast
from stencil_nb.compile.ir.overlap import may_overlap

Option = Value | None

_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}
"""For each of SciPy's names, that of `np.pad`."""
_MOST_ITERATIONS = 8
_AT_A_NAN = "SciPy's minimum or maximum of a NaN depends on the elements before it"
_AT_AN_INFINITY = "SciPy's running sum carries a NaN or an infinity along the line"


def host_array(b: Builder, value: Value) -> Array:
    """An argument of one of SciPy's functions, which take NumPy's arrays only."""
    array = as_array(value)
    b.env.use_library(is_cupy=False)
    if not array.shape or 0 in array.shape or b.env.sharded:
        raise UnsupportedArgument("an array that is empty or distributed, or has no axes")
    return array


def _is_real(value: Value) -> bool:
    kind = scalar_type(value)
    return kind is not None and SCALARS[kind].kind != "c"


class _Filter:
    """The arguments that all the filters share."""

    def __init__(
        self, b: Builder, source: Value, output: Option, mode: Option, cval: Option, axes: Option = None
    ) -> None:
        self.b, self.input = b, host_array(b, source)
        self.ndim = len(self.input.shape)
        self.axes = static_arguments.axis_numbers(b, axes, self.ndim)
        self.mode, self._fill = mode or b.guards.constant("reflect"), cval or b.guards.constant(0)
        if not _is_real(self._fill):
            raise UnsupportedArgument("a cval that is not a real number")
        self._output = output if isinstance(output, Array) else None
        self.dtype = self._output.dtype if self._output else np.dtype(self.input.dtype.name)
        if given(output) and not self._output:
            kind = static_arguments.fixed(b, output)
            if not isinstance(kind, type | np.dtype) and kind not in ("float32", "float64"):
                raise UnsupportedArgument("an output that is neither an array nor a type")
            self.dtype = supported(b.guards.assume(np.dtype, b.guards.constant(kind)))
        self.is_in_place = False
        if target := self._output:
            if target.shape != self.input.shape or not target.writeable:
                raise WouldRaise("RuntimeError")
            self.is_in_place = may_overlap(target.access, target.shape, self.input.access, target.shape)
            if self.is_in_place and target.access != self.input.access:
                raise UnsupportedArgument("an output that overlaps a part of the input")

    def axis(self, axis: Option) -> int:
        return static_arguments.axis_number(self.b, axis, self.ndim) if axis else self.ndim - 1

    def each(self, value: Value, count: int | None = None) -> list[Value]:
        """An argument that is the same for all the axes, or a sequence with an item for each."""
        count = len(self.axes) if count is None else count
        items = containers.elements(self.b, value) if is_a(value, tuple, list) else [value] * count
        if isinstance(value, Array) and len(value.shape) == 1 and (known := contents.of(self.b, value)):
            places = map(self.b.guards.constant, range(value.shape[0]))
            items = [scalars.on_host(self.b, operator.getitem, known, place) for place in places]
        if len(items) != count:
            raise WouldRaise("RuntimeError")
        return items

    def integer(self, value: Option) -> int:
        return scalars.fixed_integer(self.b, value) if value else 0

    def integers(self, value: Option) -> list[int]:
        return list(map(self.integer, self.each(value))) if value else [0] * len(self.axes)

    def boundary(self, mode: Option = None) -> Boundary:
        name = static_arguments.fixed(self.b, mode or self.mode)
        if name not in _MODES:
            raise WouldRaise("RuntimeError")
        return Boundary(_MODES[name], self._fill)

    def boundaries(self) -> list[Boundary]:
        return list(map(self.boundary, self.each(self.mode)))

    def weights(self, value: Value, ndim: int) -> Weights:
        weights = Weights.of(self.b, value)
        if len(weights.shape) != ndim:
            raise WouldRaise("RuntimeError")
        if weights.dtype.kind == "c":
            raise UnsupportedArgument("complex weights")
        if self._output and isinstance(value, Array) and value.buffer is self._output.buffer:
            raise UnsupportedArgument("weights that share memory with the output")
        return weights

    def taps(self, weights: Weights, origins: Sequence[int]) -> list[tuple[int, ...]]:
        """Of a kernel that has an axis for each of those that are filtered."""
        if self.axes != sorted(self.axes):
            raise UnsupportedArgument("axes that are out of order")
        if weights.size > 4 * MOST_TAPS:
            require_few(weights.size)
        placed = (dict(zip(self.axes, tap, strict=True)) for tap in taps_of(weights.shape, origins))
        return [tuple(tap.get(axis, 0) for axis in range(self.ndim)) for tap in placed]

    def along(self, array: Array, weights: Weights, axis: int, boundary: Boundary, origin: int = 0) -> Array:
        taps = taps_along(array, axis, weights.size, origin)
        return one_pass.correlate_along(self.b, array, weights, taps, boundary, self.dtype)

    def fixed_weights(self, *numbers: float) -> Weights:
        return Weights.listed(self.b.guards.constant(numbers))

    def finish(self, result: Array) -> Array:
        if result is self.input:  # No axis is filtered.
            result = ufuncs.fresh_result(
                self.b, ufuncs.convert(self.b.access(result), self.dtype), result.shape, ()
            )
        if self._output:
            ufuncs.store(self.b, self._output, result)
        return self._output or result

    def summed(self, terms: Sequence[Array]) -> Array:
        """SciPy has stored the first in the output before it reads the input for the second."""
        if self.is_in_place or not terms:
            raise UnsupportedArgument("its input as the output, or no axes")
        return functools.reduce(lambda x, y: as_array(ufuncs.apply(self.b, np.add, (x, y))), terms)


def _flipped_origin(origin: int, length: int) -> int:
    return -origin - (length + 1) % 2


def correlate(
    flips: bool,
    b: Builder,
    input: Value,
    weights: Value,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    origin: Option = None,
    *,
    axes: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval, axes)
    kernel, origins = call.weights(weights, len(call.axes)), call.integers(origin)
    if flips:
        kernel, origins = kernel.flipped(), list(map(_flipped_origin, origins, kernel.shape))
    taps = call.taps(kernel, origins)
    return call.finish(one_pass.correlate(b, call.input, kernel, taps, call.boundary(), call.dtype))


def correlate1d(
    flips: bool,
    b: Builder,
    input: Value,
    weights: Value,
    axis: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    origin: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval)
    kernel, shift = call.weights(weights, 1), call.integer(origin)
    if flips:
        kernel, shift = kernel.flipped(), _flipped_origin(shift, kernel.size)
    return call.finish(call.along(call.input, kernel, call.axis(axis), call.boundary(), shift))


def laplace(
    b: Builder,
    input: Value,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    *,
    axes: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval, axes)
    second_difference = partial(call.along, call.input, call.fixed_weights(1.0, -2.0, 1.0))
    return call.finish(call.summed(list(map(second_difference, call.axes, call.boundaries()))))


def edge_detector(
    centre: float,
    b: Builder,
    input: Value,
    axis: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
) -> Array:
    """A difference along one axis, smoothed along the others by the weights 1, `centre` and 1."""
    call = _Filter(b, input, output, mode, cval)
    first, boundaries = call.axis(axis), call.boundaries()
    result = call.along(call.input, call.fixed_weights(-1.0, 0.0, 1.0), first, boundaries[first])
    for other in call.axes:
        if other != first:
            result = call.along(result, call.fixed_weights(1.0, centre, 1.0), other, boundaries[other])
    return call.finish(result)


def _radius(sigma: Any, truncate: Any, radius: Any) -> int:
    default = int(truncate * float(sigma) + 0.5)
    return default if radius is None else operator.index(radius)


@functools.lru_cache(maxsize=256, typed=True)
def _gaussian_weights(sigma: Any, order: int, radius: int) -> tuple[float, ...]:
    """SciPy's own, as its response to an impulse shows them."""
    impulse = np.zeros(2 * radius + 1)
    impulse[radius] = 1
    smooth = sys.modules["scipy.ndimage"].gaussian_filter1d
    with np.errstate(all="raise", under="ignore"):
        return tuple(smooth(impulse, sigma, order=order, mode="constant", radius=radius)[::-1].tolist())


def _on_host(b: Builder, value: Value) -> HostValue:
    if not isinstance(value, HostValue) or not (_is_real(value) or value.value is None):
        raise Decline("the width of a Gaussian has to be a number that the loop does not change")
    return value


def _gaussian(b: Builder, sigma: Value, order: int, truncate: Option, radius: Option) -> Weights:
    width, constant = _on_host(b, sigma), b.guards.constant
    limits = (_on_host(b, each) for each in (truncate or constant(4.0), radius or constant(None)))
    reach = b.guards.assume(_radius, width, *limits)
    require_few(2 * reach + 1)
    return Weights.listed(b.guards.apply(_gaussian_weights, width, constant(order), constant(reach)))


def gaussian_filter1d(
    b: Builder,
    input: Value,
    sigma: Value,
    axis: Option = None,
    order: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    truncate: Option = None,
    *,
    radius: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval)
    weights = _gaussian(b, sigma, call.integer(order), truncate, radius)
    return call.finish(call.along(call.input, weights, call.axis(axis), call.boundary()))


def _has_width(sigma: Any) -> bool:
    return bool(sigma > 1e-15)


def _smoothed(
    call: _Filter,
    sigma: Value,
    orders: Sequence[int],
    boundaries: Sequence[Boundary],
    truncate: Option,
    radius: Option,
) -> Array:
    b, result = call.b, call.input
    radii = call.each(radius or b.guards.constant(None))
    for axis, width, order, boundary, reach in zip(
        call.axes, call.each(sigma), orders, boundaries, radii, strict=True
    ):
        if b.guards.assume(_has_width, _on_host(b, width)):
            result = call.along(result, _gaussian(b, width, order, truncate, reach), axis, boundary)
    return result


def gaussian_filter(
    b: Builder,
    input: Value,
    sigma: Value,
    order: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    truncate: Option = None,
    *,
    radius: Option = None,
    axes: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval, axes)
    return call.finish(_smoothed(call, sigma, call.integers(order), call.boundaries(), truncate, radius))


def gaussian_derivatives(
    order: int,
    b: Builder,
    input: Value,
    sigma: Value,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    *,
    truncate: Option = None,
    radius: Option = None,
) -> Array:
    """The length of the first derivatives, or the sum of the second."""
    call = _Filter(b, input, output, mode, cval)
    terms = [
        _smoothed(call, sigma, [order * (k == axis) for k in call.axes], [each] * call.ndim, truncate, radius)
        for axis, each in enumerate(call.boundaries())
    ]
    if call.input in terms or (order == 1 and call.dtype.kind != "f"):
        raise UnsupportedArgument("a sigma of zero, or an output that is not of floats")
    if order == 2:
        return call.finish(call.summed(terms))
    squares = [as_array(ufuncs.apply(b, np.multiply, (term, term))) for term in terms]
    return call.finish(as_array(ufuncs.apply(b, np.sqrt, (call.summed(squares),))))


def _windows(name: str, call: _Filter, sizes: Sequence[int], origins: Sequence[int]) -> Array:
    """The mean, minimum or maximum of a box, one axis after another."""
    result = call.input
    for axis, size, origin, boundary in zip(call.axes, sizes, origins, call.boundaries(), strict=True):
        if size > 1:
            result = _window(name, call, result, taps_along(result, axis, size, origin), boundary)
    return result


def _window(
    name: str, call: _Filter, array: Array, taps: Sequence[tuple[int, ...]], boundary: Boundary
) -> Array:
    if name == "mean":
        if array is call.input:
            one_pass.require_none(call.b, array, "isfinite", _AT_AN_INFINITY)
        return one_pass.average(call.b, array, taps, boundary, call.dtype)
    if array is call.input:
        one_pass.require_none(call.b, array, "isnan", _AT_A_NAN)
    return one_pass.extreme(name, call.b, array, taps, boundary, call.dtype)


def window1d(
    name: str,
    b: Builder,
    input: Value,
    size: Value,
    axis: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    origin: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval)
    taps = taps_along(call.input, call.axis(axis), call.integer(size), call.integer(origin))
    return call.finish(_window(name, call, call.input, taps, call.boundary()))


def uniform_filter(
    b: Builder,
    input: Value,
    size: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    origin: Option = None,
    *,
    axes: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval, axes)
    return call.finish(
        _windows("mean", call, call.integers(size or b.guards.constant(3)), call.integers(origin))
    )


def _nonzero(numbers: tuple[Any, ...]) -> list[int]:
    return [k for k, number in enumerate(numbers) if number]


def extreme_filter(
    name: str,
    b: Builder,
    input: Value,
    size: Option = None,
    footprint: Option = None,
    output: Option = None,
    mode: Option = None,
    cval: Option = None,
    origin: Option = None,
    *,
    axes: Option = None,
) -> Array:
    call = _Filter(b, input, output, mode, cval, axes)
    if given(size) == given(footprint) or call.input.dtype.kind == "c":
        raise UnsupportedArgument("complex numbers, or both or neither of a size and a footprint")
    if not given(footprint):
        return call.finish(_windows(name, call, call.integers(size), call.integers(origin)))
    mask = call.weights(footprint, len(call.axes))
    if not (used := mask.assumed(b, _nonzero)):
        raise UnsupportedArgument("a footprint that is empty, or that the loop may change")
    if len(used) == mask.size:
        return call.finish(_windows(name, call, mask.shape, call.integers(origin)))
    taps = call.taps(mask, call.integers(origin))
    return call.finish(_window(name, call, call.input, [taps[k] for k in used], call.boundary()))


def binary_morphology(
    name: str,
    b: Builder,
    input: Value,
    structure: Option = None,
    iterations: Option = None,
    *,
    border_value: Option = None,
) -> Array:
    """Dilation is a maximum of booleans, under the mirrored structure. Erosion is a minimum."""
    call = _Filter(b, input, None, None, None)
    times = call.integer(iterations) if iterations else 1
    if not 1 <= times <= _MOST_ITERATIONS or call.input.dtype.kind == "c":
        raise UnsupportedArgument(f"complex numbers, or iterations that are not from 1 to {_MOST_ITERATIONS}")
    if given(structure):
        mask = call.weights(structure, call.ndim)
        if not (used := mask.assumed(b, _nonzero)) or not all(length % 2 for length in mask.shape):
            raise UnsupportedArgument(
                "a structure that is empty or of even length, or that the loop may change"
            )
        box = call.taps(mask, [0] * call.ndim)
        taps = [box[-1 - k if name == "maximum" else k] for k in used]
    else:
        taps = [tap for tap in taps_of((3,) * call.ndim, [0] * call.ndim) if sum(map(abs, tap)) < 2]
    if (border := call.integer(border_value)) not in (0, 1):
        raise UnsupportedArgument("a border_value that is neither 0 nor 1")
    result = ufuncs.fresh_result(b, cast(b.access(call.input), BOOL), call.input.shape, ())
    for _ in range(times):
        result = one_pass.extreme(
            name, b, result, taps, Boundary("constant", b.guards.constant(border)), BOOL
        )
    return result


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "correlate": partial(correlate, False),
    "convolve": partial(correlate, True),
    "correlate1d": partial(correlate1d, False),
    "convolve1d": partial(correlate1d, True),
    "laplace": laplace,
    "prewitt": partial(edge_detector, 1.0),
    "sobel": partial(edge_detector, 2.0),
    "gaussian_filter1d": gaussian_filter1d,
    "gaussian_filter": gaussian_filter,
    "gaussian_gradient_magnitude": partial(gaussian_derivatives, 1),
    "gaussian_laplace": partial(gaussian_derivatives, 2),
    "uniform_filter1d": partial(window1d, "mean"),
    "minimum_filter1d": partial(window1d, "minimum"),
    "maximum_filter1d": partial(window1d, "maximum"),
    "uniform_filter": uniform_filter,
    "binary_erosion": partial(binary_morphology, "minimum"),
    "binary_dilation": partial(binary_morphology, "maximum"),
    "minimum_filter": partial(extreme_filter, "minimum"),
    "maximum_filter": partial(extreme_filter, "maximum"),
}
