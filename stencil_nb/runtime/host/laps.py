"""Run a loop's iterations as plain Python, in timed *laps* of a few milliseconds.

Each loop has a second copy of its body with no hooks at all. Its `Race` says when that copy is the faster.
Between two laps the loop sees to interrupts, progress and offers, as it does between two hooked iterations.
"""

import functools
import itertools
import math
import operator
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.host.sweeps import items_in
from stencil_nb.runtime.session.race import LAP_SECONDS, LONG_SECONDS, Race
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.tier_up import Outlook
from stencil_nb.system.background import worker

_LONGEST_LAP, _GROWTH = 1 << 15, 8
"""In iterations."""
_SECONDS_BETWEEN_LOOKS, _MOST_UNSEEN = 3e-6, 64
"""A lap looks at the clock this often, since its iterations may suddenly become slow."""
_SECONDS_BETWEEN_TIMINGS, _MOST_UNTIMED = 2e-4, 16
"""Short iterations with hooks are timed several at once."""
_WORTH_SAVING = 0.01
"""A loop that is not inside another keeps its hooks if the rest of it would take fewer seconds than these."""
_TIMING_SECONDS, _TIMINGS, _LONE_TIMING = 0.004, 4, 0.25
"""The outlook takes the least of several timings, since the first iterations may draw, import or be cold."""


class Lap:
    """Each iteration takes one of the `turns`, at about the cost of an item of a built-in iterator."""

    def __init__(self, tickets: Iterator[Any], stride: int) -> None:
        """A turn is a ticket. The turns end early if time is up, which is looked at after each `stride`."""
        self._tickets, self._size = tickets, operator.length_hint(tickets)
        is_in_time = (time.perf_counter() + LONG_SECONDS).__gt__
        looks = itertools.islice(iter(time.perf_counter, None), max(self._size - 1, 0) // stride)
        strides = itertools.compress(
            itertools.repeat(stride),
            itertools.takewhile(bool, itertools.chain([True], map(is_in_time, looks))),
        )
        self.turns = itertools.chain.from_iterable(map(itertools.islice, itertools.repeat(tickets), strides))

    def taking(self, items: Iterator[Any]) -> Iterator[Any]:
        """An item for each turn."""
        return map(operator.itemgetter(1), zip(self.turns, items, strict=False))

    def cut(self) -> None:
        """Let no further iteration begin."""
        self._size -= operator.length_hint(self._tickets)
        deque(self._tickets, maxlen=0)

    def end(self) -> int:
        """How many turns were taken."""
        self.cut()
        return self._size


class Items:
    """An iterable's items, to be taken a lap at a time. Taking one past the end uses a turn too."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        # A reference cycle here would put off a generator's `finally` until a garbage collection.
        self._ends: list[None] = []
        self.total = items_in(iterable)
        at_the_end: Iterator[Any] = iter(functools.partial(self._ends.append, None), None)
        self.iterator = itertools.chain(_Begun(iter(iterable)), at_the_end)

    @property
    def have_ended(self) -> bool:
        return bool(self._ends)

    def lap(self, size: int, stride: int) -> tuple[Lap, Iterator[Any]]:
        lap = Lap(itertools.repeat(self.iterator, size), stride)
        return lap, map(next, lap.turns)


class _Begun:
    """Python calls `__iter__` once for a loop, and not on the iterator, which may lack it or start afresh."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


class LoopTimer:
    """Times one run of a loop, for its race and for `auto`'s outlook. `close` it afterwards."""

    def __init__(self, session: Session, key: Hashable, is_raced: bool = True) -> None:
        self._is_alone, self._is_raced = not session.outermost, is_raced
        self._session, self._key, self.outlook = session, key, Outlook()
        self.hooks_race = self.race = session.races[key, session.suspended in session.MAY_OFFER]
        """The race of hooks and pieces, and the one that is on: that, or the whole loop's code's."""
        self._lap_size = self.stride = self._batch = 1
        self._untimed = 0
        self.left: int | None = None
        """The iterations that are left at most, where that is known."""
        self._iterations, self._seconds = 0, 0.0
        self._timings: deque[float] = deque(maxlen=_TIMINGS)
        session.loops_raced += is_raced
        self._loops_raced = session.loops_raced
        self._mark, self._least_each = self._now(), math.inf
        if session.tier_up:
            session.tier_up.loops.append(self.outlook)
            self.outlook.seconds_each = session.tier_up.paces.get(key)

    def resume(self, race: Race) -> None:
        """From an earlier run."""
        self.hooks_race = self.race = race
        race.news = self._session.tier_up and self._session.tier_up.news()

    def close(self) -> None:
        if self._session.tier_up and self.outlook in self._session.tier_up.loops:
            self._session.tier_up.loops.remove(self.outlook)

    def _now(self) -> tuple[float, float, int]:
        session = self._session
        seconds = session.clock.seconds() + session.report.transfer_seconds
        return seconds, session.recorder.replaced_seconds, worker.pieces

    def tick(self) -> bool:
        """After an iteration with hooks. True if it has been timed."""
        self._untimed += 1
        return self._untimed >= self._batch and self.catch_up()

    def catch_up(self) -> bool:
        if self._untimed:
            self.count(0)
        return True

    def count(self, iterations: int, is_a_lap: bool = True) -> float:
        """The seconds of the iterations that have just run. They go to the race if they were `is_a_lap`."""
        (began, before, pieces), self._mark = self._mark, (now := self._now())
        seconds, replaced, outlook = now[0] - began, now[1] - before, self.outlook
        iterations, self._untimed = iterations + self._untimed, 0
        self.hooks_race.has_inner_races |= self._session.loops_raced > self._loops_raced
        outlook.done += iterations
        outlook.seconds += seconds
        self.left = self.left and self.left - iterations
        rate = iterations / max(seconds, 1e-9)
        self.stride = min(int(_SECONDS_BETWEEN_LOOKS * rate) + 1, _MOST_UNSEEN)
        self._batch = min(int(_SECONDS_BETWEEN_TIMINGS * rate) + 1, _MOST_UNTIMED)
        self._lap_size = min(int(LAP_SECONDS * rate), _GROWTH * iterations) + 1
        if tier_up := self._session.tier_up:
            tier_up.lend_time()
            if replaced:
                tier_up.gained += max(iterations * tier_up.paces.get(self._key, 0.0) - seconds, 0.0)
        if pieces != now[2] or pieces % 2:
            return seconds
        if is_a_lap and self._is_raced and not self._is_nearly_over(seconds, iterations):
            self.race.record(iterations, seconds, replaced)
        self._iterations += iterations
        self._seconds += seconds
        if self._seconds > _TIMING_SECONDS and self._iterations:
            self._timings.append(self._seconds / self._iterations)
            self._iterations, self._seconds = 0, 0.0
            if len(self._timings) == _TIMINGS or min(self._timings) * len(self._timings) ** 4 > _LONE_TIMING:
                outlook.seconds_each, outlook.has_launches = min(self._timings), replaced > 0
                if tier_up and not replaced:
                    tier_up.paces[self._key] = outlook.seconds_each
        return seconds

    def _is_nearly_over(self, seconds: float, iterations: int) -> bool:
        """Its few cheap iterations may be followed by heavy ones, as in a sweep that skips some cases."""
        is_hooked = self.race is self.hooks_race and not self.race.in_numpy
        if not (self._is_alone and is_hooked and self.left is not None and iterations):
            return False
        self._least_each = min(self._least_each, seconds / iterations)
        return self.left * self._least_each < _WORTH_SAVING

    def enter(self, race: Race) -> None:
        """The loop's own compiled code takes the place of its hooks, or the reverse."""
        if race is not self.race and race is not self.hooks_race:
            each = self.outlook.seconds_each
            if each and self._timings and not self.outlook.has_launches:
                race.start_behind(min(*self._timings, self.race.numpy_seconds))
        self.race = race

    def hooked_items(self) -> int:
        """For a comprehension's next lap with hooks. Quick items that run compiled are timed together."""
        race = self.race
        is_quick = race.has_launches and not race.in_numpy and race.offered_seconds < LAP_SECONDS
        return min(int(LAP_SECONDS / race.offered_seconds), _MOST_UNTIMED) if is_quick else 1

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
    site: Site,
    is_lazy: bool,
) -> Iterator[Any]:
    """The items of a comprehension. `are_plain[key]` tells it which copy of its expressions to evaluate.

    Any code may run between two items of a generator expression, which `is_lazy`.
    """
    items = Items(iterable)
    numbers = iterable if type(iterable) is range and not iterable[sys.maxsize :] else None

    def laps() -> Iterator[Iterable[Any]]:
        timer = LoopTimer(session, site)
        timer.outlook.total = timer.left = items.total if numbers is None else len(numbers)
        try:
            if is_lazy:
                timer.close()
            while not items.have_ended and timer.outlook.done != (numbers and len(numbers)):
                size = timer.outlook.done and timer.plain_iterations()
                length = size or timer.hooked_items()
                if numbers:
                    lap = Lap(iter(numbers[timer.outlook.done :][:length]), timer.stride)
                    taken: Iterator[Any] = lap.turns
                else:
                    lap, taken = items.lap(length, timer.stride)
                are_plain[key] = bool(size)
                yield taken
                seconds = timer.count(lap.end() - items.have_ended, bool(size) == timer.race.in_numpy)
                if size and timer.race.has_launches:
                    session.is_countable = False
                    session.recorder.leave_to_numpy(site.span, timer.race, seconds)
        finally:
            timer.close()

    return itertools.chain.from_iterable(laps())
