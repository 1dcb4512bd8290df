"""A large sum of products of two arrays, as one call of `np.matmul` into the result.

Each label of the two factors is a row, a column, a term of the sum, or an axis of a stack of matrices. An
array whose memory already lies so, or transposed, is passed as it is. Any other is copied first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from stencil_nb.compile.capture.library.host_calls.emit import emit_call
from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.library.products.factors import Factor
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.routines import Matrices, Product, Routine

_SHORT_SIDE = 8
"""Rather than multiply a stack of such thin matrices, it pays to put the result in order afterwards."""


def product(
    b: Builder,
    factors: Sequence[Factor],
    lengths: Mapping[Label, int],
    output: Labels,
    order: Sequence[int],
    dtype: np.dtype,
) -> Array:
    """`order` is the memory order that is wanted. A label that is not in `output` is in both factors."""

    def count(labels: Sequence[Label]) -> int:
        return math.prod(lengths[label] for label in labels)

    in_memory = [output[axis] for axis in order if lengths[output[axis]] > 1]
    left, right, stack, rows, columns = _roles(factors, in_memory, count)
    terms = [label for label in max(factors, key=lambda factor: factor.size).moving if label not in output]

    def operand(factor: Factor, down: list[Label], across: list[Label]) -> tuple[Array, Matrices]:
        own = [label for label in stack if label in factor.moving]
        is_transposed = factor.moving == own + across + down != own + down + across
        down, across = (across, down) if is_transposed else (down, across)
        array = _in_order(b, factor, own + down + across, lengths, dtype)
        shape = (*(lengths[label] if label in own else 1 for label in stack), count(down), count(across))
        return array, Matrices(tuple(ir.memory_order(array.buffer)), shape, is_transposed)

    (first, as_first), (second, as_second) = operand(left, rows, terms), operand(right, terms, columns)
    moving = iter([output.index(label) for label in (*stack, *rows, *columns)])
    axes = tuple(next(moving) if lengths[output[axis]] > 1 else axis for axis in order)
    as_result = Matrices(axes, (*map(lengths.__getitem__, stack), count(rows), count(columns)), False)
    meaning, shape = Product(as_first, as_second, as_result), tuple(lengths[label] for label in output)
    work = count(output) * count(terms) * (4 if dtype.kind == "c" else 1)
    routine = Routine("np.matmul", np.matmul, work, meaning=meaning)
    sample = np.empty((2,) * len(axes), dtype).transpose(np.argsort(axes)).copy("K")
    return emit_call(b, routine, [first, second], shape, sample, may_fail=False)


def _roles(
    factors: Sequence[Factor], in_memory: list[Label], count: Callable[[Sequence[Label]], int]
) -> tuple[Factor, Factor, list[Label], list[Label], list[Label]]:
    """The left and right factors, and the labels of the result's stack, rows and columns."""
    free = [label for label in in_memory if not all(label in factor.moving for factor in factors)]
    left, right = factors[::-1] if free and free[-1] in factors[0].moving else factors
    rows, columns = ([label for label in free if label in factor.moving] for factor in (left, right))
    last_columns = list(takewhile(columns.__contains__, in_memory[::-1]))[::-1]
    before = in_memory[: len(in_memory) - len(last_columns)]
    last_rows = list(takewhile(rows.__contains__, before[::-1]))[::-1]
    pairs = (last_rows, rows), (last_columns, columns)
    if all(count(last) >= min(count(every), _SHORT_SIDE) for last, every in pairs):
        return left, right, before[: len(before) - len(last_rows)], last_rows, last_columns
    return left, right, [label for label in in_memory if label not in free], rows, columns


def _in_order(
    b: Builder, factor: Factor, labels: list[Label], lengths: Mapping[Label, int], dtype: np.dtype
) -> Array:
    """A whole array with the factor's elements, whose labels lie in memory in this order."""
    shape = tuple(lengths[label] for label in labels)
    element = factor.element(b.access(factor.array), labels)
    buffer, strides = element.buffer, ir.dense_strides(shape, range(len(shape)))
    is_all = buffer.size == math.prod(shape) and buffer.is_packed and buffer not in b.env.shared
    is_plain = not any(
        index.offset or not isinstance(atom, ir.Axis) for index in element.indices for atom, _ in index.terms
    )
    if (
        is_all
        and is_plain
        and buffer.dtype == dtype
        and tuple(map(element.stride, range(len(shape)))) == strides
    ):
        return whole(buffer)
    copy = b.allocate(shape, dtype)
    b.assign(copy, ufuncs.convert(element, dtype))
    return copy
