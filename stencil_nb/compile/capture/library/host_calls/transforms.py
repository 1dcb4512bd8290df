"""Fourier, cosine and sine transforms, and the functions that go with them."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import creation, shapes
from stencil_nb.compile.capture.library.host_calls.emit import Invocation, emit_call, miniature, sample_of
from stencil_nb.compile.capture.objects import containers, static_arguments, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Items, Value, as_array, given
from stencil_nb.compile.errors import UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.nodes import Shape
from stencil_nb.compile.ir.routines import Domain, Routine, Transform

_DOMAINS = {
    "rfft": Domain.FROM_REAL,
    "ihfft": Domain.FROM_REAL,
    "irfft": Domain.TO_REAL,
    "hfft": Domain.TO_REAL,
}
_WORK_PER_BUTTERFLY = 6
"""For each real number, at each level."""
_WRAPPER_WORK = 60_000


def transform(b: Builder, invocation: Invocation) -> Value:
    name, function, arguments, _ = invocation
    library, _, short = name.rpartition(".")
    family, is_numpys = short.rstrip("2n"), library == "np.fft"
    array, out = shapes.array_from(b, arguments.pop("a" if is_numpys else "x")), arguments.pop("out", None)
    options = {key: static_arguments.fixed(b, value) for key, value in arguments.items()}
    # The real transforms of `fftpack` keep their length, in a packing of their own.
    domain = Domain.COMPLEX if library == "scipy.fftpack" else _DOMAINS.get(family, Domain.COMPLEX)
    key = "n" if short == family else "shape" if library == "scipy.fftpack" else "s"
    axes, lengths = shapes.ask(_axes_and_lengths, array.shape, short.removeprefix(family), options, key)
    if len(set(axes)) < len(axes) or not axes:
        raise UnsupportedArgument("an axis twice, or none")

    # Cut short and overwritten, the argument would be the result, with gaps.
    may_be_cut = lengths and (domain is Domain.COMPLEX or axes[1:])
    if options.get("overwrite_x") and (may_be_cut or not _is_temporary(b, array)):
        raise UnsupportedArgument("leave to overwrite its argument")

    small = [min(length, 3) for length in array.shape]
    small_options = dict(options)
    if lengths:
        changes = [(n > array.shape[k]) - (n < array.shape[k]) for k, n in zip(axes, lengths, strict=True)]
        shrunk = [min(small[k] + change, n) for k, change, n in zip(axes, changes, lengths, strict=True)]
        small_options[key] = shrunk[0] if key == "n" else shrunk
    else:
        lengths = tuple(array.shape[axis] for axis in axes)
        lengths = (*lengths[:-1], 2 * lengths[-1] - 2) if domain is Domain.TO_REAL else lengths
    on_miniature = partial(sample_of, function, miniature(array, small), **small_options)
    sample = on_miniature()
    if min(lengths) < 1:
        raise UnsupportedArgument("too few points")

    meaning = Transform(domain, family[0] == "i", axes, lengths, options.get("norm") or "backward", is_numpys)
    shape = meaning.shape_from(array.shape)
    is_plain = family in ("fft", "ifft") or (family in ("rfft", "irfft") and library != "scipy.fftpack")
    if is_plain and is_numpys and sample.dtype in (float, complex):
        array = _converted(b, array, np.dtype(float if domain is Domain.FROM_REAL else complex))
    numbers = max(math.prod(shape) * (1 + (domain is not Domain.TO_REAL and sample.dtype.kind == "c")), 1)
    work = int(_WORK_PER_BUTTERFLY * numbers * math.log2(2 * math.prod(lengths)))
    spared = _WRAPPER_WORK * len(axes) * (is_plain and is_numpys)
    options.pop("overwrite_x", None)
    routine = Routine(name, partial(function, **options), work, meaning if is_plain else None, spared)
    result = emit_call(b, routine, [array], shape, sample, may_fail=False)
    if not given(out):
        return result
    into, probe = as_array(out), np.empty_like(sample)
    is_resized = any(array.shape[axis] != shape[axis] for axis in axes[:-1]) or (
        key != "n" and key in options
    )
    # Some of NumPy's functions ignore `out`.
    if (
        (into.shape, into.dtype) != (shape, sample.dtype)
        or is_resized
        or on_miniature(out=probe) is not probe
    ):
        raise UnsupportedArgument("an out that it does not simply fill")
    creation.copyto(b, into, result)
    return into


def _axes_and_lengths(shape: Shape, suffix: str, options: dict[str, Any], key: str) -> tuple[Shape, Shape]:
    """The lengths are empty unless the caller has chosen them."""
    lengths = options.get(key)
    lengths = () if lengths is None else tuple(map(operator.index, np.atleast_1d(lengths)))
    axes = options.get("axes", (-2, -1) if suffix == "2" else None) if suffix else options.get("axis", -1)
    if axes is None:
        axes = range(len(shape) - (len(lengths) or len(shape)), len(shape))
    axes = np.lib.array_utils.normalize_axis_tuple(axes, len(shape), allow_duplicate=True)
    if suffix and lengths:
        lengths = tuple(shape[axis] if n == -1 else n for axis, n in zip(axes, lengths, strict=True))
    return axes, lengths


def _is_temporary(b: Builder, array: Array) -> bool:
    """Whether nobody could see that it has been overwritten."""
    is_new = array.origin is None and ir.Allocate(array.buffer) in b.path.block
    return is_new and not containers.holders(b, array) and array.buffer not in b.path.retired


def _converted(b: Builder, array: Array, dtype: np.dtype) -> Array:
    """NumPy converts the argument itself. Done here, that fuses with what computes the argument."""
    if array.dtype == dtype:
        return array
    result = b.allocate(array.shape, dtype, aliasing.like_order(array.access, array.shape))
    ufuncs.store(b, result, array)
    return result


def shift(sign: int, b: Builder, x: Value, axes: Value | None = None) -> Array:
    """`fftshift` and its inverse, which are rolls."""
    array = as_array(x)
    chosen = static_arguments.axis_numbers(b, axes, len(array.shape))
    if not chosen:
        raise WouldRaise("ValueError")
    shifts = [b.guards.constant(sign * (array.shape[axis] // 2), literal=False) for axis in chosen]
    return shapes.roll(
        b, array, Items(tuple, tuple(shifts)), Items(tuple, tuple(map(b.guards.constant, chosen)))
    )
