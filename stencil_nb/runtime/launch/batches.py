"""Advance a launch by one batch of iterations, behind a checkpoint where Python may have to take one over.

A batch needs a checkpoint if the program has checks that depend on data. It gets one too if the
`WarningPolicy` finds that worth the copy, and is then *covered*: a sign of a floating-point error in it can
be traced to its iteration. A region that writes no input needs none, since NumPy can simply run it again.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.backends import Launch, Request
from stencil_nb.compile.errors import Span, TargetError
from stencil_nb.compile.float_errors import NO_ERROR, Census, FinitenessWatch, FloatError, census_of
from stencil_nb.compile.ir.nodes import Buffer, Var
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.rollback import Rollback, written_parts
from stencil_nb.runtime.session.float_warnings import WarningPolicy
from stencil_nb.runtime.session.session import Session

_SLOWER_IN_NUMPY = 4
"""At least, for an iteration whose length only the data tell."""


class Handover(enum.Enum):
    """Why compiled code has stopped before an iteration."""

    RUN = enum.auto()
    """Python has to run the iteration: a check fails in it, or an error in it may raise."""
    REPLAY = enum.auto()
    """The iteration has to be replayed in NumPy, for the sake of its warnings."""


class Batches:
    def __init__(self, session: Session, ready: Ready, launch: Launch) -> None:
        self._ready, self._lowered, self._launch = ready, ready.lowered, launch
        self._looks_at_each = ready.error_state.can_raise and bool(session.target.device_library)
        """A device has no flags, and the next iteration could overwrite an infinity that has to raise."""
        self._rollback = Rollback(launch, not ready.lowered.program.sharded)
        self._policy = policy = _policy_for(session, ready)
        self._has_begun, self._is_in_place = False, ready.build.main.device is None
        self._finiteness = FinitenessWatch()
        self._signs = NO_ERROR
        self._counted = dict.fromkeys(ready.lowered.program.tallies, 0)
        self.handover: Handover | None = None
        if policy:
            self._read_signs()  # The first reading clears the flags.
        if policy and (host_errors := ready.match.host_errors):
            if policy.state.can_raise or (policy.can_replay and not ready.lowered.program.sharded):
                self._stop_for(host_errors)
            else:
                first = ready.region.statements[0]
                policy.could_not_replay(host_errors, Span(ready.region.filename, first.lineno))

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
        is_repeatable = not (lowered.program.loop or lowered.footprint.stores)
        covered = self._iterations_to_cover(policy, counters) if policy and not is_repeatable else 0
        self._signs = NO_ERROR
        if lowered.at_risk is not None or (covered and (launch.stored or not self._has_begun)):
            iterations = self._behind_checkpoint(counters, covered, request)
        else:
            most = 1 if covered else self._uncovered_iterations(len(counters))
            must_store = final or most < len(counters) or bool(covered)
            iterations = launch.advance(counters[:most], must_store, request)
            self._signs = self._read_signs() if policy else NO_ERROR
        self._has_begun |= iterations > 0
        can_repeat = policy and is_repeatable and (policy.can_replay or policy.state.can_raise)
        if can_repeat and iterations and self._stop_for(self._signs):
            return 0
        if policy and iterations:
            policy.ran(iterations, self._signs, self._total_census)
        return iterations

    def _behind_checkpoint(self, counters: range, covered: int, request: Callable[[], Request]) -> int:
        rollback, policy, lowered = self._rollback, self._policy, self._lowered
        spacing = covered if lowered.at_risk is None else rollback.spacing
        counters = counters[: 1 if self._looks_at_each else rollback.next_probe or spacing]
        buffers = lowered.footprint.stores if covered else lowered.at_risk or ()
        start = time.perf_counter()

        def is_suspect(iterations: int) -> bool:
            if not policy:
                return False
            self._signs = self._read_signs()
            if self._signs and lowered.has_open_ended_loop:
                seconds = _SLOWER_IN_NUMPY * (time.perf_counter() - start) / max(iterations, 1)
                policy.numpy_seconds = max(policy.numpy_seconds, seconds)
            may_replay = policy.state.can_raise or (covered and policy.can_replay)
            return bool(self._signs and may_replay and policy.wants_replay(self._signs))

        try:
            parts = self.parts(buffers, counters) if self._is_in_place else []
            iterations = rollback.advance(counters, request, parts, is_suspect)
        except MemoryError as shortage:
            if lowered.at_risk is None and policy and not policy.state.can_raise:
                policy.can_roll_back, rollback.next_probe = False, None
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
        loop = self._lowered.program.loop
        if policy.can_roll_back and self._rollback.next_probe:
            return self._rollback.next_probe
        if loop and self._lowered.at_risk is not None and (policy.can_roll_back or policy.state.can_raise):
            return self._rollback.spacing
        planned = 0 if loop and loop.proceed else len(counters)
        return policy.iterations_to_cover(self._checkpoint_bytes, planned)

    def _uncovered_iterations(self, iterations: int) -> int:
        """A loop of unknown length pauses once it has run long enough to afford a checkpoint."""
        loop, policy = self._lowered.program.loop, self._policy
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
            policy.replaying(signs)
        return True

    def _read_signs(self) -> FloatError:
        signs = self._launch.float_errors()
        for kind, tally in self._lowered.program.tallies.items():
            before, self._counted[kind] = self._counted[kind], self._launch.scalar(tally)
            signs |= kind if self._counted[kind] > before else NO_ERROR
        muted = self._policy.ledger.muted if self._policy else NO_ERROR
        if muted and self._is_in_place and FloatError.NOT_FINITE not in muted:
            # A flag that is raised in every iteration would hide a new error.
            signs |= self._finiteness.errors(self._census(self._lowered.footprint.stores))
        return signs

    def _census(self, inputs: Iterable[Buffer]) -> dict[Hashable, Census]:
        """Of these inputs and of the outputs. On ranks only the scalars are at hand."""
        launch, held = self._launch, dict[Hashable, Any]()
        for symbol in self._lowered.program.outputs:
            if isinstance(symbol, Var):
                held[symbol] = launch.scalar(symbol)
            elif launch.stored and self._is_in_place:
                with contextlib.suppress(KeyError):  # No branch has given it an array.
                    held[id(launch.array(symbol))] = launch.array(symbol)
        if self._is_in_place:
            held |= {id(array): array for buffer in inputs for array in self._ready.arrays(buffer)}
        return {key: census_of(values) for key, values in held.items()}

    def _total_census(self) -> Census:
        return Census(*map(sum, zip(*self._census(self._lowered.capture.arrays).values(), strict=True)))


def _policy_for(session: Session, ready: Ready) -> WarningPolicy | None:
    """`check` runs every iteration in NumPy anyway, and CuPy does not warn of its own arrays."""
    lowered, state = ready.lowered, ready.error_state
    can_warn = (lowered.hazards.can_warn and not lowered.program.on_device) or ready.match.host_errors
    if not state.watched or session.options.check or not can_warn:
        return None
    return WarningPolicy(
        state,
        lowered.hazards,
        lowered.ledger if session.ledgers is None else session.ledgers[lowered],
        session.pending_warnings,
        ready.match.values[0],
        lowered.iteration_work,
        lowered.numpy_seconds,
        can_roll_back=not (ready.is_contended or lowered.program.sharded),
    )
