"""What a `for` loop goes through, if that is the rows of arrays: `u`, `enumerate(u)` or `zip(u, v)`.

The region counts the rows, so it can start and stop at any of them, as it does in a range.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import subscripts
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import CompiledScalar, Items, Value
from stencil_nb.compile.errors import Decline
from stencil_nb.system.progress_bars import unwrapped


class Rows:
    def __init__(self, kind: type | None, *parts: Any) -> None:
        """One array with no `kind`, or else the `Rows` that `enumerate` or `zip` is given."""
        self.kind, self.parts = kind, parts
        self.bars: list[Any] = [bar for part in parts for bar in part.bars] if kind else []
        """The progress bars that the user has put around the arrays."""
        self.numbers: range = min((part.numbers for part in parts), key=len) if kind else range(len(parts[0]))

    @staticmethod
    def of(iterable: object) -> Rows | None:
        if type(array := unwrapped(iterable)) is np.ndarray and array.ndim:
            rows = Rows(None, array)
            rows.bars += [iterable] * (array is not iterable)
            return rows
        return iterable if isinstance(iterable, Rows) else None

    @staticmethod
    def called(function: Any, *arguments: Any) -> Any:
        """`function(*arguments)`, in a loop's header. No other code can get at the iterator there."""
        parts = [part for part in map(Rows.of, arguments) if part]
        if 0 < len(parts) == len(arguments) and (
            function is zip or (function is enumerate and not parts[1:])
        ):
            return Rows(function, *parts)
        return function(*(iter(each) if isinstance(each, Rows) else each for each in arguments))

    def since(self, start: int) -> Iterator[Any]:
        if self.kind is None:
            return iter(self.parts[0][start:])
        inner = [part.since(start) for part in self.parts]
        return zip(*inner, strict=False) if self.kind is zip else enumerate(inner[0], start)

    def __iter__(self) -> Iterator[Any]:
        return self.kind(*self.parts) if self.kind else iter([*self.bars, *self.parts][0])


def numbers_of(sequence: range | Rows) -> range:
    return sequence.numbers if isinstance(sequence, Rows) else sequence


def item_of(sequence: object, number: int) -> Any:
    if not isinstance(sequence, Rows):
        return number
    items = [item_of(part, number) if sequence.kind else part[number] for part in sequence.parts]
    return (*[number] * (sequence.kind is enumerate), *items) if sequence.kind else items[0]


def _form(sequence: range | Rows) -> tuple[type | None, int] | None:
    return (sequence.kind, len(sequence.parts)) if isinstance(sequence, Rows) else None


def _part(rows: Rows, position: int) -> Any:
    return rows.parts[position]


def _is_intact(rows: Rows) -> bool:
    return bool(rows.parts[0].shape[:1] == (len(rows.numbers),))


def captured_item(b: Builder, sequence: HostValue, counter: CompiledScalar) -> Value:
    """What `item_of` gives for the counter."""
    if (form := b.guards.assume(_form, sequence)) is None:
        return counter
    kind, count = form
    parts = [b.guards.apply(_part, sequence, b.guards.constant(k)) for k in range(count)]
    if kind:
        items = [captured_item(b, part, counter) for part in parts]
        return Items(tuple, (*[counter] * (kind is enumerate), *items))
    array = b.env.admit(parts[0], "items")
    if not b.guards.assume(_is_intact, sequence):
        raise Decline("an array changes its shape while a loop goes through it")
    return subscripts.load(b, array, replace(counter, bounds=(0, len(parts[0].value) - 1)))
