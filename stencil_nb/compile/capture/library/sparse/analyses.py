"""Work that is done once for one of SciPy's matrices, and kept while the matrix lives.

The user may change a matrix in place, so a copy of its arrays is kept too, and compared with them before each
launch. A matrix such as `A.T` or `dt * A` is a new object at each launch, so its work is kept with `A`.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stencil_nb.compile.capture.library.sparse.matrices import arrays_of
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue

_Result = TypeVar("_Result")
_numbers = itertools.count()


class _Known(NamedTuple):
    layout: object
    contents: list[bytes]
    result: Any
    number: int


class Analysis(Generic[_Result]):
    def __init__(self, analyse: Callable[[Any], _Result | None]) -> None:
        """It may give None for a matrix that does not suit it. That one is not looked at again."""
        self._analyse = analyse
        self._known: dict[int, dict[str, _Known]] = {}
        """By the `id` of the user's matrix, and by the recipe that makes another of it."""

        def number(matrix: Any, source: Any, recipe: str) -> int:
            return self._update(matrix, source, recipe).number

        def result(matrix: Any, source: Any, recipe: str, number: int) -> _Result | None:
            known = self._known[id(source)][recipe]  # Another thread may have had another `dt` meanwhile.
            return (known if known.number == number else self._update(matrix, source, recipe)).result

        self._steps = number, result

    def of(self, b: Builder, matrix: HostValue) -> HostValue:
        """The number is a step of its own, so that a running loop can tell that the matrix has changed."""
        (number, result), (source, recipe) = self._steps, b.made_ahead.get(matrix.entry, (matrix, ""))
        arguments = matrix, source, b.guards.constant(recipe)
        return b.guards.apply(result, *arguments, b.guards.apply(number, *arguments))

    def _update(self, matrix: Any, source: Any, recipe: str) -> _Known:
        if id(source) not in self._known:
            self._known[id(source)] = {}
            weakref.finalize(source, self._known.pop, id(source), None)
        arrays = list(map(np.ascontiguousarray, arrays_of(matrix)))
        known = self._known[id(source)].get(recipe)
        layout = matrix.format, matrix.shape, [(a.shape, a.dtype) for a in arrays]
        # Unlike `==`, `startswith` compares with an array where it lies.
        if (
            known
            and known.layout == layout
            and all(map(bytes.startswith, known.contents, (a.data for a in arrays)))
        ):
            return known
        result = self._analyse(matrix)
        contents = [array.tobytes() for array in arrays if result]
        self._known[id(source)][recipe] = known = _Known(layout, contents, result, next(_numbers))
        return known
