"""What rewritten code calls. There is one `Frame` for each running cell or opened function.

Each hook that answers "this ran compiled" leaves its result for `take`, and `try_operation` otherwise leaves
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
from stencil_nb.runtime.dispatch.sites import Ready, Site, Skip
from stencil_nb.runtime.host import check, duck_arrays, escape, fallbacks
from stencil_nb.runtime.host.loop import RunningLoop
from stencil_nb.runtime.launch.start import Flow, Running
from stencil_nb.runtime.rewrite.functions import instrumented
from stencil_nb.runtime.rewrite.site_table import Operation, SiteTable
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
        table: SiteTable,
        namespace: dict[str, Any],
        local: Any,
        exempt: bool = False,
        keeps_device_data: bool = False,
    ) -> None:
        self.session = session
        self.roots = namespace, local
        self.loops: list[RunningLoop] = []
        self.runs_as_written = False
        """The statement that Python is about to run has no part worth offering."""
        self.flow: str | None = None
        self.pending: Pending | None = None
        self.temporaries: dict[int, Any] = {}
        """Intermediate values of a statement that has been taken apart."""
        self._table, self._sites = table, table.sites
        self._exempt, self._keeps_device_data = exempt, keeps_device_data
        self.sync_to_host = session.mirrors.release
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
            return dict(zip(self._table.cell_names or (), local, strict=True)).get(name, namespace)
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

    def _launch(self, site: Site, ready: Ready | Skip | Decline) -> Flow | None:
        running = self.prepare(ready) if isinstance(ready, Ready) else None
        if running and self.session.options.check:
            return check.run_checked(self, site, running)
        return running.run_once() if running else None

    def set_flow(self, flow: Flow) -> None:
        self.flow, self._stash = flow[0], [flow[1]]

    def needs_python(self, number: int) -> bool:
        """Whether Python has to run a statement. If not, it has run compiled, perhaps with those after it."""
        if self._skip:
            self._skip -= 1
            return False
        self.runs_as_written = self.session.idle or number in self._known_plain
        if self.runs_as_written:
            return True
        site = self._sites[number].first_alone if self.session.checker.is_narrowing else self._sites[number]
        ready = site.offer(self.session, self.roots)
        self.runs_as_written = isinstance(ready, Skip)
        self._known_plain = range(number + 1, number + (ready.count if isinstance(ready, Skip) else 0))
        if isinstance(ready, Ready) and (flow := self._launch(site, ready)):
            self.set_flow(flow)
            self._skip = ready.lowered.capture.count - 1
            return False
        return True

    def must_jump(self, flag: str) -> bool:
        """Whether compiled code has reached this kind of jump, which Python now has to make."""
        if self.flow != flag or self._skip:
            return False
        self.flow = None
        return True

    def try_expression(self, number: int) -> bool:
        """Whether an expression has run compiled. Its value is then left to take."""
        site = self._sites[number]
        flow = None if self.session.idle else self._launch(site, site.offer(self.session, self.roots))
        if flow:
            self._stash = [flow[1]]
            self.sync_to_host()
        return flow is not None

    def try_on_device(self, number: int, exact: bool) -> bool:
        """As `try_expression`, but data stays on the device if the whole expression is understood.

        Where it is `runs_as_written`, Python can evaluate it without reading an array.
        """
        site, self.runs_as_written = self._sites[number], self.session.idle
        if self.runs_as_written or not self.session.mirrors:
            return False
        ready = site.offer(self.session, self.roots)
        self.runs_as_written = isinstance(ready, Skip)
        is_wanted = isinstance(ready, Ready) and (ready.lowered.is_exact or not exact)
        if is_wanted and (flow := self._launch(site, ready)):
            self._stash = [flow[1]]
            return True
        if not self.runs_as_written:
            self.sync_to_host()
        return False

    def sync_if_array(self, value: Any) -> Any:
        """A value that Python is about to test or print."""
        if not escape.is_array_free(value):
            self.sync_to_host()
        return value

    def sync_before_unpacking(self, value: Any) -> Any:
        if type(value) not in (tuple, list):
            self.sync_to_host()
        return value

    def output_callee(self, function: Any) -> Any:
        """The callee of a statement that prints or appends."""
        if escape.is_plain_output(function):
            return function

        def after_releasing(*args: Any, **keywords: Any) -> Any:
            self.sync_to_host()
            return self.exempt_callee(function)(*args, **keywords)

        return after_releasing

    def sync_before_getattr(self, owner: Any, name: str) -> None:
        if self.session.mirrors and not escape.is_plain_attribute(owner, name):
            self.sync_to_host()

    def sync_on_return(self) -> None:
        if not self._keeps_device_data:
            self.sync_to_host()

    def try_operation(self, number: int, *operands: Any) -> bool:
        """Whether one operation has run compiled. Its value is then left to take, or else its operands."""
        site, operation = self._sites[number], self._table.operations[number]
        outcome: Ready | Skip | Decline | None = None
        keeps_device_data = number in self._table.keeps_device_data
        if not self.session.idle and fallbacks.is_possible(operation, operands):
            if operation is Operation.ARITHMETIC and elision.may_show(*operands):
                outcome = Decline(elision.UNKNOWN)  # Only Python knows whether an operand is a temporary.
            else:
                named = {operand_name(k): value for k, value in enumerate(operands)}
                outcome = site.offer(self.session, (self.roots[0], named))
            if flow := self._launch(site, outcome):
                self._stash = [flow[1]]
                if not keeps_device_data:
                    self.sync_to_host()
                return True
        self._stash, self.pending = list(reversed(operands)), None
        entered = (
            self._enter(operands[0], self._exempt, keeps_device_data) if operation is Operation.CALL else None
        )
        if keeps_device_data and isinstance(entered, Decline | None):
            self.sync_to_host()
        if not isinstance(entered, Decline | None):
            self._stash[-1] = entered
        elif isinstance(outcome, LeftToBlas) and entered is None:
            if outcome.einsum:
                self._stash[-1] = _replacing(operands[0], np.einsum, outcome.einsum)
            self.pending = site, outcome, True, time.perf_counter()
        elif self.session.idle or (self._exempt and self.session.options.strict) or isinstance(outcome, Skip):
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

    def try_property(self, number: int, *operands: Any) -> bool:
        """Whether an attribute is got or set by a function of the user's, which is then left to take, opened.

        The operands are the value to store, if there is one, and the owner. Otherwise they are left to take.
        """
        *stored, owner = operands
        self._stash, self.pending = [owner, *stored], None
        if type(owner) in (types.ModuleType, types.SimpleNamespace) or self.session.idle:
            return False
        name = self._table.attributes[number]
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

    def finish(self, pending: Pending | None, result: Any) -> Any:
        """Charge the time of an operation that ran in NumPy to its line."""
        if pending:
            site, reason, certain, start = pending
            if isinstance(reason, LeftToBlas):
                self.session.call_blas(reason.reason, site.span).seconds += time.perf_counter() - start
            elif certain or duck_arrays.is_array(result):
                self.session.fall_back(reason, site.span).seconds += time.perf_counter() - start
        return result

    def callee(self, function: Any) -> Any:
        """A callee in a statement that runs as it is. While NumPy runs, its loops are still watched."""
        entered = self._enter(function, self._exempt) if self.session.idle else None
        return function if isinstance(entered, Decline | None) else entered

    def exempt_callee(self, function: Any) -> Any:
        """A callee in the arguments of `print` or `append`. It is offered, but is never a fallback."""
        entered = self._enter(function, True)
        return function if isinstance(entered, Decline | None) else entered

    def _enter(self, function: Any, exempt: bool, keeps_device_data: bool = False) -> Any:
        """The opened form of one of the user's functions, why it has none, or None for any other callable."""
        kind = type(function)
        if kind is types.FunctionType:
            return (
                instrument(self.session, function, exempt, keeps_device_data)
                if fallbacks.is_users(function)
                else None
            )
        is_bound = kind is types.MethodType
        inner = (
            function.func if kind is functools.partial else function.__func__ if is_bound else kind.__call__
        )
        entered = (
            self._enter(inner, exempt, keeps_device_data)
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

    def try_test(self) -> bool:
        """Whether compiled code has made the `while` loop's next test. Its result is then left to take."""
        loop = self.loops[-1]
        verdict, loop.verdict = loop.verdict, None
        self._stash = [verdict]
        return verdict is not None

    def try_iterations(self) -> bool:
        return self.loops[-1].try_iterations()


def _replacing(callee: Any, old: Any, new: Any) -> Any:
    if type(callee) is functools.partial:
        return functools.partial(_replacing(callee.func, old, new), *callee.args, **callee.keywords)
    return new if callee is old else callee


def instrument(
    session: Session, function: types.FunctionType, exempt: bool = False, keeps_device_data: bool = False
) -> types.FunctionType | Decline:
    def enter(table: SiteTable, namespace: dict[str, Any], cells: tuple[types.CellType, ...]) -> Frame:
        return Frame(session, table, namespace, cells, exempt, keeps_device_data)

    return instrumented(function, session, enter)
