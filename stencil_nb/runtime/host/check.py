"""`--check`: run each compiled region again in NumPy, from the same inputs, and compare.

Statements that Python runs anyway are not repeated, and rounding cannot pile up from step to step. After a
difference, the same step runs again a statement at a time to find the first that differs, and the rest of
the run is NumPy's. The variables always end with NumPy's values.
"""

from typing import Any

import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.capture.state.environment import MISSING, fetch, store
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.replay import Ending, replay
from stencil_nb.runtime.launch.rollback import saved
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.session.session import Session, Suspension

Slack = tuple[float, float]
"""The share of the largest value by which floats may differ, and the largest input."""


def run_checked(session: Session, running: Running, item: int = 0) -> Ending | None:
    """Run a region, or one iteration of it. None if Python has to, in which case nothing has changed."""
    ready, region = running.ready, running.ready.region
    capture, values = ready.lowered.capture, ready.match.values
    places = [(values[place.holder.entry], place.key) for place in capture.bindings if place.holder]
    inputs = [(buffer.name, array) for buffer in capture.members for array in ready.arrays(buffer)]
    step = loop.step if (loop := ready.lowered.program.loop) else 1
    iteration = range(item, item + step, step)
    before = [fetch(*place) for place in places]
    put_back = saved(running.batches.parts(ready.lowered.footprint.stores, iteration))
    slack = _slack(ready, [array for _, array in inputs], session.options.is_exact)

    def state(jump: str | None, goes_on: bool, value: Any) -> list[tuple[str, Any]]:
        seen = [*inputs, *((str(key), fetch(holder, key)) for holder, key in places), ("the result", value)]
        if capture.has_garbage:  # Elements that were never written cannot be told from the others.
            seen = [*inputs, *(each for each in seen if isinstance(each[1], float | int | np.generic))]
        return [(name, _copied(thing)) for name, thing in (*seen, ("the path taken", (jump, goes_on)))]

    def restore() -> None:
        put_back()
        for (holder, key), value in zip(places, before, strict=True):
            store(holder, key, value)

    with running.shield():
        inspector = running.inspector()
        is_safe = not inspector or inspector.advance(iteration, False, lambda: Request.CONTINUE)
        if not (is_safe and running.advance(iteration, True, lambda: Request.CONTINUE)):
            session.mirrors.release()
            return None
        jump, goes_on, value = running.commit()
        session.mirrors.release()
        compiled = state(jump, goes_on and (jump is None or not region.is_loop), value)
        restore()
        with session.clock.paused():
            ending = replay(region, capture.count, values, item)
            expected = state(ending.jump, ending.goes_on or not region.is_loop, ending.value)
            pairs = zip(compiled, expected, strict=True)
            found = (_difference(name, got, want, slack) for (name, got), (_, want) in pairs)
            difference = next(filter(None, found), None)
        session.report.checked += 1
        if difference is None:
            return ending._replace(goes_on=goes_on)
        restore()
    spans = [span for statement in walk.statements(capture.program.body) for span in walk.spans_of(statement)]
    _report(session, difference, spans or [statement_span(region.filename, region.statements[0])])
    return None


def _report(session: Session, difference: str, spans: list[Span]) -> None:
    """Smaller pieces of the step may follow, and then replace this report."""
    first, last = min(span.line for span in spans), max(span.line for span in spans)
    where = f"line {first} differs" if first == last else f"lines {first} to {last}, fused, differ"
    when = f" in step {session.report.steps + 1}" if session.outermost else ""
    session.report.difference = f"{where} from NumPy{when}: {difference}.\n{spans[0].excerpt()}"
    session.is_bisecting, session.suspended = True, Suspension.CHECK_FAILED if first == last else None


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return list(map(_copied, value.values()))
    return list(map(_copied, value)) if type(value) in (tuple, list) else value


def _slack(ready: Ready, inputs: list[np.ndarray], has_exact_arithmetic: bool) -> Slack:
    """Cancellation and division can magnify a last-place difference, so half the digits are allowed to go."""
    inexact = ready.lowered.inexact_types(has_exact_arithmetic)
    share = max((float(np.finfo(t).eps) ** 0.5 for t in inexact if t.kind in "fc"), default=0.0)
    numbers = [np.asarray(ready.match.values[entry]) for entry in ready.lowered.capture.parameters.values()]
    return share, max(map(_largest, [*inputs, *numbers]), default=0.0) if share else 0.0


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind in "fc" else 0.0


def _difference(name: str, got: Any, want: Any, slack: Slack) -> str | None:
    if type(got) is not type(want) or (want is MISSING) != (got is MISSING):
        return f"{name} is of type {type(got).__name__}, where NumPy gives {type(want).__name__}"
    if type(want) is list:
        found = (_difference(name, *pair, slack) for pair in zip(got, want, strict=False))
        return next(filter(None, found), None) if len(got) == len(want) else f"{name} has another length"
    if not isinstance(want, np.ndarray | np.generic | float | complex):
        differs = isinstance(want, int | str) and got != want
        return f"{name} is {got!r}, where NumPy gives {want!r}" if differs else None
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{name} is {got.dtype}{list(got.shape)}, where NumPy gives {want.dtype}{list(want.shape)}"
    alike = got == want
    if want.dtype.kind in "fc":
        allowed = slack[0] and max(slack[0], np.finfo(want.dtype).eps) * max(slack[1], _largest(want))
        alike = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    if alike.all():
        return None
    at = tuple(map(int, np.unravel_index(np.argmin(alike), alike.shape)))
    return f"{name}{list(at) if at else ''} is {got[at].item()!r}, where NumPy gives {want[at].item()!r}"
