"""`@`, `np.dot`, `np.einsum` and their relatives.

Each gives its operands' axes labels, for `contractions`. The result's type and memory order, and most errors,
come from calling NumPy's own function on miniatures of the operands.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import creation, reductions, shapes
from stencil_nb.compile.capture.library.products import einsum_notation
from stencil_nb.compile.capture.library.products.contractions import (
    contract,
    intermediate,
    stored,
    summed_alone,
)
from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.library.products.factors import Factor, label_lengths
from stencil_nb.compile.capture.objects import changing_slices, containers, masked, static_arguments, ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder, Products
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Masked, Value, as_array, given, is_a, supported
from stencil_nb.compile.errors import (
    Decline,
    LeftToBlas,
    UnsupportedArgument,
    WouldRaise,
)
from stencil_nb.compile.ir.nodes import Expr, Shape

Sample = np.ndarray | np.generic
"""What NumPy gives for the miniatures."""

_MOST_MINIATURE_WORK = 2**30
"""The product of the miniatures' sizes. NumPy does less than that, by a factor for each shared axis."""
_COMPONENTS, _SMALL_IF_CHANGING = 9, 4096
"""Slices are multiplied element by element, which beats a call to BLAS only on a thin or a small matrix."""
_VECTOR_IF_CHANGING = 2**21
"""Elements of a sliced matrix that meets a vector. One thread does that, so on more BLAS wins."""
_PATHS_USE_MATMUL = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
"""Before that, each step of an einsum's path rounds and overflows as a plain einsum does."""


def _miniature(array: Array, shape: Sequence[int]) -> np.ndarray:
    """Zeros, with strides that compare as the array's do."""
    strides = [abs(stride) for stride in aliasing.view_strides(array.access, len(shape))]
    distinct = sorted(set(strides))
    steps = [stride and 2 ** distinct.index(stride) for stride in strides]
    zeros = np.zeros(sum(steps) * max(shape, default=0) + 1, array.dtype)
    return np.lib.stride_tricks.as_strided(zeros, shape, [step * zeros.itemsize for step in steps])


def _sample(function: Callable[..., Sample], arrays: Sequence[Array], **keywords: Any) -> Sample:
    """Lengths shrink to two. On a path, NumPy orders axes by length, so there they keep their order."""
    lengths = sorted({0, 1, *(length for array in arrays for length in array.shape)})
    longest = len(lengths) if keywords.get("optimize") and len(arrays) > 2 else 2
    small = [[min(lengths.index(length), longest) for length in array.shape] for array in arrays]
    if math.prod(map(math.prod, small)) > _MOST_MINIATURE_WORK:
        raise Decline("a product over this many axes has no compiled form")
    sample: Sample = shapes.ask(function, *map(_miniature, arrays, small), **keywords)
    supported(np.asarray(sample).dtype)
    return sample


def _shape(factors: Sequence[Factor], output: Labels) -> Shape:
    lengths = label_lengths(factors)
    return tuple(lengths[label] for label in output)


def _destination(out: Value | None, shape: Shape, dtype: np.dtype | None) -> Array | None:
    if not given(out):
        return None
    array = as_array(out)
    if array.shape != shape or not array.writeable:
        raise WouldRaise("ValueError")
    if not shape or (dtype is not None and array.dtype != dtype):
        raise WouldRaise("TypeError")
    return array


def _result(b: Builder, total: Expr, shape: Shape, sample: Sample, out: Array | None) -> Value:
    if out is None and isinstance(sample, np.generic):
        return ufuncs.native(b, total)
    if out is None:
        return stored(b, total, shape, shapes.order_of(sample))
    b.assign(out, total)
    return out


def _operands(b: Builder, *values: Value) -> list[Array]:
    return [value if isinstance(value, Array) else shapes.array_from(b, value) for value in values]


def _is_selection(value: Value) -> bool:
    return isinstance(value, Masked) and bool(value.mask) and len(value.full.shape) == len(value.axes)


def _of_changing_length(b: Builder, left: Value, right: Value, out: Value | None) -> Value | None:
    """The product of vectors and matrices of which one is masked, or else None."""
    if given(out) or not any(isinstance(side, Masked) for side in (left, right)):
        return None
    if _is_selection(left) and _is_selection(right):
        return reductions.summed_product(b, left, right)
    one, other = (side if changing_slices.is_sliced(side) else as_array(side) for side in (left, right))
    first, second = masked.full_of(one), masked.full_of(other)
    if not {len(first.shape), len(second.shape)} <= {1, 2}:
        raise Decline("this product of arrays whose lengths change has no compiled form")
    summed = len(first.shape) - 1
    inner = [
        None if k in masked.counts_of(x) else y.shape[k]
        for x, y, k in ((one, first, summed), (other, second, 0))
    ]
    if 1 in inner and inner != [1, 1]:
        raise Decline("a product does not broadcast along the axis that it sums")
    *others, longest = sorted([*first.shape[:-1], min(first.shape[-1], second.shape[0]), *second.shape[1:]])
    is_thin = math.prod(others) <= _COMPONENTS or math.prod(others) * longest <= _SMALL_IF_CHANGING
    is_in_cache = len(others) < 2 and math.prod(others) * longest <= _VECTOR_IF_CHANGING
    is_large = not (is_thin or is_in_cache) and np.result_type(first.dtype, second.dtype).kind in "fc"
    if is_large and (b.products() is not Products.COMPILED or len(others) > 1):
        raise LeftToBlas
    if len(second.shape) == 2:
        one = changing_slices.rearranged(one, [*range(summed + 1), None])
    result = reductions.summed_product(b, one, other, b.guards.constant(summed))
    if summed and len(second.shape) == 2:  # The result is in C order, whatever the operands' are.
        return creation.copy_method(b, result)
    return result


def matmul(b: Builder, left: Value, right: Value, /, out: Value | None = None) -> Value:
    if changing := _of_changing_length(b, left, right, out):
        return changing
    one, other = _operands(b, left, right)
    sample = _sample(np.matmul, (one, other))
    rows, columns = ("i",) * (len(one.shape) > 1), ("k",) * (len(other.shape) > 1)
    if one.shape[-1] != other.shape[-1 - len(columns)]:
        raise WouldRaise("ValueError")
    factors = [
        Factor(one, (*range(2 - len(one.shape), 0), *rows, "j")),
        Factor(other, (*range(2 - len(other.shape), 0), "j", *columns)),
    ]
    output = (*range(2 - max(len(one.shape), len(other.shape)), 0), *rows, *columns)
    shape = _shape(factors, output)
    into = _destination(out, shape, None)
    if into and not np.can_cast(sample.dtype, into.dtype, "same_kind"):
        raise WouldRaise("TypeError")
    return _result(
        b, contract(b, factors, output, sample.dtype, shapes.order_of(sample)), shape, sample, into
    )


def operator(b: Builder, left: Value, right: Value) -> Value:
    """`left @ right`."""
    if not any(isinstance(side, Array | Masked) for side in (left, right)):
        raise Decline("@ without an array has no compiled form")
    return matmul(b, left, right)


def _paired(
    b: Builder,
    arrays: Sequence[Array],
    axes: Sequence[Sequence[int]],
    sample: Sample,
    out: Value | None = None,
) -> Value:
    """Sum over pairs of axes, one from each array. The other axes follow each other in the result."""
    if len({tuple(array.shape[k] for k in own) for array, own in zip(arrays, axes, strict=True)}) > 1:
        raise WouldRaise("ValueError")
    factors = []
    for side, (array, own) in enumerate(zip(arrays, axes, strict=True)):
        labels: list[Label] = [f"{side}.{axis}" for axis in range(len(array.shape))]
        for pair, axis in enumerate(own):
            labels[axis] = pair
        factors.append(Factor(array, tuple(labels)))
    output = tuple(label for factor in factors for label in factor.labels if isinstance(label, str))
    shape = _shape(factors, output)
    into = _destination(out, shape, sample.dtype)
    if into and not shapes.is_contiguous(into):
        raise WouldRaise("ValueError")
    return _result(
        b, contract(b, factors, output, sample.dtype, shapes.order_of(sample)), shape, sample, into
    )


def _with_axes(b: Builder, *values: Value) -> list[Array]:
    arrays = _operands(b, *values)
    if not all(array.shape for array in arrays):
        raise UnsupportedArgument("a number, not an array with axes")
    return arrays


def dot(b: Builder, left: Value, right: Value, /, out: Value | None = None) -> Value:
    if changing := _of_changing_length(b, left, right, out):
        return changing
    arrays = _with_axes(b, left, right)
    return _paired(b, arrays, ([-1], [max(len(arrays[1].shape) - 2, 0)]), _sample(np.dot, arrays), out)


def inner(b: Builder, left: Value, right: Value, /) -> Value:
    arrays = _with_axes(b, left, right)
    return _paired(b, arrays, ([-1], [-1]), _sample(np.inner, arrays))


def tensordot(b: Builder, left: Value, right: Value, /, axes: Value | None = None) -> Value:
    arrays, chosen = _operands(b, left, right), 2 if axes is None else static_arguments.fixed(b, axes)
    sample = _sample(np.tensordot, arrays, axes=chosen)
    pairs = chosen if isinstance(chosen, tuple) else (range(-chosen, 0), range(chosen))
    return _paired(b, arrays, [np.atleast_1d(own).tolist() for own in pairs], sample)


def einsum(
    b: Builder,
    *args: Value,
    out: Value | None = None,
    optimize: Value | None = None,
    dtype: Value | None = None,
    order: Value | None = None,
    casting: Value | None = None,
) -> Value:
    subscripts, arrays = _subscripts_and_operands(b, args)
    named = {"dtype": dtype, "order": order, "casting": casting}
    options = {name: static_arguments.fixed(b, value) for name, value in named.items() if value is not None}
    if options.get("order", "K") not in ("C", "F", "K"):
        raise Decline("this order has no compiled form")
    path = _path(subscripts, arrays, False if optimize is None else static_arguments.fixed(b, optimize))
    sample = _sample(partial(np.einsum, subscripts), arrays, optimize=path or False, **options)
    terms, output = einsum_notation.parse(subscripts, [len(array.shape) for array in arrays])
    factors = [Factor(*pair) for pair in zip(arrays, terms, strict=True)]
    shape = _shape(factors, output)
    if len(factors) == 1 and set(output) == set(terms[0]) and shape and not given(out):
        (only,) = arrays
        view = factors[0].element(only.access, output)
        return Array(view, shape, only.writeable, (partial(np.einsum, subscripts), only))
    into = _destination(out, shape, sample.dtype)
    if path:
        total = _along_path(b, factors, output, path[1:], options.get("dtype"))
        return _result(b, total, shape, sample, into)
    total = contract(b, factors, output, sample.dtype, shapes.order_of(sample), numpy_has_blas=False)
    return _result(b, total, shape, sample, into)


def _subscripts_and_operands(b: Builder, args: Sequence[Value]) -> tuple[str, list[Array]]:
    if len(args) < 2:
        raise WouldRaise("ValueError")
    if is_a(args[0], str):
        return static_arguments.fixed(b, args[0]), _operands(b, *args[1:])

    def spelled(sublist: Value) -> str:
        items = [
            ... if isinstance(item, HostValue) and item.value is ... else static_arguments.fixed(b, item)
            for item in containers.elements(b, sublist)
        ]
        if any(isinstance(item, bool | float) for item in items):
            raise WouldRaise("TypeError")
        return str(shapes.ask(einsum_notation.spelled, items))

    inputs = ",".join(map(spelled, args[1::2]))
    output = f"->{spelled(args[-1])}" if len(args) % 2 else ""
    return inputs + output, _operands(b, *args[:-1:2])


def _path(subscripts: str, arrays: Sequence[Array], optimize: Any) -> list[Any] | None:
    """The order in which NumPy would contract the operands, which depends on their true shapes."""
    if optimize is False:
        return None
    if isinstance(optimize, tuple) and optimize[:1] == ("einsum_path",):
        return list(optimize)
    phantoms = (np.broadcast_to(np.int8(0), array.shape) for array in arrays)
    return list(shapes.ask(np.einsum_path, subscripts, *phantoms, optimize=optimize)[0])


def _along_path(
    b: Builder, factors: list[Factor], output: Labels, steps: Sequence[Sequence[int]], dtype: Any
) -> Expr:
    """Each step has the type that it has in NumPy, so that integers overflow as they do there."""
    waiting = list(factors)
    for number, step in enumerate(steps, 1):
        taken = [waiting.pop(position) for position in sorted(step, reverse=True)]
        needed = {*output, *(label for factor in waiting for label in factor.labels)}
        if len(taken) == 2 and _PATHS_USE_MATMUL:
            taken = [
                summed_alone(b, own, needed | set(other.moving), own.array.dtype)
                for own, other in (taken, taken[::-1])
            ]
        kind = np.result_type(*(factor.array.dtype for factor in taken)) if dtype is None else np.dtype(dtype)
        if number < len(steps):
            waiting.append(intermediate(b, taken, needed, kind, _PATHS_USE_MATMUL))
    if waiting:
        raise WouldRaise("RuntimeError")
    return contract(b, taken, output, kind, on_a_path=_PATHS_USE_MATMUL)
