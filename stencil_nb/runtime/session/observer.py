"""The hook for progress bars and live plots."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from stencil_nb.runtime.session.report import Report


@dataclass(frozen=True)
class Progress:
    """A run, paused between two steps."""

    step: int
    """Steps finished by the outermost loop that is running."""
    total: int | None
    """That loop's length, where it is known."""
    report: Report
    """The figures so far. They leave out the time that the observer takes."""
    lookup: Callable[[str], Any]
    """A variable, as the running loop sees it. Raises KeyError. An array's contents may be out of date."""
    inspect: Callable[[Any, Callable[[Any], Any]], Any]
    """Apply a function to a variable's present contents, on the device that holds them."""
    fetch: Callable[[], None]
    """Bring every array up to date."""
    assign: Callable[[str, Any], None]
    """Set a variable that the loop sees. Only an interactive run takes notice."""
    is_local: Callable[[str], bool]
    loop: ast.For | ast.While
    in_a_function: bool
    is_last: bool
    """The loop has ended."""


class Observer(Protocol):
    reads_variables: bool
    """Whether `lookup` is used. Temporaries are then stored at each pause, which costs time."""

    @property
    def interval(self) -> float:
        """Seconds of running between two calls."""

    def __call__(self, progress: Progress) -> None:
        """Called on the thread that runs the code."""
