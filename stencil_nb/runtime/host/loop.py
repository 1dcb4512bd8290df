"""A loop of the user's as it runs: compiled for as many iterations as possible, and in Python for the others.

    for n in range(nt): BODY      ->      with F.loop(site):
                                              for F.is_plain in F.iterations(range(nt)):
                                                  if F.is_plain:
                                                      for n in F.take(): BODY
                                                  else:
                                                      n = F.take(); BODY, with hooks

`iterations` yields only the items that Python has to run, and runs the others compiled between two yields.
If only step 500 of 1,000 takes a branch that does not compile, the generator yields for 500 and nothing else.
Where neither compiled code nor hooks gain anything, it yields whole `laps` of items for the plain body.
Either way the loop can stop between two iterations, which serves interrupts, progress and live plots alike.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from stencil_nb.compile.capture.syntax.rows import Rows, item_of
from stencil_nb.compile.errors import Decline
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Deferred, Outcome, Ready, Skip
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.host import check, escape
from stencil_nb.runtime.host.forecast import Forecast
from stencil_nb.runtime.host.frame_state import FrameState
from stencil_nb.runtime.host.laps import Items, Lap, LoopTimer
from stencil_nb.runtime.host.loop_report import LoopReport
from stencil_nb.runtime.host.traffic_meter import Sample
from stencil_nb.runtime.launch.batches import Handover
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.launch.stepping import run_iterations
from stencil_nb.runtime.session.race import LAP_SECONDS, LONG_SECONDS
from stencil_nb.runtime.session.session import OutermostLoop, Suspension
from stencil_nb.system.background import worker
from stencil_nb.system.progress_bars import Ticks, unwrapped

_ENDLESS = range(2**61)
_WORTH_A_ROLLBACK = 16
"""A launch that a failed check ends after fewer iterations than this counts as a decline."""
_SHORT_LOOP = 8
_EAGER_OFFERS = 4
"""After this many declines in a row, the offers back off exponentially."""
_BACK_OFF = 1.2
"""A loop that `auto` has put off asks again when it has grown by this factor, or a compile has ended."""
_LARGE_ARRAY, _ELEMENT_SECONDS, _LONGEST_GUESS = 5_000_000, 1e-9, 1.0
"""`auto` looks at a loop that names such an array before it has timed an iteration."""


class RunningLoop:
    def __init__(self, frame: FrameState, site: Site, stack: list["RunningLoop"]) -> None:
        """While the loop runs, it is on top of `stack`."""
        self._frame, self._site, self._stack = frame, site, stack
        self._session = session = frame.session
        self._is_outermost, self._outermost = not session.outermost, session.outermost or OutermostLoop()
        self._suspends = session.may_go_plain and session.suspended in session.MAY_OFFER
        """Whether it decides what is offered inside it."""
        self._may_go_plain = (
            session.may_go_plain and site.has_plain_form and (self._is_outermost or not session.needs_syncs)
        )
        self.next_test: bool | None = None
        """A `while` loop's test, where it has already been made for the next iteration."""
        self._numbers: range | None = None
        self._rows: Rows | None = None
        self._ticks: Ticks | None = None
        self._total: int | None = None
        self._sync_before_item: Callable[[], None] | None = None
        self._done = self._declines = self._next_offer = self._notified_at = 0
        self._in_iteration = self._begun = self._is_sample = self._offers_pay = False
        self._lap: Lap | None = None
        self._items: Items | None = None
        self._lowered: Lowered | None = None
        self._offer_at = self._sample_began = 0.0
        self._compiles = self._launches_before = 0
        self._report = LoopReport(frame, site, self._outermost)

    def __enter__(self) -> None:
        session, site = self._session, self._site
        self._timer = LoopTimer(session, site, self._may_go_plain)
        is_remembered = self._is_outermost and self._may_go_plain and self._suspends
        self._sizes = self._frame.sizes(site.names) if is_remembered else []
        self._circumstances = (session.options, tuple(self._sizes)) if is_remembered else None
        if site.lost and site.lost[0] == self._circumstances:
            self._timer.resume(site.lost[1])
        self._session.outermost = self._outermost
        self._stack.append(self)

    def __exit__(self, kind: type | None, *_: object) -> None:
        session = self._session
        self._stack.pop()
        try:
            if kind is None:
                self._between_iterations(last=True)
                self._timer.catch_up()
            elif self._lap:
                self._end_lap(self._lap, unfinished=1)
            self._report.end(
                self._done, bool(self._items), self._is_outermost, self._timer.outlook.awaits_code
            )
        finally:
            self._timer.close()
            if self._circumstances:
                race = self._timer.hooks_race
                self._site.lost = (self._circumstances, race) if race.has_lost else None
            self._items = self._rows = self._ticks = None  # A traceback may hold this object.
            if self._suspends:
                session.suspend_unless_offers_pay()
            if self._is_outermost:
                session.outermost = None
                session.interrupts.mid_step = session.interrupts.awaits_ranks = False
                session.pending_warnings.flush()

    def iterations(self, iterable: Iterable[Any]) -> Iterator[bool]:
        """For what Python has to run of a `for` loop: True pushes a lap's items, and False one item."""
        if self._session.needs_syncs:
            self._sync_before_item = escape.sync_for_items(self._site.loop, iterable, self._session.mirrors)
        if self._sync_before_item:
            self._sync_before_item()
        if isinstance(numbers := unwrapped(iterable), range) and not numbers[_ENDLESS.stop :]:
            self._numbers, self._total = numbers, len(numbers)
            self._ticks = None if numbers is iterable else Ticks([iterable])
            steps = self._over_range(numbers)
        elif rows := Rows.of(iterable):
            self._rows, self._numbers, self._total = rows, rows.numbers, len(rows.numbers)
            self._ticks = Ticks(rows.bars) if rows.bars else None
            steps = self._over_range(rows.numbers)
        else:
            self._items = Items(iterable)
            self._total, steps = self._items.total, self._over_items(self._items)
        self._timer.left = self._total
        if self._session.tier_up and self._total and not self._site.may_end_early:
            self._timer.outlook.total = self._total
            self._timer.outlook.guess = self._guess(self._total) if self._is_outermost else 0.0
        return steps

    def _guess(self, iterations: int) -> float:
        largest = max(self._sizes, default=0)
        return min(iterations * largest * _ELEMENT_SECONDS, _LONGEST_GUESS) * (largest >= _LARGE_ARRAY)

    def _over_items(self, items: Items) -> Iterator[bool]:
        self._between_iterations()
        while not items.have_ended:
            if size := self._plain_iterations():
                lap, taken = items.lap(size, self._timer.stride)
                yield self._begin_lap(lap, taken)
            else:
                for item in itertools.islice(items.iterator, 1):
                    self._begin_iteration()
                    self._frame.push(item)
                    yield False
            self._between_iterations()

    def _over_range(self, numbers: range) -> Iterator[bool]:
        self._between_iterations()
        while self._done < len(numbers) and self._frame.jump is None:
            if self._done >= self._next_offer and self._run_compiled(numbers):
                pass
            elif size := self._plain_iterations():
                lap = Lap(iter(numbers[self._done : self._done + size]), self._timer.stride)
                items = lap.taking(self._rows.since(self._done)) if self._rows else lap.turns
                yield self._begin_lap(lap, self._ticks.beside(items) if self._ticks else items)
            else:
                if self._ticks:
                    self._ticks.reach(self._done + 1)
                self._begin_iteration()
                self._frame.push(
                    item_of(self._rows, numbers[self._done]) if self._rows else numbers[self._done]
                )
                yield False
            self._between_iterations()
        if self._ticks and self._frame.jump is None:
            self._ticks.reach(self._done + 1)  # A bar closes when it finds that there are no more.

    def try_lap(self) -> bool:
        """Before a `while` loop's test: whether to run a lap. True pushes its turns.

        There is none while an offer is due, since compiled code starts after a test.
        """
        if not (self._lap or self._timer.race.in_numpy):
            return False
        self._between_iterations()
        if self.next_test is not None or self._is_offer_due or not (size := self._plain_iterations()):
            return False
        lap = Lap(itertools.repeat(None, size), self._timer.stride)
        return self._begin_lap(lap, lap.turns)

    def fail_test(self) -> None:
        """In a lap of a `while` loop."""
        assert self._lap
        self.next_test = False
        self._end_lap(self._lap, unfinished=1)

    def try_iterations(self) -> bool:
        """At the top of a `while` loop's body: whether one iteration or more have run compiled."""
        self._between_iterations()
        if self._run_compiled(_ENDLESS):
            self._between_iterations()
            return True
        self._begin_iteration()
        return False

    @cached_property
    def _sample(self) -> Sample:
        """A short inner loop would end before its own was complete, and so its runs share one."""
        sample, is_short = (
            Sample(self._session, self._outermost),
            (self._total or _ENDLESS.stop) <= _SHORT_LOOP,
        )
        is_shared = is_short and self._session.target.package  # NumPy's figures are for comparing.
        return self._outermost.samples.setdefault(self._site.span, sample) if is_shared else sample

    def _plain_iterations(self) -> int:
        if not self._timer.race.in_numpy:
            return 0
        if not (self._may_go_plain and (size := self._timer.plain_iterations()) and self._sample.is_complete):
            return 0
        if not (
            self._sample.is_regular or self._session.target.package
        ):  # NumPy's figures are for comparing.
            return 0
        allowed = self._iterations_allowed
        return size if allowed is None else min(size, allowed)

    def _begin_lap(self, lap: Lap, items: Iterator[Any]) -> bool:
        self._frame.sync_to_host()
        self._frame.push(items)
        self._lap = lap
        if self._is_outermost:
            self._session.interrupts.begin_lap(lap.cut)
        return True

    def _end_lap(self, lap: Lap, unfinished: int) -> None:
        self._lap, race = None, self._timer.race
        if self._is_outermost:
            self._session.interrupts.end_lap()
        iterations = max(lap.end() - unfinished, 0)
        if self._ticks:
            self._ticks.passed(self._done + iterations)
        seconds = self._count(iterations)
        self._sample.extrapolate(iterations, seconds)
        self._outermost.has_unseen_work |= seconds > LONG_SECONDS
        if race.has_lost:
            self._frame.leave_to_numpy(self._site, race, seconds, self._lowered)

    def _begin_iteration(self) -> None:
        session, timer = self._session, self._timer
        self._in_iteration, self._launches_before = True, session.recorder.launches
        self._is_sample = timer.race.in_numpy
        if self._is_sample:
            self._sample.begin()
            self._sample_began = time.perf_counter()
        # An inner loop's next run may be of another size, so its pieces are offered in a sample too.
        is_settled = timer.race is not timer.hooks_race or (self._circumstances and timer.race.has_lost)
        if self._suspends and self._is_sample and is_settled:
            self._frame.sync_to_host()
            session.suspended = Suspension.NO_FASTER
        elif self._suspends and session.tier_up and not self._offers_pay:
            session.suspend_unless_offers_pay()
            self._offers_pay = not session.suspended
        if self._is_outermost:
            session.interrupts.mid_step = True

    def _end_iteration(self) -> None:
        session = self._session
        self._in_iteration = False
        self._report.iterations_in_pieces += session.recorder.launches > self._launches_before
        self._outermost.iterations[self._site.span] += 1
        if self._is_sample:
            self._end_sample()
        else:
            self._advance(1)
            if session.may_go_plain and self._timer.tick():
                self._offers_pay = False

    def _end_sample(self) -> None:
        race, is_left = self._timer.race, self._suspends and self._session.suspended is Suspension.NO_FASTER
        # With hooks, NumPy's time is true only of a long iteration.
        seconds = self._count(1, is_left and time.perf_counter() > self._sample_began + LONG_SECONDS)
        self._sample.end(seconds)
        if is_left and race.has_lost:
            self._frame.leave_to_numpy(self._site, race, seconds, self._lowered)

    def _between_iterations(self, last: bool = False) -> None:
        session = self._session
        if self._in_iteration:
            self._end_iteration()
        elif self._lap:
            self._end_lap(self._lap, unfinished=bool(self._items and self._items.have_ended))
        if self._suspends:
            session.suspended = None
        if self._is_outermost:
            session.interrupts.mid_step = False
            if session.is_bisecting:
                session.suspended = Suspension.CHECK_FAILED
            if last or not self._begun or session.observer_is_due() or self._iterations_allowed == 0:
                self._begun = True
                self._notify(last)
        if session.interrupts.pending:
            session.interrupts.deliver()
        if self._sync_before_item:
            self._sync_before_item()

    @property
    def _iterations_allowed(self) -> int | None:
        """Before the observer has to be called again."""
        most = self._session.most_iterations if self._is_outermost else None
        return None if most is None else max(self._notified_at + most - self._done, 0)

    @property
    def _roots(self) -> tuple[Any, ...]:
        return *self._frame.roots, self._rows if self._rows and self._numbers else self._numbers or _ENDLESS

    def _advance(self, iterations: int) -> None:
        self._done += iterations
        if self._ticks:
            self._ticks.reach(self._done)
        if self._is_outermost:
            self._report.count_steps(self._done)

    def _count(self, iterations: int, is_a_lap: bool = True) -> float:
        """Of iterations that have just run. Returns their seconds."""
        self._advance(iterations)
        return self._timer.count(iterations, is_a_lap)

    def _notify(self, last: bool = False) -> None:
        session = self._session
        if last or (session.observer and session.observer.reads_variables):
            self._report.add_traffic(self._roots, self._numbers is not None, self._lowered)
        self._notified_at = self._done
        if session.observer is not None:
            self._report.notify(self._done, self._total, last)
        if session.is_interactive:
            self._next_offer = self._declines = 0

    @property
    def _is_offer_due(self) -> bool:
        session, timer = self._session, self._timer
        if self._done < self._next_offer or session.suspended or session.is_bisecting:
            return False
        has_lost = timer.race.in_numpy and timer.race is not timer.hooks_race
        return not has_lost and (timer.outlook.seconds >= self._offer_at or worker.stops != self._compiles)

    def _run_compiled(self, numbers: range) -> bool:
        """Offer the rest of the loop, and return whether any iteration has run."""
        before, was_worthwhile = self._done, False
        if not self._is_offer_due:
            return False
        self._timer.catch_up()
        self._offers_pay = False
        if self._session.tier_up and self._timer.outlook.total is None:
            self._look_ahead()
        outcome = self._site.offer(self._session, self._roots, numbers[before:])
        if not self._takes(outcome):
            return False
        if isinstance(outcome, Ready) and (running := self._frame.start(outcome, len(numbers) - before)):
            self._launch(running, numbers)
            has_failed = running.batches.handover is Handover.RUN
            was_worthwhile = self._done - before >= (_WORTH_A_ROLLBACK if has_failed else 1)
        self._declines = 0 if was_worthwhile else self._declines + 1
        if isinstance(outcome, Skip):
            self._next_offer = _ENDLESS.stop
        elif self._declines > _EAGER_OFFERS:
            self._next_offer = self._done + 2 ** (self._declines - _EAGER_OFFERS)
        return self._done > before

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self._site.loop, self._frame.lookup)

    def _look_ahead(self) -> None:
        ends = self._forecast.ends(self._done)
        self._timer.outlook.ends = [*ends, self._total] if self._total else ends

    def _takes(self, outcome: Outcome) -> bool:
        """Note an outcome. False if it is `auto`'s request to wait, or code whose turn it is not."""
        timer = self._timer
        self._report.decline = outcome if isinstance(outcome, Decline) else None
        timer.outlook.awaits_code = isinstance(outcome, Deferred)
        if timer.outlook.awaits_code:
            self._offer_at, self._compiles = timer.outlook.seconds * _BACK_OFF + LAP_SECONDS, worker.stops
        is_raced = isinstance(outcome, Ready) and self._may_go_plain
        self._lowered = outcome.lowered if isinstance(outcome, Ready) else None
        timer.enter(outcome.build.race if isinstance(outcome, Ready) and is_raced else timer.hooks_race)
        return not (timer.outlook.awaits_code or (is_raced and timer.race.in_numpy))

    def _launch(self, running: Running, numbers: range) -> None:
        session, interrupts = self._session, self._session.interrupts
        if session.options.check:
            ending = check.run_checked(session, running, numbers[self._done])
            self._count(ending is not None)
        else:
            allowed = numbers[self._done :][: self._iterations_allowed]
            notify = self._notify if self._is_outermost else None
            # A launch that is cut short for a frame is mostly fixed costs, which say nothing of the code.
            is_raced = running.is_raced and not (self._is_outermost and session.most_iterations)
            race = self._timer.race if self._may_go_plain and is_raced else None
            count = self._count if is_raced else partial(self._count, is_a_lap=False)
            ending = run_iterations(session, running, allowed, count, notify, race, bool(self._ticks))
            self._done -= running.undone
        if ending:
            self._leave(ending)
        if running.batches.handover is Handover.REPLAY:
            was_mid_step, interrupts.mid_step = interrupts.mid_step, True
            try:
                self._leave(running.replay(numbers[self._done]))
            finally:
                interrupts.mid_step = was_mid_step
            self._outermost.iterations[self._site.span] += 1
            self._count(1, is_a_lap=False)

    def _leave(self, ending: Ending) -> None:
        self._frame.leave(ending)
        self.next_test = ending.goes_on
