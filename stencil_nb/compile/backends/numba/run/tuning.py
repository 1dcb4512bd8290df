"""Choose a loop's plan by the clock, on its own steps, for as long as that pays.

Each fusion group that does a fair share of the work has a tuner, and the first thread times each group apart.
So one *trial*, a short call of the driver, serves all the groups. The model's rivals are tried first. Then
the tilings near the best challenge it in turn, until it has beaten them all.

Trials lose time, and so does building their tables. Both wait until they are a small share of the time that
the loop has run, or is sure to. So a short run has none.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.autotune import Tuner
from stencil_nb.compile.backends.numba import calibration
from stencil_nb.compile.backends.numba.run.plans import Plan, Plans
from stencil_nb.compile.backends.numba.run.tables import Tables
from stencil_nb.compile.backends.numba.run.team_size import TeamSize, is_starved
from stencil_nb.compile.backends.numba.support.table_layout import Tally
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling
from stencil_nb.system import machine

WORK_PER_TRIAL = 100_000_000
"""A shorter time says too little about a tiling."""
_TRIALS_IN_A_LAP = 8
RIVALS_SHARE, CHALLENGES_SHARE = 0.15, 0.03
"""Of the loop's time so far, how much may have been lost when the one kind of trial starts, or the other."""
_LOSS_IN_A_TRIAL = 0.2
"""About this share of its time, to a worse tiling and to the extra call."""
_LEAST_TUNED_SHARE = 0.04
"""Of the heaviest group's work."""
_CLEAR_LOSS = 1.15
_MEMORY_SECONDS = 0.25
"""Only about the last so many seconds of a call say whether its team is starved."""
_MOST_ABSENCES = 3
"""A group that so many trials have not run, as one under a branch, is left to the model."""


class Portion(NamedTuple):
    """One call of the driver."""

    plan: Plan
    most: int
    """Of the iterations."""
    deadline: float = math.inf
    """The seconds after which there will be time for a trial."""
    is_cold: bool = False
    """It is a trial, and the first call of its run, which also pays for touching new memory."""


class _GroupTuner(Tuner[Tiling]):
    def __init__(self, plans: Plans, number: int, threads: int, key: object) -> None:
        self._plans, self._number, self._threads = plans, number, threads
        self.absences, self.is_settled, self._is_repeating = 0, False, False
        super().__init__(plans.candidates(threads)[number], (key, number, threads), self._parsed)

    def _parsed(self, text: str) -> Tiling | None:
        tiling = Tiling.parsed(text)
        return tiling if self._plans.near(self._number, self._threads, tiling) else None

    def take(self, tiling: Tiling, time_of_a_launch: float, is_cold: bool) -> None:
        """A cold trial that loses clearly is made once more, or a short loop could always favour a rival."""
        has_lost = time_of_a_launch > _CLEAR_LOSS * min(self._seconds.values(), default=math.inf)
        self.absences, self._is_repeating = 0, is_cold and has_lost and not self._is_repeating
        if not self._is_repeating:
            self.record(tiling, time_of_a_launch)

    def challenge_the_best(self) -> None:
        near = self._plans.near(self._number, self._threads, self.best)
        self.is_settled = not self.challenge([*near, *self._plans.candidates(self._threads)[self._number]])


class Tuning:
    """For all the runs of a program. One that is no loop has only its team chosen.

    The user's threads may share it, and then muddle only a timing.
    """

    def __init__(self, plans: Plans, key: object) -> None:
        """`key` stands for the machine code."""
        self._plans, module, settings = plans, plans.module, plans.settings
        sizes = [stage.sizes for source in module.kernels for stage in source.stages]
        self._key = key, sizes, settings.tiling, machine.own_caches()
        program = module.program
        self._is_a_rank = bool(program.owned or walk.communicates(program.body))
        """Its times depend on the others', so all keep to the model's rivals, and try them in step."""
        self._tuners: dict[int, dict[int, _GroupTuner]] = {}
        """By the size of the team, and the number of the group."""
        self._spent = self._lost = 0.0
        self._wants_rates = not self._is_a_rank
        self.best = self._plan(plans.threads)
        plans.begin_with(self.best)
        self.team = None
        if plans.threads > 1 and not (self._is_a_rank or settings.has_fixed_threads or settings.split):
            is_in_doubt = plans.is_barely_threaded or machine.caches()[0].sharers > 1
            self.team = TeamSize(plans.threads, is_in_doubt, 2 * plans.seconds_on_first)
        self._next = self._outlook()

    def _tuners_for(self, threads: int) -> dict[int, _GroupTuner]:
        if threads not in self._tuners:
            shares = enumerate(self._plans.shares if self._plans.module.program.loop else ())
            heaviest = max(self._plans.shares, default=0)
            numbers = (k for k, share in shares if share and share >= _LEAST_TUNED_SHARE * heaviest)
            self._tuners[threads] = {k: _GroupTuner(self._plans, k, threads, self._key) for k in numbers}
        return self._tuners[threads]

    @property
    def _leader(self) -> int:
        return self.team.leader if self.team else self._plans.threads

    def _plan(self, threads: int, is_timed: bool = False) -> Plan:
        tilings = [each[0] for each in self._plans.candidates(threads)]
        for number, tuner in self._tuners_for(threads).items():
            tilings[number] = (is_timed and tuner.absences < _MOST_ABSENCES and tuner.on_trial) or tuner.best
        return self._plans.plan(threads, tuple(tilings), is_timed)

    def _open_tuners(self) -> Iterator[_GroupTuner]:
        tuners = self._tuners_for(self._leader).values()
        return (tuner for tuner in tuners if tuner.absences < _MOST_ABSENCES and not tuner.is_settled)

    def _outlook(self) -> tuple[Plan | None, float]:
        """The next trial if it is known, and how long the loop has to have run before it."""
        tuners, plans = list(self._open_tuners()), self._plans
        if any(tuner.on_trial for tuner in tuners):
            trial = self._plan(self._leader, is_timed=True)
            building = plans.seconds_to_build(trial)
            if not plans.seconds_on_rivals:  # To time the first tiling is of use only if a rival can follow.
                building = building or plans.seconds_on_first / 2
            is_free = self._is_a_rank or not building
            return trial, 0 if is_free else (plans.seconds_on_rivals + building) / RIVALS_SHARE
        if self._is_a_rank or not tuners:
            return None, math.inf
        lost = self._lost + plans.seconds_on_rivals + plans.seconds_on_first
        return None, max(lost, 0.01) / CHALLENGES_SHARE

    def portion(self, iterations: int, is_first: bool) -> Portion:
        """The next call, with so many iterations to come."""
        team, plans = self.team, self._plans
        if self._wants_rates and self._spent > calibration.WORTH_MEASURING:
            self._wants_rates = False
            calibration.measure_if_unknown(plans.held_bytes)
        if team and team.running != team.leader:
            plan = self._plan(team.running)
            return Portion(plan, plans.iterations_for(_TRIALS_IN_A_LAP * WORK_PER_TRIAL, plan))
        trial, due = self._next
        if not trial and self._spent >= due:
            start = time.perf_counter()
            for tuner in self._open_tuners():
                tuner.challenge_the_best()
            self._lost += time.perf_counter() - start
            trial, due = self._next = self._outlook()
        if self._spent < due and not (trial and self._spent + plans.least_seconds(iterations) >= due):
            return Portion(self.best, iterations, due - self._spent)
        if trial:
            # The last iteration is left out, because it may do more. A loop that is too short for a whole
            # trial would otherwise never be tuned.
            wanted = plans.iterations_for(WORK_PER_TRIAL, trial)
            if iterations > wanted or (is_first and iterations > wanted // 4 + 1):
                return Portion(trial, min(wanted, iterations - 1), is_cold=is_first and not self._is_a_rank)
        return Portion(self.best, iterations)

    def run(
        self,
        portion: Portion,
        tables: list[Tables],
        drive: Callable[[Callable[[], Request]], int],
        request: Callable[[], Request],
    ) -> int:
        """Time `drive`, which returns its iterations, and have it pause when a trial is due."""
        team, plan = self.team, portion.plan
        start, used = time.perf_counter(), time.process_time() if team else 0.0

        marks = [(0.0, used)] * 2

        def request_or_pause() -> Request:
            seconds = time.perf_counter() - start
            is_due = seconds > portion.deadline
            if team and not is_due:
                (since, used_then), now = marks[0], time.process_time()
                is_due = team.is_due(seconds, is_starved(plan.threads, seconds - since, now - used_then))
                if seconds > marks[1][0] + _MEMORY_SECONDS:
                    marks[:] = marks[1], (seconds, now)
            return max(request(), Request.PAUSE if is_due else Request.CONTINUE)

        for each in tables if plan.is_timed else ():
            each.tally.fill(0)
        iterations = drive(request_or_pause)
        seconds = time.perf_counter() - start
        self._spent += seconds
        if plan.is_timed:
            self._lost += _LOSS_IN_A_TRIAL * seconds
            if 2 * iterations > portion.most:
                self._record(portion, tables)
            self.best, self._next = self._plan(self._leader), self._outlook()
        if team:
            self.time_the_team(plan, iterations, seconds, time.process_time() - used)
        return iterations

    def time_the_team(self, plan: Plan, iterations: int, seconds: float, processor_seconds: float) -> None:
        assert self.team
        leader = self.team.leader
        self.team.record(iterations, seconds, processor_seconds, plan.threads)
        if leader != self.team.leader:
            self.best, self._next = self._plan(self._leader), self._outlook()

    def _record(self, portion: Portion, tables: list[Tables]) -> None:
        for number, tuner in self._tuners_for(self._leader).items():
            tally = tables[number].tally
            if tally[Tally.LAUNCHES] and tally[Tally.NANOSECONDS] > 0:
                each = tally[Tally.NANOSECONDS] / tally[Tally.LAUNCHES]
                tuner.take(portion.plan.tilings[number], each, portion.is_cold)
            else:
                tuner.absences += 1

    @property
    def bases(self) -> dict[int, str]:
        """Who chose each group's tiling, by the group's number."""
        threads, most = self._leader, self._plans.threads
        fewer = f", on {threads} of {most} threads since more were slower" * (threads < most)
        tuned = {number: tuner.basis for number, tuner in self._tuners_for(threads).items()}
        return {number: tuned.get(number, "the model") + fewer for number in range(len(self._plans.shares))}

    @property
    def revision(self) -> Hashable:
        return self.best, *(tuner.basis for tuner in self._tuners_for(self._leader).values())
