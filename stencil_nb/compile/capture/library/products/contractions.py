"""Sums of products over labelled axes, which is what every kind of matrix product comes down to.

A short sum is written out, so that it is an elementwise expression and fuses with its neighbours. A long one
is a reduction. Neither keeps blocks of the operands in registers as BLAS does, so a product that uses each
element many times is left to BLAS.

With einsum's `optimize`, that rule applies to each pair on NumPy's path, and one large pair sends the whole
call to NumPy. A complex multiply-add counts twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from stencil_nb.compile.capture.library import reductions
from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.errors import LeftToBlas, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.walk import reindex

_MOST_TERMS = 32
"""In a sum that is written out. A longer one would be too large an expression to fuse."""
_REUSE_WRITTEN_OUT, _REUSE_REDUCED = 16, 2
"""The multiply-adds for each element of the operands and the result, up to which memory limits speed."""
_SMALL = 100_000
"""This many multiply-adds take about as long as leaving compiled code does."""
_LONG_ROW = 64
_BANDS, _ROWS_AT_ONCE = 8, 4


@dataclass(frozen=True)
class Factor:
    array: Array
    labels: Labels

    @property
    def size(self) -> int:
        return math.prod(self.array.shape)

    @property
    def moving(self) -> list[Label]:
        """The labels of the axes that are not broadcast, the outermost in memory first."""
        order = aliasing.like_order(self.array.access, self.array.shape)
        return list(dict.fromkeys(self.labels[axis] for axis in order if self.array.shape[axis] != 1))

    def element(self, access: ir.Access, box: Sequence[Label]) -> ir.Access:
        axes = zip(self.labels, self.array.shape, strict=True)
        return access.substitute(
            tuple(ir.Index() if n == 1 else ir.Index.of(ir.Axis(box.index(label))) for label, n in axes)
        )


def label_lengths(factors: Sequence[Factor]) -> dict[Label, int]:
    """An axis of length one is broadcast against other factors, but not along a diagonal."""
    lengths: dict[Label, int] = {}
    for factor in factors:
        own: dict[Label, int] = {}
        for label, length in zip(factor.labels, factor.array.shape, strict=True):
            if own.setdefault(label, length) != length:
                raise WouldRaise("ValueError")
            (lengths[label],) = ufuncs.broadcast((lengths.get(label, 1),), (length,))
    return lengths


def memory_order(factors: Sequence[Factor]) -> list[Label]:
    """Every label, so that going through them in this order walks along the largest factor."""
    inwards = [label for factor in sorted(factors, key=lambda f: f.size) for label in factor.moving]
    everything = [label for factor in factors for label in factor.labels] + inwards
    return list(dict.fromkeys(reversed(everything)))[::-1]


def contract(
    b: Builder, factors: Sequence[Factor], output: Labels, dtype: np.dtype, on_a_path: bool = False
) -> ir.Expr:
    """The product of the factors, summed over the labels that `output` lacks. Its axes are `output`'s.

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
    has_rows = order[-1:] and order[-1] in output and lengths[order[-1]] >= _LONG_ROW
    is_large = _is_large(factors, size, terms, dtype, bool(has_rows and summed[1:]))
    b.env.facts.has_large_product |= is_large
    if is_large and not b.mode.keeps_products:
        raise LeftToBlas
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


def _pairwise(add: str, terms: list[ir.Expr]) -> ir.Expr:
    """A balanced tree rounds less than a chain, and its additions do not wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return ir.Op(add, (_pairwise(add, terms[:half]), _pairwise(add, terms[half:])), terms[0].dtype)
