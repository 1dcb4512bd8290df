"""The operands of a product, each with a label for every axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.errors import WouldRaise
from stencil_nb.compile.ir import nodes as ir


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
