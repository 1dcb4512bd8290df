"""Advance a launch by one batch of iterations, behind a checkpoint where Python may have to take one over.

A batch needs a checkpoint if the program has checks that depend on data. It gets one too if the
`WarningPolicy` finds that worth the copy, and is then *covered*: a sign of a floating-point error in it can
be traced to its iteration. A region that writes no input needs none, since NumPy can simply run it again.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.compile.errors import Span, TargetError
from stencil_nb.compile.float_errors import NO_ERROR, Census, FinitenessWatch, FloatError, census_of
from stencil_nb.compile.ir.nodes import Buffer, Var
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.rank_errors import RankErrors
from stencil_nb.runtime.launch.rollback import Rollback, written_parts
from stencil_nb.runtime.launch.routine import Routine
from stencil_nb.runtime.session.float_warnings import Unreplayed, WarningPolicy
from stencil_nb.runtime.session.session import Session

SLOWER_IN_NUMPY = 4
"""At least, for an iteration whose length only the data tell."""


class Handover(enum.Enum):
    """Why compiled code has stopped before an iteration."""

    RUN = enum.auto()
    """Python has to run the iteration: a check fails in it, or an error in it may raise."""
    REPLAY = enum.auto()
    """The iteration has to be replayed in NumPy, for the sake of its warnings."""


class Batches:
    def __init__(self, session: Session, ready: Ready, routine: Routine, launch: Launch) -> None:
        self._session, self._ready, self._lowered, self._launch = session, ready, ready.lowered, launch
        self._routine, self._policy = routine, routine.policy
        self._rollback = Rollback(launch, routine.is_timed, ready.lowered.estimates.numpy_seconds)
        self._has_begun = False
        self._finiteness: FinitenessWatch | None = None
        self._signs = NO_ERROR
        self._counted: dict[FloatError, int] = {}
        self.handover: Handover | None = None
        self._ranks: RankErrors | None = None
        if (policy := self._policy) and policy.state.can_raise and ready.lowered.program.sharded:
            self._ranks = RankErrors(launch)
            if self._ranks.is_final:
                self._policy = replace(policy, state=policy.state._replace(can_raise=False))

    def begin(self) -> None:
        """Before the first iteration."""
        ready, policy = self._ready, self._policy
        if policy:
            self._read_signs()  # The first reading clears the flags.
        host_errors = self._ranks.pooled(ready.match.host_errors) if self._ranks else ready.match.host_errors
        if policy and host_errors:
            if policy.state.can_raise or (policy.can_replay and not ready.lowered.program.sharded):
                self._stop_for(host_errors)
            else:
                span = Span(ready.region.filename, ready.region.statements[0].lineno)
                self._warn_later(policy.believed_of_the_host(host_errors, span))

    def _warn_later(self, found: Iterable[Unreplayed]) -> None:
        if self._ranks and self._ranks.is_final:
            self._ranks.report(found)
        else:
            self._session.pending_warnings.add(found, self._ready.match.values[0])

    def parts(self, buffers: Iterable[Buffer], counters: range) -> list[np.ndarray]:
        """What these iterations may write of the user's arrays."""
        footprint, exactly = self._lowered.footprint, self._ready.is_contended
        each = (written_parts(footprint, b, self._ready.arrays(b), counters, exactly) for b in buffers)
        return [part for parts in each for part in parts]

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        """As `Launch.advance`, but after a bad batch it may return 0 and want to be called again."""
        launch, policy, lowered = self._launch, self._policy, self._lowered
        if self.handover:
            return 0
        covered = (
            self._iterations_to_cover(policy, counters) if policy and not self._routine.is_repeatable else 0
        )
        self._signs = NO_ERROR
        if lowered.at_risk is not None or (covered and (launch.stored or not self._has_begun)):
            iterations = self._behind_checkpoint(counters, covered, request)
        else:
            most = 1 if covered else self._uncovered_iterations(len(counters))
            must_store = final or most < len(counters) or bool(covered)
            iterations = launch.advance(counters[:most], must_store, request)
            self._signs = self._read_signs() if policy else NO_ERROR
        return self._judge(iterations)

    def judge_direct_call(self) -> int:
        """As `advance`, where the launch is a direct call, which has run already."""
        if self._launch.failed:
            self.handover = Handover.RUN
            return 0
        self._signs = self._read_signs() if self._policy else NO_ERROR
        return self._judge(1)

    def _judge(self, iterations: int) -> int:
        """How many of the iterations that have just run stand, in view of their signs."""
        policy, signs = self._policy, self._signs
        self._has_begun |= iterations > 0
        if not (policy and iterations):
            return iterations
        can_replay = policy.can_replay and not self._lowered.program.sharded
        can_repeat = self._routine.is_repeatable and (can_replay or policy.state.can_raise)
        if can_repeat and self._stop_for(signs):
            return 0
        policy.ran(iterations, signs)
        if signs:
            self._warn_later(policy.believed(signs, self._ranks.made if self._ranks else self._total_census))
        return iterations

    def _behind_checkpoint(self, counters: range, covered: int, request: Callable[[], Request]) -> int:
        rollback, policy, lowered = self._rollback, self._policy, self._lowered
        spacing = covered if lowered.at_risk is None else rollback.spacing
        counters = counters[: 1 if self._routine.looks_at_each else rollback.next_probe or spacing]
        buffers = lowered.footprint.stores if covered else lowered.at_risk or ()
        start = time.perf_counter()

        def is_suspect(iterations: int) -> bool:
            if not (policy := self._policy):
                return False
            self._signs = self._read_signs()
            if self._signs and lowered.has_open_ended_loop:
                seconds = SLOWER_IN_NUMPY * (time.perf_counter() - start) / max(iterations, 1)
                policy = self._policy = replace(policy, numpy_seconds=max(policy.numpy_seconds, seconds))
            may_replay = policy.state.can_raise or (covered and policy.can_replay)
            return bool(self._signs and may_replay and policy.wants_replay(self._signs))

        try:
            parts = self.parts(buffers, counters) if self._routine.is_in_place else []
            iterations = rollback.advance(counters, request, parts, is_suspect)
        except MemoryError as shortage:
            if lowered.at_risk is None and policy and not policy.state.can_raise:
                self._policy, rollback.next_probe = replace(policy, can_roll_back=False), None
                return self.advance(counters, True, request)
            if isinstance(shortage, TargetError):
                raise
            self.handover = Handover.RUN  # Python needs no copies to go on.
            return 0
        if rollback.next_probe == 0 and not self._stop_for(self._signs):
            self.handover = Handover.RUN
        elif policy and not iterations:
            self._read_signs()
        return iterations

    @property
    def _checkpoint_bytes(self) -> int:
        return self._lowered.written_bytes + self._lowered.made_bytes * self._has_begun

    def _iterations_to_cover(self, policy: WarningPolicy, counters: range) -> int:
        loop = self._routine.loop
        if policy.can_roll_back and self._rollback.next_probe:
            return self._rollback.next_probe
        if loop and self._lowered.at_risk is not None and (policy.can_roll_back or policy.state.can_raise):
            return self._rollback.spacing
        planned = 0 if loop and loop.proceed else len(counters)
        return policy.iterations_to_cover(self._checkpoint_bytes, planned)

    def _uncovered_iterations(self, iterations: int) -> int:
        """A loop of unknown length pauses once it has run long enough to afford a checkpoint."""
        loop, policy = self._routine.loop, self._policy
        return policy.batch(self._checkpoint_bytes) if policy and loop and loop.proceed else iterations

    def _stop_for(self, signs: FloatError) -> bool:
        """Leave the next iteration to NumPy if these signs call for it."""
        policy = self._policy
        if not (signs and policy and policy.wants_replay(signs)):
            return False
        if policy.state.can_raise:
            self.handover = Handover.RUN
        else:
            self.handover, policy.ledger.is_suspect = Handover.REPLAY, True
            policy.replaying(signs, self._session.pending_warnings)
        return True

    def _read_signs(self) -> FloatError:
        signs = self._launch.float_errors()
        for kind, tally in self._lowered.program.tallies.items():
            before, self._counted[kind] = self._counted.get(kind, 0), self._launch.scalar(tally)
            signs |= kind if self._counted[kind] > before else NO_ERROR
        muted = self._policy.ledger.muted if self._policy else NO_ERROR
        if muted and self._routine.is_in_place and FloatError.NOT_FINITE not in muted:
            # A flag that is raised in every iteration would hide a new error.
            self._finiteness = self._finiteness or FinitenessWatch()
            signs |= self._finiteness.errors(self._census(self._lowered.footprint.stores))
        return self._ranks.pooled(signs) if self._ranks else signs

    def _census(self, inputs: Iterable[Buffer]) -> dict[Hashable, Census]:
        """Of these inputs and of the outputs. On ranks only the scalars are at hand."""
        launch, held = self._launch, dict[Hashable, Any]()
        for symbol in self._lowered.program.outputs:
            if isinstance(symbol, Var):
                held[symbol] = launch.scalar(symbol)
            elif launch.stored and self._routine.is_in_place:
                with contextlib.suppress(KeyError):  # No branch has given it an array.
                    held[id(launch.array(symbol))] = launch.array(symbol)
        if self._routine.is_in_place:
            held |= {id(array): array for buffer in inputs for array in self._ready.arrays(buffer)}
        return {key: census_of(values) for key, values in held.items()}

    def _total_census(self) -> Census:
        return Census(*map(sum, zip(*self._census(self._lowered.capture.arrays).values(), strict=True)))
