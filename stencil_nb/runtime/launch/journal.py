"""Carry out the appends, stores and prints that a compiled loop has left on a channel's tapes."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, assert_never

import numpy as np

from stencil_nb.compile.capture.state.channels import Applied, Channel, Known, Recipe, Taped
from stencil_nb.compile.capture.state.values import PYTHON_SCALARS
from stencil_nb.compile.ir.nodes import Buffer


class Journal:
    def __init__(self, channel: Channel, tapes: Mapping[Buffer, np.ndarray], values: list[Any]) -> None:
        """`values` are those of the guards."""
        self._channel, self._tapes, self._values = channel, tapes, values
        self.done = 0
        """How many of the channel's effects have been carried out."""

    def carry_out(self, count: int) -> None:
        channel, counts, self.done = self._channel, np.arange(self.done, count), count
        if channel.order is None:
            (effect,) = channel.effects.values()
            deque(self._made(effect.action, counts), maxlen=0)
            return
        numbers = self._rows(channel.order, counts)
        actions = {
            k: self._made(effect.action, counts[numbers == k]) for k, effect in channel.effects.items()
        }
        for number in numbers.tolist():
            next(actions[number])

    def _rows(self, tape: Buffer, counts: np.ndarray) -> np.ndarray:
        return self._tapes[tape][counts % tape.shape[0]]

    def _made(self, recipe: Recipe, counts: np.ndarray) -> Iterator[Any]:
        """The value for each of these counts. A function is called only when its value is taken."""
        match recipe:
            case Known(entry):
                return itertools.repeat(self._values[entry], len(counts))
            case Taped(tape, np.ndarray):
                return (self._tapes[tape][row, ...].copy("K") for row in counts % tape.shape[0])
            case Taped(tape, kind):
                numbers = self._rows(tape, counts)
                return iter(numbers.tolist() if kind in PYTHON_SCALARS else numbers.view(kind))
            case Applied(function, args):
                columns = [self._made(argument, counts) for argument in args]
                return map(function, *columns) if columns else (function() for _ in counts)
            case _:
                assert_never(recipe)
