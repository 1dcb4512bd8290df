"""Draw random numbers ahead of a compiled loop, and in the end take back those that it has not used.

A generator cannot go backwards. So its state is noted before each refill, and to take draws back is to
return to such a state and to repeat the draws that were used.
"""

import pickle
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from stencil_nb.compile.capture.effects.draws import Filler
from stencil_nb.compile.capture.state.channels import Channel, Known
from stencil_nb.compile.ir.nodes import Buffer


class Draws:
    def __init__(self, channel: Channel, tapes: Mapping[Buffer, np.ndarray], values: list[Any]) -> None:
        """`values` are those of the guards."""
        self._generator = values[channel.owner]
        self._turns: list[tuple[Filler, np.ndarray]] = []
        for effect in channel.effects.values():
            args = [values[cast(Known, known).entry] for known in effect.action.args]
            self._turns.append((effect.action.function(*args), tapes[effect.tapes[0]]))
        self.drawn = 0
        self._states: dict[int, Any] = {}
        """By the number of draws before them."""
        self._left_as = b""

    def _state(self) -> Any:
        generator = self._generator
        return generator.bit_generator.state if self._is_modern else generator.get_state(legacy=False)

    @property
    def _is_modern(self) -> bool:
        return type(self._generator) is np.random.Generator

    def draw_until(self, count: int, used: int) -> None:
        if count > self.drawn:
            first = max((start for start in self._states if start <= used), default=0)
            self._states = {start: state for start, state in self._states.items() if start >= first}
            self._states[self.drawn] = self._state()
            self._draw(count)
            self._left_as = pickle.dumps(self._state())

    def _draw(self, count: int) -> None:
        turns, start = self._turns, self.drawn
        while start < count:
            fill, tape = turns[start % len(turns)]
            row = start % len(tape)
            rows = tape[row : row + (1 if turns[1:] else count - start)]
            fill(rows)
            start += len(rows)
        self.drawn = count

    def take_back(self, used: int) -> None:
        """Unless another thread has drawn since, whose numbers would then come a second time."""
        if used < self.drawn and pickle.dumps(self._state()) == self._left_as:
            self.drawn = max(start for start in self._states if start <= used)
            if self._is_modern:
                self._generator.bit_generator.state = self._states[self.drawn]
            else:
                self._generator.set_state(self._states[self.drawn])
            self._draw(used)
