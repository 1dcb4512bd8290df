"""A two-operand `np.einsum` as one `np.matmul`, for the host to call in its place.

NumPy's `optimize=True` does the like, but lays the result out in another order than the plain call does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.ir.nodes import dense_strides


def einsum_in_blas(
    terms: Sequence[Labels],
    output: Labels,
    in_memory: Labels,
    dtype: np.dtype,
    /,
    *arguments: Any,
    **options: Any,
) -> Any:
    """`arguments` and `options` are those of the user's call, which capture has found valid."""
    operands = arguments[1:] if isinstance(arguments[0], str) else arguments[:4:2]
    if not all(isinstance(operand, np.ndarray | list | tuple) for operand in operands):
        return np.einsum(*arguments, **options)  # CuPy has its own.
    sides = [_squeezed(np.asarray(a, dtype), term) for a, term in zip(operands, terms, strict=True)]
    lengths = {label: n for array, labels in sides for label, n in zip(labels, array.shape, strict=True)}
    shared = set(sides[0][1]) & set(sides[1][1])
    batch = [label for label in in_memory if label in shared]
    summed = [label for label in lengths if label in shared and label not in output]
    free = [label for label in in_memory if label in lengths and label not in shared]
    left, right = sides[::-1] if free and free[0] in sides[1][1] else sides
    rows, columns = ([label for label in free if label in labels] for _, labels in (left, right))

    def stacked(*groups: list[Label]) -> list[int]:
        return [*map(lengths.__getitem__, batch), *(math.prod(map(lengths.__getitem__, g)) for g in groups)]

    if (out := options.get("out")) is None:
        shape = tuple(lengths.get(label, 1) for label in output)
        strides = dense_strides(shape, list(map(output.index, in_memory)))
        out = np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])
    first, second = [
        _arranged(*side, batch + down + across).reshape(stacked(down, across))
        for side, down, across in ((left, rows, summed), (right, summed, columns))
    ]
    target = _arranged(*_squeezed(out, output), batch + rows + columns) if out.size > 1 else out
    try:
        into = target.reshape(stacked(rows, columns), copy=False)
    except ValueError:  # The result's rows and columns are interleaved.
        target[...] = np.matmul(first, second).reshape(target.shape)
    else:
        np.matmul(first, second, out=into)
    return out if output else out[()]


def _squeezed(array: np.ndarray, labels: Labels) -> tuple[np.ndarray, list[Label]]:
    return array.squeeze(), [label for label, n in zip(labels, array.shape, strict=True) if n != 1]


def _arranged(array: np.ndarray, labels: list[Label], wanted: list[Label]) -> np.ndarray:
    """A view, unless there are labels to sum over."""
    return np.asarray(np.einsum(array, list(map(labels.index, labels)), list(map(labels.index, wanted))))
