"""Start compiled code, and turn what it leaves into the user's variables."""

import contextlib
import sys
import time
import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.backends import Executable, Launch, Request
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.capture.state.environment import Location, fetch, store
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT, RETURNED
from stencil_nb.compile.capture.state.values import (
    Array,
    CompiledScalar,
    Items,
    Masked,
    Method,
    Tagged,
    Value,
    tagged_type,
)
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.batches import Batches, Handover
from stencil_nb.runtime.launch.replay import Ending, replay
from stencil_nb.runtime.session.session import Session

_STOPPED_INSIDE = "Stopped inside a step: arrays are partly updated, and names are as at its start."


class Running:
    """One launch of a region. Making it allocates, and changes nothing."""

    def __init__(self, session: Session, ready: Ready) -> None:
        self._session, self.ready = session, ready
        self._capture, self._values = ready.lowered.capture, ready.match.values
        self._tallied, self.started = 0, time.perf_counter()
        self._bound: dict[tuple[int, Any], Any] = {}
        """What `commit` has stored, by the identity of its holder and its key."""
        if ready.is_contended:
            session.mirrors.release()
        session.mirrors.is_contended = ready.is_contended
        self.launch = self._start(ready.build.main, self._capture.arrays)
        self.batches = Batches(session, ready, self.launch)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        before = self.launch.device_seconds
        iterations = self.batches.advance(counters, final, request)
        self._session.report.device_seconds += self.launch.device_seconds - before
        if iterations:
            self._list_in_report()
            self._count_traffic(iterations)
        return iterations

    def binds(self, names: set[str] | None) -> bool:
        """Whether `commit` sets any of these names. None stands for all."""
        return names is None or any(place.key in names for place in self._capture.bindings)

    def inspector(self) -> Launch | None:
        return self._start(self.ready.build.inspector, {}) if self.ready.build.inspector else None

    def _start(self, executable: Executable, buffers: Mapping[Buffer, tuple[int, int]]) -> Launch:
        scalars = {variable: self._values[entry] for variable, entry in self._capture.parameters.items()}
        arrays = {b: Placement(self.ready.arrays(b), distance) for b, (_, distance) in buffers.items()}
        return executable.start(scalars, arrays, self._session.mirrors)

    def _list_in_report(self) -> None:
        session, lowered, build = self._session, self.ready.lowered, self.ready.build
        recorder, report = session.recorder, session.report
        recorder.array_work += 1
        recorder.launches += 1
        if not recorder.is_new((lowered, build.main.revision)):
            return
        is_a_loop = lowered.program.loop is not None
        if recorder.is_new(lowered):
            recorder.record.listers.append(lowered.lister(session.options.settings))
            if is_a_loop and not (session.outermost and session.interrupts.mid_step):
                recorder.record.traffic = lowered.traffic.description
            report.target, report.threads = session.options.target, max(report.threads, build.main.threads)
            recorder.record.device = build.main.device
        recorder.list_kernels(build.kernels(), is_a_loop)

    def _count_traffic(self, iterations: int) -> None:
        session, traffic, tallied = self._session, self.ready.lowered.traffic, 0
        for tally, worth in traffic.per_tally.items():
            tallied += self.launch.scalar(tally) * worth
        moved, self._tallied = iterations * traffic.per_step + tallied - self._tallied, tallied
        if session.outermost and session.interrupts.mid_step:  # Python runs the step, and meters it whole.
            loop = self.ready.lowered.program.loop
            session.outermost.compiled_bytes[loop.span if loop else None] += moved
        else:
            session.report.effective_bytes += moved

    def run_once(self) -> Ending | None:
        """Run a region that is no loop. None if Python has to run it, in which case nothing has changed."""
        session, interrupts = self._session, self._session.interrupts
        with self.shield():
            ending = self.commit() if self.advance(range(1), True, interrupts.request) else None
        self.raise_if_stopped()
        if self.batches.handover is Handover.REPLAY:
            ending = self.replay()
        elif ending is None:
            session.mirrors.release()
        if not session.outermost:
            session.pending_warnings.flush()
        if interrupts.pending:
            interrupts.deliver()
        return ending

    def shield(self) -> contextlib.AbstractContextManager[None]:
        """Hold interrupts and signal handlers back for as long as the variables lag behind the arrays."""
        session, ready = self._session, self.ready
        may_abandon = not (ready.lowered.program.sharded or session.target.has_remote_ranks)
        before_handlers = session.mirrors.release if ready.is_contended or ready.concurrent.signals else None
        return session.interrupts.shield(ready.concurrent.signals, may_abandon, before_handlers)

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
        self._list_in_report()
        return replay(self.ready.region, self._capture.count, self._values, item)

    def changed_by_others(self) -> set[tuple[int, Any]]:
        """The variables, attributes and items that the launch read at its start, and that others have set."""
        return {
            (id(holder), key)
            for (holder, key), then in self.ready.match.guards.steps_of(fetch, self._values)
            if _holds_another(holder, key, self._bound.get((id(holder), key), then))
        }

    def is_stale(self) -> bool:
        """Whether another thread has changed something that the code took as given."""
        return bool(self.changed_by_others()) or not self.ready.match.guards.still_holds(self._values, fetch)

    def commit(self, spared: Container[tuple[int, Any]] = ()) -> Ending:
        """Bind the user's variables. After an abandoned iteration, they get the values of its start."""
        made: dict[int, Any] = {}
        shortage, capture = None, self._capture
        bindings: Iterable[tuple[Location, Value | Tagged]]
        bindings = capture.carried.items() if self.launch.abandoned else capture.bindings.items()
        if capture.set_at:  # A dict shows the order in which the run first set its keys.
            times = {place: self.launch.scalar(time) for place, time in capture.set_at.items()}
            bindings = sorted(bindings, key=lambda item: times.get(item[0], 0))
        for place, value in bindings:
            if isinstance(value, Tagged):
                case = self.launch.scalar(value.tag)
                if not case:
                    continue
                value = value.options[case - 1]
            assert place.holder is not None
            holder = self._values[place.holder.entry]
            if (id(holder), place.key) in spared:
                continue
            try:
                bound = self._bound[id(holder), place.key] = self._object(value, made)
                store(holder, place.key, bound)
            except MemoryError as error:  # The other names still have to match the arrays.
                shortage = error
        if shortage:
            raise shortage
        for flag in () if self.launch.abandoned else FLAGS:
            if self._object(capture.flow[flag], made):
                result = self._object(capture.flow[RESULT], made) if flag == RETURNED else None
                return Ending(flag, not self.launch.ended, result)
        return Ending(None, not self.launch.ended)

    def _object(self, value: Value, made: dict[int, Any]) -> Any:
        """`made` gives one object to names that held one value."""
        if isinstance(value, HostValue):
            return self._values[value.entry]
        if id(value) not in made:
            made[id(value)] = self._make(value, made)
        return made[id(value)]

    def _make(self, value: Value, made: dict[int, Any]) -> Any:
        match value:
            case CompiledScalar(variable, kind):
                if value.type_tag:
                    kind = tagged_type(value, self.launch.scalar(value.type_tag))
                number = kind(self.launch.scalar(variable))
                is_cupys = isinstance(number, np.generic) and variable in self.ready.lowered.from_cupy_arrays
                return sys.modules["cupy"].asarray(number) if is_cupys else number
            case Array(origin=HostValue() as known):
                return self._object(known, made)
            case Array(origin=(function, *arguments)) | Masked(origin=(function, *arguments)):
                objects = [self._object(argument, made) for argument in arguments]
                if isinstance(value, Masked):  # A mask is read to make it.
                    self._session.mirrors.download(*_arrays_in(objects))
                return function(*objects)
            case Array():
                return self.launch.array(value.buffer)
            case Items(kind, parts):
                items = [self._object(part, made) for part in parts]
                return kind(items) if kind in (tuple, list, dict) else kind(*items)
            case Method(owner, str(name)):
                return getattr(self._object(owner, made), name)
            case Method(owner, HostValue() as function):
                return types.MethodType(self._object(function, made), self._object(owner, made))
        raise AssertionError(value)


def _holds_another(holder: Any, key: Any, value: Any) -> bool:
    try:
        return fetch(holder, key) is not value
    except IndexError:  # A list has shrunk.
        return True


def _arrays_in(parts: Iterable[Any]) -> list[np.ndarray]:
    flat = (item for part in parts for item in (part if type(part) is tuple else (part,)))
    return [item for item in flat if isinstance(item, np.ndarray)]
