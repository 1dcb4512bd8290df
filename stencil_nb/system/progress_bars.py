"""What has to be known of tqdm, which is never imported unless the user has."""

import io
import itertools
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any


def is_progress_bar(value: object) -> bool:
    """Only tqdm's own classes count, since a subclass may do anything."""
    return type(value).__module__.startswith("tqdm.") and isinstance(value, sys.modules["tqdm.std"].tqdm)


def quiet_twin() -> Any:
    """A bar that shows nothing, on which to try a call."""
    twin = sys.modules["tqdm.std"].tqdm(file=io.StringIO(), disable=True)
    twin.update = lambda n=1: 0 + n  # A disabled bar's would not look at its argument.
    return twin


def unwrapped(iterable: Any) -> Any:
    """What a progress bar goes through. Anything else is returned as it is."""
    return iterable.iterable if is_progress_bar(iterable) else iterable


class Ticks:
    """Moves the bars in a loop's header on, for a loop that takes its items from behind them."""

    def __init__(self, bars: Iterable[Any]) -> None:
        self._ticks: Iterator[Any] = zip(*bars, strict=False)
        self._taken = 0

    def reach(self, items: int) -> None:
        if items > self._taken:
            due, self._taken = items - self._taken, items
            deque(itertools.islice(self._ticks, due), maxlen=0)

    def beside(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items, with a tick before each. Call `passed` afterwards."""
        return map(operator.itemgetter(0), zip(items, self._ticks, strict=False))

    def passed(self, items: int) -> None:
        self._taken = items
