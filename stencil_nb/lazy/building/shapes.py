"""Functions that rearrange, join or extend arrays. NumPy shows the shape, on phantoms."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stencil_nb.lazy.building import elementwise, indexing
from stencil_nb.lazy.building.indexing import along, phantom, subscript
from stencil_nb.lazy.building.inputs import as_node, as_operand, as_stored, holds_lazy, numeric
from stencil_nb.lazy.graph import Kind, Node, Shape, joined, literal, record

STACK = "np.stack(["
"""How the template of a stack along the first axis starts."""

_PAD_MODES = {mode: mode for mode in ("constant", "edge", "wrap", "reflect", "symmetric")}
"""The mode that is printed is ours, since the user's may be any object that compares equal."""


def integers(value: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, value if np.iterable(value) else (value,)))


def _ask(function: Callable[..., Any], node: Node, *args: Any) -> Shape:
    try:
        return function(phantom(node.shape), *args).shape
    except ValueError as error:
        raise _naming(error, function.__name__, node) from None


def _naming(error: ValueError, name: str, node: Node) -> ValueError:
    kind = np.exceptions.AxisError if isinstance(error, np.exceptions.AxisError) else ValueError
    return kind(f"{name} of the shape {node.shape}: {error}")


def axes_of(name: str, node: Node, axis: Any, repeats: bool = False) -> tuple[int, ...]:
    """None stands for all."""
    try:
        return normalize_axis_tuple(
            range(node.ndim) if axis is None else integers(axis), node.ndim, None, repeats
        )
    except ValueError as error:
        raise _naming(error, name, node) from None


def axis_of(name: str, node: Node, axis: Any) -> int:
    return axes_of(name, node, operator.index(axis))[0]


def transpose(a: Any, axes: Any = None) -> Node:
    node = as_node(a)
    order = tuple(range(node.ndim))[::-1] if axes is None else axes_of("transpose", node, axes)
    shape = _ask(np.transpose, node, order)
    if order == tuple(range(node.ndim)):
        return node
    return record(Kind.VIEW, f"{{0}}.transpose{literal(order)}", shape, node.dtype, node, reorders=True)


def swapaxes(a: Any, axis1: int, axis2: int) -> Node:
    node = as_node(a)
    one, other = axes_of("swapaxes", node, (axis1, axis2), repeats=True)
    return transpose(node, [{one: other, other: one}.get(axis, axis) for axis in range(node.ndim)])


def moveaxis(a: Any, source: Any, destination: Any) -> Node:
    node = as_node(a)
    _ask(np.moveaxis, node, source, destination)
    return transpose(node, np.moveaxis(phantom(tuple(range(node.ndim))), source, destination).shape)


def reshape(a: Any, /, shape: Any) -> Node:
    node, wanted = as_node(a), integers(shape)
    lengths = _ask(np.reshape, node, wanted)
    if lengths == node.shape:
        return node
    if not lengths:
        return subscript(node, (0,) * node.ndim)
    return record(Kind.VIEW, f"{{0}}.reshape({literal(wanted)})", lengths, node.dtype, node)


def ravel(a: Any) -> Node:
    return reshape(a, -1)


def expand_dims(a: Any, axis: Any) -> Node:
    node = as_node(a)
    ndim = len(_ask(np.expand_dims, node, axis))
    new = normalize_axis_tuple(axis, ndim)
    return subscript(node, tuple(None if k in new else slice(None) for k in range(ndim))) if new else node


def squeeze(a: Any, axis: Any = None) -> Node:
    node = as_node(a)
    _ask(np.squeeze, node, axis)
    gone = [k for k in axes_of("squeeze", node, axis) if node.shape[k] == 1]
    return subscript(node, tuple(0 if k in gone else slice(None) for k in range(node.ndim))) if gone else node


def flip(m: Any, axis: Any = None) -> Node:
    node = as_node(m)
    axes = axes_of("flip", node, axis)
    return subscript(node, tuple(slice(None, None, -1 if k in axes else None) for k in range(node.ndim)))


def broadcast_to(array: Any, shape: Any) -> Node:
    node, lengths = as_node(array), integers(shape)
    if elementwise.common_shape("broadcast_to", [node.shape, lengths]) != lengths:
        raise ValueError(f"broadcast_to: the shape {node.shape} does not broadcast to {lengths}")
    return (
        node if lengths == node.shape else indexing.overwrite(indexing.blank(lengths, node.dtype), ..., node)
    )


def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    node = as_node(a)
    lengths = node.shape if shape is None else phantom(shape).shape
    dtype = node.dtype if dtype is None else numeric(dtype)
    if holds_lazy(fill_value) or np.ndim(fill_value):
        return broadcast_to(elementwise.astype(fill_value, dtype), lengths)
    return elementwise.full(lengths, fill_value, dtype)


def roll(a: Any, shift: Any, axis: Any = None) -> Node:
    node = as_node(a)
    if axis is None and node.ndim != 1:
        return reshape(roll(ravel(node), shift), node.shape)
    shifts, axes = integers(shift), axes_of("roll", node, axis, repeats=True)
    elementwise.common_shape("roll's shifts and axes", [(len(shifts),), (len(axes),)])
    arguments = (literal(each[0] if len(each) == 1 else each) for each in (shifts, axes))
    return record(Kind.FRESH, f"np.roll({{0}}, {', '.join(arguments)})", node.shape, node.dtype, node)


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Node:
    node = as_node(array)
    if mode not in _PAD_MODES or (
        constant_values is not None and (mode != "constant" or np.ndim(constant_values))
    ):
        raise ValueError(f"np.pad of a lazy array takes the modes {', '.join(_PAD_MODES)}, and one constant")
    try:
        widths = tuple(map(integers, np.broadcast_to(pad_width, (node.ndim, 2))))
        if min(itertools.chain(*widths), default=0) < 0 or (mode != "constant" and 0 in node.shape):
            raise ValueError
    except ValueError:
        raise ValueError(f"cannot pad the shape {node.shape} by {pad_width!r:.60}") from None
    shape = tuple(length + sum(pair) for length, pair in zip(node.shape, widths, strict=True))
    if shape == node.shape:
        return node
    if mode != "constant":
        return record(
            Kind.FRESH, f"np.pad({{0}}, {literal(widths)}, '{_PAD_MODES[mode]}')", shape, node.dtype, node
        )
    fill = elementwise.astype(
        as_stored(node.dtype, 0 if constant_values is None else constant_values), node.dtype
    )
    result = indexing.blank(shape, node.dtype)
    core = [slice(before, -after or None) for before, after in widths]
    for axis, (before, after) in enumerate(widths):
        for side in [slice(before)] * (before > 0) + [slice(-after, None)] * (after > 0):
            result = indexing.overwrite(result, (*core[:axis], side), fill)
    return indexing.overwrite(result, tuple(core), node)


def _parts(name: str, arrays: Iterable[Any]) -> list[Node]:
    if not (nodes := [as_node(each) for each in arrays]):
        raise ValueError(f"{name} needs at least one array")
    return nodes


def concatenate(arrays: Iterable[Any], /, axis: int | None = 0) -> Node:
    nodes = _parts("concatenate", arrays)
    if axis is None:
        nodes, axis = list(map(ravel, nodes)), 0
    axis, shape = axis_of("concatenate", nodes[0], axis), list(nodes[0].shape)
    fits = len({(node.ndim, node.shape[:axis], node.shape[axis + 1 :]) for node in nodes}) == 1
    shape[axis] = sum(node.shape[axis] for node in nodes) if fits else 0
    return joined("concatenate", nodes, axis, tuple(shape), fits)


def stack(arrays: Iterable[Any], axis: int = 0) -> Node:
    nodes = _parts("stack", arrays)
    first = nodes[0].shape
    _ask(np.expand_dims, nodes[0], operator.index(axis))
    axis = operator.index(axis) % (len(first) + 1)
    return joined(
        "stack", nodes, axis, (*first[:axis], len(nodes), *first[axis:]), all(n.shape == first for n in nodes)
    )


def _at_least(ndim: int, node: Node) -> Node:
    return expand_dims(node, tuple(range(ndim - node.ndim)))


def vstack(tup: Iterable[Any]) -> Node:
    return concatenate([_at_least(2, node) for node in _parts("vstack", tup)])


def hstack(tup: Iterable[Any]) -> Node:
    nodes = [_at_least(1, node) for node in _parts("hstack", tup)]
    return concatenate(nodes, int(nodes[0].ndim > 1))


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Node:
    node = ravel(a) if axis is None else as_node(a)
    axis, shape = axis_of("repeat", node, axis or 0), node.shape
    if holds_lazy(repeats):
        raise TypeError("the counts of repeat cannot be lazy: the shape would depend on the data")
    if np.ndim(repeats):
        return take(node, np.repeat(np.arange(shape[axis]), repeats), axis)
    before, after = shape[:axis], shape[axis + 1 :]
    spread = broadcast_to(expand_dims(node, axis + 1), (*before, shape[axis], repeats, *after))
    return reshape(spread, (*before, shape[axis] * repeats, *after))


def tile(A: Any, reps: Any) -> Node:
    counts = integers(reps)
    node = _at_least(len(counts), as_node(A))
    pairs = list(zip((1,) * (node.ndim - len(counts)) + counts, node.shape, strict=True))
    spread = broadcast_to(
        expand_dims(node, tuple(range(0, 2 * node.ndim, 2))), tuple(itertools.chain(*pairs))
    )
    return reshape(spread, [count * length for count, length in pairs])


def matrix_transpose(x: Any, /) -> Node:
    return swapaxes(x, -1, -2)


def diagonal(a: Any) -> Node:
    node = as_node(a)
    if node.ndim < 2:
        raise ValueError(f"a diagonal needs two axes, and the shape is {node.shape}")
    steps = np.arange(min(node.shape[:2]))
    return moveaxis(subscript(node, (steps, steps)), 0, -1)


def take(a: Any, indices: Any, axis: int | None = None) -> Node:
    node = ravel(a) if axis is None else as_node(a)
    if as_node(indices).dtype == bool:  # They are 0 and 1 here, and no mask.
        indices = elementwise.astype(indices, int) if holds_lazy(indices) else np.asarray(indices, int)
    return along(
        node, axis_of("take", node, axis or 0), list(indices) if isinstance(indices, tuple) else indices
    )


def diff(a: Any, n: int = 1, axis: int = -1) -> Node:
    node = as_node(a)
    axis = axis_of("diff", node, axis)
    if n < 0:
        raise ValueError(f"the order of diff cannot be negative, and is {n}")
    for _ in range(n):
        sides = along(node, axis, slice(1, None)), along(node, axis, slice(-1))
        node = elementwise.ufunc(np.not_equal if node.dtype == bool else np.subtract, *sides)
    return node


def gradient(f: Any, *spacings: Any, axis: Any = None) -> Node | tuple[Node, ...]:
    """For even spacing, with first-order edges."""
    node = as_node(f)
    axes = axes_of("gradient", node, axis)
    steps = [as_operand(step) for step in spacings or (1.0,)]
    steps *= len(axes) if len(steps) == 1 else 1
    if len(steps) != len(axes) or any(step.shape for step in steps):
        raise TypeError("np.gradient of a lazy array takes one number as the spacing, or one for each axis")
    if any(node.shape[k] < 2 for k in axes):
        raise ValueError(f"gradient needs two elements along each axis, and the shape is {node.shape}")
    node = node if node.dtype.kind in "fc" else elementwise.astype(node, float)
    results = tuple(
        record(
            Kind.FRESH,
            f"np.gradient({{0}}, {{1}}{'' if step.type.weak else '[()]'}, axis={k})",
            node.shape,
            node.dtype,
            node,
            step,
        )
        for k, step in zip(axes, steps, strict=True)
    )
    return results[0] if len(results) == 1 else results
