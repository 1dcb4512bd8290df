"""What rewritten code calls. There is one `Frame` for each running cell or opened function.

Each hook that answers "this ran compiled" leaves its result for `take`, and `operated` otherwise leaves
the operands. The templates in `rewrite` take them all before any other code of this frame can run.
"""

from __future__ import annotations

import functools
import operator
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import elision
from stencil_nb.compile.capture.state.environment import MISSING, fetch, store
from stencil_nb.compile.errors import Decline, LeftToBlas, OutOfThreads, TargetError, WouldRaise
from stencil_nb.runtime.dispatch.sites import Plain, Ready, Site
from stencil_nb.runtime.host import check, duck_arrays, escape, fallbacks
from stencil_nb.runtime.host.loop import RunningLoop
from stencil_nb.runtime.launch.start import Flow, Running
from stencil_nb.runtime.rewrite.functions import opened
from stencil_nb.runtime.rewrite.site_table import Operation, Script
from stencil_nb.runtime.rewrite.templates import operand_name
from stencil_nb.runtime.session.session import Session

Pending = tuple[Site, str | LeftToBlas, bool, float]
"""An operation that Python is running: its site, why, whether it is surely array work, and when it began."""


class Frame:
    operator = operator
    key = np.s_

    def __init__(
        self,
        session: Session,
        script: Script,
        namespace: dict[str, Any],
        local: Any,
        exempt: bool = False,
        transparent: bool = False,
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
        self._exempt, self._transparent = exempt, transparent
        self.release = session.mirrors.release
        self._stash: list[Any] = []
        self._skip = 0
        self._shortage = ""
        """Why the last compiled code could not start, if it could not."""
        self._known_plain = range(0)

    def take(self) -> Any:
        """The next of the values that the last offer left."""
        return self._stash.pop()

    def _holder(self, name: str) -> Any:
        namespace, local = self.roots
        if isinstance(local, tuple):
            return dict(zip(self._script.cell_names or (), local, strict=True)).get(name, namespace)
        return local if local and name in local else namespace

    def lookup(self, name: str) -> Any:
        value = fetch(self._holder(name), name)
        if value is MISSING:
            raise KeyError(name)
        return value

    def assign(self, name: str, value: Any) -> None:
        store(self._holder(name), name, value)

    def is_local(self, name: str) -> bool:
        return self._holder(name) is not self.roots[0]

    def variables(self) -> Iterator[Any]:
        namespace, local = self.roots
        yield from list(namespace.values())
        yield from (
            (fetch(cell, None) for cell in local) if isinstance(local, tuple) else (local or {}).values()
        )

    def prepare(self, ready: Ready) -> Running | None:
        self._shortage = ""
        try:
            return Running(self.session, ready)
        except TargetError:
            raise
        except OutOfThreads as error:  # The next offer gets code that needs none.
            self.session.threads, self._shortage = 1, str(error)
        except MemoryError:  # NumPy needs less at once, or raises this on the right line.
            if ready.lowered.program.sharded:  # The other ranks have started, and cannot follow.
                raise
            self._shortage = "there was not enough memory to run it compiled"
        return None

    def _launch(self, site: Site, ready: Ready | Plain | Decline) -> Flow | None:
        running = self.prepare(ready) if isinstance(ready, Ready) else None
        if running and self.session.options.check:
            return check.run_checked(self, site, running)
        return running.run_once() if running else None

    def set_flow(self, flow: Flow) -> None:
        self.flow, self._stash = flow[0], [flow[1]]

    def runs(self, number: int) -> bool:
        """Whether Python has to run a statement. If not, it has run compiled, perhaps with those after it."""
        if self._skip:
            self._skip -= 1
            return False
        self.plain = self.session.idle or number in self._known_plain
        if self.plain:
            return True
        site = self._sites[number].first_alone if self.session.checker.is_narrowing else self._sites[number]
        ready = site.offer(self.session, self.roots)
        self.plain = isinstance(ready, Plain)
        self._known_plain = range(number + 1, number + (ready.count if isinstance(ready, Plain) else 0))
        if isinstance(ready, Ready) and (flow := self._launch(site, ready)):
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
        site = self._sites[number]
        flow = None if self.session.idle else self._launch(site, site.offer(self.session, self.roots))
        if flow:
            self._stash = [flow[1]]
            self.release()
        return flow is not None

    def sealed(self, number: int, exact: bool) -> bool:
        """As `evaluated`, but data stays on the device if the whole expression is understood.

        Where it is `plain`, Python can evaluate it without reading an array.
        """
        site, self.plain = self._sites[number], self.session.idle
        if self.plain or not self.session.mirrors:
            return False
        ready = site.offer(self.session, self.roots)
        self.plain = isinstance(ready, Plain)
        is_wanted = isinstance(ready, Ready) and (ready.lowered.is_exact or not exact)
        if is_wanted and (flow := self._launch(site, ready)):
            self._stash = [flow[1]]
            return True
        if not self.plain:
            self.release()
        return False

    def exposed(self, value: Any) -> Any:
        """A value that Python is about to test or print."""
        if not escape.is_inert(value):
            self.release()
        return value

    def unpacked(self, value: Any) -> Any:
        if type(value) not in (tuple, list):
            self.release()
        return value

    def output(self, function: Any) -> Any:
        """The callee of a statement that prints or appends."""
        if escape.is_plain_output(function):
            return function

        def after_releasing(*args: Any, **keywords: Any) -> Any:
            self.release()
            return self.exempted(function)(*args, **keywords)

        return after_releasing

    def getting(self, owner: Any, name: str) -> None:
        if self.session.mirrors and not escape.is_plain_attribute(owner, name):
            self.release()

    def returning(self) -> None:
        if not self._transparent:
            self.release()

    def operated(self, number: int, *operands: Any) -> bool:
        """Whether one operation has run compiled. Its value is then left to take, or else its operands."""
        site, operation = self._sites[number], self._script.operations[number]
        outcome: Ready | Plain | Decline | None = None
        transparent = number in self._script.transparent
        if not self.session.idle and fallbacks.is_possible(operation, operands):
            if operation is Operation.ARITHMETIC and elision.may_show(*operands):
                outcome = Decline(elision.UNKNOWN)  # Only Python knows whether an operand is a temporary.
            else:
                named = {operand_name(k): value for k, value in enumerate(operands)}
                outcome = site.offer(self.session, (self.roots[0], named))
            if flow := self._launch(site, outcome):
                self._stash = [flow[1]]
                if not transparent:
                    self.release()
                return True
        self._stash, self.pending = list(reversed(operands)), None
        entered = self._enter(operands[0], self._exempt, transparent) if operation is Operation.CALL else None
        if transparent and isinstance(entered, Decline | None):
            self.release()
        if not isinstance(entered, Decline | None):
            self._stash[-1] = entered
        elif isinstance(outcome, LeftToBlas) and entered is None:
            if outcome.einsum:
                self._stash[-1] = _replacing(operands[0], np.einsum, outcome.einsum)
            self.pending = site, outcome, True, time.perf_counter()
        elif (
            self.session.idle or (self._exempt and self.session.options.strict) or isinstance(outcome, Plain)
        ):
            pass
        elif isinstance(outcome, Ready | WouldRaise):
            # It is a fallback only if NumPy does not raise after all.
            shortage = self._shortage if isinstance(outcome, Ready) else ""
            self.pending = site, shortage or "this case has no compiled form", True, time.perf_counter()
        elif outcome:
            reason = (entered or outcome).reason
            self.session.fall_back(reason, site.span)
            self.pending = site, reason, True, time.perf_counter()
        elif operation is Operation.CALL and fallbacks.may_create(operands[0]):
            self.pending = (
                site,
                f"{self._script.callees[number]} has no compiled form",
                False,
                time.perf_counter(),
            )
        return False

    def is_property(self, number: int, *operands: Any) -> bool:
        """Whether an attribute is got or set by a function of the user's, which is then left to take, opened.

        The operands are the value to store, if there is one, and the owner. Otherwise they are left to take.
        """
        *stored, owner = operands
        self._stash, self.pending = [owner, *stored], None
        if type(owner) in (types.ModuleType, types.SimpleNamespace) or self.session.idle:
            return False
        name = self._script.attributes[number]
        accessor = fallbacks.users_accessor(owner, name, "fset" if stored else "fget")
        entered = self._enter(accessor, self._exempt) if accessor else None
        if not isinstance(entered, Decline | None):
            self._stash = [*stored, types.MethodType(entered, owner)]
            return True
        is_exempt = self._exempt and self.session.options.strict
        if not is_exempt and (entered or fallbacks.runs_array_code(owner, name, *stored)):
            reason = entered.reason if entered else f"{type(owner).__name__}.{name} has no compiled form"
            self.pending = self._sites[number], reason, bool(stored and not entered), time.perf_counter()
        return False

    def after(self, pending: Pending | None, result: Any) -> Any:
        """Charge the time of an operation that ran in NumPy to its line."""
        if pending:
            site, reason, certain, start = pending
            if isinstance(reason, LeftToBlas):
                self.session.call_blas(reason.reason, site.span).seconds += time.perf_counter() - start
            elif certain or duck_arrays.is_array(result):
                self.session.fall_back(reason, site.span).seconds += time.perf_counter() - start
        return result

    def watched(self, function: Any) -> Any:
        """A callee in a statement that runs as it is. While NumPy runs, its loops are still watched."""
        entered = self._enter(function, self._exempt) if self.session.idle else None
        return function if isinstance(entered, Decline | None) else entered

    def exempted(self, function: Any) -> Any:
        """A callee in the arguments of `print` or `append`. It is offered, but is never a fallback."""
        entered = self._enter(function, True)
        return function if isinstance(entered, Decline | None) else entered

    def _enter(self, function: Any, exempt: bool, transparent: bool = False) -> Any:
        """The opened form of one of the user's functions, why it has none, or None for any other callable."""
        kind = type(function)
        if kind is types.FunctionType:
            return (
                open_function(self.session, function, exempt, transparent)
                if fallbacks.is_users(function)
                else None
            )
        is_bound = kind is types.MethodType
        inner = (
            function.func if kind is functools.partial else function.__func__ if is_bound else kind.__call__
        )
        entered = (
            self._enter(inner, exempt, transparent)
            if kind is functools.partial or type(inner) is types.FunctionType
            else None
        )
        if isinstance(entered, Decline | None):
            return entered
        if kind is functools.partial:
            return functools.partial(entered, *function.args, **function.keywords)
        return types.MethodType(entered, function.__self__ if is_bound else function)

    def loop(self, number: int) -> RunningLoop:
        return RunningLoop(self, self._sites[number])

    def iterations(self, iterable: Iterable[Any]) -> Iterable[Any]:
        return self.loops[-1].iterations(iterable)

    def tested(self) -> bool:
        """Whether compiled code has made the `while` loop's next test. Its result is then left to take."""
        loop = self.loops[-1]
        verdict, loop.verdict = loop.verdict, None
        self._stash = [verdict]
        return verdict is not None

    def ran_compiled(self) -> bool:
        return self.loops[-1].ran_compiled()


def _replacing(callee: Any, old: Any, new: Any) -> Any:
    if type(callee) is functools.partial:
        return functools.partial(_replacing(callee.func, old, new), *callee.args, **callee.keywords)
    return new if callee is old else callee


def open_function(
    session: Session, function: types.FunctionType, exempt: bool = False, transparent: bool = False
) -> types.FunctionType | Decline:
    def enter(script: Script, namespace: dict[str, Any], cells: tuple[types.CellType, ...]) -> Frame:
        return Frame(session, script, namespace, cells, exempt, transparent)

    return opened(function, session, enter)
