"""How many threads a program runs on, by the clock.

The model knows the work, but not whether the cores are there. Another user's load, a quota or a shared
physical core can make a team slower than half of it, and on a small grid hundreds of times slower, since
each wait then lasts until the system gives the other thread a turn.

So a team that is *starved* of processor time, or whose gain is in doubt, lets half of itself run for a *lap*,
and a smaller team tries the next larger one. The faster leads. The next trial waits for some times what the
last one lost, and for longer with each that confirms the leader.
"""

import math

LAP_SECONDS = 0.02
_STARVED = 0.8
"""A team is starved if its threads have had less than this share of the time."""
_MARGIN = 1.1
"""The smaller team has to be so much faster."""
_FIRST_WAIT = 0.25
"""In seconds, for a team that is not starved."""
_LEAST_PATIENCE, _MOST_PATIENCE = 3, 100


def is_starved(threads: int, seconds: float, processor_seconds: float) -> bool:
    return processor_seconds < _STARVED * threads * seconds


class TeamSize:
    """The user's threads may share one. What they then muddle is only a timing."""

    def __init__(self, most: int, is_in_doubt: bool, planning: float) -> None:
        """`planning` is the seconds that it takes to plan for another size."""
        self._sizes = [*dict.fromkeys(math.ceil(most / 2**k) for k in range(most.bit_length() + 1))]
        self._until_doubt = _FIRST_WAIT + _MOST_PATIENCE * planning if is_in_doubt else math.inf
        self.leader = self.running = most
        self._last_rival = most
        self._pace = math.inf
        """The seconds of an iteration in the leader's last lap."""
        self._lap = 0, 0.0, 0.0
        self._wait, self._patience = _LEAST_PATIENCE * planning, _LEAST_PATIENCE

    def is_due(self, seconds: float, starved: bool) -> bool:
        """Whether a call that has run for so long should end, for the sake of a trial."""
        if seconds + self._lap[1] < LAP_SECONDS:
            return False
        return self.running != self.leader or (seconds >= self._wait and bool(self._rivals(seconds, starved)))

    def _rivals(self, seconds: float, starved: bool) -> list[int]:
        position = self._sizes.index(self.leader)
        tries_fewer = starved or seconds > self._until_doubt
        return self._sizes[position + 1 : position + 1 + tries_fewer] + self._sizes[:position][-1:]

    def record(self, iterations: int, seconds: float, processor_seconds: float, threads: int) -> None:
        """Of one call, in which so many `threads` took part."""
        self._until_doubt, self._wait = self._until_doubt - seconds, self._wait - seconds
        count, lasted, used = self._lap
        self._lap = count, lasted, used = count + iterations, lasted + seconds, used + processor_seconds
        if lasted < LAP_SECONDS or not count:
            return
        self._lap, pace, rival = (0, 0.0, 0.0), lasted / count, self.running
        if rival == self.leader:
            self._pace = pace
            if self._wait <= 0 and (rivals := self._rivals(0, is_starved(threads, lasted, used))):
                self.running = self._last_rival = rivals[-1] if rivals[0] == self._last_rival else rivals[0]
            return
        wins = pace * _MARGIN < self._pace if rival < self.leader else pace < self._pace * _MARGIN
        loss = lasted * max(1 - min(pace, self._pace) / max(pace, self._pace), 0.25)
        self._patience = _LEAST_PATIENCE if wins else min(4 * self._patience, _MOST_PATIENCE)
        self.leader = self.running = rival if wins else self.leader
        # Noise can win one lap, so a new leader is soon put to the test.
        self._wait = self._patience * (min(loss, LAP_SECONDS) if wins else loss)
