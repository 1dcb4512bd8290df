"""A filter's kernel. What the host knows of it shapes the code, and the rest is decided as the code runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state import contents
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, is_a
from stencil_nb.compile.errors import UnsupportedArgument
from stencil_nb.compile.ir.nodes import Const, Expr, Index, Op, Shape

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Weights:
    """They are numbered in C order."""

    shape: Shape
    dtype: np.dtype
    source: HostValue | Array
    """The host has a tuple of Python's numbers."""
    is_flipped: bool = False

    @staticmethod
    def of(b: Builder, value: Value) -> "Weights":
        array = shapes.array_from(b, value) if is_a(value, list, tuple) else value
        if not isinstance(array, Array) or not array.shape or 0 in array.shape:
            raise UnsupportedArgument("weights that are not an array with elements")
        known = contents.of(b, array)
        return Weights(array.shape, array.dtype, b.guards.apply(_numbers_in, known) if known else array)

    @staticmethod
    def listed(numbers: HostValue) -> "Weights":
        """From a tuple of floats, whose length the guards already imply."""
        return Weights((len(numbers.value),), np.dtype(float), numbers)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flipped(self) -> "Weights":
        return replace(self, is_flipped=not self.is_flipped)

    def assumed(self, b: Builder, fact: Callable[[tuple[Any, ...]], Fact]) -> Fact | None:
        """A function of the numbers, or None if the host does not know them."""
        if isinstance(self.source, Array):
            return None
        numbers = b.guards.apply(_backwards, self.source) if self.is_flipped else self.source
        found: Fact = b.guards.assume(fact, numbers)
        return found

    def at(self, b: Builder, number: int, dtype: np.dtype) -> Expr:
        number = self.size - 1 - number if self.is_flipped else number
        if isinstance(self.source, Array):
            place = tuple(Index(int(index)) for index in np.unravel_index(number, self.shape))
            return ufuncs.convert(b.access(self.source).substitute(place), dtype)
        if b.guards.assume(_ones, self.source)[number]:
            return b.scalar(b.guards.constant(1), dtype)
        weight = b.guards.apply(tuple.__getitem__, self.source, b.guards.constant(number))
        b.env.labels.setdefault(weight.entry, "weight")
        return b.scalar(weight, dtype)


def _numbers_in(array: np.ndarray) -> tuple[Any, ...]:
    return tuple(array.ravel().tolist())


def _backwards(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    return numbers[::-1]


def _ones(numbers: tuple[Any, ...]) -> list[bool]:
    return [number == 1 for number in numbers]


def weighted(value: Expr, weight: Expr) -> Expr:
    is_one = isinstance(weight, Const) and weight.value == 1
    return value if is_one else Op("multiply", (value, weight), value.dtype)
