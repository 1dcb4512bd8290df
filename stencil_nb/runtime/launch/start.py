"""Start compiled code, and end with the user's variables bound.

A region that is no loop, once it has been launched a few times, goes by a *direct call* whenever nothing asks
for more: no checkpoint is due, no error has been seen, and no signal has a handler of the user's. What a
direct call finds amiss is judged afterwards, as for any other launch.
"""

import contextlib
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

from stencil_nb.compile.backends import Executable, Launch, Request
from stencil_nb.compile.backends.control_flow import DirectCall, ResumableLaunch
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.capture.state.environment import fetch
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.batches import SLOWER_IN_NUMPY, Batches, Handover
from stencil_nb.runtime.launch.replay import Ending, replay
from stencil_nb.runtime.launch.routine import Routine
from stencil_nb.runtime.launch.tapes import Tapes
from stencil_nb.runtime.session.interrupts import Shield
from stencil_nb.runtime.session.session import Session

_STOPPED_INSIDE = "Stopped inside a step: arrays are partly updated, and names are as at its start."
_LAUNCHES_BEFORE_DIRECT = 8
"""Writing a direct call takes about as long as these do."""
_ONCE = range(1)
_NOTHING = contextlib.nullcontext()


class Running:
    """One launch of a region. Making it allocates, and changes nothing."""

    launch: Launch
    batches: Batches
    """A loop's launch has both from the start. A direct call has no batches unless it needs judging."""
    tapes: Tapes | None = None
    is_raced = True
    """Whether its times count in the race against NumPy."""
    undone = 0
    """The iterations that `advance` has counted, and that no longer stand."""

    def __init__(self, session: Session, ready: Ready) -> None:
        self._session, self.ready, self._tallied = session, ready, 0
        clearance = None if ready.match.host_errors else ready.clearance
        routine: Routine = (clearance and clearance.routine) or Routine(session, ready)
        self._routine, self._direct = routine, routine.direct
        if routine.direct is not None:
            policy = routine.policy
            if policy is None or (
                not policy.ledger.muted
                and (routine.is_repeatable or policy.goes_without_checkpoint(routine.written_bytes))
            ):
                return
            self._direct = None
        if clearance:
            clearance.routine = routine
        self.started = time.perf_counter()
        if session.tier_up and not session.tier_up.switch:
            session.tier_up.switch = session.report.steps, session.clock.seconds()
        self._bound: dict[tuple[int, Any], Any] = {}
        """What `commit` has stored, by the identity of its holder and its key."""
        if ready.is_contended and session.mirrors:
            session.mirrors.release()
        session.mirrors.is_contended = ready.is_contended
        session.mirrors.is_watched = bool(session.observer and session.observer.reads_variables)
        if ready.lowered.capture.channels:
            self.tapes = Tapes(ready, session.mirrors)
        try:
            self.launch = self._start(ready.build.main, ready.lowered.capture.arrays)
            self.batches = Batches(session, ready, routine, self.launch)
            self.batches.begin()
        except BaseException:
            if self.tapes:
                self.tapes.close()
            raise

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        before, began = self.launch.device_seconds, time.perf_counter()
        iterations = self.batches.advance(counters, final, request)
        self._session.recorder.record.compiled_seconds += time.perf_counter() - began
        self._session.report.device_seconds += self.launch.device_seconds - before
        if iterations:
            self._list_in_report()
            self._count(iterations)
            if self.ready.lowered.estimates.is_open_ended:
                self._session.recorder.replaced_seconds += SLOWER_IN_NUMPY * (time.perf_counter() - began)
        return iterations

    # `offloading.py` overrides these four, for a loop that may move between the CPU and a GPU.

    def wants_a_pause(self) -> bool:
        return False

    def wants_to_move(self) -> bool:
        """Between two batches: whether the launch should end, so that the next can start elsewhere."""
        return False

    def downloading(self) -> contextlib.AbstractContextManager[None]:
        """Around whatever may fetch arrays between two batches."""
        return _NOTHING

    def conclude(self, commit: Callable[[], Ending | None]) -> Ending | None:
        return commit()

    def binds(self, names: set[str] | None) -> bool:
        """Whether `commit` sets any of these names. None stands for all."""
        return names is None or any(place.key in names for place in self.ready.lowered.capture.bindings)

    def inspector(self) -> Launch | None:
        return self._start(self.ready.build.inspector, {}) if self.ready.build.inspector else None

    def _start(self, executable: Executable, buffers: Mapping[Buffer, tuple[int, int]]) -> Launch:
        capture, values = self.ready.lowered.capture, self.ready.match.values
        scalars, arrays = {}, dict(self.tapes.placements if self.tapes and buffers is capture.arrays else {})
        for variable, entry in capture.parameters.items():
            scalars[variable] = values[entry]
        for buffer, (entry, distance) in buffers.items():
            members = capture.members[buffer]
            arrays[buffer] = Placement(
                [values[entry]] if len(members) == 1 else self.ready.arrays(buffer), distance
            )
        return executable.start(scalars, arrays, self._session.mirrors)

    def _list_in_report(self) -> None:
        session, lowered, build = self._session, self.ready.lowered, self.ready.build
        recorder, report = session.recorder, session.report
        self._routine.listed_in = report.kernels
        if not recorder.is_new((lowered, build.target, build.main.revision)):
            return
        is_a_loop = self._routine.loop is not None
        if recorder.is_new(lowered):
            recorder.record.listers.append(lowered.lister(session.options.settings))
            if is_a_loop and not (session.outermost and session.interrupts.mid_step):
                recorder.record.traffic = lowered.traffic.description
            report.threads = max(report.threads, build.main.threads)
        if build.target or not (session.tier_up and recorder.record.device):
            report.target, recorder.record.device = build.target or session.options.target, build.main.device
        recorder.list_kernels(build.kernels(), is_a_loop)

    def _count(self, iterations: int) -> None:
        """A batch and its traffic, for the report."""
        session, traffic = self._session, self._routine.traffic
        session.recorder.array_work += 1
        session.recorder.launches += 1
        session.recorder.replaced_seconds += iterations * self._routine.numpy_seconds
        moved = iterations * traffic.per_step
        if traffic.per_tally:
            tallied = sum([self.launch.scalar(tally) * worth for tally, worth in traffic.per_tally.items()])
            moved, self._tallied = moved + tallied - self._tallied, tallied
        if session.outermost and session.interrupts.mid_step:  # Python runs the step, and meters it whole.
            session.outermost.compiled_bytes[self._routine.span] += moved
        else:
            session.report.effective_bytes += moved

    def run_once(self) -> Ending | None:
        """Run a region that is no loop. None if Python has to run it, in which case nothing has changed."""
        session, interrupts = self._session, self._session.interrupts
        if self._direct is not None:
            ending = self._call_directly(self._direct)
        else:
            with self.shield():
                ending = self.commit() if self.advance(_ONCE, True, interrupts.request) else None
            self.raise_if_stopped()
            ending = ending or self._hand_over()
            self._routine.launches += 1
            if self._routine.launches == _LAUNCHES_BEFORE_DIRECT:
                self._prepare_direct_call()
        if not session.outermost:
            session.pending_warnings.flush()
        if interrupts.pending:
            interrupts.deliver()
        return ending

    def _hand_over(self) -> Ending | None:
        if self.batches.handover is Handover.REPLAY:
            return self.replay()
        self._session.mirrors.release()
        return None

    def _prepare_direct_call(self) -> None:
        ready, capture = self.ready, self.ready.lowered.capture
        needs_more = ready.concurrent.signals or ready.lowered.at_risk or self._session.options.check
        is_timed = ready.lowered.estimates.is_open_ended
        if isinstance(self.launch, ResumableLaunch) and not (needs_more or is_timed):
            self._routine.direct = self.launch.direct_call(capture.parameters, capture.arrays)

    def _call_directly(self, call: DirectCall) -> Ending | None:
        session, routine, values = self._session, self._routine, self.ready.match.values
        session.interrupts.is_shielded = True
        try:
            began = time.perf_counter()
            self.launch = finished = call(values)
            session.recorder.record.compiled_seconds += time.perf_counter() - began
            if finished is None:
                routine.direct = None  # A launch tells the host what is short.
                return None
            if finished.is_plain:
                if policy := routine.policy:
                    policy.ledger.work += policy.work
            else:
                self.batches = Batches(session, self.ready, routine, finished)
            ending = None
            if finished.is_plain or self.batches.judge_direct_call():
                if routine.listed_in is not session.report.kernels:
                    self._list_in_report()
                self._count(1)
                ending = routine.bindings.bind(finished, values, session.mirrors)
        finally:
            session.interrupts.is_shielded = False
        if finished.interruption:
            self.raise_if_stopped()
        return ending or self._hand_over()

    def shield(self) -> Shield:
        """Hold interrupts and signal handlers back for as long as the variables lag behind the arrays."""
        session, ready = self._session, self.ready
        signals = ready.concurrent.signals
        before_handlers = session.mirrors.release if ready.is_contended or signals else None
        return session.interrupts.shield(signals, self._routine.may_abandon, before_handlers)

    def raise_if_stopped(self) -> None:
        launch = self.launch
        if launch.abandoned or launch.interruption:
            self._session.interrupts.pending = 0
            error = launch.interruption or KeyboardInterrupt()
            if launch.abandoned:
                error.add_note(_STOPPED_INSIDE)
            raise error

    def replay(self, item: int = 0) -> Ending:
        """Run the region, or the iteration for `item`, in NumPy."""
        self._session.mirrors.release()
        self._session.recorder.array_work += 1
        self._session.recorder.launches += 1
        self._list_in_report()
        return replay(self.ready.region, self.ready.lowered.capture.count, self.ready.match.values, item)

    def changed_by_others(self) -> set[tuple[int, Any]]:
        """The variables, attributes and items that the launch read at its start, and that others have set."""
        values, changed = self.ready.match.values, set()
        for entry, _, (holder, key), _ in self.ready.match.guards.steps_of(fetch):
            place = id(values[holder]), values[key]
            if _holds_another(values[holder], values[key], self._bound.get(place, values[entry])):
                changed.add(place)
        return changed

    def is_stale(self) -> bool:
        """Whether another thread has changed something that the code took as given."""
        match = self.ready.match
        return bool(self.changed_by_others()) or not match.guards.still_holds(match.values, fetch)

    def commit(self, spared: Container[tuple[int, Any]] = ()) -> Ending:
        """Bind the user's variables. After an abandoned iteration, they get the values of its start."""
        values, mirrors = self.ready.match.values, self._session.mirrors
        return self._routine.bindings.bind(self.launch, values, mirrors, spared, self._bound)


def _holds_another(holder: Any, key: Any, value: Any) -> bool:
    try:
        return fetch(holder, key) is not value
    except IndexError:  # A list has shrunk.
        return True
