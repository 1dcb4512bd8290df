"""Start compiled code, and turn what it leaves into the user's variables."""

import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.backends import Executable, Launch, Request
from stencil_nb.compile.backends.mirrors import Placement
from stencil_nb.compile.capture.scopes import FLAGS, RESULT
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import Array, Items, Kept, Method, Native, Ragged, Value, tier_type
from stencil_nb.compile.capture.world import Place, store
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.rollback import Rollback
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.sites import Ready

Flow = tuple[str | None, Any]
"""Which of `break`, `continue` and `return` left the region, and the returned value."""


class Running:
    """One launch of a region. Making it allocates, and changes nothing."""

    def __init__(self, session: Session, ready: Ready) -> None:
        self._session, self.ready = session, ready
        self._capture = ready.lowered.capture
        self._tallied = 0
        self.launch = self._start(ready.build.main, self._capture.arrays)
        self._rollback = None
        if ready.lowered.at_risk is not None:
            arrays = (
                [] if ready.build.main.device else [ready.values[entry] for entry in ready.lowered.at_risk]
            )
            written = [array for array in arrays if array.flags.writeable]
            self._rollback = Rollback(self.launch, written, not ready.lowered.program.spread)

    @property
    def failed(self) -> bool:
        """Python has to run the next trip."""
        return self._rollback is not None and self._rollback.failed

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        before = self.launch.device_seconds
        if self._rollback:
            trips = self._rollback.advance(counters, request)
        else:
            trips = self.launch.advance(counters, final, request)
        self._session.report.device_seconds += self.launch.device_seconds - before
        if trips:
            self._account(trips)
        return trips

    def binds(self, names: set[str] | None) -> bool:
        """Whether `commit` sets any of these names. None stands for all."""
        return names is None or any(place.key in names for place in self._capture.bindings)

    def rehearsal(self) -> Launch | None:
        return self._start(self.ready.build.rehearsal, {}) if self.ready.build.rehearsal else None

    def _start(self, executable: Executable, buffers: Mapping[Buffer, tuple[int, int]]) -> Launch:
        values = self.ready.values
        scalars = {variable: values[entry] for variable, entry in self._capture.parameters.items()}
        arrays = {
            buffer: Placement([values[entry] for entry in self._capture.members[buffer]], distance)
            for buffer, (_, distance) in buffers.items()
        }
        return executable.start(scalars, arrays, self._session.mirrors)

    def _account(self, trips: int) -> None:
        session, report, lowered = self._session, self._session.report, self.ready.lowered
        loop, outer, main = lowered.program.loop, session.outermost, self.ready.build.main
        in_a_python_trip = outer is not None and session.interrupts.mid_step
        if session.is_new(lowered):
            report._sources.append(lowered.lister(session.options.wishes))
            report._traffic = (
                lowered.traffic.description if loop and not in_a_python_trip else report._traffic
            )
            report.threads = max(report.threads, main.threads)
            report._device = main.device
        if session.is_new((lowered, main.revision)):
            for summary in main.kernels:
                session.list_kernel(summary, loop is not None)
        tallied = sum(self.launch.scalar(tally) * worth for tally, worth in lowered.traffic.per_tally.items())
        moved = trips * lowered.traffic.per_step + tallied - self._tallied
        if outer and in_a_python_trip:
            outer.meter.compiled[loop.span if loop else None] += moved
        else:
            report.effective_bytes += moved
        self._tallied = tallied
        session.array_work += 1

    def run_once(self) -> Flow | None:
        """None if a check failed, in which case nothing has changed."""
        interrupts = self._session.interrupts
        with interrupts.shield():
            flow = self.commit() if self.advance(range(1), True, lambda: Request.CONTINUE) else None
        if self.launch.interruption:
            raise self.launch.interruption
        interrupts.deliver()
        return flow

    def commit(self) -> Flow:
        """Bind the user's variables. After an abandoned trip, they are those of its start."""
        made: dict[int, Any] = {}
        shortage = None
        bindings: dict[Place, Any] = (
            self._capture.carried if self.launch.abandoned else self._capture.bindings
        )
        for place, value in bindings.items():
            if isinstance(value, Kept):
                case = self.launch.scalar(value.tag)
                if not case:
                    continue
                value = value.options[case - 1]
            assert place.holder is not None
            try:
                store(self.ready.values[place.holder.entry], place.key, self._object(value, made))
            except MemoryError as error:  # The other names still have to match the arrays.
                shortage = error
        if shortage:
            raise shortage
        flow = self._capture.flow
        flag = next(
            (flag for flag in FLAGS if not self.launch.abandoned and self._object(flow[flag], made)), None
        )
        return flag, self._object(flow[RESULT], made) if flag == FLAGS[-1] else None

    def _object(self, value: Value, made: dict[int, Any]) -> Any:
        """`made` gives one object to names that held one value."""
        if isinstance(value, Known):
            return self.ready.values[value.entry]
        if id(value) not in made:
            made[id(value)] = self._make(value, made)
        return made[id(value)]

    def _make(self, value: Value, made: dict[int, Any]) -> Any:
        match value:
            case Native(variable, kind):
                if value.tier:
                    kind = tier_type(value, self.launch.scalar(value.tier))
                number = kind(self.launch.scalar(variable))
                is_cupys = isinstance(number, np.generic) and variable in self.ready.lowered.from_cupy_arrays
                return sys.modules["cupy"].asarray(number) if is_cupys else number
            case Array(origin=Known() as known):
                return self._object(known, made)
            case Array(origin=(function, *arguments)) | Ragged(origin=(function, *arguments)):
                objects = [self._object(argument, made) for argument in arguments]
                if isinstance(value, Ragged):  # A mask is read to make it.
                    self._session.mirrors.download(*_arrays_in(objects))
                return function(*objects)
            case Array():
                return self.launch.array(value.buffer)
            case Items(kind, parts):
                items = [self._object(part, made) for part in parts]
                return kind(items) if kind in (tuple, list, dict) else kind(*items)
            case Method(owner, str(name)):
                return getattr(self._object(owner, made), name)
            case Method(owner, Known() as function):
                return types.MethodType(self._object(function, made), self._object(owner, made))
        raise AssertionError(value)


def _arrays_in(parts: Iterable[Any]) -> list[np.ndarray]:
    flat = (item for part in parts for item in (part if type(part) is tuple else (part,)))
    return [item for item in flat if isinstance(item, np.ndarray)]
