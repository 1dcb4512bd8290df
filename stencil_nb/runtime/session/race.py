"""Keep whichever is faster by the clock: offering code to the compiler, or running it as plain Python.

The two *sides* run a loop, a region or a function in turns, and are timed in *laps* of a few milliseconds.
The leader runs nearly all the time. The other side gets a *trial* once the leader has run for many times what
the last trial lost, so a verdict that noise or a new size has made wrong does not last. NumPy gets no trial
against code that is far ahead of it, or ahead of the least time that it could need.
"""

import math
import threading
import time

LAP_SECONDS = 0.002
LONG_SECONDS = 0.02
"""An iteration that takes this long needs no second timing, and keeps its hooks if it holds a loop."""
_FEWEST_ITERATIONS = 8
"""In a first or short lap with hooks. The next may be of another size: `for n in (10, 100, 1000)`."""
_MARGIN = 0.07
"""NumPy has to save this share of an iteration."""
_LAPS_OF_A_TRIAL = 3
_WARMING_SECONDS = 0.004
"""A region's first launches are slow."""
_FAR_AHEAD = 1.5
_HEAVY, _CREDIT = 4, 0.2
"""A lap of so many times the usual length is heavy, and pays for hooks with this share of its excess."""
_PATIENCE, _MOST_DOUBLINGS = 48, 3
"""The next trial waits for so many times the last one's loss. That doubles when a verdict is confirmed."""


class _ThisThread(threading.local):
    is_plain = False
    """Nothing is to be compiled, so a compiled function that is called runs as it is written too."""


this_thread = _ThisThread()


class Race:
    """Threads may share one. What they then muddle is only a timing."""

    def __init__(self, has_hooks: bool = True) -> None:
        """Without hooks, the offered side is one piece of compiled code."""
        self._has_hooks = has_hooks
        self.has_inner_races = False
        """Whether an iteration has been seen to hold a loop that races for itself."""
        self._hooked_iterations = 0
        self.in_numpy = False
        """Whose turn it is."""
        self.offered_seconds = self.numpy_seconds = math.inf
        """For an iteration: the shortest of that side's last few laps."""
        self.has_launches = False
        """Whether compiled code ran in the offered side's last lap."""
        self.news: object = None
        """That of `auto`, when the offered side last had a trial for its sake."""
        self._numpy_leads = self._is_clear = False
        """The race is clear once the offered side is sure to be the faster."""
        self._until_trial, self._wins = 0.0, -1
        self._credit = 0.0
        """The seconds for which the hooks stay, for the sake of rare heavy iterations."""
        self._turn_to(False)

    def _turn_to(self, in_numpy: bool) -> None:
        self.in_numpy = in_numpy
        self._laps: list[float] = []
        """The seconds of an iteration in this turn's last laps."""
        self._iterations, self._seconds, self._replaced = 0, 0.0, 0.0

    def try_offers(self) -> None:
        if self.in_numpy:
            self._turn_to(False)

    def start_behind(self, numpy_seconds: float) -> None:
        """NumPy has just been timed, so the first lap of new code is a trial."""
        if self.offered_seconds == math.inf:
            self.numpy_seconds, self._numpy_leads = numpy_seconds, True

    @property
    def has_lost(self) -> bool:
        """Whether compiled code has run, and was the slower."""
        return self._numpy_leads and self.has_launches

    def iterations_to_time(self, least_seconds: float) -> int | None:
        """How many compiled iterations to run before the next `record`. None if the race is over."""
        if self._is_clear:
            return None
        each = min(self.offered_seconds, self.numpy_seconds)
        seconds = LAP_SECONDS if self._numpy_leads else max(self._until_trial, LAP_SECONDS)
        # Each batch has fixed costs, such as a checkpoint, so a turn's laps grow.
        fewest: int = 4 ** len(self._laps)
        return max(math.ceil(seconds / (each if each < math.inf else least_seconds or 1e-9)), fewest)

    def record(self, iterations: int, seconds: float, replaced: float = 0.0) -> None:
        """`replaced` is the least that NumPy would have needed for the compiled code that ran."""
        if replaced and self.in_numpy:  # Compiled code needs an iteration more to stop in.
            return
        self._iterations += iterations
        self._seconds += seconds
        self._replaced += replaced
        iterations, seconds, replaced = self._iterations, self._seconds, self._replaced
        if max(seconds, replaced) < LAP_SECONDS / 4 or not (iterations and seconds > 0):
            return
        if self._has_hooks and not self.in_numpy:
            is_few = iterations < _FEWEST_ITERATIONS and seconds < LONG_SECONDS / 2
            if is_few or self._hooked_iterations + iterations < _FEWEST_ITERATIONS:
                return
            self._hooked_iterations += iterations
        self._iterations, self._seconds, self._replaced = 0, 0.0, 0.0
        if not (self._has_hooks and self._keeps_hooks(iterations, max(seconds, replaced))):
            self._judge(iterations, seconds, replaced)

    def _keeps_hooks(self, iterations: int, seconds: float) -> bool:
        """A heavy iteration among light ones may hold a loop that compiles, so more such are waited for."""
        usual = iterations * min(self.numpy_seconds if self.in_numpy else math.inf, self.offered_seconds)
        if seconds > _HEAVY * usual + LONG_SECONDS:
            self._credit += _CREDIT * (seconds - usual)
            self._numpy_leads, self._is_clear = False, False
            self._turn_to(False)
        elif self._credit > 0:
            self._credit = max(self._credit - seconds, 0.0)
        return self._credit > 0

    def _judge(self, iterations: int, seconds: float, replaced: float) -> None:
        is_first = not self._laps  # It has also paid for new memory and cold caches.
        self._laps = [*self._laps[1 - _LAPS_OF_A_TRIAL :], seconds / iterations]
        typical = min(self._laps)
        if self.in_numpy:
            self.numpy_seconds, rival = typical, self.offered_seconds
        else:
            self.offered_seconds, rival, self.has_launches = typical, self.numpy_seconds, replaced > 0
        saving = self.offered_seconds - self.numpy_seconds
        numpy_wins = saving > _MARGIN * self.offered_seconds or not self.has_launches
        is_long = self.has_inner_races and not self.in_numpy and typical > LONG_SECONDS
        is_far_ahead = _FAR_AHEAD * self.offered_seconds < self.numpy_seconds < math.inf
        # Noise can spoil one trial, so it takes two to end the race.
        self._is_clear = (
            replaced >= seconds or is_long or (is_far_ahead and self.has_launches and self._wins > 0)
        )

        if replaced >= seconds or is_long:
            self._numpy_leads = False
        elif self.in_numpy != self._numpy_leads:
            is_certain = len(self._laps) == _LAPS_OF_A_TRIAL or (
                typical > LONG_SECONDS and (self.in_numpy or not is_first)
            )
            if numpy_wins == self.in_numpy or is_certain or not self.has_launches:
                self._decide(
                    numpy_wins, loss=len(self._laps) * iterations * abs(saving), lap=iterations * typical
                )
        else:
            self._until_trial -= seconds
            if self.in_numpy:
                is_due = self._until_trial <= 0 or (typical > _FAR_AHEAD * rival and not is_first)
            else:
                is_cold = replaced and (is_first or self._until_trial > -_WARMING_SECONDS)
                is_due = self._until_trial <= 0 and not (self._is_clear or is_cold)
            if is_due:
                self._turn_to(not self.in_numpy)

    def _decide(self, numpy_leads: bool, loss: float, lap: float) -> None:
        self._wins = min(self._wins + 1, _MOST_DOUBLINGS) if numpy_leads == self._numpy_leads else 0
        self._until_trial = max(_PATIENCE * loss, 16 * lap) * 2**self._wins
        self._numpy_leads = numpy_leads
        if self.in_numpy != numpy_leads:
            self._turn_to(numpy_leads)

    @property
    def verdict(self) -> str:
        """Why NumPy has had a turn."""
        if not self.has_lost:
            return "it was timed against its compiled code, which is the faster"
        return f"compiled, it took {self.offered_seconds / self.numpy_seconds:.1f} times as long"


class CallRace(Race):
    """Of a function that is called again and again. An iteration lasts from one call to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._called_at = 0.0

    def next_call(self, replaced: float) -> float:
        """The seconds since the last call, or 0 after a pause. `replaced` is that of the last call."""
        now, last = time.perf_counter(), self._called_at
        self._called_at = now
        if now - last > LONG_SECONDS:  # This call may be of quite another size.
            self.try_offers()
            return 0.0
        self.record(1, now - last, replaced)
        return now - last
