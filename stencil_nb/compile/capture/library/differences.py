"""NumPy's finite differences."""

import numpy as np

from stencil_nb.compile.capture.library import creation, shapes
from stencil_nb.compile.capture.library.operators import multiply
from stencil_nb.compile.capture.objects import basic_indexing, scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Items, Value, as_array, scalar_type
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL


def diff(
    b: Builder,
    a: Value,
    n: Value | None = None,
    axis: Value | None = None,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    array = as_array(a)
    order = 1 if n is None else scalars.fixed_integer(b, n)
    if order == 0:
        return array
    if order < 0 or not array.shape:
        raise WouldRaise("ValueError")
    along = static_arguments.axis_number(b, axis or b.guards.constant(-1), len(array.shape))
    if prepend or append:
        edge = (*array.shape[:along], 1, *array.shape[along + 1 :])
        parts = [shapes.array_from(b, part) for part in (prepend, array, append) if part]
        parts = [
            part if part.shape else basic_indexing.rearranged(part, [None] * len(edge), edge)
            for part in parts
        ]
        array = shapes.concatenate(b, Items(tuple, tuple(parts)), b.guards.constant(along))
    for _ in range(order):
        count = max(array.shape[along] - 1, 0)
        sides = [basic_indexing.sliced(array, along, start, count) for start in (1, 0)]
        array = as_array(ufuncs.apply(b, np.not_equal if array.dtype == BOOL else np.subtract, sides))
    return array


def gradient(b: Builder, f: Value, *spacings: Value, axis: Value | None = None) -> Value:
    """For even spacing, with first-order edges."""
    array = as_array(f)
    axes = static_arguments.axis_numbers(b, axis, len(array.shape))
    steps = list(spacings or [b.guards.constant(1.0)])
    steps *= len(axes) if len(steps) == 1 else 1
    if array.dtype.kind not in "fc" or not all(map(scalar_type, steps)) or len(axes) != len(steps):
        raise Decline("this use of np.gradient has no compiled form")
    results = [_along(b, array, along, step) for along, step in zip(axes, steps, strict=True)]
    return results[0] if len(results) == 1 else Items(tuple, tuple(results))


def _along(b: Builder, array: Array, axis: int, step: Value) -> Array:
    length = array.shape[axis]
    if length < 2:
        raise WouldRaise("ValueError")
    result = creation.allocate_like(b, array, array.dtype)
    twice = multiply(b, b.guards.constant(2.0), step)
    for start, count, ahead, behind, width in (
        (1, length - 2, 2, 0, twice),
        (0, 1, 1, 0, step),
        (length - 1, 1, length - 1, length - 2, step),
    ):
        rise = ufuncs.apply(
            b, np.subtract, [basic_indexing.sliced(array, axis, first, count) for first in (ahead, behind)]
        )
        ufuncs.store(
            b, basic_indexing.sliced(result, axis, start, count), ufuncs.apply(b, np.divide, (rise, width))
        )
    return result
