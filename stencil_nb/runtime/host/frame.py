"""The hooks that rewritten code calls. Each running cell or instrumented function has one `Frame`, `F`.

A hook has two things to give: whether the code at site `n` ran compiled, and the value. So it returns the
first, and pushes the second on a stack, which `F.take()` pops:

    a * b + c      ->      F.take() if F.try_expression(n) else <a * b + c, one operation at a time>
    a * b          ->      F.take() if F.try_operation(n, a, b) else F.finish(F.pending, F.take() * F.take())

When `try_operation` answers False it pushes the operands instead, so that Python does not evaluate `a` and
`b` twice. `F.pending` then describes the fallback, and `F.finish` charges the time to its line. One stack and
one `pending` are enough because each template reads both before any other code of the frame can run.

For a statement, the hook asks the opposite question, and a jump that compiled code has reached is made here:

    if x > 1: break      ->      if F.needs_python(n): <the statement>
                                 elif F.must_jump(BROKE): break
"""

import functools
import operator
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.objects import elision
from stencil_nb.compile.capture.syntax.rows import Rows
from stencil_nb.compile.errors import Decline, LeftToBlas, WouldRaise
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.outcomes import Outcome, Ready, Skip
from stencil_nb.runtime.dispatch.repeated_helpers import KeptApart
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.host import check, duck_arrays, fallbacks
from stencil_nb.runtime.host.callees import NOT_INSTRUMENTED, Call, hooked
from stencil_nb.runtime.host.frame_state import FrameState
from stencil_nb.runtime.host.laps import comprehension_items
from stencil_nb.runtime.host.loop import RunningLoop
from stencil_nb.runtime.host.sweeps import hooked_map
from stencil_nb.runtime.launch.replay import Ending, replay
from stencil_nb.runtime.reach.reachable import is_users
from stencil_nb.runtime.rewrite.site_table import Operation, SiteTable
from stencil_nb.runtime.rewrite.templates import operand_name
from stencil_nb.runtime.session.race import this_thread
from stencil_nb.runtime.session.session import Session

_OF_LIBRARIES = {types.BuiltinFunctionType, np.ufunc, type(np.roll)}
_WORTH_A_RACE = 1e-4
"""The seconds of NumPy's from which a region has a race of its own. Shorter ones count in their loop's."""
_WORTH_REWRITING = 0.03
"""With this much time for capture, `auto` takes declined statements apart from the next run or call on."""


class Pending(NamedTuple):
    """An operation that Python is running in the place of compiled code."""

    site: Site
    reason: str
    started: float
    is_surely_array_work: bool = True
    """If not, the operation is a fallback only if its result is an array."""
    is_left_to_blas: bool = False


class Frame(FrameState):
    # The templates reach these through the frame, since the user's namespace may hold neither.
    operator = operator
    key = np.s_
    iterator = staticmethod(Rows.called)

    def __init__(
        self, session: Session, table: SiteTable, namespace: dict[str, Any], local: Any, call: Call
    ) -> None:
        super().__init__(session, table, namespace, local)
        self._call = call
        self._sites = table.sites
        self.loops: list[RunningLoop] = []
        self.is_plain = False
        """The innermost running loop is in a lap."""
        self.ticket = None
        self.are_plain: dict[int, bool] = {}
        """The same for each comprehension, by its site."""
        self._was_declined = False
        self.runs_as_written = False
        """The code that Python is about to run has no part that is worth offering."""
        self.pending: Pending | None = None
        self.temporaries: dict[int, Any] = {}
        """The intermediate values of a statement that has been taken apart."""
        self._done_ahead = 0
        """How many of the next statements have already run, in the last compiled region."""
        self._skipped_sites = range(0)

    def _run(self, site: Site, outcome: Outcome | None) -> Ending | None:
        """Run the code, if there is any, and push its value. None if Python has to run it after all."""
        if not isinstance(outcome, Ready):
            return None
        session = self.session
        if session.may_go_plain and outcome.lowered.estimates.numpy_seconds > _WORTH_A_RACE:
            ending = self._launch(outcome) if session.needs_syncs else self._race(site, outcome)
        else:
            ending = self._launch(outcome)
        if ending:
            self._stack = [ending.value]
        return ending

    def _launch(self, ready: Ready) -> Ending | None:
        if not (running := self.start(ready)):
            return None
        return check.run_checked(self.session, running) if self.session.options.check else running.run_once()

    def _race(self, site: Site, ready: Ready) -> Ending | None:
        race, recorder = ready.build.race, self.session.recorder
        in_numpy, replaced, start = race.in_numpy, recorder.replaced_seconds, self.session.clock.seconds()
        ending: Ending | None
        if in_numpy:
            was_plain, this_thread.is_plain = this_thread.is_plain, True
            try:
                ending = replay(ready.region, ready.lowered.capture.count, ready.match.values, 0)
            finally:
                this_thread.is_plain = was_plain
        elif not (ending := self._launch(ready)):
            return None
        seconds = self.session.clock.seconds() - start
        race.record(1, seconds, recorder.replaced_seconds - replaced)
        if in_numpy:
            self.leave_to_numpy(site, race, seconds, ready.lowered)
        return ending

    def needs_python(self, number: int) -> bool:
        """Whether Python has to run a statement. If not, it has run compiled, perhaps with those after it."""
        if self._done_ahead:
            self._done_ahead -= 1
            return False
        if self.session.suspended or number in self._skipped_sites:
            self.runs_as_written = True
            return True
        site = self._sites[number].first_alone if self.session.is_bisecting else self._sites[number]
        outcome = site.offer(self.session, self.roots)
        self.runs_as_written = isinstance(outcome, Skip)
        self._skipped_sites = range(number + 1, number + (outcome.count if isinstance(outcome, Skip) else 0))
        if isinstance(outcome, Ready) and (ending := self._run(site, outcome)):
            self.jump, self._done_ahead = ending.jump, outcome.lowered.capture.count - 1
            return False
        self._was_declined = isinstance(outcome, Decline)
        tier_up = self.session.tier_up
        if (
            self._was_declined
            and tier_up
            and not (self._table.has_declines or isinstance(outcome, KeptApart))
        ):
            self._table.has_declines = tier_up.seconds_for_capture() > _WORTH_REWRITING
        return True

    def must_jump(self, flag: str) -> bool:
        """Whether compiled code has reached this kind of jump, which Python now has to make."""
        if self.jump != flag or self._done_ahead:
            return False
        self.jump = None
        return True

    def try_expression(self, number: int) -> bool:
        """True pushes the expression's value."""
        site = self._sites[number]
        if self.session.suspended or not self._run(site, site.offer(self.session, self.roots)):
            return False
        self.sync_to_host()
        return True

    def try_operation(self, number: int, *operands: Any) -> bool:
        """True pushes the operation's value. False pushes its operands, with a user's callee instrumented."""
        table, outcome = self._table, None
        operation, keeps_device_data = table.operations[number], number in table.keeps_device_data
        if operation is Operation.CALL and operands[0] is map and self._maps_with_hooks(*operands[1:2]):
            self._stack, self.pending = [*reversed(operands[1:]), self._map], None
            return False
        # A single operation has nothing to fuse with, so `auto` would never compile it.
        may_gain = not self.session.tier_up or (operation is Operation.CALL and is_users(operands[0]))
        if may_gain and not self.session.suspended and fallbacks.is_possible(operation, operands):
            outcome = self._offer_operation(number, operation, operands)
            if self._run(self._sites[number], outcome):
                if not keeps_device_data:
                    self.sync_to_host()
                return True
        self._stack, self.pending, callee = list(reversed(operands)), None, None
        if operation is Operation.CALL:
            callee = self._instrumented(operands[0], self._call.is_exempt, keeps_device_data)
        if not isinstance(callee, NOT_INSTRUMENTED):
            self._stack[-1] = callee  # Its own frame reports its fallbacks.
            return False
        if keeps_device_data:
            self.sync_to_host()
        if isinstance(outcome, LeftToBlas) and callee is None:
            self.pending = Pending(self._sites[number], outcome.reason, time.perf_counter(), True, True)
        elif not (self.session.suspended or self._is_excused or isinstance(outcome, Skip)):
            self._begin_fallback(number, outcome, callee, operands[0])
        return False

    def _offer_operation(self, number: int, operation: Operation, operands: tuple[Any, ...]) -> Outcome:
        if operation is Operation.ARITHMETIC and elision.may_show(*operands):
            return Decline(elision.UNKNOWN)  # Only Python knows whether an operand is a temporary.
        named = {operand_name(k): value for k, value in enumerate(operands)}
        return self._sites[number].offer(self.session, (self.roots[0], named))

    def _begin_fallback(
        self, number: int, outcome: Outcome | None, callee: Decline | None, first: Any
    ) -> None:
        site = self._sites[number]
        if isinstance(
            outcome, Ready | WouldRaise
        ):  # It is a fallback only if NumPy does not raise after all.
            shortage = self._shortage if isinstance(outcome, Ready) else ""
            if isinstance(outcome, Ready) and not shortage and walk.calls(outcome.lowered.program.body):
                return  # The library has warned, and Python calls it again for that.
            self.pending = Pending(
                site, shortage or "for these values or shapes, it has no compiled form", time.perf_counter()
            )
        elif isinstance(outcome, Decline):
            reason = (callee or outcome).reason
            self.session.fall_back(reason, site.span)
            self.pending = Pending(site, reason, time.perf_counter())
        elif number in self._table.names and fallbacks.may_create(first):
            reason = f"{self._table.names[number]} has no compiled form"
            self.pending = Pending(site, reason, time.perf_counter(), is_surely_array_work=False)

    @property
    def _is_excused(self) -> bool:
        return self._call.is_exempt and self.session.options.strict

    def try_property(self, number: int, *operands: Any) -> bool:
        """Whether a function of the user's gets or sets an attribute. True pushes it, bound and instrumented.

        The operands are the value to store, if there is one, and the owner. False pushes those back.
        """
        *stored, owner = operands
        self._stack, self.pending = [owner, *stored], None
        if type(owner) in (types.ModuleType, types.SimpleNamespace) or self.session.suspended:
            return False
        name = self._table.names[number]
        accessor = fallbacks.users_accessor(owner, name, "fset" if stored else "fget")
        callee = self._instrumented(accessor, self._call.is_exempt) if accessor else None
        if not isinstance(callee, NOT_INSTRUMENTED):
            self._stack = [*stored, types.MethodType(callee, owner)]
            return True
        if not self._is_excused and (callee or fallbacks.runs_array_code(owner, name, *stored)):
            reason = callee.reason if callee else f"{type(owner).__name__}.{name} has no compiled form"
            self.pending = Pending(
                self._sites[number], reason, time.perf_counter(), bool(stored and not callee)
            )
        return False

    def finish(self, pending: Pending | None, result: Any) -> Any:
        """Charge the time of an operation that Python has run to its line, and pass its result on."""
        if pending and (pending.is_surely_array_work or duck_arrays.is_array(result)):
            session, reason, span = self.session, pending.reason, pending.site.span
            if pending.is_left_to_blas:  # That is by choice, and so is allowed under `strict`.
                entry = session.recorder.note(session.report.blas_calls, reason, span)
            else:
                entry = session.fall_back(reason, span)
            entry.seconds += time.perf_counter() - pending.started
        return result

    def callee(self, function: Any) -> Any:
        """In a statement that runs as written. While NumPy runs, the callee's loops are still monitored."""
        session = self.session
        if not (session.suspended or session.tier_up) or type(function) in _OF_LIBRARIES:
            return function
        if function is map:
            return self._map
        callee = self._instrumented(function, self._call.is_exempt, only_loops=not self._was_declined)
        return function if isinstance(callee, NOT_INSTRUMENTED) else callee

    def _maps_with_hooks(self, function: Any = None) -> bool:
        inner = function.func if type(function) is functools.partial else function
        return is_users(inner.__func__ if type(inner) is types.MethodType else inner)

    def _map(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) < 2 or not self._maps_with_hooks(arguments[0]):
            return map(*arguments, **keywords)
        function, call = arguments[0], self._call._replace(keeps_device_data=False, only_loops=False)
        with_hooks = functools.partial(hooked, function, self.session, type(self), call)
        return hooked_map(self.session, with_hooks, *arguments)

    def exempt_callee(self, function: Any) -> Any:
        """In the arguments of `print` or `append`."""
        callee = None if type(function) in _OF_LIBRARIES else self._instrumented(function, True)
        return function if isinstance(callee, NOT_INSTRUMENTED) else callee

    def _instrumented(
        self, callee: Any, is_exempt: bool, keeps_device_data: bool = False, only_loops: bool = False
    ) -> Any:
        call = Call(is_exempt, keeps_device_data, only_loops, self._call.stack)
        return hooked(callee, self.session, type(self), call)

    def loop(self, number: int) -> RunningLoop:
        """The context manager around a loop. The next five hooks go to the innermost such loop."""
        return RunningLoop(self, self._sites[number], self.loops)

    def iterations(self, iterable: Iterable[Any]) -> Iterator[bool]:
        return self.loops[-1].iterations(iterable)

    def try_lap(self) -> bool:
        self.is_plain = self.loops[-1].try_lap()
        return self.is_plain

    def fail_test(self) -> None:
        self.loops[-1].fail_test()
        self.is_plain = False

    def try_iterations(self) -> bool:
        return self.loops[-1].try_iterations()

    def try_test(self) -> bool:
        """Whether compiled code has made the next test of a `while` loop. True pushes the test's result."""
        loop = self.loops[-1]
        self._stack, loop.next_test = [loop.next_test], None
        return self._stack[0] is not None

    def items(self, number: int, iterable: Iterable[Any], is_lazy: bool) -> Iterable[Any]:
        """For the first `for` of a comprehension."""
        self.are_plain[number] = False
        if not self.session.may_go_plain or self.session.needs_syncs:
            return iterable
        return comprehension_items(
            self.session, number, iterable, self.are_plain, self._sites[number], is_lazy
        )
