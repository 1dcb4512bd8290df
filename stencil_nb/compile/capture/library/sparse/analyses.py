"""Work that is done once for one of SciPy's matrices, and kept while the matrix lives.

The user may change a matrix in place, so a copy of its arrays is kept too, and compared with them before each
launch.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stencil_nb.compile.capture.library.sparse.matrices import arrays_of
from stencil_nb.compile.capture.state.guards import Guards, HostValue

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
        self._known: dict[int, _Known] = {}
        """By the matrix's `id`."""

        def number(matrix: Any) -> int:
            return self._update(matrix).number

        def result(matrix: Any, _number: int) -> _Result | None:
            return self._known[id(matrix)].result

        self._steps = number, result

    def of(self, guards: Guards, matrix: HostValue) -> HostValue:
        """The number is a step of its own, so that a running loop can tell that the matrix has changed."""
        number, result = self._steps
        return guards.apply(result, matrix, guards.apply(number, matrix))

    def _update(self, matrix: Any) -> _Known:
        arrays = list(map(np.ascontiguousarray, arrays_of(matrix)))
        layout, known = (matrix.shape, [(a.shape, a.dtype) for a in arrays]), self._known.get(id(matrix))
        # Unlike `==`, `startswith` compares with an array where it lies.
        if (
            known
            and known.layout == layout
            and all(map(bytes.startswith, known.contents, (a.data for a in arrays)))
        ):
            return known
        if not known:
            weakref.finalize(matrix, self._known.pop, id(matrix), None)
        result = self._analyse(matrix)
        contents = [array.tobytes() for array in arrays if result]
        self._known[id(matrix)] = known = _Known(layout, contents, result, next(_numbers))
        return known
