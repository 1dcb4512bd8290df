"""Filters that are no small stencil. Compiled code calls SciPy for these, so that the loop stays whole."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library.filters.ndimage import host_array
from stencil_nb.compile.capture.library.filters.neighbours import TooManyTaps
from stencil_nb.compile.capture.library.host_calls.emit import emit_call, miniature, sample_of
from stencil_nb.compile.capture.objects import static_arguments
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Value
from stencil_nb.compile.errors import UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.routines import Routine

ALWAYS = (
    *("median_filter", "rank_filter", "percentile_filter", "binary_fill_holes"),
    *(f"grey_{name}" for name in ("dilation", "erosion", "opening", "closing")),
    *("binary_opening", "binary_closing"),
    *("convolve", "correlate", "fftconvolve", "oaconvolve"),
)
"""The functions of `scipy.ndimage` and `scipy.signal` that are called, where no handler has their name."""
_WRAPPER_WORK, _WORK_PER_ELEMENT, _WORK_PER_WEIGHT = 400_000, 400, 10
_SAMPLE = 4096
"""Elements in a miniature. Some of SciPy's versions misread an array that is far smaller than the kernel."""


def _with_arrays(
    function: Callable[..., Any], names: list[str], options: dict[str, Any], *arrays: Any
) -> Any:
    return function(**dict(zip(names, arrays, strict=True)), **options)


def call(function: Callable[..., Any], b: Builder, /, *args: Value, **keywords: Value) -> Array:
    """A function whose result has the shape of its first argument. Other arrays are kernels."""
    try:
        arguments = inspect.signature(function).bind(*args, **keywords).arguments
    except TypeError as error:
        raise WouldRaise(error) from None
    source = host_array(b, next(iter(arguments.values())))
    arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
    options = {
        name: static_arguments.fixed(b, value) for name, value in arguments.items() if name not in arrays
    }
    if not arrays.keys().isdisjoint(("output", "mask")) or "kwargs" in options:
        raise UnsupportedArgument("an output or a mask")
    if "in2" in arguments and options.get("mode") != "same":
        raise UnsupportedArgument("a mode other than 'same'")
    _, *kernels = arrays.values()
    routine = Routine(
        function.__name__,
        partial(_with_arrays, function, list(arrays), options),
        _WRAPPER_WORK
        + source.buffer.size * (_WORK_PER_ELEMENT + _WORK_PER_WEIGHT * sum(k.buffer.size for k in kernels)),
    )
    side = round(_SAMPLE ** (1 / len(source.shape)))
    small = miniature(source, [min(length, side) for length in source.shape])
    sample = sample_of(routine.function, small, *(np.ones(k.shape, k.dtype) for k in kernels))
    if sample.dtype == bool and not function.__name__.startswith("binary"):
        raise UnsupportedArgument("booleans")
    # A footprint of zeros raises, and a transform of NaNs may warn.
    may_fail = not arrays.keys().isdisjoint(("footprint", "structure")) or "in2" in arguments
    return emit_call(b, routine, list(arrays.values()), source.shape, sample, may_fail)


def unless_small(
    handler: Callable[..., Value],
    function: Callable[..., Any],
    b: Builder,
    /,
    *args: Value,
    **keywords: Value,
) -> Value:
    """The handler's stencil, or a call if the kernel is too large for one."""
    try:
        inspect.signature(handler).bind(b, *args, **keywords)
    except TypeError:
        raise UnsupportedArgument("arguments that have no compiled form") from None
    try:
        with b.tentatively():
            return handler(b, *args, **keywords)
    except TooManyTaps:
        return call(function, b, *args, **keywords)
