"""Sums of products over labelled axes, which is what every kind of matrix product comes down to.

A short sum is written out, so that it is an elementwise expression and fuses with its neighbours. A long one
is a reduction. Neither keeps blocks of the operands in registers as BLAS does, so a product that uses each
element many times is a call to BLAS. On ranks, so is any long sum that may need other ranks' blocks.

With einsum's `optimize`, that rule applies to each pair on NumPy's path. A complex multiply-add counts twice.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from stencil_nb.compile.capture.library import reductions
from stencil_nb.compile.capture.library.products import in_blas, on_ranks
from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.library.products.factors import Factor, label_lengths, memory_order
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.capture.state.builder import Builder, Products, whole
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.errors import LeftToBlas
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.walk import reindex

_MOST_TERMS = 32
"""In a sum that is written out. A longer one would be too large an expression to fuse."""
_REUSE_WRITTEN_OUT, _REUSE_REDUCED = 16, 2
"""The multiply-adds for each element of the operands and the result, up to which memory limits speed."""
_SMALL = 100_000
"""This many multiply-adds take about as long as leaving compiled code does."""
_LONG_ROW = 64
_HELD_BY_ALL_RANKS = 4096
_REDUCED_ON_RANKS = 2**19
"""A smaller matrix times a vector is done before a call that the ranks make together would be."""
_BANDS, _ROWS_AT_ONCE = 8, 4


def contract(
    b: Builder,
    factors: Sequence[Factor],
    output: Labels,
    dtype: np.dtype,
    wanted_order: Sequence[int] | None = None,
    on_a_path: bool = False,
    numpy_has_blas: bool = True,
) -> ir.Expr:
    """The product of the factors, summed over the labels that `output` lacks. Its axes are `output`'s.

    A call to BLAS fills an array, in `wanted_order` if it can. The expression is then an element of that.
    `on_a_path` of `np.einsum`, NumPy only multiplies two factors that have nothing to sum.
    """
    lengths, order = label_lengths(factors), memory_order(factors)
    summed = [label for label in order if label not in output and lengths[label] != 1]
    box = [*output, *summed]
    shape = tuple(lengths[label] for label in box)
    size, terms = math.prod(shape[: len(output)]), math.prod(shape[len(output) :])
    add, multiply = ("bitwise_or", "bitwise_and") if dtype == ir.BOOL else ("add", "multiply")
    zero = b.scalar(b.guards.constant(0), dtype)
    if 0 in shape:
        return zero
    has_rows = bool(order) and order[-1] in output and lengths[order[-1]] >= _LONG_ROW
    is_large = _is_large(factors, size, terms, dtype, has_rows and len(summed) > 1)
    is_called = is_large and b.products() is not Products.COMPILED
    may_cross_blocks = is_large or (
        terms > _MOST_TERMS and _is_of_matrices(b, factors, output, size, has_rows)
    )
    is_on_ranks = may_cross_blocks and b.products() is Products.ON_RANKS
    # Outside a loop, a call from compiled code would gain nothing on NumPy's own.
    if is_called and (b.env.on_device or (numpy_has_blas and not b.loops and not is_on_ranks)):
        raise LeftToBlas
    if is_called or (is_on_ranks and not b.env.on_device):
        sides = [
            summed_alone(b, one, {*output, *other.moving}, dtype) for one, other in (factors, factors[::-1])
        ]
        if is_on_ranks and (size == 1 or set(output).issuperset(sides[0].moving)):
            return contract(b, sides, output, dtype)
        product = on_ranks.product if is_on_ranks else in_blas.product
        return product(b, sides, lengths, output, wanted_order or range(len(output)), dtype).access
    elements = (ufuncs.convert(f.element(b.access(f.array), box), dtype) for f in factors)
    term = reduce(lambda left, right: ir.Op(multiply, (left, right), dtype), elements)
    if on_a_path and len(factors) == 2 and not summed:
        return term
    if dtype.kind in "fc" and (summed or len(factors) > 2):
        b.sums.add(dtype)
    if not summed or (output and terms <= _MOST_TERMS and not is_large):
        kept = ir.identity(len(output))
        points = np.ndindex(shape[len(output) :])
        total = _pairwise(add, [reindex(term, (*kept, *map(ir.Index, point))) for point in points])
        # NumPy's sums start from zero, and so are never -0.0.
        return ir.Op(add, (total, zero), dtype) if dtype.kind in "fc" else total
    rows = [box.index(label) for label in order if label in output] if has_rows and not is_large else None
    if rows and len(summed) == 1 and size * terms > _SMALL and terms >= _BANDS * _ROWS_AT_ONCE:
        return _in_bands(b, add, term, shape, rows)
    return reductions.over_last_axes(b, add, term, shape, len(output), rows)


def summed_alone(b: Builder, factor: Factor, needed: set[Label], dtype: np.dtype) -> Factor:
    return factor if needed.issuperset(factor.moving) else intermediate(b, [factor], needed, dtype)


def intermediate(
    b: Builder, factors: list[Factor], needed: set[Label], dtype: np.dtype, on_a_path: bool = False
) -> Factor:
    """The product, summed over the labels that are not needed."""
    labels, lengths = (
        tuple(label for label in memory_order(factors) if label in needed),
        label_lengths(factors),
    )
    total = contract(b, factors, labels, dtype, on_a_path=on_a_path)
    return Factor(stored(b, total, tuple(lengths[label] for label in labels), range(len(labels))), labels)


def stored(b: Builder, total: ir.Expr, shape: ir.Shape, order: Sequence[int]) -> Array:
    """A new array of what `contract` has just given."""
    match b.path.block[-1:]:
        case [ir.Call(filled)] if total == whole(filled).access and filled.strides == ir.dense_strides(
            shape, order
        ):
            return whole(filled)
    result = b.allocate(shape, total.dtype, order)
    b.assign(result, total)
    return result


def _in_bands(b: Builder, add: str, term: ir.Expr, shape: ir.Shape, order: list[int]) -> ir.Expr:
    """A long sum of whole rows, as in `x @ A`. Each band has its own total, so threads can share them.

    The sum is along the last axis, and `order` is that of the others in memory.
    """
    *lengths, terms = shape
    depth, left_over = divmod(terms, _BANDS * _ROWS_AT_ONCE)
    totals = b.allocate((_BANDS, *lengths), term.dtype, [0, *(axis + 1 for axis in order)])
    (band, *within), kept = ir.identity(len(shape)), ir.identity(len(lengths))
    bands = [totals.access.substitute((ir.Index(k), *kept)) for k in range(_BANDS)]
    b.assign(totals, b.neutral(add, term.dtype))
    with b.nest([depth]) as (step,):
        first = (band * depth + step) * _ROWS_AT_ONCE
        rows = [reindex(term, (*within, first + k)) for k in range(_ROWS_AT_ONCE)]
        b.assign(totals, ir.Op(add, (totals.access, _pairwise(add, rows)), term.dtype))
    if left_over:
        with b.nest([left_over]) as (row,):
            last = reindex(term, (*kept, row + (terms - left_over)))
            b.assign(Array(bands[-1], tuple(lengths)), ir.Op(add, (bands[-1], last), term.dtype))
    return _pairwise(add, [*bands])


def _is_large(factors: Sequence[Factor], size: int, terms: int, dtype: np.dtype, adds_rows: bool) -> bool:
    if len(factors) != 2 or dtype.kind not in "fc":
        return False
    # Complex numbers take four times the arithmetic, for twice the bytes.
    work = size * terms * (2 if dtype.kind == "c" else 1)
    # A sum of whole rows along several axes would run on one thread.
    reuse = _REUSE_WRITTEN_OUT if terms <= _MOST_TERMS else 0 if adds_rows else _REUSE_REDUCED
    return work > max(_SMALL, reuse * (size + sum(factor.size for factor in factors)))


def _is_of_matrices(b: Builder, factors: Sequence[Factor], output: Labels, size: int, has_rows: bool) -> bool:
    """Not dots along rows, which ranks reduce where they lie, nor what every rank can hold whole."""
    if len(factors) != 2:
        return False
    smaller, larger = sorted(factor.size for factor in factors)
    matrix = max(factors, key=lambda factor: factor.size).array.buffer
    is_held_whole = Sharded.is_in_use and matrix in b.env.inputs and matrix not in b.env.sharded
    is_a_reduction = (is_held_whole or not has_rows) and max(smaller, size) <= _HELD_BY_ALL_RANKS
    if larger <= (_REDUCED_ON_RANKS if is_a_reduction else _HELD_BY_ALL_RANKS):
        return False
    one, other = (set(factor.moving) for factor in factors)
    return bool((one & other) - set(output)) and (has_rows or bool((one ^ other) & set(output)))


def _pairwise(add: str, terms: list[ir.Expr]) -> ir.Expr:
    """A balanced tree rounds less than a chain, and its additions do not wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return ir.Op(add, (_pairwise(add, terms[:half]), _pairwise(add, terms[half:])), terms[0].dtype)
