"""Guess how long a loop that tests for its end will go on, from how the tested variables move.

    while t < t_end: ...                         t rises evenly, so the rest is (t_end - t) over its slope
    for k in range(10**6):
        if change < 1e-8: break                  change falls by a factor, so the same holds of its logarithm

Only `auto` asks, so a wrong guess costs only time.
"""

import ast
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stencil_nb.runtime.dispatch.syntax import jumps

_Test = tuple[ast.expr, ast.expr]
"""The loop goes on while the first is less than the second."""
_LEAST_FALL, _TRUST_IN_A_FALL = 0.7, 0.7
"""A residual that has not fallen by this factor tells nothing. One that has may fall faster from now on."""
_MOST_GROWTH = 100
"""No guess is more than so many times the iterations that it is made from."""
_NUMBERS = int, float, np.float32, np.float64, np.int32, np.int64


class Forecast:
    def __init__(self, loop: ast.For | ast.While, lookup: Callable[[str], Any]) -> None:
        self._tests, self._lookup = _tests_of(loop), lookup
        self._samples: list[tuple[int, list[tuple[float, float]]]] = []

    def ends(self, done: int) -> list[int | None]:
        """The iteration at which each test will end the loop. None where there is no telling."""
        now = [
            (self._value(test[0]), self._value(test[1])) if test else (math.nan,) * 2 for test in self._tests
        ]
        while self._samples[1:] and 2 * self._samples[1][0] <= done:
            del self._samples[0]
        then, before = self._samples[0] if self._samples else (done, now)
        if done:  # Before the first iteration, a residual holds a made-up value.
            self._samples.append((done, now))
        spans = (_spans_left(*old, *new) for old, new in zip(before, now, strict=True))
        return [done + int(min(span, _MOST_GROWTH) * (done - then)) if span >= 0 else None for span in spans]

    def _value(self, node: ast.expr) -> float:
        value: Any
        try:
            match node:
                case ast.Constant(value):
                    pass
                case ast.Name(name):
                    value = self._lookup(name)
                case ast.Call(ast.Name("sqrt") | ast.Attribute(_, "sqrt"), [operand], []):
                    value = math.sqrt(self._value(operand))
                case ast.BinOp(left, ast.Mult() | ast.Sub() | ast.Add() | ast.Pow() as operator, right):
                    value = _ARITHMETIC[type(operator)](self._value(left), self._value(right))
                case _:
                    return math.nan
            return float(value) if type(value) in _NUMBERS else math.nan
        except (KeyError, ArithmeticError, ValueError):
            return math.nan


_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Mult: float.__mul__,
    ast.Sub: float.__sub__,
    ast.Add: float.__add__,
    ast.Pow: math.pow,
}


def _spans_left(low_then: float, high_then: float, low: float, high: float) -> float:
    """How many times as long as from then to now it will take for the two to meet. NaN if unknown."""
    if low > low_then and high == high_then:
        return (high - low) / (low - low_then)
    if low == low_then and 0 < low < high < _LEAST_FALL * high_then < math.inf:
        return _TRUST_IN_A_FALL * math.log(high / low) / math.log(high_then / high)
    if low == low_then <= 0 and high < high_then:  # It counts down.
        return (high - low) / (high_then - high) if low < 0 or high.is_integer() else math.nan
    return math.nan


@functools.lru_cache(maxsize=256)
def _tests_of(loop: ast.For | ast.While) -> list[_Test | None]:
    tests = list(_parts(loop.test, goes_on=True)) if isinstance(loop, ast.While) else []
    for statement in loop.body:
        match statement:
            case ast.If(test, [*_, ast.Break() | ast.Return()], []):
                tests += _parts(test, goes_on=False)
            case _ if jumps(statement) - {ast.Continue}:
                tests.append(None)
    return tests


def _parts(test: ast.expr, goes_on: bool) -> Iterator[_Test | None]:
    """Each can end the loop by itself. `goes_on` is what the loop does if the test is true."""
    match test:
        case ast.BoolOp(operator, values) if isinstance(operator, ast.And) == goes_on:
            for value in values:
                yield from _parts(value, goes_on)
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as relation], [right]):
            yield (left, right) if isinstance(relation, ast.Lt | ast.LtE) == goes_on else (right, left)
        case ast.Constant(value) if bool(value) == goes_on:
            pass
        case _:
            yield None
