"""Find the stretches of a straight program that a loop could have made.

Each step becomes one character, which stands for its operation and types, so that a string search finds
the periods. That is only a guess at the loops. A stretch counts once each operand has been seen to come
from the same place on every iteration, and nothing outside needs a value that the loop would not keep.

A loop has to save 24 operations, or 96 if all are elementwise, since a shorter chain fuses into one pass.
"""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stencil_nb.lazy.graph import Kind, Node, Operation

LEAST_SAVING = 24
"""The steps that a loop has to save."""
LEAST_POINTWISE_SAVING = 96
"""Written out, pointwise steps fuse into one pass over memory."""
_OLDEST = 8
"""How many iterations back an operand may have been made."""
_MULTIPLES = (1, 2, 3, 4, 5, 6, 7, 8)
"""Iterations that look alike may take turns with their operands, as red and black sweeps do with their
masks.
"""
_MOST_COLLECTED = 8


class Source(enum.Enum):
    FIXED = enum.auto()
    """The same node from outside on every iteration."""
    TABLE = enum.auto()
    """Another given number or array on each iteration."""
    ROWS = enum.auto()
    """Values that an earlier loop has collected in one array."""
    STEP = enum.auto()
    """A step of this iteration or of an earlier one."""


class Wire(NamedTuple):
    source: Source
    step: int = 0
    age: int = 0


@dataclass(frozen=True)
class Repeat:
    start: int
    period: int
    iterations: int
    wires: list[Wire]
    """For each operand of each step of an iteration."""
    collected: list[int]
    """The steps whose values are needed afterwards from most iterations."""

    @property
    def stop(self) -> int:
        return self.start + self.period * self.iterations

    @property
    def saving(self) -> int:
        return self.period * (self.iterations - 1)


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first that is not."""
    first = int(flags.argmin()) if len(flags) else 0
    return len(flags) if not len(flags) or flags[first] else first


def find_repeats(steps: Sequence[Node], results: Sequence[Node]) -> Iterator[Repeat]:
    """In order, and outermost only."""
    if len(steps) <= LEAST_SAVING:
        return
    search = _Search(steps, results)
    floor = position = 0
    while len(steps) - position > LEAST_SAVING:
        if repeat := search.best_from(position):
            yield repeat
            search.accept(repeat)
            floor = position = repeat.stop
        else:
            position += 1 + (position - floor) // 64  # So that a long program without loops is soon crossed.


class _Search:
    def __init__(self, steps: Sequence[Node], results: Sequence[Node]) -> None:
        self._steps = steps
        kinds: dict[Operation, int] = {}
        tokens = [kinds.setdefault(step.operation, len(kinds)) % 0x110000 for step in steps]
        self._text, self._tokens = "".join(map(chr, tokens)), np.array(tokens)
        # Steps are numbered by position, and nodes from outside from -1 down.
        numbers = {step: position for position, step in enumerate(steps)}
        operands = [operand for step in steps for operand in step.operands]
        outside = [node for node in dict.fromkeys(operands) if node not in numbers]
        numbers.update(zip(outside, itertools.count(-1, -1)))
        self._operands = np.array([numbers[operand] for operand in operands], int)
        counts = [len(step.operands) for step in steps]
        self._first_operand = np.cumsum([0, *counts])
        self._is_given = np.array(
            [False] * len(steps) + [n.operation.kind is Kind.GIVEN for n in outside[::-1]]
        )
        self._last_use = np.zeros(len(numbers), int)
        np.maximum.at(self._last_use, self._operands, np.repeat(np.arange(len(steps)), counts))
        self._last_use[[numbers[result] for result in results if result in numbers]] = len(steps)
        self._collected_in = np.full(len(numbers), -1)

    def accept(self, repeat: Repeat) -> None:
        for first in (repeat.start + step for step in repeat.collected):
            self._collected_in[first : repeat.stop : repeat.period] = first

    def best_from(self, position: int) -> Repeat | None:
        best = None
        for period, stop in self._periods(position):
            if best and stop - position - period <= best.saving:
                continue
            start = self._narrowest(position, period, stop)
            candidates = [period * multiple for multiple in _MULTIPLES]
            for length in candidates:
                if stop - start - length < max(length, LEAST_SAVING, best.saving + 1 if best else 0):
                    continue
                found = self._wired(start, length, (stop - start) // length)
                if length == period and found.iterations:
                    # What cut it short may come round again, as the end of an outer loop's iteration does.
                    candidates += [
                        period * n for n in (found.iterations, found.iterations + 1) if n > _MULTIPLES[-1]
                    ]
                if self._pays(found) and not (best and found.saving <= best.saving + length):
                    best = found
        return best

    def _periods(self, position: int) -> Iterator[tuple[int, int]]:
        """Periods of the text from here, each with its end, and each lasting longer than the one before."""
        text, matched, found = self._text, 0, position
        limit = position + (len(text) - position) // 2
        while 0 < (found := text.find(text[position : position + matched + 1], found + 1)) <= limit:
            matched = _leading(self._tokens[found:] == self._tokens[position : position + len(text) - found])
            if matched >= max(found - position, LEAST_SAVING):
                yield found - position, found + matched
            if found + matched == len(text):
                return

    def _narrowest(self, position: int, period: int, stop: int) -> int:
        """Where to start, so that an iteration hands the fewest arrays to the next, and no view if
        possible.
        """
        cuts = range(position + period, min(position + 2 * period, stop - period + 1))
        live = np.zeros(2 * period + 2, int)
        for made in range(position, cuts.stop):
            if (last := self._last_use[made]) < stop:
                step = self._steps[made]
                weight = 8 if step.operation.kind is Kind.VIEW else 3 if step.shape else 2
                live[made + 1 - position] += weight
                live[min(last + 1 - position, len(live) - 1)] -= weight
        return position + int(live.cumsum()[period : period + len(cuts)].argmin()) if cuts else position

    def _pays(self, repeat: Repeat) -> bool:
        body = self._steps[repeat.start : repeat.start + repeat.period]
        is_pointwise = all(step.operation.kind is Kind.POINTWISE for step in body)
        return repeat.saving >= (LEAST_POINTWISE_SAVING if is_pointwise else LEAST_SAVING)

    def _wired(self, start: int, period: int, iterations: int) -> Repeat:
        """With as many of the iterations as are wired alike."""
        first = self._first_operand[start]
        width = self._first_operand[start + period] - first
        table = self._operands[first : first + iterations * width].reshape(iterations, width)
        operands = (operand for step in self._steps[start : start + period] for operand in step.operands)
        wires = []
        for column, operand in zip(table.T, operands, strict=True):
            wire, iterations = self._wire(column[:iterations], start, period, bool(operand.shape))
            if iterations < 2:
                return Repeat(start, period, iterations, [], [])
            wires.append(wire)
        iterations, collected = self._kept(start, period, iterations, wires)
        return Repeat(start, period, iterations, wires, collected)

    def _wire(self, column: np.ndarray, start: int, period: int, is_array: bool) -> tuple[Wire, int]:
        """Where one operand comes from, and for how many iterations that holds."""
        age = _leading(column[: _OLDEST + 1] < start)
        options = [(Wire(Source.FIXED), _leading(column == column[0]))] if age else []
        if age <= _OLDEST and age < len(column) and column[age] < start + period:
            regular = _leading(column[age:] == column[age] + period * np.arange(len(column) - age))
            options.append((Wire(Source.STEP, int(column[age]) - start, age), age + regular))
        if age and options[0][1] < len(column) and (given := _leading(self._is_given[column])):
            if is_array:  # A table of arrays that come again would take more memory than they do.
                is_new = np.zeros(given, bool)
                is_new[np.unique(column[:given], return_index=True)[1]] = True
                given = _leading(is_new)
            options.append((Wire(Source.TABLE), given))
        if (array := self._collected_in[column[0]]) >= 0:
            options.append((Wire(Source.ROWS), _leading(self._collected_in[column] == array)))
        return max(options, key=lambda option: option[1])

    def _kept(self, start: int, period: int, iterations: int, wires: list[Wire]) -> tuple[int, list[int]]:
        """The iterations before one that would lose a value which is needed later, and the steps to
        collect.
        """
        ages = np.zeros(period, int)
        for wire in wires:
            ages[wire.step] = max(ages[wire.step], wire.age)
        while iterations > 1:
            stop = start + period * iterations
            needed = self._last_use[start:stop].reshape(iterations, period) >= stop
            lost = needed & (np.arange(iterations)[:, None] < iterations - ages)
            collected = np.flatnonzero(lost.sum(axis=0) > max(iterations // 2, 1))
            if len(collected) <= _MOST_COLLECTED:
                lost[:, collected] = False
            if not lost.any():
                return iterations, collected.tolist()
            made, step = np.nonzero(lost)
            iterations = int((made + ages[step]).min())
        return iterations, []
