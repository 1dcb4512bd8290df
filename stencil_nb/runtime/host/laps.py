"""Run a loop's iterations as plain Python, in timed *laps* of a few milliseconds.

Each loop has a second copy of its body with no hooks at all. Its `Race` says when that copy is the faster.
Between two laps the loop sees to interrupts, progress and offers, as it does between two hooked iterations.
"""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from stencil_nb.runtime.session.race import LAP_SECONDS, Race, this_thread
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.tier_up import Outlook
from stencil_nb.system.background import worker

_LONGEST_LAP, _GROWTH = 4096, 8
"""In iterations, which may suddenly become slow."""
_LONE_TIMING = 0.25
"""A shorter first timing needs a second, since it may have drawn a figure or imported something."""


class Lap:
    """An iteration takes one of the `tickets`, and so costs no more than an item of a built-in iterator."""

    def __init__(self, tickets: Iterator[Any]) -> None:
        self.tickets, self._size = tickets, operator.length_hint(tickets)
        this_thread.is_plain = True

    def taking(self, items: Iterator[Any]) -> Iterator[Any]:
        """An item for each ticket."""
        return map(operator.itemgetter(1), zip(self.tickets, items, strict=False))

    def cut(self) -> None:
        """Let no further iteration begin."""
        self._size -= operator.length_hint(self.tickets)
        deque(self.tickets, maxlen=0)

    def end(self) -> int:
        """How many tickets were taken."""
        this_thread.is_plain = False
        self.cut()
        return self._size


class Items:
    """An iterable's items, to be taken a lap at a time. Taking one past the end uses a ticket too."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.have_ended = False
        self.iterator = itertools.chain(iter(iterable), iter(self._end, None))
        is_sized = type(iterable) in (tuple, list, np.ndarray) or type(iterable).__module__.startswith("tqdm")
        self.total = operator.length_hint(iterable) if is_sized and getattr(iterable, "total", True) else None

    def _end(self) -> None:
        self.have_ended = True

    def lap(self, size: int) -> tuple[Lap, Iterator[Any]]:
        tickets = itertools.repeat(self.iterator, size)
        return Lap(tickets), map(next, tickets)


class LoopTimer:
    """Times one run of a loop, for its race and for `auto`'s outlook. `close` it afterwards."""

    def __init__(self, session: Session, key: Hashable) -> None:
        self._session, self.outlook = session, Outlook()
        self.hooks_race = self.race = session.races[key, session.suspended in session.MAY_OFFER]
        """The race of hooks and pieces, and the one that is on: that, or the whole loop's code's."""
        self._lap_size = 1
        self._iterations, self._seconds, self._last_each = 0, 0.0, 0.0
        self._mark = self._now()
        if session.tier_up:
            session.tier_up.loops.append(self.outlook)

    def close(self) -> None:
        if self._session.tier_up and self.outlook in self._session.tier_up.loops:
            self._session.tier_up.loops.remove(self.outlook)

    def _now(self) -> tuple[float, float, int]:
        session = self._session
        seconds = session.clock.seconds() + session.report.transfer_seconds
        return seconds, session.recorder.replaced_seconds, worker.pieces

    def count(self, iterations: int, is_a_lap: bool = True) -> float:
        """The seconds of the iterations that have just run. They go to the race if they were `is_a_lap`."""
        (began, before, pieces), self._mark = self._mark, (now := self._now())
        seconds, replaced, outlook = now[0] - began, now[1] - before, self.outlook
        outlook.done += iterations
        outlook.seconds += seconds
        self._lap_size = min(int(LAP_SECONDS * iterations / max(seconds, 1e-9)) + 1, _GROWTH * iterations + 1)
        if self._session.tier_up:
            self._session.tier_up.lend_time()
        if pieces != now[2] or pieces % 2:
            return seconds
        if is_a_lap and self._session.may_go_plain:
            self.race.record(iterations, seconds, replaced)
        self._iterations += iterations
        self._seconds += seconds
        if self._seconds > LAP_SECONDS / 2 and self._iterations:
            each, last = self._seconds / self._iterations, self._last_each
            if last or self._seconds > _LONE_TIMING:
                outlook.seconds_each, outlook.has_launches = min(each, last or each), replaced > 0
            self._iterations, self._seconds, self._last_each = 0, 0.0, each
        return seconds

    def enter(self, race: Race) -> None:
        """The loop's own compiled code takes the place of its hooks, or the reverse."""
        if race is not self.race and race is not self.hooks_race:
            each = self.outlook.seconds_each
            if each and not self.outlook.has_launches:
                race.start_behind(min(each, self.race.numpy_seconds))
        self.race = race

    def plain_iterations(self) -> int:
        """How many to run in the next lap. None if it is not their turn."""
        race, session = self.race, self._session
        if session.tier_up and race is self.hooks_race and race.news is not (news := session.tier_up.news()):
            race.news = news
            race.try_offers()
        # To fetch the arrays from a device would slow whatever comes after the loop.
        is_pointless = session.mirrors and not race.has_launches
        return min(self._lap_size, _LONGEST_LAP) if race.in_numpy and not is_pointless else 0


def comprehension_items(
    session: Session,
    key: int,
    iterable: Iterable[Any],
    are_plain: dict[int, bool],
    site: Hashable,
    is_lazy: bool,
) -> Iterator[Any]:
    """The items of a comprehension. `are_plain[key]` tells it which copy of its expressions to evaluate.

    Any code may run between two items of a generator expression, which `is_lazy`.
    """
    items = Items(iterable)
    numbers = iterable if type(iterable) is range and not iterable[sys.maxsize :] else None

    def laps() -> Iterator[Iterable[Any]]:
        timer = LoopTimer(session, site)
        timer.outlook.total = items.total if numbers is None else len(numbers)
        try:
            if is_lazy:
                timer.close()
            while not items.have_ended and timer.outlook.done != (numbers and len(numbers)):
                size = timer.outlook.done and timer.plain_iterations()
                if numbers:
                    lap = Lap(taken := iter(numbers[timer.outlook.done :][: size or 1]))
                else:
                    lap, taken = items.lap(size or 1)
                are_plain[key], this_thread.is_plain = bool(size), bool(size) and not is_lazy
                yield taken
                timer.count(lap.end(), bool(size) == timer.race.in_numpy)
        finally:
            this_thread.is_plain &= is_lazy
            timer.close()

    return itertools.chain.from_iterable(laps())
