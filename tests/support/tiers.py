"""Take the decisions of `auto` and of the races away from the clock."""

import contextlib
import math
import random
from unittest import mock

from stencil_nb.runtime.host import laps
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.tier_up import TierUp
from stencil_nb.system.background import worker


def finish(job):
    job.leave = math.inf
    worker.submit(job)
    job.done.wait()


@contextlib.contextmanager
def tiers(may_capture=lambda: True, is_ready=lambda: True, in_numpy=lambda race: False, lap=lambda: 3):
    """Each argument is asked whenever the runtime would go by the time."""

    def urge(tier_up, job, estimate, saving):
        if is_ready():
            finish(job)

    def record(race, iterations, seconds, replaced=0.0):
        race.has_launches |= replaced > 0
        race.in_numpy = race._numpy_leads = in_numpy(race)
        race.offered_seconds, race.numpy_seconds = 2.0, 1.0

    def count(timer, *args, count=laps.LoopTimer.count):
        seconds, timer._lap_size, timer._batch = count(timer, *args), lap(), 1
        return seconds

    with (
        mock.patch.object(TierUp, "_allowance", lambda tier_up: math.inf if may_capture() else 0.0),
        mock.patch.object(TierUp, "urge", urge),
        mock.patch.object(TierUp, "news", lambda tier_up: None),
        mock.patch("stencil_nb.runtime.dispatch.estimates.Estimates.saving", lambda *args: 1.0),
        mock.patch.object(Race, "record", record),
        mock.patch.object(Race, "iterations_to_time", lambda race, least: lap()),
        mock.patch.object(laps.LoopTimer, "count", count),
        mock.patch.object(laps, "_WORTH_SAVING", -math.inf),
    ):
        yield


@contextlib.contextmanager
def switching_at_random(seed):
    """Captures, compiles and turns come at random steps, and laps are of random lengths."""
    rng = random.Random(seed)
    capturing, compiling, turning = (rng.choice([0.2, 0.5, 0.9]) for _ in range(3))
    with (
        mock.patch("stencil_nb.runtime.host.frame._WORTH_A_RACE", rng.choice([0, math.inf])),
        tiers(
            may_capture=lambda: rng.random() < capturing,
            is_ready=lambda: rng.random() < compiling,
            in_numpy=lambda race: rng.random() < turning,
            lap=lambda: rng.choice([1, 1, 2, 3, 50]),
        ),
    ):
        yield
