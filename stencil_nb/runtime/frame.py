"""What rewritten code calls. There is one `Frame` for each running cell or opened function."""

from __future__ import annotations

import operator
import time
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.world import MISSING, fetch
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.runtime import array_work
from stencil_nb.runtime.launching import Flow, Running
from stencil_nb.runtime.looping import RunningLoop
from stencil_nb.runtime.opening import opened
from stencil_nb.runtime.rewrite import Operation, Script
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.sites import Plain, Ready, Site

Pending = tuple[Site, str, bool, float]
"""An operation that Python is running: its site, why, whether it is surely array work, and when it began."""


class Frame:
    operator = operator
    key = np.s_

    def __init__(
        self, session: Session, script: Script, namespace: dict[str, Any], local: Any, exempt: bool = False
    ) -> None:
        self.session = session
        self.roots = namespace, local
        self.loops: list[RunningLoop] = []
        self.plain = False
        """The statement that Python is about to run has no part worth offering."""
        self.flow: str | None = None
        self.pending: Pending | None = None
        self.held: dict[int, Any] = {}
        """Intermediate values of a statement that has been taken apart."""
        self._script, self._sites = script, script.sites
        self._exempt = exempt
        self._stash: list[Any] = []
        self._skip = 0
        self._known_plain = range(0)

    def take(self) -> Any:
        """The next of the values that the last offer left."""
        return self._stash.pop()

    def lookup(self, name: str) -> Any:
        namespace, local = self.roots
        if isinstance(local, tuple):
            local = dict(
                zip(self._script.cell_names or (), (fetch(cell, None) for cell in local), strict=True)
            )
        value = local[name] if local and name in local else namespace[name]
        if value is MISSING:
            raise KeyError(name)
        return value

    def prepare(self, ready: Ready) -> Running | None:
        try:
            return Running(self.session, ready)
        except MemoryError:  # NumPy needs less at once, or raises this on the right line.
            return None

    def _launch(self, ready: Ready | Plain | Decline) -> Flow | None:
        running = self.prepare(ready) if isinstance(ready, Ready) else None
        return running.run_once() if running else None

    def set_flow(self, flow: Flow) -> None:
        self.flow, self._stash = flow[0], [flow[1]]

    def runs(self, number: int) -> bool:
        """Whether Python has to run a statement. If not, it has run compiled, perhaps with those after it."""
        if self._skip:
            self._skip -= 1
            return False
        self.plain = number in self._known_plain
        if self.plain:
            return True
        ready = self._sites[number].offer(self.session, self.roots)
        self.plain = isinstance(ready, Plain)
        self._known_plain = range(number + 1, number + (ready.count if isinstance(ready, Plain) else 0))
        if isinstance(ready, Ready) and (flow := self._launch(ready)):
            self.set_flow(flow)
            self._skip = ready.lowered.capture.count - 1
            return False
        return True

    def leaves(self, flag: str) -> bool:
        """Whether compiled code has reached this kind of jump, which Python now has to make."""
        if self.flow != flag or self._skip:
            return False
        self.flow = None
        return True

    def evaluated(self, number: int) -> bool:
        """Whether an expression has run compiled. Its value is then left to take."""
        flow = self._launch(self._sites[number].offer(self.session, self.roots))
        if flow:
            self._stash = [flow[1]]
        return flow is not None

    def operated(self, number: int, *operands: Any) -> bool:
        """Whether one operation has run compiled. Its value is then left to take, or else its operands."""
        site, operation = self._sites[number], self._script.operations[number]
        function = operands[0] if operation is Operation.CALL else None
        outcome: Ready | Plain | Decline | None = None
        if surely := array_work.is_possible(operation, operands):
            outcome = site.offer(
                self.session, ({}, {f"operand_{k}": value for k, value in enumerate(operands)})
            )
            if flow := self._launch(outcome):
                self._stash = [flow[1]]
                return True
        self._stash = list(reversed(operands))
        self.pending = None
        if function is not None:
            entered = self._enter(function, self._exempt)
            if not isinstance(entered, Decline | None):
                self._stash[-1] = entered
                return False
            outcome = entered or outcome
        if outcome is None and function is not None and array_work.may_create(function):
            outcome = Decline(f"{self._script.callees[number]} has no compiled form")
        if isinstance(outcome, Ready):
            outcome, surely = Decline("a run-time check failed, or memory is short"), False
        if (
            isinstance(outcome, Decline)
            and not isinstance(outcome, WouldRaise)
            and not (self._exempt and self.session.options.strict)
        ):
            if surely:
                self.session.fall_back(outcome.reason, site.span)
            self.pending = site, outcome.reason, surely, time.perf_counter()
        return False

    def after(self, pending: Pending | None, result: Any) -> Any:
        """Charge the time of an operation that ran in NumPy to its line."""
        if pending:
            site, reason, certain, start = pending
            if certain or isinstance(result, np.ndarray):
                self.session.fall_back(reason, site.span).seconds += time.perf_counter() - start
        return result

    def callee(self, function: Any) -> Any:
        """A function in a part that is not offered, such as `print`'s arguments. Its loops still are."""
        entered = self._enter(function, True)
        return function if isinstance(entered, Decline | None) else entered

    def _enter(self, function: Any, exempt: bool) -> Any:
        """The opened form of one of the user's functions, why it has none, or None for any other callable."""
        if type(function) is types.MethodType:
            entered = self._enter(function.__func__, exempt)
            return (
                entered
                if isinstance(entered, Decline | None)
                else types.MethodType(entered, function.__self__)
            )
        return open_function(self.session, function, exempt) if array_work.is_users(function) else None

    def loop(self, number: int) -> RunningLoop:
        return RunningLoop(self, self._sites[number])

    def trips(self, iterable: Iterable[Any]) -> Iterable[Any]:
        return self.loops[-1].trips(iterable)

    def ran_compiled(self) -> bool:
        return self.loops[-1].ran_compiled()


def open_function(
    session: Session, function: types.FunctionType, exempt: bool = False
) -> types.FunctionType | Decline:
    def enter(script: Script, namespace: dict[str, Any], cells: tuple[types.CellType, ...]) -> Frame:
        return Frame(session, script, namespace, cells, exempt)

    return opened(function, session.compiles, enter)
