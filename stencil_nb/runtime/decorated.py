"""Functions that run compiled wherever they are called."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.runtime.host.callees import Call, hooked_function
from stencil_nb.runtime.host.device_frame import frame_class
from stencil_nb.runtime.session.race import CallRace, this_thread
from stencil_nb.runtime.session.recorder import Recorder
from stencil_nb.runtime.session.report import Fallback, Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.session.tier_up import Budget
from stencil_nb.runtime.snapshots.restore_on_rank_loss import undone_if_lost
from stencil_nb.runtime.tracebacks import drop_leading_frames
from stencil_nb.system.background import worker

_THE_CALL = compile("call", "<call>", "eval")
_FEW = 100
"""Integer arguments may grow by so much and not count as more work."""


class Calls:
    """What one function's calls from plain code have in common: `auto`'s budget, and a race with NumPy."""

    def __init__(self, options: Callable[[], Options]) -> None:
        self._options, self._budget, self._race = options, Budget(is_a_function=True), CallRace()
        self._elements = self._numbers = 0.0
        self._may_go_plain = False
        self._recorder: Recorder | None = None
        self._plain_report: Report | None = None

    def plain_report(self, function: Any, arguments: tuple[Any, ...]) -> Report | None:
        """None unless this call is to run as it is written."""
        last, self._recorder = self._recorder, None
        replaced = last.replaced_seconds if last else 0.0
        race, was_plain = self._race, self._race.in_numpy
        seconds = race.next_call(replaced) if self._may_go_plain else 0.0
        if not race.in_numpy:
            self._plain_report = None
            return None
        elements = numbers = 0.0
        for value in arguments:
            if type(value) is np.ndarray:
                elements += value.size
            elif type(value) is int:  # It may be a count of steps.
                numbers += min(abs(value), sys.maxsize)
        if was_plain and (elements > 4 * self._elements or numbers > 4 * self._numbers + _FEW):
            race.try_offers()
            return None
        self._elements, self._numbers = elements, max(numbers, self._numbers * was_plain)
        self._budget.earn(seconds)
        worker.lend_time()
        if not self._plain_report:
            self._plain_report = report = Report(
                "numpy", run_seconds=min(race.numpy_seconds, race.offered_seconds)
            )
            if race.has_launches:
                span = _span_of(function)
                report.left_to_numpy.append(Fallback(span.line, race.verdict, 0.0, span))
        return self._plain_report

    def session(self) -> Session:
        session = Session(self._options(), budget=self._budget)
        self._may_go_plain, self._recorder = session.may_go_plain, session.recorder
        return session


def compiled_function(function: Any, options: Callable[[], Options]) -> Any:
    """Wrap a function. The wrapper's `report` is that of its last call."""
    function, calls = source.unwrap(function), Calls(options)

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        try:
            if this_thread.is_plain:
                return function(*args, **keywords)
            if report := calls.plain_report(function, (*args, *keywords.values()) if keywords else args):
                vars(wrapper)["report"] = report
                return function(*args, **keywords)
            session = calls.session()
            vars(wrapper)["report"] = session.report
            return call_compiled(session, function, args, keywords)
        except BaseException as error:
            drop_leading_frames(error)
            raise  # A bare `raise` does not put this frame back into the user's traceback.

    vars(wrapper).update({source.KERNEL_OF: (wrapper, function), "report": None})
    return wrapper


def call_compiled(session: Session, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if session.tier_up:
        session.suspend_unless_offers_pay()
    entered = hooked_function(function, session, frame_class(session), Call())
    if isinstance(entered, Decline):
        note_obstacle(session, function, entered.reason)
        entered = function
    with undone_if_lost(session.target, _THE_CALL, {"call": (function, args, keywords)}), session:
        return entered(*args, **keywords)


def note_obstacle(session: Session, function: Any, reason: str) -> None:
    if not (session.suspended or session.tier_up):
        session.fall_back(reason, _span_of(function))


def _span_of(function: Any) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)
